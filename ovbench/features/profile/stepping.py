"""Run a language model step by step as GenAI's pipeline does, but with the counters of its operators on.

"PA" (PagedAttention) and "SDPA" are GenAI's two attention backends. SDPA runs the IR as it is, with its cache
inside. PA changes the graph, and gives it a cache in blocks. A hybrid model also has "state tables", with a
row for each sequence. This imports OpenVINO.
"""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino._offline_transformations import paged_attention_transformation

from ovbench.devices import kind_of
from ovbench.features.profile.groups import KV_CACHES, STATE_TABLE
from ovbench.features.profile.operators import OperatorNamer, output_head
from ovbench.models.graph_inputs import GraphInputs
from ovbench.pipelines.text.sizing import block_tokens
from ovbench.schema.backend import Shape
from ovbench.schema.case import Scalar

_LAST_TOKENS = "sampled_tokens_indices"
_STATE_INTERVAL = "cache_interval"
# GenAI computes the logits of only the last token where one of these lies between the head and the result.
_KNOWN_ENDINGS: tuple[list[str], ...] = ([], ["Add"], ["Transpose"], ["Divide", "Tanh", "Multiply"])


class Stepper:
    """Runs the SDPA backend's steps."""

    def __init__(self, xml: Path, device: str, properties: dict[str, Scalar]) -> None:
        self._core = ov.Core()
        model = self._core.read_model(xml)
        # The ports are those of a copy, since PA changes the model's own.
        self._graph_inputs = GraphInputs(xml.parent, model.clone().inputs)
        self._transform(model)
        has_short_head = _may_shorten_head(model)
        if has_short_head:
            head_input = output_head(model).input(0)
            head_input.replace_source_output(self._last_tokens(model, head_input.get_source_output()))
            model.validate_nodes_and_infer_types()
        self.namer = OperatorNamer(model, has_short_head=has_short_head)
        self.compiled = self._core.compile_model(model, device, {**properties, "PERF_COUNT": True})
        self.request = self.compiled.create_infer_request()

    def start(self, shape: Shape) -> None:
        """Forget all earlier tokens, and make room for a request of this shape."""
        self._batch = shape.batch
        self.request.reset_state()

    def step(self, ids: Sequence[int], position: int) -> tuple[int, float]:
        """Feed each sequence these ids. Return the likeliest next token, and the seconds of the inference."""
        for name, values in self._inputs(ids, position).items():
            self.request.set_tensor(name, ov.Tensor(values))
        started = time.perf_counter()
        self.request.infer(share_outputs=True)
        seconds = time.perf_counter() - started
        logits = self.request.get_output_tensor(0).data
        last_row = logits.reshape(-1, logits.shape[-1])[-1]
        return int(last_row.argmax()), seconds

    def _transform(self, model: Any) -> None:
        """Change the graph for this backend. SDPA takes it as it is."""

    def _last_tokens(self, model: Any, hidden_states: Any) -> Any:
        """Add a node that picks the last token of each sequence, and return its output."""
        return ops.slice(hidden_states, [-1], [-2], [-1], [1]).output(0)

    def _inputs(self, ids: Sequence[int], position: int) -> dict[str, Any]:
        inputs = self._graph_inputs(ids, position)
        return {name: np.repeat(values, self._batch, axis=0) for name, values in inputs.items()}


class PagedStepper(Stepper):
    """Runs the PA backend's steps, in which the tokens of all sequences stand in one row."""

    def __init__(self, xml: Path, device: str, properties: dict[str, Scalar], *, checkpoints: bool) -> None:
        """`checkpoints` has a hybrid model keep its states as it does under the prefix cache."""
        super().__init__(xml, device, properties)
        self._checkpoints = checkpoints
        self._device = self.compiled.get_property("EXECUTION_DEVICES")[0]
        self._ports: dict[str, Any] = {}
        for port in self.compiled.inputs:
            self._ports |= dict.fromkeys(port.get_names(), port)
        self._shape: Shape | None = None

    def start(self, shape: Shape) -> None:
        self._batch = shape.batch
        self._tokens = shape.input_tokens + shape.new_tokens
        self._blocks_per_sequence = math.ceil(self._tokens / block_tokens(self._device))
        for name in self._ports:
            if STATE_TABLE in name:
                self._give_zeros(name, shape.batch)
            elif name.startswith(KV_CACHES) and shape != self._shape:
                self._give_zeros(name, shape.batch * self._blocks_per_sequence)
        self._shape = shape

    def _give_zeros(self, name: str, rows: int) -> None:
        port = self._ports[name]
        _, *row_shape = port.get_partial_shape().get_min_shape()
        zeros = zeros_on(self._core, self._device, port.get_element_type(), [rows, *row_shape])
        self.request.set_tensor(name, zeros)

    def _transform(self, model: Any) -> None:
        paged_attention_transformation(model)
        model.validate_nodes_and_infer_types()

    def _last_tokens(self, model: Any, hidden_states: Any) -> Any:
        indices = ops.parameter([-1], np.int64, _LAST_TOKENS)
        indices.output(0).get_tensor().set_names({_LAST_TOKENS})
        model.add_parameters([indices])
        return ops.gather(hidden_states, indices, np.array(0)).output(0)

    def _inputs(self, ids: Sequence[int], position: int) -> dict[str, Any]:
        inputs = {}
        for name, values in super()._inputs(ids, position).items():
            if name in self._ports:
                inputs[name] = _in_one_row(values, self._ports[name].get_partial_shape(), name)
        for name, values in self._paging(len(ids), position).items():
            if name in self._ports and name not in inputs:
                inputs[name] = np.array(values, self._ports[name].get_element_type().to_dtype())
        return inputs

    def _paging(self, count: int, position: int) -> dict[str, Any]:
        """Say where each sequence's `count` new tokens are, and which blocks and which state it has."""
        sequences = np.arange(self._batch)
        borders = np.arange(self._batch + 1)
        blocks_in_use = math.ceil((position + count) / block_tokens(self._device))
        blocks = sequences[:, None] * self._blocks_per_sequence + np.arange(blocks_in_use)
        past_lengths = np.full(self._batch, position)
        paging = {
            # PA adds this input to an IR that has none.
            "position_ids": np.tile(np.arange(position, position + count), self._batch),
            "past_lens": past_lengths,
            "subsequence_begins": borders * count,
            "block_indices": blocks.ravel(),
            "block_indices_begins": borders * blocks_in_use,
            "max_context_len": position + count,
            _LAST_TOKENS: borders[1:] * count - 1,
        }
        prefixes = [
            name.removesuffix(_STATE_INTERVAL) for name in self._ports if name.endswith(_STATE_INTERVAL)
        ]
        for prefix in prefixes:
            # A sequence reads its state from a row, and writes it to the same.
            paging[f"{prefix}block_indices"] = sequences.repeat(2)
            paging[f"{prefix}block_indices_begins"] = borders * 2
            paging[f"{prefix}past_lens"] = past_lengths
            paging[prefix + _STATE_INTERVAL] = np.full(self._batch, self._tokens if self._checkpoints else 0)
        return paging


def zeros_on(core: Any, device: str, element_type: Any, shape: Sequence[int]) -> Any:
    """Make a tensor of zeros in a device's own memory, with every page touched."""
    zeros = ov.Tensor(element_type, ov.Shape(shape))
    zeros.data.fill(0)
    if kind_of(device) != "GPU":
        return zeros
    on_device = core.get_default_context(device).create_tensor(element_type, ov.Shape(shape), {})
    on_device.copy_from(zeros)
    return on_device


def _may_shorten_head(model: Any) -> bool:
    """Tell whether GenAI would give the output head only the last token."""
    head = output_head(model)
    ending: list[str] = []
    node = model.output(0).get_node().input_value(0).get_node()
    while node.get_name() != head.get_name():
        ending.insert(0, node.get_type_name())
        node = node.input_value(0).get_node()
    has_token_axis = len(head.get_input_partial_shape(0)) == 3
    return has_token_axis and ending in _KNOWN_ENDINGS


def _in_one_row(values: Any, port_shape: Any, name: str) -> Any:
    """Reshape an input of the IR, which has an axis for the batch, to PA's port of the same name."""
    if name == "position_ids" and values.ndim == 3:
        # These are positions in time, height and width.
        return values.reshape(len(values), -1)
    if name in ("token_type_ids", "per_layer_inputs"):
        # These keep both axes, with each token as a sequence of its own.
        return values.reshape(-1, 1, *values.shape[2:])
    if len(port_shape) < values.ndim:
        return values.reshape(-1, *values.shape[2:])
    return values
