"""What a plan makes of draft heads, and which of them it refuses. No model is loaded."""

import json
import shutil

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.features.fleet.packing import pack
from ovbench.features.llm_bench.flags import parse_flags
from ovbench.features.llm_bench.translate import to_plan
from ovbench.inputs.plan_file import read_plan
from ovbench.models.inspect import inspect_ir
from ovbench.models.resolve import locate
from ovbench.pipelines.text.rules import why_case_is_impossible, why_unloadable, why_workload_is_impossible
from ovbench.pipelines.text.sizing import memory_needs, paged_cache
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Prompt, Speculation, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.model import CacheLayout, ModelInfo, MtpHead
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from tests.builders import generation, stored, workload
from tests.stub_ir import stub_ir

MIB = 2**20
SIZES = {"model_type": "llama", "hidden_size": 64, "vocab_size": 49152, "num_hidden_layers": 12}


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(SIZES | changes), encoding="utf-8")
    return folder


def edit_graph(xml, old, new):
    xml.write_text(xml.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


def head_ir(folder, mark="eagle3_mode", **config):
    """An IR as optimum-cli makes of a head: with a mark in its graph, and without a tokenizer."""
    stub_ir(folder)
    for file in folder.glob("*tokenizer*"):
        file.unlink()
    edit_graph(folder / "openvino_model.xml", "</net>", f'<rt_info><{mark} value="True"/></rt_info></net>')
    return write_config(folder, **config)


def vision_ir(folder, *, has_head=True):
    """A vision-language model of three graphs, and an MTP head as a fourth. Each has 2 MiB."""
    stub_ir(folder)
    edit_graph(folder / "openvino_model.xml", "input_ids", "inputs_embeds")
    parts = ["language", "text_embeddings", "vision_embeddings"]
    if has_head:
        parts.append("mtp")
    for suffix in ("xml", "bin"):
        for part in parts:
            shutil.copyfile(folder / f"openvino_model.{suffix}", folder / f"openvino_{part}_model.{suffix}")
        (folder / f"openvino_model.{suffix}").unlink()
    return write_config(folder, model_type="qwen3_5")


@pytest.fixture
def run(run_scripted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **values: run_scripted(mode="fixed", rounds=1, repeats=1, **values)


def test_an_mtp_head_counts_in_size_and_memory_only_where_it_drafts(tmp_path):
    model = inspect_ir(vision_ir(tmp_path / "m"), "m")
    plain = Case(label="m", model=model)
    drafting = Case(label="m", model=model, speculation=Speculation(tokens=3, draft=model.as_draft()))
    demand = Demand(shapes=(Shape(input_tokens=128, new_tokens=8),))
    assert [case.size_mb for case in (plain, drafting)] == [6, 8]
    assert [memory_needs(case, demand)["CPU"].weights_bytes / MIB for case in (plain, drafting)] == [6, 8]


def test_mtp_is_each_models_own_head_and_is_skipped_where_there_is_none(run, tmp_path):
    vision_ir(tmp_path / "mtp")
    vision_ir(tmp_path / "bare", has_head=False)
    results = run(models=["mtp", "bare"], draft_model=["none", "mtp"])
    cases = [(row["label"], row["draft_model"], row["size_mb"]) for row in results.rows]
    assert cases == [("mtp", None, 6), ("mtp", "mtp", 8), ("bare", None, 6)]
    assert any("bare has no head for multi-token" in finding["message"] for finding in results.findings)


def test_a_folder_named_mtp_is_written_as_a_path(run, tmp_path):
    stub_ir(tmp_path / "mtp")
    with pytest.raises(InputError, match="has no head for multi-token") as refusal:
        run(draft_model=["none", "mtp"])
    assert "./mtp" in refusal.value.fix
    assert [row["size_mb"] for row in run(draft_model=["./mtp"]).rows] == [2]


def test_the_word_and_the_folder_stay_apart_in_plan_files_fleets_and_llm_bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vision_ir(tmp_path / "mtp")
    (tmp_path / "plan.toml").write_text('models = ["mtp"]\ndraft_model = ["mtp", "./mtp"]', encoding="utf-8")
    assert read_plan(tmp_path / "plan.toml").draft_model == ("mtp", str(tmp_path / "mtp"))

    plan = parse_plan({"models": [str(tmp_path / "mtp")], "draft_model": ["mtp", "./mtp"]})
    job = pack(plan, (), "runtime", Progress())
    assert job.plan.draft_model == ("mtp", "./mtp")
    assert set(job.models) == {(tmp_path / "mtp").as_posix(), "./mtp"}

    assert to_plan(parse_flags(["-m", "m", "--draft_model", "mtp"])).draft_model == ("./mtp",)


@pytest.mark.parametrize("mark", ["eagle3_mode", "dflash_mode"])
def test_a_head_needs_no_tokenizer_and_cannot_run_alone(run, tmp_path, mark):
    head_ir(tmp_path / "head", mark)
    assert [row["draft_model"] for row in run(draft_model=["head"]).rows] == ["head"]
    with pytest.raises(InputError, match="head of another model, and cannot run alone"):
        run(models=["head"], out="alone")


@pytest.mark.parametrize(
    ("model", "head", "message"),
    [
        ({}, {"hidden_size": 32}, "hidden states of 32 values, but those of m have 64"),
        ({}, {"target_hidden_size": 128}, "hidden states of 128 values"),
        ({}, {"vocab_size": 1000}, "vocabulary of 1,000 tokens, but m has 49,152"),
        ({"num_hidden_layers": 9}, {}, "at least 10 layers, and m has 9"),
        ({}, {"modal_type": "VLM"}, "is for a vision-language model, and m is a language model"),
        (None, {}, "is for a language model, and m is a vision-language model"),
        (None, {"target_model_type": "qwen3_vl"}, 'family "qwen3_vl", and m is of "qwen3_5"'),
    ],
)
def test_a_head_of_another_model_is_refused(run, tmp_path, model, head, message):
    if model is None:
        vision_ir(tmp_path / "m")
    else:
        write_config(stub_ir(tmp_path / "m"), **model)
    head_ir(tmp_path / "head", **head)
    with pytest.raises(InputError, match=message):
        run(models=["m"], draft_model=["head"])


def test_heads_that_genai_cannot_run_are_refused(tmp_path):
    unmarked = head_ir(tmp_path / "unmarked", mark="other", draft_vocab_size=100)
    with pytest.raises(InputError, match="lacks the mark"):
        locate(str(unmarked), may_be_head=True)
    too_new = head_ir(tmp_path / "too new", mark="dflash_mode")
    edit_graph(too_new / "openvino_model.xml", "input_ids", "token_type_ids")
    with pytest.raises(InputError, match="cannot feed"):
        locate(str(too_new), may_be_head=True)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"assistant_tokens": [3]}, "--assistant-tokens does nothing"),
        (
            {"assistant_tokens": [3], "draft_model": ["none"], "prompt_lookup": [False]},
            "--assistant-tokens does",
        ),
        ({"lookup_ngram": 2}, "--lookup-ngram does nothing"),
    ],
)
def test_an_idle_setting_is_refused_by_a_run_but_a_stored_plan_opens(run, values, message):
    parse_plan({"models": ["m"], **values})
    with pytest.raises(InputError, match=message):
        run(**values)


LAYOUT = CacheLayout(values_per_token=64)
TEXT = ModelInfo(source="m", name="m", vocab_size=1000, cache_layout=LAYOUT)
VISION = TEXT.model_copy(update={"kind": "vision"})
HYBRID = VISION.model_copy(
    update={
        "cache_layout": CacheLayout(values_per_token=64, state_bytes=4096),
        "mtp_head": MtpHead(weights="int8", size_bytes=1, cache_layout=LAYOUT),
    }
)
MTP = HYBRID.as_draft()
EAGLE = TEXT.model_copy(update={"head": "eagle3", "vocab_size": 100})
DFLASH = TEXT.model_copy(update={"head": "dflash"})
SAMPLED = {"sampling": {"temperature": 0.7}}
PENALISED = {"sampling": {"repetition_penalty": 1.2}}
WITH_SCHEMA = {"prompt": Prompt(id="p", turns=("Hello",), json_schema="{}")}


# A message of None means that GenAI 2026.4 runs it.
@pytest.mark.parametrize(
    ("model", "speculation", "asked", "message"),
    [
        (HYBRID, {"draft": MTP}, PENALISED | WITH_SCHEMA, None),
        (HYBRID, {"draft": MTP}, SAMPLED, "only in greedy"),
        (HYBRID, {"draft": MTP}, {"input_tokens": 1}, "at least two tokens"),
        (VISION, {"draft": EAGLE}, {}, None),
        (VISION, {"draft": EAGLE}, SAMPLED, "crashes"),
        (VISION, {"draft": TEXT}, {}, "drafts only with a head"),
        (TEXT, {"draft": VISION}, {}, "without vision"),
        (TEXT, {"draft": MTP}, {}, "without vision"),
        (TEXT, {"draft": EAGLE}, SAMPLED | {"batch": 2}, None),
        (TEXT, {"draft": EAGLE}, PENALISED, "repetition penalty"),
        (TEXT, {"draft": EAGLE}, WITH_SCHEMA, "JSON Schema"),
        (TEXT, {"draft": EAGLE, "confidence": 0.4}, {}, "fixed number"),
        (TEXT, {"draft": EAGLE, "tree_depth": 4}, {}, None),
        (TEXT, {"draft": EAGLE, "tree_depth": 5}, {}, "at least as many"),
        (TEXT, {"draft": EAGLE, "tree_depth": 2}, SAMPLED, "only in greedy"),
        (TEXT, {"draft": TEXT, "tree_depth": 2}, {}, "only an EAGLE-3 head"),
        (TEXT, {"draft": DFLASH}, PENALISED | {"input_tokens": 1}, None),
        (TEXT, {"draft": DFLASH}, {"batch": 2}, "one sequence at a time"),
    ],
)
def test_what_genai_takes(model, speculation, asked, message):
    case = Case(label="m", model=model, speculation=Speculation(tokens=4, **speculation))
    work = Workload(**{"prompt": Prompt(id="p", turns=("Hello",))} | asked)
    error = (
        why_case_is_impossible(case)
        or why_unloadable(case, None)
        or why_workload_is_impossible(case, work, work.input_tokens)
    )
    if message:
        assert message in error.cause
    else:
        assert error is None


@pytest.mark.parametrize(
    ("model", "speculation", "has_cache"),
    [
        (HYBRID, {"draft": MTP}, False),
        (HYBRID, {"lookup_ngram": 3}, False),
        (TEXT, {"draft": DFLASH}, False),
        (TEXT, {"draft": EAGLE}, True),
    ],
)
def test_a_prefix_cache_is_used_only_where_genai_has_one(model, speculation, has_cache):
    case = Case(label="m", model=model, speculation=Speculation(tokens=4, **speculation))
    conversation = Demand(shapes=(Shape(input_tokens=8, new_tokens=8),), keep_history=True)
    assert paged_cache(case, conversation, "CPU").prefix_caching == has_cache
    refusal = why_unloadable(case.model_copy(update={"prefix_cache": True}), None)
    assert (refusal is None) == has_cache


@pytest.mark.parametrize(
    ("model", "drafts", "asked", "notes"),
    [
        (HYBRID, [None], {}, 1),
        (HYBRID, [None, MTP], {}, 0),
        (HYBRID, [None], SAMPLED, 0),
        (VISION, [None], {}, 0),
    ],
)
def test_an_unused_mtp_head_is_noted(model, drafts, asked, notes):
    entries = []
    for draft in drafts:
        speculation = Speculation(tokens=4, draft=draft) if draft else None
        entries.append(
            (Case(label="m", model=model, speculation=speculation), workload(**asked), generation())
        )
    codes = [finding.code for finding in analyse(stored(entries)).findings]
    assert codes.count("unused-mtp-head") == notes
