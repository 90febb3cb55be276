"""Which layers stand for a model, and what a cut config holds."""

import pytest

from ovbench.features.estimate.layers import cut_config, layer_kinds
from ovbench.features.estimate.probes import Depths, choose_depths, probe_sources, with_folder
from ovbench.models import cache
from ovbench.models.export import _lookup_names
from ovbench.models.resolve import locate
from ovbench.schema.model import Recipe
from ovbench.schema.progress import Progress
from tests.features.estimate.configs import LLAMA_8B, config_folder, source_of

CACHE_BYTES = 32 * 2**20
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"


def depths_of(cache_bytes=CACHE_BYTES, **changes):
    return choose_depths(source_of(LLAMA_8B | changes), cache_bytes)


def test_a_large_model_is_timed_on_a_few_layers():
    assert depths_of() == Depths(1, 4, 32)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ({"layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 8}, (4, 8)),
        ({"full_attention_interval": 4}, (4, 8)),
        ({"no_rope_layers": [1, 1, 1, 0] * 8}, (4, 8)),
        ({"full_attn_idxs": list(range(3, 32, 4))}, (4, 8)),
        ({"attn_layer_period": 4, "attn_layer_offset": 3}, (4, 8)),
        ({"per_layer_config": {str(index): {"head_dim": 256} for index in range(3, 32, 4)}}, (4, 8)),
        ({"model_type": "gemma2"}, (2, 4)),
        # 32 layers are no whole number of these periods.
        ({"sliding_window_pattern": 6}, (6, 12)),
        ({"first_k_dense_replace": 3}, (4, 7)),
        ({"mlp_only_layers": [0, 1]}, (3, 6)),
        ({"mlp_only_layers": []}, (1, 4)),
        ({"max_window_layers": 28, "use_sliding_window": False}, (1, 4)),
    ],
    ids=str,
)
def test_the_probes_have_whole_periods_and_the_dense_first_layers(pattern, expected):
    depths = depths_of(**pattern)
    assert (depths.shallow, depths.deep) == expected


def test_the_added_layers_of_an_irregular_hybrid_have_its_mix():
    layer_types = [FULL if index in (2, 5, 8, 13, 18, 21, 24, 29) else "conv" for index in range(32)]
    depths = depths_of(layer_types=layer_types)
    added = layer_types[depths.shallow : depths.deep]
    assert FULL in layer_types[: depths.shallow]
    assert 1 + depths.stretch * added.count(FULL) == pytest.approx(8, abs=0.05 * 32)


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 4},
        {"num_hidden_layers": None},
        {"num_hidden_layers": 10**12},
        {"num_kv_shared_layers": 10},
        {"layer_types": [FULL] * 28 + [SLIDING] * 4},
        {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152},
    ],
    ids=["shallow", "no depth", "absurd depth", "shared cache", "other layers at the end", "small"],
)
def test_a_model_that_no_few_layers_stand_for_is_timed_whole(changes):
    assert depths_of(**changes) is None


def test_the_shallow_probe_outgrows_the_processors_cache():
    assert depths_of(cache_bytes=256 * 2**20).shallow == 3


def test_a_cut_shortens_what_describes_layers_and_nothing_else():
    config = {
        "num_hidden_layers": 4,
        "layer_types": [LINEAR, FULL, LINEAR, FULL],
        "no_rope_layers": [1, 0, 1, 0],
        "mlp_only_layers": [0, 3],
        "moe_layers": [0, 1, 2, 3],
        "hybrid_override_pattern": "M*M*",
        "per_layer_config": {"01": {"head_dim": 8}, "03": {"head_dim": 8}},
        "eos_token_id": [1, 2, 3, 4],
        "num_key_value_heads": 4,
        "hidden_act": "silu",
    }
    assert cut_config(config, 2) == config | {
        "num_hidden_layers": 2,
        "layer_types": [LINEAR, FULL],
        "no_rope_layers": [1, 0],
        "mlp_only_layers": [0],
        "moe_layers": [0, 1],
        "hybrid_override_pattern": "M*",
        "per_layer_config": {"01": {"head_dim": 8}},
    }


def test_each_letter_of_a_pattern_is_a_kind_of_layer():
    mamba, mlp, mamba_again, attention = layer_kinds(
        {"num_hidden_layers": 4, "hybrid_override_pattern": "M-M*"}
    )
    assert mamba == mamba_again
    assert len({mamba, mlp, attention}) == 3


def test_only_the_language_model_of_a_vision_model_is_cut():
    config = {"text_config": {"num_hidden_layers": 12}, "vision_config": {"num_hidden_layers": 12}}
    assert len(layer_kinds(config)) == 12
    assert cut_config(config, 2) == config | {"text_config": {"num_hidden_layers": 2}}


def test_a_probe_is_exported_as_its_model_is_and_found_again(tmp_path):
    folder = config_folder(tmp_path / "Llama-3.1-8B")
    (folder / "pytorch_model.bin").write_text("the user's weights", encoding="utf-8")
    model = locate(str(folder), random_weights=True)
    shallow, deep = probe_sources(model, Depths(1, 4, 32))
    first = with_folder(shallow, tmp_path / "first", Progress())
    again = with_folder(shallow, tmp_path / "again", Progress())
    deeper = with_folder(deep, tmp_path / "deeper", Progress())

    assert sorted(first.files) == ["config.json", "tokenizer.json"]
    assert first.name == "Llama-3.1-8B cut to 1 layer"
    # optimum-intel's advice on which layers to protect is looked up by these.
    assert _lookup_names(first) == ("Llama-3.1-8B",)
    requests = [cache.request_id(probe, Recipe(random_weights=True)) for probe in (first, again, deeper)]
    assert requests[0] == requests[1] != requests[2]
