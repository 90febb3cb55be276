"""Nodes that only other processors make, with the names and shapes that OpenVINO's source gives them."""

from types import SimpleNamespace

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from ovbench.features.profile.operators import OperatorNamer

WIDTH = 8


def product(inputs, name, rows):
    columns = inputs.get_output_partial_shape(0)[-1].get_length()
    return ops.matmul(inputs, np.ones((rows, columns), np.float32), False, True, name=name)


def namer():
    embeddings = ops.parameter([1, -1, WIDTH], np.float32)
    embeddings.output(0).get_tensor().set_names({"inputs_embeds"})
    gated = ops.multiply(product(embeddings, "gate", 24), product(embeddings, "up", 24))
    stream = ops.add(embeddings, product(gated, "down", WIDTH))
    return OperatorNamer(ov.Model([product(stream, "head", 100)], [embeddings]), has_short_head=True)


def port(width):
    return SimpleNamespace(get_partial_shape=lambda: ov.PartialShape([1, -1, width]), get_target_inputs=list)


def runtime_node(name, node_type, output_widths, originals):
    return SimpleNamespace(
        get_friendly_name=lambda: name,
        get_rt_info=lambda: {"layerType": ov.OVAny(node_type), "originalLayersNames": ov.OVAny(originals)},
        outputs=lambda: [port(width) for width in output_widths],
        get_input_size=lambda: 1,
        input=lambda _: port(WIDTH),
        get_input_element_type=lambda _: ov.Type.f16,
    )


@pytest.mark.parametrize(
    ("name", "node_type", "output_widths", "originals", "group", "rows"),
    [
        ("gate_fused_2FCs", "FullyConnected", [48], "", "mlp", 48),
        ("gate_fused_2FCs", "FullyConnected", [24], "", "mlp", 48),
        ("gate_with_bias_fused_3FCs", "FullyConnected", [40, 40, 40], "", "mlp", 40),
        ("down", "LLMMLP", [WIDTH], "gate,up,down", "mlp", 72),
        ("split", "QKVProjection", [8, 2, 2], "split", "projections", 12),
    ],
)
def test_joined_products_keep_their_group_and_all_their_weights(
    name, node_type, output_widths, originals, group, rows
):
    node = runtime_node(name, node_type, output_widths, originals)
    (operator,) = namer().operators(SimpleNamespace(get_ordered_ops=lambda: [node]))
    assert (operator.group, operator.weight.values) == (group, rows * WIDTH)
