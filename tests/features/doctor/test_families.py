"""The rules that need no weights, on converted tokenizers of many turn formats, through a real worker."""

import functools
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from ovbench.features.doctor import repairs as edits
from ovbench.features.doctor.answers import Answer
from ovbench.features.doctor.model import InspectedModel, Reference, inspect_model
from ovbench.features.doctor.rules import double_bos_risk_findings, stale_file_findings
from ovbench.pipelines.text.checks.quick import quick_findings
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.pipelines.text.checks.templates import (
    TemplateResults,
    overridden_file_findings,
    replacement,
    template_findings,
)
from ovbench.pipelines.text.checks.tokens import tokenizer_findings, with_one_bos
from ovbench.pipelines.text.thought import divide_tokens
from ovbench.schema.case import Case, Formatting, Prompt, Workload
from ovbench.schema.finding import Finding
from ovbench.schema.model import LocalModel, ModelInfo, Recipe
from ovbench.schema.trial import Output
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker
from tests.features.doctor import damage
from tests.features.doctor.families import BOS, FAMILIES, build, turns

Copy = Callable[[str], Path]


@pytest.fixture(scope="module")
def worker() -> Iterator[Worker]:
    with Worker() as running:
        yield running


@pytest.fixture(scope="module")
def built(tmp_path_factory: pytest.TempPathFactory) -> Copy:
    return functools.cache(lambda name: build(FAMILIES[name], tmp_path_factory.mktemp(name)))


@pytest.fixture
def copy(built: Copy, tmp_path: Path) -> Copy:
    return lambda name: damage.copy_of(built(name), tmp_path / "my model")


def local(folder: Path) -> LocalModel:
    return LocalModel(folder, ModelInfo(source=str(folder), name=folder.name))


def quick(worker: Worker, folder: Path, **overrides: Any) -> list[Finding]:
    model = local(folder)
    worker.call(calls.open_model, Case(label="", model=model.info), str(folder))
    workloads = [Workload(prompt=Prompt(id=text, turns=(text,)), **overrides) for text in ("one", "two")]
    return quick_findings(worker, model, workloads)


def codes(findings: list[Finding]) -> list[str]:
    return [f"{finding.severity} {finding.code}" for finding in findings]


def inspected_model(worker: Worker, folder: Path, reference: Path | None = None) -> InspectedModel:
    commands = Commands(str(folder), folder.name, folder)
    return inspect_model(
        worker, local(folder), Reference.read(reference) if reference else Reference(), commands
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_healthy_family_has_no_fault(worker: Worker, built: Copy, name: str) -> None:
    assert quick(worker, built(name)) == []
    inspected = inspected_model(worker, built(name))
    assert inspected.source_tokenizer
    assert inspected.facts.differences == ()
    assert inspected.engine_fault is None


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.turn_end])
def test_an_end_of_turn_that_does_not_stop(worker: Worker, copy: Copy, name: str) -> None:
    folder, family = copy(name), FAMILIES[name]
    damage.edit_json(folder / "generation_config.json", eos_token_id=0)
    (finding,) = quick(worker, folder)
    assert finding.code == "end-token-not-stop"
    # ChatGLM3 closes no answer, so only running it can make this certain.
    assert finding.severity == ("warning" if name == "chatglm3" else "error")
    assert [finding.evidence["end_token_id"]] == family.ids(family.turn_end)
    assert shlex.split(finding.remedy.splitlines()[1]) == [
        "ovbench",
        "run",
        str(folder),
        "--stop-token",
        family.turn_end,
    ]
    assert quick(worker, folder, stop_tokens=(family.turn_end,)) == []


def test_a_stop_id_or_string_in_use_silences_the_finding(worker: Worker, copy: Copy) -> None:
    folder = copy("llama3")
    (folder / "generation_config.json").unlink()
    assert codes(quick(worker, folder, stop_strings=("###",))) == ["error end-token-not-stop"]
    assert quick(worker, folder, stop_tokens=("2",)) == []
    assert quick(worker, folder, stop_strings=("<|eot_id|>",)) == []


def test_a_wrong_end_token_in_a_file_that_the_runtime_ignores_is_only_noted(
    worker: Worker, copy: Copy
) -> None:
    folder = copy("llama3")
    damage.edit_json(folder / "config.json", eos_token_id=0)
    assert quick(worker, folder) == []
    (note,) = stale_file_findings(inspected_model(worker, folder).facts)
    assert note.severity == "info"
    assert "config.json says [0]" in note.message


def test_an_ordinary_token_in_the_stop_set(worker: Worker, copy: Copy) -> None:
    folder = copy("gemma")
    damage.edit_json(folder / "generation_config.json", eos_token_id=[3, 100])
    (finding,) = quick(worker, folder)
    assert (finding.code, finding.evidence["ordinary_ids"]) == ("stop-set-conflict", [100])


@pytest.mark.parametrize(
    ("name", "template", "reason"),
    [
        ("llama3", damage.INST, "[INST]"),
        ("gemma", FAMILIES["thinking"].template, "<|im_start|>"),
        ("thinking", FAMILIES["llama3"].template, "<|start_header_id|>"),
        ("gemma", FAMILIES["gemma"].template.partition("{% if add_gen")[0], "no generation prompt"),
        ("openchat", FAMILIES["openchat"].template.partition("{% if add_gen")[0], "no generation prompt"),
        ("llama3", FAMILIES["llama3"].template.replace("m.content", "m.text"), "leaves out"),
        ("llama3", "{% for m in messages %}", "cannot be used"),
    ],
    ids=range(7),
)
def test_a_wrong_template(worker: Worker, copy: Copy, name: str, template: str, reason: str) -> None:
    folder = copy(name)
    damage.set_template(folder, template)
    (finding,) = quick(worker, folder)
    assert (finding.code, finding.severity) == ("wrong-chat-template", "error")
    assert reason in finding.message
    assert quick(worker, folder, formatting=Formatting(chat_template=FAMILIES[name].template)) == []
    edits.set_template(folder, replacement(inspected_model(worker, folder).facts, TemplateResults()).source)
    assert quick(worker, folder) == []


def test_a_wrong_template_given_as_an_option_is_not_blamed_on_the_folder(worker: Worker, built: Copy) -> None:
    (finding,) = quick(worker, built("gemma"), formatting=Formatting(chat_template=damage.INST))
    assert finding.code == "wrong-chat-template"
    assert "--" not in finding.remedy


def test_a_remedy_keeps_what_picked_the_model_and_its_template_out(worker: Worker, copy: Copy) -> None:
    folder = copy("llama3")
    damage.edit_json(folder / "generation_config.json", eos_token_id=0)
    (finding,) = quick(worker, folder, formatting=Formatting(chat_template=FAMILIES["llama3"].template))
    assert finding.remedy == "Add this to the command: --stop-token '<|eot_id|>'"

    exported = LocalModel(folder, ModelInfo(source="some/model", name="model", recipe=Recipe(weights="int4")))
    (finding,) = quick_findings(worker, exported, [Workload(prompt=Prompt(id="one", turns=("one",)))])
    assert finding.remedy.count("some/model --weights int4 --") == 2


def test_reasoning_that_the_prompt_opens_is_no_wrong_answer(worker: Worker, built: Copy) -> None:
    text = "Okay, the user wants"
    for name, misses in (("thinking", False), ("gemma", True)):
        inspected = inspected_model(worker, built(name))
        probe = inspected.questions(inspected.chat)[0]
        ids = inspected.tokenizer.encode(text)
        thought, answer, answer_start = divide_tokens(ids, probe.ids, inspected.tokenizer.decode)
        output = Output(
            token_ids=ids,
            token_count=len(ids),
            finish_reason="length",
            text=text,
            answer=answer,
            thought=thought,
            thinking_tokens=len(ids) if answer_start is None else answer_start,
        )
        assert Answer(probe, output, text).misses == misses


def test_the_template_in_the_ir_wins_over_the_file(worker: Worker, copy: Copy) -> None:
    folder = copy("gemma")
    damage.edit_rt_info(folder, chat_template=damage.INST)
    (finding,) = quick(worker, folder)
    assert shlex.split(finding.remedy.splitlines()[1])[-2:] == [
        "--chat-template",
        str(folder / "chat_template.jinja"),
    ]

    damage.set_template(folder, FAMILIES["gemma"].template)
    (folder / "chat_template.jinja").write_text(damage.INST)
    assert [finding.code for finding in quick(worker, folder)] == ["template-conflict"]
    inspected = inspected_model(worker, folder)
    assert codes(list(overridden_file_findings(inspected.facts, inspected.commands))) == [
        "warning template-conflict"
    ]


def test_a_chat_model_without_its_template(worker: Worker, copy: Copy, built: Copy) -> None:
    folder = copy("thinking")
    damage.set_template(folder, None)
    assert codes(quick(worker, folder)) == ["error no-chat-template"]
    assert quick(worker, folder, formatting=Formatting(chat_template=FAMILIES["thinking"].template)) == []
    assert codes(quick(worker, built("llama3"), formatting=Formatting(raw=True))) == ["info no-chat-template"]
    assert quick(worker, built("base"), formatting=Formatting(raw=True)) == []


def test_a_base_model_is_not_told_to_get_a_template(worker: Worker, built: Copy) -> None:
    folder = built("base")
    facts = inspected_model(worker, folder).facts
    (finding,) = template_findings(facts, Commands(str(folder), folder.name, folder), TemplateResults())
    assert (finding.code, finding.severity, finding.remedy) == ("no-chat-template", "info", "")


@pytest.mark.parametrize("name", ["llama3", "openchat", "gemma", "mistral"])
@pytest.mark.parametrize(("start", "code"), [(2 * BOS, "double-bos"), ("", "missing-bos")])
def test_the_count_of_bos(worker: Worker, copy: Copy, name: str, start: str, code: str) -> None:
    folder = copy(name)
    damage.set_template(folder, FAMILIES[name].template.replace(BOS, start))
    assert codes(quick(worker, folder)) == [f"warning {code}"]
    assert with_one_bos(inspected_model(worker, folder).facts).source == FAMILIES[name].template


def test_a_caller_is_told_where_it_would_double_the_bos(worker: Worker, built: Copy) -> None:
    assert codes(list(double_bos_risk_findings(inspected_model(worker, built("openchat")).facts))) == [
        "info double-bos"
    ]
    assert list(double_bos_risk_findings(inspected_model(worker, built("zephyr")).facts)) == []


@pytest.mark.parametrize(
    ("name", "one", "other", "part"),
    [
        ("llama3", "<|eot_id|>", "<|start_header_id|>", "tokenizer"),
        ("openchat", "</s>", "<|end_of_turn|>", "tokenizer"),
        ("gemma", "Ġthe", "Ġand", "detokenizer"),
    ],
)
def test_swapped_ids_that_run_notices(
    worker: Worker, copy: Copy, name: str, one: str, other: str, part: str
) -> None:
    folder = copy(name)
    damage.swap_ids(folder, one, other, (part,))
    (finding,) = quick(worker, folder)
    assert (finding.code, finding.severity) == ("tokenizer-mismatch", "error")
    assert f"converted {part}" in finding.message


def test_swapped_ids_that_no_probe_holds_are_found_in_the_vocabulary(
    worker: Worker, copy: Copy, built: Copy
) -> None:
    folder = copy("llama3")
    damage.swap_ids(folder, "~", "^")
    assert {found.text for found in inspected_model(worker, folder).facts.differences} <= {"~", "^"}
    assert inspected_model(worker, folder).facts.differences

    (folder / "tokenizer.json").unlink()
    assert inspected_model(worker, folder).source_tokenizer is None
    inspected = inspected_model(worker, folder, built("llama3"))
    found = tokenizer_findings(inspected.facts, inspected.commands, has_source=True)
    assert codes(list(found)) == ["error tokenizer-mismatch"]


@pytest.mark.parametrize("legacy", [True, False])
def test_what_transformers_makes_of_a_llama_tokenizer_agrees_with_the_published_file(
    worker: Worker, copy: Copy, built: Copy, legacy: bool
) -> None:
    folder = copy("mistral")
    damage.edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=legacy)
    damage.convert_tokenizer(folder)
    inspected = inspected_model(worker, folder, built("mistral"))
    assert worker.tokenizer.encode(" one") != inspected.source_tokenizer.encode(" one")
    assert inspected.facts.differences == ()


def test_swapped_bos_and_eos_show_without_a_source(worker: Worker, copy: Copy) -> None:
    folder = copy("mistral")
    damage.swap_ids(folder, "<s>", "</s>")
    (folder / "tokenizer.json").unlink()
    assert codes(quick(worker, folder)) == ["error tokenizer-mismatch"]


def test_odd_files_do_not_stop_a_run(worker: Worker, copy: Copy) -> None:
    folder = copy("gemma")
    (folder / "tokenizer.json").write_bytes(b'{"added_tokens": [3, \xff')
    single = "{% if messages|length > 1 %}{{ raise_exception('one only') }}{% endif %}"
    damage.set_template(
        folder,
        single + turns("<start_of_turn>user\n", "<start_of_turn>model\n", "<end_of_turn>\n", start=BOS),
    )
    assert quick(worker, folder) == []
