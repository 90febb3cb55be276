"""The estimate from a config against peaks that were measured with OpenVINO 2026.4 on a CPU with AVX2."""

import pytest

from ovbench.models.estimate import estimated_model
from ovbench.models.source import Source
from ovbench.pipelines.genai.memory import kv_bytes_per_token
from ovbench.pipelines.text.rules import why_memory_is_short
from ovbench.pipelines.text.sizing import memory_needs
from ovbench.schema.backend import Demand, MemoryNeed, Shape
from ovbench.schema.case import Case
from ovbench.schema.machine import Device
from ovbench.schema.model import ModelInfo, Recipe
from ovbench.schema.scheduler import Scheduler
from tests.sized_models import EXPERTS, SMOL_1_7B, SMOL_3B, SMOL_135M, SMOL_360M, UNTIED

MIB = 2**20
SDPA = {"ATTENTION_BACKEND": "SDPA"}


def case_of(config, weights="int8", **settings):
    source = Source("m", needs_export=True, config=config, files={})
    model = estimated_model(source, ModelInfo(source="m", name="m", recipe=Recipe(weights=weights)))
    return Case(label="m", model=model, **settings)


def demand_for(input_tokens, batch=1, beams=1, **fields):
    return Demand(shapes=[Shape(batch=batch, input_tokens=input_tokens, new_tokens=4, beams=beams)], **fields)


@pytest.mark.parametrize(
    ("config", "weights", "input_tokens", "batch", "properties", "peak_mb"),
    [
        (SMOL_360M, "int8", 128, 1, {}, 901),
        (SMOL_360M, "int4", 128, 1, {}, 669),
        (SMOL_1_7B, "int8", 128, 1, {}, 3516),
        (SMOL_1_7B, "int4", 128, 1, {}, 2128),
        (SMOL_3B, "int8", 128, 1, {}, 6166),
        (SMOL_3B, "int4", 128, 1, {}, 3745),
        (SMOL_135M, "fp32", 128, 1, {}, 1215),
        (SMOL_135M, "fp16", 128, 1, {}, 704),
        # A short prompt has the small matrices repacked a second time, but few of those in fp32.
        (SMOL_360M, "int4", 40, 1, {}, 812),
        (SMOL_360M, "int4", 96, 8, {"KV_CACHE_PRECISION": "f16"}, 906),
        (SMOL_135M, "int8", 40, 1, {}, 556),
        (SMOL_135M, "fp16", 40, 1, {}, 903),
        (SMOL_135M, "fp32", 40, 1, {}, 1312),
        (SMOL_135M, "int8", 4096, 1, {}, 661),
        (SMOL_135M, "int8", 4096, 1, SDPA, 849),
        (SMOL_135M, "int8", 256, 4, {}, 507),
        (SMOL_135M, "int8", 1024, 1, {"KV_CACHE_PRECISION": "f32"}, 535),
        (UNTIED, "int4", 128, 1, {}, 640),
        (UNTIED, "int4", 2048, 1, {}, 1110),
        (UNTIED, "int4", 2048, 1, SDPA, 1191),
        (EXPERTS, "int8", 128, 1, {}, 682),
        (EXPERTS, "int8", 2048, 1, {}, 898),
    ],
)
def test_the_peak_is_within_a_tenth(config, weights, input_tokens, batch, properties, peak_mb):
    case = case_of(config, weights, properties=properties)
    need = memory_needs(case, demand_for(input_tokens, batch))["CPU"]
    assert need.total_bytes / MIB == pytest.approx(peak_mb, rel=0.1)


@pytest.mark.parametrize(
    ("precision", "head_size", "key_block_bytes", "value_block_bytes"),
    [
        # The shapes of a compiled model's key_cache and value_cache, for one head.
        ("u8", 64, 40 * 64, 32 * 72),
        ("u8", 16, 40 * 16, 32 * 24),
        ("u4", 64, 48 * 64 / 2, 32 * 80 / 2),
        ("f16", 16, 32 * 16 * 2, 32 * 16 * 2),
    ],
)
def test_a_block_has_the_runtimes_size(precision, head_size, key_block_bytes, value_block_bytes):
    case = case_of(SMOL_135M | {"head_dim": head_size}, properties={"KV_CACHE_PRECISION": precision})
    heads = 30 * 3
    assert 32 * kv_bytes_per_token(case, case.model, "CPU") == heads * (key_block_bytes + value_block_bytes)


def test_the_mapped_file_need_not_fit_but_all_the_rest_must():
    """This worker held 2,127 MiB beside the file's pages, and went on generating when those were dropped."""
    case = case_of(SMOL_3B, "int4")

    def refusal(available_mb):
        return why_memory_is_short(case, demand_for(128), [Device(name="CPU")], available_mb * MIB, "")

    assert refusal(2200) is None
    assert "and the runtime 238 MiB, but CPU has 2.0 GiB" in refusal(2050).cause


def test_only_the_tokens_of_one_step_have_activations():
    def tokens(demand, **settings):
        need = memory_needs(case_of(SMOL_135M, **settings), demand)["CPU"]
        return need.activation_bytes / (4 * (14 * 576 + 1536))

    assert tokens(demand_for(1000, batch=8)) == 8000
    assert tokens(demand_for(1000, batch=8, beams=4)) == 2000
    assert tokens(demand_for(1000, batch=8), scheduler_config=Scheduler(max_num_batched_tokens=512)) == 512
    assert tokens(demand_for(1000, batch=8, is_load_test=True)) == 256
    assert tokens(demand_for(1000, batch=8, is_load_test=True), properties={"max_batched_tokens": 64}) == 64


@pytest.mark.parametrize("device", ["GPU", "NPU"])
def test_another_device_gets_only_what_it_is_sure_to_hold(device):
    case = case_of(SMOL_135M, device=device)
    # Ten blocks of 16 tokens, at 9 bits a value.
    expected = MemoryNeed(weights_bytes=case.model.size_bytes, cache_bytes=160 * 11_520 * 9 / 8)
    assert memory_needs(case, demand_for(128)) == {device: expected}


@pytest.mark.parametrize(("weights", "size_mb", "peak_mb"), [("q8_0", 138, 532), ("f16", 258, 1376)])
def test_all_of_a_gguf_model_has_to_fit(weights, size_mb, peak_mb):
    stored = {"format": "gguf", "weights": weights, "size_bytes": size_mb * MIB, "footprint": None}
    model = case_of(SMOL_135M).model.model_copy(update=stored)
    need = memory_needs(Case(label="m", model=model), demand_for(128))["CPU"]
    assert need.least_bytes == need.total_bytes == pytest.approx(peak_mb * MIB, rel=0.15)
