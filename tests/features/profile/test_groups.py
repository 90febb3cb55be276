"""The groups of graphs that are written by hand, with names that give nothing away."""

import pytest

from ovbench.features.profile.groups import Graph, Node

START = """
input_ids Parameter
table Constant
lookup Gather table input_ids
w Constant
norm Multiply lookup w
"""
ATTENTION = """
position_ids Parameter
angle MatMul w position_ids
q MatMul norm w
k MatMul norm w
turned Multiply q angle
past ReadValue
keys Concat past k
kept Assign keys
mixed ScaledDotProductAttention turned keys
o MatMul mixed w
"""
MLP = """
up MatMul {0} w
swish Swish up
down MatMul swish w
"""
END = """
last_norm Multiply {0} w
head MatMul last_norm table
capped Tanh head
logits Result capped
"""


def groups_of(*parts):
    nodes = []
    for line in "".join(parts).split("\n"):
        if line:
            name, node_type, *inputs = line.split()
            nodes.append(Node(name, node_type, tuple(inputs)))
    return Graph(nodes, "head").groups()


def named(groups, group):
    return {name for name, own in groups.items() if own == group} - {"w", "table"}


def test_a_dense_layer():
    groups = groups_of(
        START, ATTENTION, "sum Add lookup o", MLP.format("sum"), "sum2 Add sum down", END.format("sum2")
    )
    assert named(groups, "embedding") == {"input_ids", "lookup"}
    assert named(groups, "projections") == {"q", "k", "o"}
    assert named(groups, "attention") == {"position_ids", "angle", "turned", "past", "keys", "kept", "mixed"}
    assert named(groups, "mlp") == {"up", "swish", "down"}
    assert named(groups, "output head") == {"head", "capped", "logits"}
    assert named(groups, "other") == {"norm", "sum", "sum2", "last_norm"}


def test_an_mlp_beside_attention_is_no_projection():
    groups = groups_of(
        START, ATTENTION, MLP.format("norm"), "both Add o down\nsum Add both lookup", END.format("sum")
    )
    assert named(groups, "projections") == {"q", "k", "o", "both"}
    assert named(groups, "mlp") == {"up", "swish", "down"}


def test_experts_have_their_router_and_a_shared_expert():
    experts = """
    router MatMul norm w
    best TopK router
    shared MatMul norm w
    weighted Multiply down best
    all Add weighted shared
    sum Add lookup all"""
    groups = groups_of(START, MLP.format("norm"), experts, END.format("sum"))
    assert named(groups, "experts") == {"router", "best", "up", "swish", "down", "shared", "weighted", "all"}
    assert not named(groups, "mlp")


@pytest.mark.parametrize("memory", ["state ReadValue", "conv_state_table.0 Parameter"])
def test_a_layer_with_a_state_counts_as_attention_with_its_gate(memory):
    name = memory.split()[0]
    mixer = f"""
    {memory}
    inner MatMul norm w
    gate MatMul norm w
    mixed Convolution inner {name}
    gated Multiply mixed gate
    outer MatMul gated w
    sum Add lookup outer"""
    groups = groups_of(START, mixer, END.format("sum"))
    assert named(groups, "projections") == {"inner", "gate", "outer"}
    assert named(groups, "attention") == {name, "mixed", "gated"}


def test_a_bias_goes_with_its_product():
    biased = ATTENTION.replace("turned Multiply q angle", "bias Add q w\nturned Multiply bias angle")
    groups = groups_of(START, biased, "sum Add lookup o", END.format("sum"))
    assert named(groups, "projections") == {"q", "bias", "k", "o"}


def test_the_length_of_the_cache_does_not_make_an_mlp_attention():
    mlp = """
    length ShapeOf past
    up MatMul sum w
    shaped Reshape up length
    down MatMul shaped w
    sum2 Add sum down"""
    groups = groups_of(START, ATTENTION, "sum Add lookup o", mlp, END.format("sum2"))
    assert {"up", "shaped", "down"} <= named(groups, "mlp")
