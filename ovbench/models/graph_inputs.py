"""The inputs of a language model's graph for some token ids, for use without GenAI. It imports OpenVINO."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovbench.models.config import read_json_object
from ovbench.schema.errors import UnavailableError

# Of a vision-language model: the graphs that turn ids into these inputs.
_EMBEDDERS = {
    "inputs_embeds": "openvino_text_embeddings_model.xml",
    "per_layer_inputs": "openvino_text_embeddings_per_layer_model.xml",
}


class GraphInputs:
    def __init__(self, folder: Path, ports: Sequence[Any]) -> None:
        self._ports = {name: port for port in ports for name in port.get_names()}
        self._count = len(ports)
        self._embedders = {
            name: ov.Core().compile_model(folder / file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
            for name, file in _EMBEDDERS.items()
            if name in self._ports
        }
        # MiniCPM-V leaves this to its caller.
        self._scale = read_json_object(folder / "config.json").get("scale_emb", 1) if self._embedders else 1

    def __call__(self, ids: Sequence[int], position: int = 0) -> dict[str, Any]:
        """`position` tokens came before these."""
        end, tokens = position + len(ids), np.array([ids], dtype=np.int64)
        inputs = {
            "input_ids": tokens,
            "attention_mask": np.ones((1, end), dtype=np.int64),
            "position_ids": np.arange(position, end, dtype=np.int64)[None],
            "beam_idx": np.zeros(1, dtype=np.int32),
            # These say where a picture is: nowhere.
            "token_type_ids": np.zeros_like(tokens),
            "visual_pos_masks": np.zeros_like(tokens, dtype=bool),
            **{name: embed(tokens)[0] * self._scale for name, embed in self._embedders.items()},
        }
        if len(axes := self._shape("position_ids")) == 3:
            # Time, height and width, which for text are all its position.
            inputs["position_ids"] = np.tile(inputs["position_ids"], (axes[0], 1, 1))
        if axes := self._shape("deepstack_visual_embeds"):
            inputs["deepstack_visual_embeds"] = np.zeros(axes, dtype=np.float32)
        inputs = {name: value for name, value in inputs.items() if name in self._ports}
        if len(inputs) < self._count:
            unknown = (port for port in self._ports.values() if not port.get_names() & inputs.keys())
            raise UnavailableError(f"only GenAI can fill this model's input {next(unknown).any_name}.")
        return inputs

    def _shape(self, name: str) -> list[int]:
        """With 1 for each open axis. Empty where there is no such input."""
        axes = self._ports[name].get_partial_shape() if name in self._ports else ()
        return [axis.get_length() if axis.is_static else 1 for axis in axes]
