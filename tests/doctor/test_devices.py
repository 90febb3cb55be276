"""Faults of a device, and output that nothing explains, from a scripted runtime."""

from collections.abc import Callable
from pathlib import Path

import pytest

from ovbench.cli.doctor import _show
from ovbench.schema.progress import Progress
from ovbench.workflows.doctor.diagnose import Diagnosis, Request, diagnose
from ovbench.workflows.doctor.source import SourceTokenizer

Examine = Callable[[str, str], Diagnosis]


@pytest.fixture
def examine(tiny_ir: Path, monkeypatch: pytest.MonkeyPatch) -> Examine:
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    # The tokenizer is not under test here, and comparing it takes seconds.
    monkeypatch.setattr(SourceTokenizer, "read", lambda folder: None)

    def run(script: str, device: str) -> Diagnosis:
        monkeypatch.setenv("DOCTOR_SCRIPT", script)
        return diagnose(
            Request(str(tiny_ir), device=device, runtime="tests.doctor.scripted_runtime"), Progress()
        )

    return run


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
    examine: Examine, capsys: pytest.CaptureFixture[str]
) -> None:
    diagnosis = examine("nonsense", "CPU")
    (finding,) = diagnosis.findings
    assert (finding.code, finding.severity) == ("unexplained", "warning")
    assert {"device", "template", "weights"} <= set(finding.evidence["ruled_out"])
    assert "tokenizer" not in finding.evidence["ruled_out"]
    _show(diagnosis)
    shown = capsys.readouterr().out
    assert "\\x1b[2J" in shown
    assert "\x1b[2J" not in shown
