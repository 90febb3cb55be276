"""The inputs of a language model's graph for some token ids, for use without GenAI. It imports OpenVINO."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovbench.models.config import read_json_object
from ovbench.schema.errors import UnavailableError

# A vision-language model takes these inputs in place of ids. Each is made from the ids by a graph of its own.
_EMBEDDERS = {
    "inputs_embeds": "openvino_text_embeddings_model.xml",
    "per_layer_inputs": "openvino_text_embeddings_per_layer_model.xml",
}


class GraphInputs:
    """A function from token ids to the arrays that a model's graph takes, by the name of each input."""

    def __init__(self, folder: Path, ports: Sequence[Any]) -> None:
        """`folder` holds the exported model, and `ports` are the inputs of its main graph."""
        self._port_count = len(ports)
        # A port can have several names.
        self._ports_by_name = {}
        for port in ports:
            for name in port.get_names():
                self._ports_by_name[name] = port

        self._embedders = {}
        for name, file in _EMBEDDERS.items():
            if name in self._ports_by_name:
                properties = {"INFERENCE_PRECISION_HINT": "f32"}
                self._embedders[name] = ov.Core().compile_model(folder / file, "CPU", properties)
        self._embedding_scale = 1
        if self._embedders:
            # MiniCPM-V's embedding graph leaves this scaling to its caller.
            self._embedding_scale = read_json_object(folder / "config.json").get("scale_emb", 1)

    def __call__(self, ids: Sequence[int], position: int = 0) -> dict[str, Any]:
        """Return the inputs for these ids, which follow `position` earlier tokens."""
        end = position + len(ids)
        tokens = np.array([ids], dtype=np.int64)
        known_inputs: dict[str, Any] = {
            "input_ids": tokens,
            "attention_mask": np.ones((1, end), dtype=np.int64),
            "position_ids": np.arange(position, end, dtype=np.int64)[None],
            "beam_idx": np.zeros(1, dtype=np.int32),
            # These mark the tokens of a picture, and there is none.
            "token_type_ids": np.zeros_like(tokens),
            "visual_pos_masks": np.zeros_like(tokens, dtype=bool),
        }
        for name, embed in self._embedders.items():
            known_inputs[name] = embed(tokens)[0] * self._embedding_scale
        position_shape = self._shape("position_ids")
        if len(position_shape) == 3:
            # The model has positions in time, height and width. For a text token, all three are the same.
            known_inputs["position_ids"] = np.tile(known_inputs["position_ids"], (position_shape[0], 1, 1))
        if visual_shape := self._shape("deepstack_visual_embeds"):
            known_inputs["deepstack_visual_embeds"] = np.zeros(visual_shape, dtype=np.float32)

        inputs = {name: value for name, value in known_inputs.items() if name in self._ports_by_name}
        if len(inputs) < self._port_count:
            unfilled = [port for port in self._ports_by_name.values() if port.get_names().isdisjoint(inputs)]
            raise UnavailableError(f"only GenAI can fill this model's input {unfilled[0].any_name}.")
        return inputs

    def _shape(self, name: str) -> list[int]:
        """Return an input's shape, with 1 for each dynamic axis. It is empty if there is no such input."""
        if name not in self._ports_by_name:
            return []
        axes = self._ports_by_name[name].get_partial_shape()
        return [axis.get_length() if axis.is_static else 1 for axis in axes]
