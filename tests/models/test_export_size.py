"""A config tells the size of an export and of its cache."""

import pytest

from ovbench.models.export_size import export_size
from ovbench.models.layers import cache_layout, least_parameters
from ovbench.models.source import Source
from ovbench.schema.model import Recipe
from tests.sized_models import EXPERTS, SMOL_1_7B, SMOL_3B, SMOL_135M, SMOL_360M, UNTIED


def size_of(config, counted=None, kind="text", **recipe):
    source = Source("m", needs_export=True, config=config, files={}, counted_parameters=counted, kind=kind)
    return export_size(source, Recipe(**recipe)).size_bytes


@pytest.mark.parametrize(
    ("config", "recipe", "exported_bytes"),
    [
        (SMOL_135M, {"weights": "fp32"}, 538_060_421),
        (SMOL_135M, {"weights": "fp16"}, 269_030_335),
        (SMOL_135M, {"weights": "int8"}, 135_234_821),
        # Its width allows groups of only 64.
        (SMOL_360M, {"weights": "int4"}, 217_157_837),
        (SMOL_1_7B, {"weights": "int8"}, 1_713_742_133),
        (SMOL_1_7B, {"weights": "int4"}, 937_976_165),
        (SMOL_3B, {"weights": "int8"}, 3_079_084_301),
        (SMOL_3B, {"weights": "int4"}, 1_724_719_437),
        (UNTIED, {"weights": "int4"}, 356_874_853),
        (UNTIED, {"weights": "int4", "symmetric": True, "group_size": 32, "ratio": 0.8}, 385_667_669),
        (EXPERTS, {"weights": "int8"}, 313_758_581),
    ],
)
def test_the_size_is_that_of_real_exports(config, recipe, exported_bytes):
    assert size_of(config, **recipe) == pytest.approx(exported_bytes, rel=0.01)


def test_the_checkpoints_count_decides_where_the_config_tells_too_little():
    unknown_family = {"hidden_size": 1000, "vocab_size": 1000, "tie_word_embeddings": False}
    assert size_of(unknown_family, counted=10**7, weights="int8") == 10**7
    assert size_of(unknown_family, counted=10**7, weights="int4", group_size=-1) == 6 * 10**6


def test_a_tied_head_that_is_stored_twice_is_exported_once():
    once = least_parameters(SMOL_135M)
    twice = once + 49_152 * 576
    assert size_of(SMOL_135M, counted=twice) == once
    silent_on_tying = {key: value for key, value in SMOL_135M.items() if key != "tie_word_embeddings"}
    assert size_of(silent_on_tying, counted=twice) == twice


def test_a_vision_encoder_stays_int8_and_the_embedding_is_a_graph_of_its_own():
    config = {"text_config": SMOL_135M, "vision_config": {"hidden_size": 768}}
    counted = least_parameters(SMOL_135M) + 10**8
    added = size_of(config, counted, "vision", weights="int4") - size_of(SMOL_135M, weights="int4")
    assert added == 10**8 + 49_152 * 576


SIZES = {"hidden_size": 64, "num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("settings", "values_per_token"),
    [
        ({}, 8 * 2 * 32),
        ({"head_dim": 128}, 8 * 2 * 256),
        ({"num_key_value_heads": None}, 8 * 4 * 32),
        ({"multi_query": True}, 8 * 32),
        ({"layer_types": ["conv"] * 5 + ["sliding_attention"] * 2 + ["full_attention"]}, 3 * 2 * 32),
        ({"full_attention_interval": 4}, 2 * 2 * 32),
        ({"layer_types": ["sliding_attention", "full_attention"] * 4, "global_head_dim": 32}, 4 * 2 * 96),
        (
            {"per_layer_config": {"03": {"head_dim": 32}, "07": {"head_dim": 32}}, "num_kv_shared_layers": 2},
            7 * 2 * 32,
        ),
        ({"hybrid_override_pattern": "M-M*-M-M"}, 2 * 32),
        ({"kv_lora_rank": 8, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}, 8 * 4 * 36),
    ],
)
def test_only_layers_with_attention_have_a_cache(settings, values_per_token):
    assert cache_layout(SIZES | settings).values_per_token == values_per_token


@pytest.mark.parametrize(
    "settings",
    [{"mamba_d_state": 16}, {"num_attention_heads": "4"}, {"hidden_size": -1}, {"layer_types": [{}, None]}],
)
def test_a_cache_that_the_config_does_not_tell_is_not_guessed(settings):
    assert cache_layout(SIZES | settings) is None
    assert size_of(SIZES | settings, weights="int4") >= 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "least_share"),
    [
        ("llama", 0.99),
        ("qwen3", 0.99),
        ("gemma2", 0.99),
        ("gpt2", 0.99),
        ("falcon", 0.99),
        ("starcoder2", 0.99),
        ("mixtral", 0.99),
        ("qwen3_moe", 0.99),
        ("gpt_oss", 0.99),
        ("deepseek_v3", 0.99),
        ("qwen3_next", 0.99),
        ("qwen3_5_moe_text", 0.98),
        ("gemma4_text", 0.97),
        ("lfm2", 0.99),
        ("jamba", 0.99),
        ("falcon_h1", 0.98),
        ("nemotron_h", 0.98),
    ],
)
def test_the_weights_of_a_bare_config_are_never_overestimated(family, least_share):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert least_share * parameters < least_parameters(config.to_dict()) <= parameters
