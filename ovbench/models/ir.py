"""Read the XML of a graph in OpenVINO's format, IR, without importing OpenVINO.

The XML has <net><layers><layer>, each with its <data> and with <port>s whose <dim>s give a shape. After the
layers come the <edges> between their ports, and the model's own <rt_info>.
"""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from xml.parsers import expat

from ovbench.models.config import read_description

DYNAMIC = -1
"""In a shape, the length of an axis that is not fixed."""

# How deep the model's own elements lie, with <net> at 1. Deeper layers, edges and ports belong to the body of
# a Loop or an If, which has parameters and results of its own.
_RT_INFO_DEPTH = 2
_LAYER_AND_EDGE_DEPTH = 3
_PORT_DEPTH = 5


@dataclass(frozen=True)
class Constant:
    """A tensor of `size` bytes at `offset` in the .bin file. Constants with equal bytes share one offset."""

    name: str
    element_type: str
    shape: tuple[int, ...]
    offset: int
    size: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class MatMulWidths(NamedTuple):
    """How many values a matrix multiplication takes and gives for each token."""

    inputs: int
    outputs: int


@dataclass(frozen=True)
class Ir:
    """What ovbench needs to know of a graph."""

    constants: tuple[Constant, ...]
    inputs: tuple[str, ...]
    """The names of its inputs."""
    used_inputs: frozenset[str]
    """The names of the inputs that some layer reads."""
    outputs: dict[str, tuple[int, ...]]
    """The shapes of its outputs, by name."""
    layer_types: frozenset[str]
    states: dict[str, tuple[int, ...]]
    """The shapes of the variables that a stateful model keeps between calls, by name."""
    rt_info: dict[str, Any]
    """The model's own metadata: nested dicts whose leaves are strings."""
    matmuls: dict[str, MatMulWidths]
    """The widths of its MatMul layers, by name."""

    @property
    def bin_bytes(self) -> int:
        """The size that the .bin file must have at least, to hold all constants."""
        return max((constant.offset + constant.size for constant in self.constants), default=0)

    @property
    def compression(self) -> dict[str, Any]:
        """The settings that NNCF noted when it compressed the weights. They are empty if it did not."""
        nncf = self.rt_info.get("nncf")
        if not isinstance(nncf, dict):
            return {}
        settings = nncf.get("weight_compression")
        return settings if isinstance(settings, dict) else {}


def read_ir(xml: Path) -> Ir:
    """Read a graph, or raise OSError or ValueError. The result is cached and shared: do not change it."""
    stat = xml.stat()
    file_version = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return _parse(xml.absolute(), file_version)


@functools.lru_cache(maxsize=12)
def _parse(xml: Path, _file_version: tuple[int, ...]) -> Ir:
    """Parse the XML. The file's version is only there so that the cache notices a change."""
    reader = _Reader()
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = reader.start
    parser.EndElementHandler = reader.end
    parser.CharacterDataHandler = reader.text
    try:
        parser.Parse(read_description(xml), True)
    except (expat.ExpatError, LookupError) as error:
        raise ValueError(str(error)) from error
    if not reader.layer_types:
        raise ValueError("it has no layers")
    return reader.result()


class _Port(NamedTuple):
    layer_id: str
    port_id: str


class _Reader:
    """The handlers for expat, which collect an `Ir` as the XML streams by.

    A tree of a large model's few hundred thousand elements would be slow to build.
    """

    def __init__(self) -> None:
        self.layer_types: set[str] = set()
        self._constants: list[Constant] = []
        self._states: dict[str, tuple[int, ...]] = {}
        self._rt_info: dict[str, Any] = {}
        self._input_names_by_layer_id: dict[str, str] = {}
        self._ids_of_read_layers: set[str] = set()
        # A Result layer is an output of the graph. Its names are those of the port that feeds it.
        self._result_shapes_by_layer_id: dict[str, list[int]] = {}
        self._result_sources_by_layer_id: dict[str, _Port] = {}
        self._names_by_port: dict[_Port, str] = {}
        # The shapes of each MatMul's ports: its inputs, and then its output.
        self._matmul_shapes_by_name: dict[str, list[list[int]]] = {}

        self._depth = 0
        self._layer: dict[str, str] = {}
        # Inside <rt_info>, the dict of each open element, the innermost last.
        self._open_rt_entries: list[dict[str, Any]] = []
        # Inside a port whose shape is wanted, the list that its <dim>s are added to.
        self._open_shape: list[int] | None = None

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._open_rt_entries:
            self._start_rt_entry(tag, attributes)
        elif tag == "port":
            self._start_port(attributes)
        elif tag == "layer":
            self._start_layer(attributes)
        elif tag == "data" and self._layer.get("type") == "Const":
            self._constants.append(_constant(self._layer.get("name", ""), attributes))
        elif tag == "data" and "variable_shape" in attributes:
            axes = attributes["variable_shape"].split(",")
            self._states[attributes["variable_id"]] = tuple(_axis_length(axis) for axis in axes)
        elif tag == "edge" and self._depth == _LAYER_AND_EDGE_DEPTH:
            self._start_edge(attributes)
        elif tag == "rt_info" and self._depth == _RT_INFO_DEPTH:
            self._open_rt_entries.append(self._rt_info)

    def end(self, tag: str) -> None:
        self._depth -= 1
        if self._open_rt_entries:
            self._open_rt_entries.pop()
        elif tag == "port":
            self._open_shape = None

    def text(self, text: str) -> None:
        if self._open_shape is not None and not text.isspace():
            self._open_shape.append(_axis_length(text))

    def result(self) -> Ir:
        inputs = self._input_names_by_layer_id
        used_inputs = [name for layer_id, name in inputs.items() if layer_id in self._ids_of_read_layers]
        return Ir(
            constants=tuple(self._constants),
            inputs=tuple(inputs.values()),
            used_inputs=frozenset(used_inputs),
            outputs=self._output_shapes(),
            layer_types=frozenset(self.layer_types),
            states=self._states,
            rt_info=self._rt_info,
            matmuls=self._matmul_widths(),
        )

    def _output_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes_by_name = {}
        for layer_id, source in self._result_sources_by_layer_id.items():
            for name in self._names_by_port.get(source, "").split(","):
                if name:
                    shapes_by_name[name] = tuple(self._result_shapes_by_layer_id[layer_id])
        return shapes_by_name

    def _matmul_widths(self) -> dict[str, MatMulWidths]:
        widths_by_name = {}
        for name, shapes in self._matmul_shapes_by_name.items():
            if all(shapes):
                input_shape = shapes[0]
                output_shape = shapes[-1]
                widths_by_name[name] = MatMulWidths(inputs=input_shape[-1], outputs=output_shape[-1])
        return widths_by_name

    def _start_layer(self, attributes: dict[str, str]) -> None:
        self._layer = attributes
        self.layer_types.add(attributes["type"])
        if self._depth == _LAYER_AND_EDGE_DEPTH and attributes["type"] == "Parameter":
            self._input_names_by_layer_id[attributes["id"]] = attributes["name"]

    def _start_edge(self, attributes: dict[str, str]) -> None:
        source_id = attributes["from-layer"]
        target_id = attributes["to-layer"]
        self._ids_of_read_layers.add(source_id)
        if target_id in self._result_shapes_by_layer_id:
            self._result_sources_by_layer_id[target_id] = _Port(source_id, attributes["from-port"])

    def _start_port(self, attributes: dict[str, str]) -> None:
        """Begin the shape of a MatMul's or a Result's port, and keep the names that a port has."""
        if self._depth != _PORT_DEPTH:
            return
        layer = self._layer
        if layer["type"] == "MatMul":
            self._open_shape = []
            shapes = self._matmul_shapes_by_name.setdefault(layer.get("name", ""), [])
            shapes.append(self._open_shape)
        if layer["type"] == "Result":
            self._open_shape = []
            self._result_shapes_by_layer_id[layer["id"]] = self._open_shape
        elif "names" in attributes:
            self._names_by_port[_Port(layer["id"], attributes["id"])] = attributes["names"]
            if layer["type"] == "Parameter":
                # The runtime knows an input by its tensor's name, which can differ from the layer's.
                names = attributes["names"].split(",")
                if layer["name"] not in names:
                    self._input_names_by_layer_id[layer["id"]] = names[0]

    def _start_rt_entry(self, tag: str, attributes: dict[str, str]) -> None:
        """Add an element of <rt_info> to its parent: as its value, or else as a dict of its children."""
        # A key that is not a valid XML name is written as <info name="...">.
        key = attributes.get("name", tag)
        children: dict[str, Any] = {}
        parent = self._open_rt_entries[-1]
        parent[key] = attributes.get("value", children)
        self._open_rt_entries.append(children)


def _axis_length(text: str) -> int:
    return int(text) if text.isdigit() else DYNAMIC


def _constant(name: str, data: dict[str, str]) -> Constant:
    shape = tuple(int(axis) for axis in data["shape"].split(",") if axis.strip())
    return Constant(name, data["element_type"], shape, int(data["offset"]), int(data["size"]))
