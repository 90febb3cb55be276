"""Describe the operators of a compiled model. This imports OpenVINO.

A device fuses and renames the nodes of the IR. Its "runtime model" is the graph that results, in which each
node lists the original names of those that it stands for.
"""

import re
from typing import Any

import openvino as ov

from ovbench.features.profile.groups import Graph, Node
from ovbench.schema.operators import Group, Operator, Weight

# The types are in lower case, since a CPU and a GPU spell them differently.
_PLAIN_PRODUCTS = ("fullyconnected", "matmul", "gemm")
# With AMX, a CPU joins the products of query, key and value, and names at most one of them.
_QUERY_KEY_VALUE = "qkvprojection"
_GROUPS_BY_TYPE: dict[str, Group] = {
    "rms": "normalization",
    "mvn": "normalization",
    "groupnormalization": "normalization",
    _QUERY_KEY_VALUE: "projections",
}
_NO_OPERATORS = ("const", "input", "output", "result")
# A GPU joins products of the same input, such as those of query, key and value, under the first one's name.
_SIDE_BY_SIDE = re.compile(r"(?:_with_bias)?_fused_(?P<count>\d+)FCs$")
_TYPES = {kind.get_type_name(): kind for kind in vars(ov.Type).values() if isinstance(kind, ov.Type)}


def output_head(model: Any) -> Any:
    """Return the last matrix product before the logits."""
    node = model.output(0).get_node()
    while node.get_type_name() != "MatMul":
        node = node.input_value(0).get_node()
    return node


class OperatorNamer:
    """Knows the groups and the weights of an IR, and finds them again in its compiled model."""

    def __init__(self, model: Any, *, has_short_head: bool) -> None:
        """`has_short_head` says that the output head gets only the last token of a prompt."""
        self._has_short_head = has_short_head
        operations = model.get_ordered_ops()
        self._head = _key(output_head(model))
        graph = Graph(map(_as_node, operations), self._head)
        groups = graph.groups()
        self._groups: dict[str, Group] = {}
        self._products: dict[str, str] = {}
        """The key of the product that a name stands for."""
        self._weights: dict[str, Weight] = {}
        for operation in operations:
            key = _key(operation)
            name = operation.get_friendly_name()
            self._groups[name] = groups[key]
            if key in graph.products:
                self._products[name] = key
                self._weights[key] = _stored_weight(operation.input_value(graph.weight_port(key)))
            elif key in graph.biases:
                self._products[name] = graph.biases[key]

    def operators(self, runtime_model: Any) -> list[Operator]:
        """Return the nodes that compute something, in the order in which they run."""
        nodes = [node for node in runtime_model.get_ordered_ops() if _type(node).lower() not in _NO_OPERATORS]
        groups = self._groups_of(nodes)
        operators = []
        for node in nodes:
            name = node.get_friendly_name()
            group = _GROUPS_BY_TYPE.get(_type(node).lower(), groups[name])
            operator = Operator(
                name=name,
                type=_type(node),
                group=group,
                weight=self._weight_of(node, group),
                is_for_last_token=self._has_short_head and group == "output head",
            )
            operators.append(operator)
        return operators

    def _groups_of(self, nodes: list[Any]) -> dict[str, Group]:
        """Give each node the group of its originals. One that the device added gets that of its user."""
        groups: dict[str, Group] = {}
        for node in reversed(nodes):
            originals = [name for name in _original_names(node) if name in self._groups]
            # A product stays what it is when an addition to the stream is fused into it.
            originals.sort(key=lambda name: name not in self._products)
            candidates = [self._groups[name] for name in originals]
            candidates += [groups[name] for name in _user_names(node) if name in groups]
            groups[node.get_friendly_name()] = candidates[0] if candidates else "other"
        return groups

    def _weight_of(self, node: Any, group: Group) -> Weight | None:
        """Describe the weights of the products that a node stands for, as the device holds them."""
        node_type = _type(node).lower()
        names = [name for name in _original_names(node) if name in self._products]
        products = dict.fromkeys(self._products[name] for name in names)
        if node_type == _QUERY_KEY_VALUE:
            held = node.get_input_element_type(1)
            shape = (sum(map(_width, node.outputs())), _width(node.input(0)))
            return Weight(type=held.get_type_name(), bits=held.bitwidth, shape=shape)
        if products:
            weight = _joined([self._weights[product] for product in products])
        elif group == "output head" and node_type in _PLAIN_PRODUCTS:
            # It has taken the name of a scaling of the logits that was fused into it.
            weight = self._weights[self._head]
        else:
            return None

        if side_by_side := _SIDE_BY_SIDE.search(node.get_friendly_name()):
            inputs = _width(node.input(0))
            # A GPU's node shows its one output once for each user.
            outputs = _width(node.outputs()[0])
            if side_by_side["count"] == "2":
                # These are an MLP's gate and its twin, whose outputs the GPU may have multiplied already.
                outputs = max(outputs, 2 * weight.values // inputs)
            weight = weight.model_copy(update={"shape": (outputs, inputs)})
        if (held := _held_type(node)) is not None:
            weight = weight.model_copy(update={"type": held.get_type_name(), "bits": held.bitwidth})
        if len(weight.shape) > 2:
            weight = weight.model_copy(update={"share_used": _share_of_experts(node, weight.shape[0])})
        return weight


def _key(operation: Any) -> str:
    """Name an input as its caller does. Other nodes go by a name that is sure to be unique."""
    if operation.get_type_name() == "Parameter":
        names = operation.output(0).get_names()
        return str(max(names, key=len, default=operation.get_name()))
    return str(operation.get_name())


def _as_node(operation: Any) -> Node:
    inputs = tuple(_key(source.get_node()) for source in operation.input_values())
    return Node(_key(operation), operation.get_type_name(), inputs)


def _stored_weight(source: Any) -> Weight:
    """Describe a product's weights, by the constant that is scaled and reshaped to give them."""
    constant = source.get_node()
    while constant.get_input_size():
        constant = constant.input_value(0).get_node()
    element = constant.get_output_element_type(0)
    shape = tuple(source.get_partial_shape().get_min_shape())
    return Weight(type=element.get_type_name(), bits=element.bitwidth, shape=shape)


def _joined(weights: list[Weight]) -> Weight:
    """Describe the weights of products that were fused into one, as a CPU with AMX does."""
    first = weights[0]
    if len(weights) == 1:
        return first
    *leading, _, columns = first.shape
    values = sum(weight.shape[-2] * weight.shape[-1] for weight in weights)
    return first.model_copy(update={"shape": (*leading, values // columns, columns)})


def _width(port: Any) -> int:
    return int(port.get_partial_shape().get_min_shape()[-1])


def _held_type(node: Any) -> Any:
    """Return the type in which the device holds a product's weights, or None if it does not show that."""
    details = node.get_rt_info()
    if "weights_precision" in details:
        return _TYPES.get(details["weights_precision"].astype(str))
    if node.get_input_size() > 1 and _type(node.input_value(1).get_node()) == "Const":
        return node.get_input_element_type(1)
    return None


def _share_of_experts(node: Any, experts: int) -> float | None:
    """Return the share of the experts that a node computes for each token, or None if it does not show."""
    if _type(node).lower() in _PLAIN_PRODUCTS:
        return 1.0
    if _type(node) == "GatherMatmul":
        chosen = node.get_input_partial_shape(2)[1]
        if chosen.is_static:
            return float(chosen.get_length() / experts)
    return None


def _type(node: Any) -> str:
    return str(node.get_rt_info()["layerType"].astype(str))


def _original_names(node: Any) -> list[str]:
    listed = node.get_rt_info()["originalLayersNames"].astype(str).split(",")
    return [_SIDE_BY_SIDE.sub("", name) for name in (node.get_friendly_name(), *listed)]


def _user_names(node: Any) -> list[str]:
    names = []
    for output in node.outputs():
        names += [user.get_node().get_friendly_name() for user in output.get_target_inputs()]
    return sorted(names)
