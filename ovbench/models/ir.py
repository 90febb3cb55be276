"""Read an OpenVINO IR's XML without importing OpenVINO."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.parsers import expat

from ovbench.models.config import read_description


@dataclass(frozen=True)
class Constant:
    """A tensor that lies at `offset` in the .bin file. Constants with equal bytes share one offset."""

    name: str
    element_type: str
    shape: tuple[int, ...]
    offset: int
    size: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Ir:
    constants: tuple[Constant, ...]
    inputs: tuple[str, ...]
    used_inputs: frozenset[str]
    """Those that a layer reads."""
    outputs: dict[str, tuple[int, ...]]
    """Shapes by name; -1 is a dynamic axis."""
    layer_types: frozenset[str]
    states: dict[str, tuple[int, ...]]
    """Likewise, of what a stateful model keeps between calls."""
    rt_info: dict[str, Any]
    """The model's own metadata: nested dicts whose leaves are strings."""
    matmuls: dict[str, tuple[int, int]]
    """How many values each takes and gives, by its name."""

    @property
    def bin_bytes(self) -> int:
        """The least that the .bin file must hold."""
        return max((constant.offset + constant.size for constant in self.constants), default=0)

    @property
    def compression(self) -> dict[str, Any]:
        """The settings that NNCF noted when it compressed the weights."""
        nncf = self.rt_info.get("nncf")
        noted = nncf.get("weight_compression") if isinstance(nncf, dict) else None
        return noted if isinstance(noted, dict) else {}


def read_ir(xml: Path) -> Ir:
    """Raises OSError or ValueError. The result is shared between callers: do not change it."""
    stat = xml.stat()
    return _read(xml.absolute(), (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@functools.lru_cache(maxsize=12)
def _read(xml: Path, _version: tuple[int, ...]) -> Ir:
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


class _Reader:
    """Streams, because a tree of a large model's few hundred thousand elements is slow to build."""

    def __init__(self) -> None:
        self.constants: list[Constant] = []
        self.inputs: dict[str, str] = {}
        self._feeding_layers: set[str] = set()
        self.layer_types: set[str] = set()
        self.states: dict[str, tuple[int, ...]] = {}
        self.rt_info: dict[str, Any] = {}
        self._depth = 0
        self._layer: dict[str, str] = {}
        self._rt_path: list[dict[str, Any]] = []
        self._dims: list[int] | None = None
        self._result_shapes: dict[str, list[int]] = {}
        self._matmul_shapes: dict[str, list[list[int]]] = {}
        self._result_sources: dict[str, tuple[str, str]] = {}
        self._port_names: dict[tuple[str, str], str] = {}

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._rt_path:
            self._start_rt_entry(tag, attributes)
        elif tag == "port":
            self._start_port(attributes)
        elif tag == "layer":
            self._start_layer(attributes)
        elif tag == "data" and self._layer.get("type") == "Const":
            self.constants.append(_constant(self._layer.get("name", ""), attributes))
        elif tag == "data" and "variable_shape" in attributes:
            axes = attributes["variable_shape"].split(",")
            self.states[attributes["variable_id"]] = tuple(int(n) if n.isdigit() else -1 for n in axes)
        elif tag == "edge" and self._depth == 3:
            self._start_edge(attributes)
        elif tag == "rt_info" and self._depth == 2:
            self._rt_path.append(self.rt_info)

    def end(self, tag: str) -> None:
        self._depth -= 1
        if self._rt_path:
            self._rt_path.pop()
        elif tag == "port":
            self._dims = None

    def text(self, text: str) -> None:
        if self._dims is not None and not text.isspace():
            self._dims.append(int(text) if text.isdigit() else -1)

    def result(self) -> Ir:
        outputs = {
            name: tuple(self._result_shapes[layer])
            for layer, source in self._result_sources.items()
            for name in self._port_names.get(source, "").split(",")
            if name
        }
        layer_types = frozenset(self.layer_types)
        matmuls = {
            name: (shapes[0][-1], shapes[-1][-1])
            for name, shapes in self._matmul_shapes.items()
            if all(shapes)
        }
        return Ir(
            tuple(self.constants),
            tuple(self.inputs.values()),
            frozenset(name for layer, name in self.inputs.items() if layer in self._feeding_layers),
            outputs,
            layer_types,
            self.states,
            self.rt_info,
            matmuls,
        )

    def _start_layer(self, attributes: dict[str, str]) -> None:
        self._layer = attributes
        self.layer_types.add(attributes["type"])
        # Deeper layers belong to the body of a Loop or an If, which has parameters and results of its own.
        if self._depth == 3 and attributes["type"] == "Parameter":
            self.inputs[attributes["id"]] = attributes["name"]

    def _start_edge(self, attributes: dict[str, str]) -> None:
        self._feeding_layers.add(attributes["from-layer"])
        if attributes["to-layer"] in self._result_shapes:
            self._result_sources[attributes["to-layer"]] = (attributes["from-layer"], attributes["from-port"])

    def _start_port(self, attributes: dict[str, str]) -> None:
        if self._depth != 5:
            return
        if self._layer["type"] == "MatMul":
            self._dims = []
            self._matmul_shapes.setdefault(self._layer.get("name", ""), []).append(self._dims)
        if self._layer["type"] == "Result":
            self._dims = self._result_shapes[self._layer["id"]] = []
        elif "names" in attributes:
            self._port_names[self._layer["id"], attributes["id"]] = attributes["names"]
            if self._layer["type"] == "Parameter":
                # The runtime knows an input by its tensor's name, which can differ from the layer's.
                names = attributes["names"].split(",")
                if self._layer["name"] not in names:
                    self.inputs[self._layer["id"]] = names[0]

    def _start_rt_entry(self, tag: str, attributes: dict[str, str]) -> None:
        # A key that is not a valid XML name is written as <info name="...">.
        children: dict[str, Any] = {}
        self._rt_path[-1][attributes.get("name", tag)] = attributes.get("value", children)
        self._rt_path.append(children)


def _constant(name: str, data: dict[str, str]) -> Constant:
    shape = tuple(int(axis) for axis in data["shape"].split(",") if axis.strip())
    return Constant(name, data["element_type"], shape, int(data["offset"]), int(data["size"]))
