"""A checkpoint that lacks tensors of its model is refused wherever it is loaded."""

import copy
import functools
import json

import pytest

from ovbench.models import cache
from ovbench.models.checkpoint import load_whole
from ovbench.models.deliver import deliver
from ovbench.models.resolve import locate
from ovbench.schema.errors import InputError
from tests.commands import ovbench
from tests.models.common import Heard, edit_config, get, left_in

pytestmark = pytest.mark.slow
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 64, "num_key_value_heads": 2}
WHISPER = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1}
LLAVA = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": SMALL}
# The class that is loaded, its family and its settings.
MODELS = {
    "text": ("AutoModelForCausalLM", "llama", TEXT | {"tie_word_embeddings": False}),
    "vision": ("AutoModelForImageTextToText", "llava", LLAVA),
    "speech": ("AutoModelForSpeechSeq2Seq", "whisper", WHISPER),
    "embedding": ("AutoModel", "bert", SMALL),
    "reranking": ("AutoModelForSequenceClassification", "bert", SMALL | {"num_labels": 1}),
}


def saved(folder, kind, shard_size="1GB", **changes):
    """Write a tiny model, and return a function that loads it."""
    import transformers

    class_name, family, settings = MODELS[kind]
    auto_class = getattr(transformers, class_name)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings) | changes)
    auto_class.from_config(config).save_pretrained(folder, max_shard_size=shard_size)
    return functools.partial(load_whole, functools.partial(auto_class.from_pretrained, folder), "mine", kind)


def rename_tensors(folder, new_name):
    """A tensor is dropped where `new_name` gives None."""
    from safetensors.torch import load_file, save_file

    file = folder / "model.safetensors"
    renamed = {new_name(name): tensor.clone() for name, tensor in load_file(file).items()}
    renamed.pop(None, None)
    save_file(renamed, file, {"format": "pt"})


def drop_tensors(folder, part):
    rename_tensors(folder, lambda name: None if part in name else name)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "base_model.model."])
def test_a_wrappers_prefix_is_named(tmp_path, kind, prefix):
    load = saved(tmp_path, kind)
    load()
    rename_tensors(tmp_path, lambda name: prefix + name)
    with pytest.raises(InputError, match=f'random numbers. Its names start with "{prefix}'):
        load()


@pytest.mark.parametrize(
    ("kind", "dropped", "named"),
    [
        ("text", "lm_head", r"1 tensor of the model \(lm_head.weight\)"),
        (
            "text",
            "layers.1.",
            r"9 tensors of the model \(model.layers.1.input_layernorm.weight, .* and 6 more",
        ),
        ("vision", "multi_modal_projector", "multi_modal_projector.linear_1"),
        ("speech", "encoder.conv1", "encoder.conv1.bias"),
        ("embedding", "layer.0.output", "encoder.layer.0.output"),
        ("reranking", "classifier", "classifier.bias, classifier.weight"),
        # A reranker's score does pass through the pooler.
        ("reranking", "pooler", "bert.pooler.dense.bias"),
    ],
)
def test_missing_tensors_are_named(tmp_path, kind, dropped, named):
    load = saved(tmp_path, kind)
    drop_tensors(tmp_path, dropped)
    with pytest.raises(InputError, match=named):
        load()


def test_an_embedder_needs_no_pooler(tmp_path):
    load = saved(tmp_path, "embedding")
    drop_tensors(tmp_path, "pooler")
    assert type(load()).__name__ == "BertModel"


@pytest.mark.parametrize("stored_as", ["model.embed_tokens.weight", "lm_head.weight"])
def test_tied_weights_are_stored_once(tmp_path, stored_as):
    from safetensors.torch import load_file

    load = saved(tmp_path, "text", tie_word_embeddings=True)
    rename_tensors(tmp_path, lambda name: stored_as if "embed_tokens" in name else name)
    table = load_file(tmp_path / "model.safetensors")[stored_as].clone()
    model = load()
    assert model.lm_head.weight.equal(table)
    assert model.model.embed_tokens.weight.equal(table)

    drop_tensors(tmp_path, stored_as)
    with pytest.raises(InputError, match="embed_tokens"):
        load()


@pytest.mark.parametrize(
    ("kind", "saved_with", "stated", "named"),
    [
        ("text", {}, {"num_hidden_layers": 1}, "model.layers.1.input_layernorm"),
        ("text", {"mlp_bias": True}, {"mlp_bias": False}, "model.layers.0.mlp.down_proj.bias"),
        ("embedding", {}, {"num_hidden_layers": 1}, "encoder.layer.1.attention"),
    ],
)
def test_layers_and_biases_that_would_be_dropped_are_named(tmp_path, kind, saved_with, stated, named):
    load = saved(tmp_path, kind, **saved_with)
    edit_config(tmp_path, **stated)
    with pytest.raises(InputError, match=f"no place for .*{named}"):
        load()


def test_a_spare_head_and_layers_that_guess_tokens_may_be_dropped(tmp_path):
    import transformers

    saved(tmp_path / "ranker", "reranking")
    load_bare = functools.partial(transformers.AutoModel.from_pretrained, tmp_path / "ranker")
    assert type(load_whole(load_bare, "mine", "embedding")).__name__ == "BertModel"
    load = saved(tmp_path / "guesser", "text")
    edit_config(tmp_path / "guesser", num_hidden_layers=1, num_nextn_predict_layers=1)
    assert len(load().model.layers) == 1


def test_wrong_shapes_are_named(tmp_path):
    load = saved(tmp_path, "text")
    edit_config(tmp_path, vocab_size=70)
    with pytest.raises(InputError, match=r"differs for 2 tensors \(lm_head.weight, model.embed_tokens"):
        load()


def test_a_missing_shard_is_named_and_so_are_its_tensors_if_the_index_omits_it(tmp_path):
    load = saved(tmp_path, "text", shard_size="8KB")
    index = tmp_path / "model.safetensors.index.json"
    shards = json.loads(index.read_bytes())["weight_map"]
    lost = shards["model.norm.weight"]
    (tmp_path / lost).unlink()
    with pytest.raises(InputError, match=f"mine is incomplete: {lost} is missing"):
        load()

    kept = {name: shard for name, shard in shards.items() if shard != lost}
    index.write_text(json.dumps({"metadata": {}, "weight_map": kept}), encoding="utf-8")
    with pytest.raises(InputError, match=f"lack {len(shards) - len(kept)} tensor"):
        load()


def test_it_is_neither_exported_nor_a_reference(own_cache, hf_copy, tiny_ir, tmp_path):
    rename_tensors(hf_copy, lambda name: f"_orig_mod.{name}")
    with pytest.raises(InputError, match=r'names start with "_orig_mod\."'):
        get(hf_copy)
    assert left_in(own_cache) == []

    done = ovbench("quality", tiny_ir, "--reference", hf_copy, "--limit", 1, "--out", tmp_path / "out")
    assert done.returncode == 2, done.stderr
    assert "_orig_mod." in done.stderr


@pytest.mark.parametrize("has_exporter", [True, False])
def test_an_export_by_an_older_procedure_is_not_reused(
    scripted, hf_copy, tmp_path, monkeypatch, has_exporter
):
    source = locate(str(hf_copy))
    with monkeypatch.context() as earlier:
        earlier.setattr(cache, "_EXPORT_PROCEDURE_VERSION", 2)
        deliver(source, None, tmp_path / "out", Heard())
    with pytest.raises(InputError, match="by an older ovbench"):
        deliver(source, None, tmp_path / "out", Heard())

    if has_exporter:
        assert get(hf_copy)[1].exported
    else:
        monkeypatch.setattr(cache, "installed_exporter", lambda: None)
        with pytest.raises(InputError, match="the exporter is not installed"):
            get(hf_copy)
