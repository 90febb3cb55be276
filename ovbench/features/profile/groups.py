"""Find the group of each node of a language model's IR, from how the nodes are connected.

Names differ by family and exporter, but the structure does not. The "stream" runs from the embedding to the
output head, and each block adds a "branch" to it. A branch begins with a matrix product, so the stream is all
that the tokens reach without passing through one. A branch that remembers earlier tokens is attention, also
where it is a convolution or a recurrence. One that picks the best of several scores holds experts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ovbench.schema.operators import Group

_TOKEN_INPUTS = ("input_ids", "inputs_embeds")
_VARYING_SOURCES = ("Parameter", "ReadValue")
# The inputs of PagedAttention and its kin that hold what a layer remembers.
KV_CACHES = ("key_cache.", "value_cache.")
STATE_TABLE = "_state_table."


@dataclass(frozen=True)
class Node:
    name: str
    type: str
    inputs: tuple[str, ...]


class Graph:
    def __init__(self, nodes: Iterable[Node], head: str) -> None:
        """`nodes` come in an order in which each follows its inputs. `head` names the output head."""
        self._nodes = {node.name: node for node in nodes}
        self._head = head
        self._users: dict[str, list[str]] = defaultdict(list)
        for node in self._nodes.values():
            for name in node.inputs:
                self._users[name].append(node.name)

        sources = [node for node in self._nodes.values() if node.type in _VARYING_SOURCES]
        self._varying = self._after([node.name for node in sources], lambda _: True)
        self._token_inputs = [node.name for node in sources if node.name in _TOKEN_INPUTS]
        # The shape of the activations says nothing of their values.
        self._from_tokens = self._after(self._token_inputs, lambda name: self._type(name) != "ShapeOf")
        self.products = {name for name in self._from_tokens if self._has_a_constant(name, "MatMul")}
        """The matrix products of activations with weights."""
        self.biases = {name: product for product in self.products for name in self._biases_of(product)}
        """The product of each node that adds a bias. A device fuses the two under the name of the bias."""
        self._stream = self._after(self._token_inputs, self._continues_the_stream)

    def groups(self) -> dict[str, Group]:
        """Return the group of every node by its name. Normalization is known only once it is fused."""
        groups: dict[str, Group] = dict.fromkeys(self._stream, "other")
        groups |= dict.fromkeys(self._embedding(), "embedding")
        groups |= dict.fromkeys(self._after([self._head], lambda _: True), "output head")
        for name in self._branches_of(self._remembering_nodes()):
            groups.setdefault(name, "projections" if name in self.products else "attention")
        routers = [name for name in self._from_tokens if self._type(name) == "TopK"]
        for name in self._branches_of(routers):
            groups.setdefault(name, "experts")
        for name in self.products:
            groups.setdefault(name, "mlp")
        for bias, product in self.biases.items():
            groups[bias] = groups[product]
        self._follow_inputs(groups)
        self._follow_users(groups)
        return groups

    def weight_port(self, product: str) -> int:
        """Return the index of the input by which a product gets its weights."""
        first_input, _ = self._nodes[product].inputs
        return 1 if first_input in self._varying else 0

    def _type(self, name: str) -> str:
        return self._nodes[name].type

    def _biases_of(self, product: str) -> list[str]:
        return [name for name in self._users[product] if self._has_a_constant(name, "Add")]

    def _has_a_constant(self, name: str, node_type: str) -> bool:
        node = self._nodes[name]
        return node.type == node_type and not self._varying.issuperset(node.inputs)

    def _continues_the_stream(self, name: str) -> bool:
        # A Tile gives each expert its copy of the stream.
        return name in self._from_tokens and name not in self.products and self._type(name) != "Tile"

    def _is_in_a_branch(self, name: str) -> bool:
        return name in self._from_tokens and name not in self._stream

    def _embedding(self) -> set[str]:
        """Find the look-ups of token ids in a table, with what leads to them."""
        lookups = []
        for name in self._stream:
            node = self._nodes[name]
            if node.type == "Gather" and node.inputs[0] not in self._varying:
                lookups.append(name)
        return self._before(lookups, lambda name: name in self._stream)

    def _remembering_nodes(self) -> list[str]:
        """Find the nodes at which a branch meets what it kept of earlier tokens."""
        memories = []
        for node in self._nodes.values():
            has_cache_name = node.name.startswith(KV_CACHES) or STATE_TABLE in node.name
            is_cache = node.type == "Parameter" and has_cache_name
            if is_cache or node.type == "ReadValue":
                memories.append(node.name)

        def holds_only_memory(name: str) -> bool:
            return name not in self._from_tokens and self._type(name) != "ShapeOf"

        meetings: list[str] = []
        for name in self._after(memories, holds_only_memory):
            meetings += filter(self._is_in_a_branch, self._users[name])
        return meetings

    def _branches_of(self, centres: Iterable[str]) -> set[str]:
        """Find all that leads from the stream to these nodes, and on to the next products.

        It ends at those, since some families add attention's result to the MLP's before the stream.
        """

        def is_inner(name: str) -> bool:
            return self._is_in_a_branch(name) and name not in self.products

        inner = self._after(centres, is_inner)
        branches = self._before(inner, self._is_in_a_branch)
        for name in inner:
            branches.update(self.products.intersection(self._users[name]))
        return branches

    def _follow_inputs(self, groups: dict[str, Group]) -> None:
        """Give the other nodes of a branch, such as an activation or a bias, the group that feeds them."""
        for name, node in self._nodes.items():
            if name not in groups and name in self._from_tokens:
                feeding = next(source for source in node.inputs if source in self._from_tokens)
                groups[name] = groups[feeding]

    def _follow_users(self, groups: dict[str, Group]) -> None:
        """Give what is made without the tokens, such as weights, masks and rotations, its user's group."""
        for name in reversed(self._nodes):
            if name not in groups:
                users = self._users[name]
                groups[name] = groups[users[0]] if users else "other"

    def _after(self, starts: Iterable[str], may_enter: Callable[[str], bool]) -> set[str]:
        return _reached(starts, lambda name: self._users[name], may_enter)

    def _before(self, starts: Iterable[str], may_enter: Callable[[str], bool]) -> set[str]:
        return _reached(starts, lambda name: self._nodes[name].inputs, may_enter)


def _reached(
    starts: Iterable[str], neighbours: Callable[[str], Iterable[str]], may_enter: Callable[[str], bool]
) -> set[str]:
    """Return the starts, and every node that a walk from them gets to."""
    reached = set(starts)
    waiting = list(reached)
    while waiting:
        for name in neighbours(waiting.pop()):
            if name not in reached and may_enter(name):
                reached.add(name)
                waiting.append(name)
    return reached
