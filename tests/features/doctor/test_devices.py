"""Faults of a device, and output that nothing explains, from a scripted runtime."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import pytest

from ovbench.features.doctor import model as original
from ovbench.features.doctor.causes import INCOMPLETE_EXPORT
from ovbench.features.doctor.cli import _show
from ovbench.features.doctor.fix import write_fixed_copy
from ovbench.features.doctor.page import check_page_path, write_page
from ovbench.features.doctor.repairs import Repair
from ovbench.features.doctor.run import Diagnosis, DoctorRequest, diagnose
from ovbench.features.doctor.source import SourceTokenizer
from ovbench.models import cache
from ovbench.pipelines.text.checks.files import SAMPLING_DEFAULTS
from ovbench.schema.progress import Progress
from tests.commands import ROOT
from tests.features.doctor import damage

RUNTIME = "tests.features.doctor.scripted_runtime"
Examine = Callable[..., Diagnosis]


@pytest.fixture
def examine(tiny_ir: Path, monkeypatch: pytest.MonkeyPatch) -> Examine:
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    # The tokenizer is not under test here, and comparing it takes seconds.
    monkeypatch.setattr(SourceTokenizer, "read", lambda folder: None)

    def run(script: str, device: str = "CPU", model: Path = tiny_ir, **more: Any) -> Diagnosis:
        monkeypatch.setenv("DOCTOR_SCRIPT", script)
        request = DoctorRequest(str(model), device=device, runtime=RUNTIME, **more)
        return diagnose(request, Progress())

    return run


@pytest.fixture
def copy(tiny_ir: Path, tmp_path: Path) -> Path:
    return damage.copy_of(tiny_ir, tmp_path / "model")


def codes(diagnosis: Diagnosis) -> list[str]:
    return [f"{finding.severity} {finding.code}" for finding in diagnosis.findings]


def detail(diagnosis: Diagnosis, name: str) -> str:
    return next(f"{check.status}: {check.detail}" for check in diagnosis.checks if check.name == name)


@pytest.mark.parametrize("device", ["gpu", "CPU"])
def test_an_overflow_is_blamed_on_the_precision_and_not_on_the_weights(examine: Examine, device: str) -> None:
    diagnosis = examine("overflow", device)
    (finding,) = diagnosis.findings
    assert (finding.code, finding.severity) == ("device-mismatch", "error")
    assert finding.remedy.endswith(f"--device {device.upper()} --set INFERENCE_PRECISION_HINT=f32")
    cure = diagnosis.experiments[-1]
    assert (cure.before[:4], cure.cured) == ("!!!!", True)
    assert "Paris" in cure.after


def test_fluent_and_wrong_text_that_no_setting_cures(examine: Examine) -> None:
    diagnosis = examine("fluent", "GPU")
    (finding,) = diagnosis.findings
    assert (finding.code, finding.evidence["cure"]) == ("device-mismatch", None)
    assert "Lyon" in finding.message
    assert finding.remedy.endswith("KV_CACHE_PRECISION=f32 --set DYNAMIC_QUANTIZATION_GROUP_SIZE=0")
    assert [one.cured for one in diagnosis.experiments] == [True, False, False, False, False]


def test_texts_that_part_at_a_tie_are_no_fault_even_on_a_device_that_cannot_score(examine: Examine) -> None:
    diagnosis = examine("tie", "NPU")
    assert diagnosis.findings == []
    assert diagnosis.experiments[0].before != diagnosis.experiments[0].after
    status = {check.name: check.status for check in diagnosis.checks}
    assert (status["device"], status["perplexity"], status["tokenizer"]) == (
        "passed",
        "passed",
        "not checked",
    )


def test_a_device_that_crashes(examine: Examine) -> None:
    (finding,) = examine("crash", "NPU").findings
    assert finding.code == "device-mismatch"
    assert "exited with code 3" in finding.message


def test_bad_output_without_a_cause_is_unexplained(
    examine: Examine, copy: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    damage.edit_json(copy / "generation_config.json", max_new_tokens=8)
    diagnosis = examine("nonsense", model=copy)
    _, finding = diagnosis.findings
    assert (finding.code, finding.severity) == ("unexplained", "warning")
    assert {"device", "template", "weights"} <= set(finding.evidence["ruled_out"])
    # One was not checked, and the other failed.
    assert not {"tokenizer", "sampling defaults"} & set(finding.evidence["ruled_out"])
    _show(diagnosis, repaired={SAMPLING_DEFAULTS})
    shown = capsys.readouterr().out
    assert ("11 of 13 checks" in shown, "--fix" in shown) == (True, False)
    assert "\\x1b[2J" in shown
    assert "\x1b[2J" not in shown


def test_a_model_that_runs_on_its_device_but_not_on_the_cpu_is_sound(examine: Examine) -> None:
    diagnosis = examine("large", "GPU")
    assert (codes(diagnosis), len(diagnosis.answers)) == ([], 2)
    assert detail(diagnosis, "device").startswith("not checked: the CPU at f32 failed")


def test_perplexity_that_the_cpu_s_own_rounding_makes_poor_is_not_blamed_on_the_weights(
    examine: Examine,
) -> None:
    assert codes(examine("rounding")) == ["error device-mismatch"]


def test_an_end_token_that_wins_a_tie_is_not_blamed_on_the_device(examine: Examine) -> None:
    assert codes(examine("silent", "GPU")) == []


def test_a_chat_of_line_breaks_is_no_greedy_loop_even_if_a_penalty_ends_it(examine: Examine) -> None:
    (finding,) = examine("blank").findings
    assert (finding.code, "nothing but spaces and line breaks" in finding.message) == ("unexplained", True)


def test_a_loop_is_no_clean_bill_and_the_page_shows_it_as_text(examine: Examine, tmp_path: Path) -> None:
    diagnosis = examine("loop", prompts=("Count <b>",))
    assert (diagnosis.ok, diagnosis.verdict) == (True, "greedy-loop")
    write_page(tmp_path / "page.html", diagnosis, None, ["ovbench", "doctor"])
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Its code is <code>greedy-loop</code>" in page
    assert "Count &lt;b&gt;</blockquote>" in page
    check_page_path(tmp_path / "page.html")


def test_a_crash_in_an_experiment_loses_nothing_that_was_found(examine: Examine, copy: Path) -> None:
    damage.edit_json(copy / "generation_config.json", max_new_tokens=8)
    diagnosis = examine("late crash", model=copy, prompts=("Hello",))
    assert codes(diagnosis) == ["error case-failed", "warning sampling-defaults"]


def test_a_model_that_is_seen_to_end_its_answers_is_not_said_to_run_on(examine: Examine, copy: Path) -> None:
    damage.set_eos(copy, "<|endoftext|>", 0)
    assert codes(examine("", model=copy)) == ["warning end-token-not-stop"]


def test_without_the_exporter_a_reference_still_lends_its_template(
    examine: Examine, copy: Path, tiny_hf: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("OVBENCH_CACHE", str(copy.parent / "cache"))
    for module in (cache, original):
        monkeypatch.setattr(module, "installed_exporter", lambda: None)
    damage.set_template(copy, damage.own_template(copy).replace("helpful", "rude"))
    diagnosis = examine("", model=copy, reference=str(tiny_hf))
    assert codes(diagnosis) == ["error wrong-chat-template"]
    assert diagnosis.findings[0].message.endswith("Easy questions still work.")
    assert detail(diagnosis, "quantization").startswith("not checked: needs the export extra")


def test_a_lost_tokenizer_is_taken_from_the_reference(examine: Examine, copy: Path, tiny_ir: Path) -> None:
    for name in ("openvino_tokenizer.xml", "tokenizer.json"):
        (copy / name).unlink()
    diagnosis, out = examine("", model=copy, reference=str(tiny_ir)), copy.parent / "out"
    seen = []
    watched = Repair(INCOMPLETE_EXPORT, "looked", lambda draft: seen.append(out.exists()))
    diagnosis.repairs.append(watched)
    progress = Mock(spec=Progress)
    fixed = write_fixed_copy(DoctorRequest(str(copy), runtime=RUNTIME), diagnosis, out, progress)
    progress.status.assert_any_call("checking out")
    assert (out / "openvino_tokenizer.xml").read_bytes() == (tiny_ir / "openvino_tokenizer.xml").read_bytes()
    # A kill at any moment of the work would have left no half-repaired model.
    assert (seen, fixed.clean, fixed.diagnosis.model) == ([False], True, str(out))


@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_a_context_too_short_for_any_prompt_is_the_diagnosis(
    examine: Examine, copy: Path, tiny_ir: Path, device: str
) -> None:
    damage.edit_json(copy / "config.json", max_position_embeddings=8)
    diagnosis = examine("", device, model=copy, reference=str(tiny_ir))
    assert codes(diagnosis) == ["error context-overflow"] * 2
    assert detail(diagnosis, "answers") == "not checked: the model did not run"


def test_templates_are_not_judged_by_questions_that_were_too_long_to_ask(
    examine: Examine, copy: Path, tiny_ir: Path
) -> None:
    # "Hi" is 31 tokens in this template, and the shorter question is 37.
    damage.edit_json(copy / "config.json", max_position_embeddings=35)
    damage.set_template(copy, damage.own_template(copy).replace("helpful", "rude"))
    diagnosis = examine("", model=copy, prompts=("Hi",), reference=str(tiny_ir))
    assert codes(diagnosis) == ["error context-overflow"] * 2 + ["error wrong-chat-template"]
    assert [answer.probe.text for answer in diagnosis.answers] == ["Hi"]
    assert "Easy questions still work" not in diagnosis.findings[-1].message


def test_a_template_that_leaves_no_room_for_an_answer_is_not_run(
    examine: Examine, copy: Path, tiny_ir: Path
) -> None:
    # The questions fit only without the system prompt that the reference's template adds.
    damage.edit_json(copy / "config.json", max_position_embeddings=35)
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    damage.set_template(copy, turns + "<|im_start|>assistant\n")
    diagnosis = examine("", model=copy, reference=str(tiny_ir))
    assert codes(diagnosis) == ["error wrong-chat-template"]
    templates_tried = [
        experiment.change for experiment in diagnosis.experiments if experiment.name == "template"
    ]
    assert templates_tried == ["the ChatML format"]
