"""An embedder's own files, a reranker's documents, and the memory of a call. None needs a model."""

import pytest

from ovbench.models.embedder import EmbedderSettings, read_embedder_settings, usual_pooling
from ovbench.models.resolve import locate_for
from ovbench.pipelines.retrieval.run import PIPELINE
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device
from ovbench.schema.model import ModelInfo
from ovbench.schema.plan import Plan
from tests.tiny_retrievers import modules, write_json_files

POOLING, TRANSFORMER, PROMPTS = (
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
USUAL = {
    "modules.json": modules("Transformer", "Pooling", "Normalize"),
    POOLING: {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
}
WITH_PROMPT = {PROMPTS: {"prompts": {"query": "Q: ", "passage": "P: "}, "default_prompt_name": "passage"}}
UNNORMALIZED = {"modules.json": modules("Transformer", "Pooling")}
MINILM = {"model_type": "bert", "hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}


def checkpoint(folder, config, files=()):
    write_json_files(
        folder, {"config.json": config, "model.safetensors": "", "tokenizer.json": {}, **dict(files)}
    )
    return str(folder)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (WITH_PROMPT, {"prompt": "P: "}),
        ({PROMPTS: {"prompts": {"query": "Q: "}, "default_prompt_name": None}}, {}),
        ({PROMPTS: {"default_prompt_name": "document", "truncate_dim": 128}}, {"dimensions": 128}),
        (
            {TRANSFORMER: {"max_seq_length": 75, "do_lower_case": True}},
            {"max_tokens": 75, "lower_case": True},
        ),
        ({"sentence_roberta_config.json": {"max_seq_length": 128}}, {"max_tokens": 128}),
        ({TRANSFORMER: {"max_seq_length": 75, "tokenizer_args": {"model_max_length": 9}}}, {"max_tokens": 9}),
        ({POOLING: {"pooling_mode": "cls", "pooling_mode_max_tokens": True}}, {"pooling": "cls"}),
        ({POOLING: {"pooling_mode": ["lasttoken"]}}, {"pooling": "last_token"}),
        ({POOLING: {"pooling_mode_cls_token": False}}, {}),
        ({POOLING: {"pooling_mode_mean_sqrt_len_tokens": True}}, {}),
        ({POOLING: {"pooling_mode": "mean", "include_prompt": False}}, {}),
        (
            WITH_PROMPT | {POOLING: {"pooling_mode": "lasttoken", "include_prompt": False}},
            {"pooling": "last_token", "prompt": "P: "},
        ),
        (UNNORMALIZED, {"normalizes": False}),
        ({"modules.json": modules("Transformer", "Pooling", "Dropout", "Normalize")}, {}),
    ],
)
def test_what_an_embedders_files_ask_for(tmp_path, files, expected):
    write_json_files(tmp_path, USUAL | files)
    usual = {"pooling": "mean", "cuts_long_texts": True}
    assert read_embedder_settings(tmp_path, "model") == EmbedderSettings(**usual | expected)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": modules("Transformer", "Pooling", "Dense")}, "has a Dense step"),
        ({"modules.json": [{"type": "custom_st.Transformer"}]}, "runs code of its own"),
        ({POOLING: {"pooling_mode": "weightedmean"}}, "pools by weightedmean"),
        ({POOLING: {"pooling_mode": ["cls", "mean"]}}, "pools by cls and mean"),
        (UNNORMALIZED | {POOLING: {"pooling_mode": "mean_sqrt_len_tokens"}}, "pools by mean_sqrt"),
        (WITH_PROMPT | {POOLING: {"include_prompt": False}}, "leaves its prompt out"),
        ({TRANSFORMER: {"modality_config": {"text": {}, "message": {}}}}, "chat template"),
        ({TRANSFORMER: {"transformer_task": "fill-mask"}}, "head for fill-mask"),
        ({TRANSFORMER: {"tokenizer_args": {"add_eos_token": True}}}, 'passes "add_eos_token"'),
        ({TRANSFORMER: {"max_seq_length": "long"}}, "sentence_bert_config.json of .* is damaged"),
        ({PROMPTS: {"default_prompt_name": "lost"}}, 'has no prompt "lost"'),
    ],
)
def test_what_the_runtime_cannot_do_is_refused_before_the_export(tmp_path, files, cause):
    model = checkpoint(tmp_path, MINILM, USUAL | files)
    with pytest.raises(InputError, match=cause):
        locate_for(Plan(models=(model,)), model, any_kind=True)


def test_a_model_that_names_no_pooling_gets_that_of_sentence_transformers():
    decoder = {"architectures": ["Qwen3ForCausalLM"]}
    configs = (MINILM, decoder, decoder | {"is_causal": False})
    assert [usual_pooling(config) for config in configs] == ["mean", "last_token", "mean"]


@pytest.mark.parametrize(
    ("family", "documents", "kind"),
    [("Qwen3", "documents.txt", "reranking"), ("Qwen3", None, "text"), ("Llama", "documents.txt", "text")],
)
def test_documents_make_only_a_qwen3_language_model_a_reranker(tmp_path, family, documents, kind):
    model = checkpoint(tmp_path, {"model_type": family.lower(), "architectures": [f"{family}ForCausalLM"]})
    assert locate_for(Plan(models=(model,), documents=documents), model, any_kind=True).kind == kind


@pytest.fixture
def read_pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.csv").write_text("key,body\n1,In a table.\n", encoding="utf-8")
    (tmp_path / "lines.txt").write_text("On a line.\n", encoding="utf-8")

    def read(**settings):
        plan = Plan(models=("model",), **settings)
        (workload,) = PIPELINE.workloads(plan, {"reranking"})
        return (*workload.prompt.turns, *workload.documents)

    return read


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"prompt": ("Typed.",), "documents": "table.csv"}, ("Typed.", "In a table.")),
        ({"prompts": ("lines.txt",), "documents": "table.csv"}, ("On a line.", "In a table.")),
        ({"prompts": ("table.csv",), "documents": "lines.txt"}, ("In a table.", "On a line.")),
        ({"prompts": ("table.csv",), "documents": "table.csv"}, ("In a table.", "In a table.")),
    ],
)
def test_prompt_field_is_for_whichever_file_has_it(read_pairs, files, expected):
    assert read_pairs(**files, prompt_field="body") == expected


def test_a_field_that_no_file_has_is_refused(read_pairs):
    with pytest.raises(InputError, match="body"):
        read_pairs(prompts=("lines.txt",), documents="lines.txt", prompt_field="body")


def why_short(folder, config, documents, tokens, gigabytes, capabilities=()):
    model = checkpoint(folder, config)
    source = locate_for(Plan(models=(model,), documents="file"), model, any_kind=True)
    info = ModelInfo(source="", name="", kind=source.kind, size_bytes=10**8, activations=source.activations())
    demand = Demand(shapes=(Shape(batch=documents, input_tokens=tokens, new_tokens=0),))
    devices = [Device(name="CPU", capabilities=capabilities)]
    return PIPELINE.why_memory_is_short(Case(label="", model=info), demand, devices, gigabytes * 10**9, "")


def test_documents_are_refused_only_where_they_do_not_fit(tmp_path):
    """ms-marco-MiniLM-L6-v2 was measured at 26 kB a token at f32, and at 15 kB at bf16."""
    config = MINILM | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}
    assert why_short(tmp_path, config, 1000, 32, gigabytes=2) is None
    assert why_short(tmp_path, config, 1000, 512, gigabytes=10, capabilities=("BF16",)) is None
    refusal = why_short(tmp_path, config, 1000, 512, gigabytes=10)
    assert "1,000 documents of up to 512 tokens takes about 14." in refusal.cause
    advised = int(refusal.fix.split()[1])
    assert advised > 400
    assert why_short(tmp_path, config, advised, 512, gigabytes=10) is None
    assert "the weights take 95 MiB" in why_short(tmp_path, config, 1, 1, gigabytes=0).cause


def test_the_logits_of_a_language_model_that_ranks_are_counted(tmp_path):
    qwen = {"model_type": "qwen3", "hidden_size": 1024, "vocab_size": 151_669, "id2label": {"0": "score"}}
    assert why_short(tmp_path, qwen | {"architectures": ["Qwen3ForCausalLM"]}, 100, 200, gigabytes=10)
    classifier = qwen | {"architectures": ["Qwen3ForSequenceClassification"]}
    assert why_short(tmp_path, classifier, 100, 200, gigabytes=10) is None
