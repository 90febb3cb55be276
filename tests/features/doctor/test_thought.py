"""`doctor` judges a reasoning model by its answer, and says where there was none to judge."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from ovbench.features.doctor.answers import Answer, Probe, all_right, make_probe
from ovbench.features.doctor.notes import Notes
from ovbench.features.doctor.prompt_format import PromptFormatChecks
from ovbench.features.doctor.run import DoctorRequest, diagnose
from ovbench.features.doctor.source import SourceTokenizer
from ovbench.schema.progress import Progress
from ovbench.schema.trial import Output
from tests.commands import ROOT
from tests.features.doctor.scripted_runtime import WRITES

QUESTION = "What is the capital of France?"


def musing(numbers):
    """It never loops, and has more tokens than numbers."""
    return " ".join(str(number * number) for number in range(numbers))


@pytest.fixture
def examine(tiny_ir, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(SourceTokenizer, "read", lambda folder: None)

    def run(text):
        monkeypatch.setenv("DOCTOR_SCRIPT", WRITES + text)
        request = DoctorRequest(str(tiny_ir), runtime="tests.features.doctor.scripted_runtime")
        return diagnose(request, Progress())

    return run


def status_of_answers(diagnosis):
    (check,) = [check for check in diagnosis.checks if check.name == "answers"]
    return check.status


def test_a_model_that_thinks_gets_room_to_answer(examine):
    diagnosis = examine(f"<think>{musing(30)}</think>It is {{city}}.")
    assert (diagnosis.findings, status_of_answers(diagnosis)) == ([], "passed")
    assert [answer.output.answer for answer in diagnosis.answers] == ["It is Paris.", "It is Tokyo."]


def test_an_endless_thought_is_neither_passed_nor_a_fault(examine):
    diagnosis = examine(f"<think>It may be {{city}}. {musing(600)}")
    assert (diagnosis.findings, status_of_answers(diagnosis)) == ([], "not checked")


@pytest.mark.parametrize(
    ("text", "symptom"),
    [
        (f"I think the capital is Rome. {musing(60)}", "a wrong answer"),
        ("<think>It may be {city}.</think>It is Rome.", "a wrong answer"),
        ("<think>It may be {city}.", "a thought and no answer"),
        ("<think>" + " Wait, or not?" * 200, "in its thought"),
    ],
    ids=["the word think", "right only in thought", "ends in thought", "loops in thought"],
)
def test_thought_excuses_no_bad_answer(examine, text, symptom):
    diagnosis = examine(text)
    (finding,) = diagnosis.findings
    assert symptom in finding.message
    assert status_of_answers(diagnosis) == "failed"


def cut_answer(answer, thinking_tokens):
    output = Output(
        token_ids=tuple(range(1, 561)),
        token_count=560,
        finish_reason="length",
        text=f"Hm. {answer}",
        answer=answer,
        thought="Hm.",
        thinking_tokens=thinking_tokens,
    )
    return Answer(Probe(QUESTION, (), 560, expected="paris", templated=True), output, output.text)


@pytest.mark.parametrize(
    ("answer", "thinking_tokens", "verdict"),
    [("The capital of", 557, None), ("Paris is", 557, True), ("Rome, and so on", 100, False)],
)
def test_an_answer_that_its_thought_cut_short_is_not_wrong(answer, thinking_tokens, verdict):
    assert all_right([cut_answer(answer, thinking_tokens)]) is verdict


@pytest.mark.parametrize(("room", "tokens"), [(None, (48, 512)), (100, (48, 52)), (10, (10, 0))])
def test_the_room_to_think_ends_with_the_context(room, tokens):
    probe = make_probe(QUESTION, (), room, templated=True)
    assert (probe.new_tokens, probe.thought_tokens) == tokens


@pytest.mark.parametrize(("thinking_tokens", "is_beaten"), [(100, False), (0, True)])
def test_a_template_that_leads_to_thought_is_not_beaten_by_a_likelier_answer(thinking_tokens, is_beaten):
    other = SimpleNamespace(name="ChatML", after_answer="", between_turns="")
    answer = cut_answer("Paris.", thinking_tokens)
    answer = replace(answer, output=answer.output.model_copy(update={"end_token_at": 560}))
    facts = SimpleNamespace(tokens={}, vocab_size=None)
    inspected = Mock(facts=facts, other_templates=[other], questions=lambda _: [answer.probe])
    checks = PromptFormatChecks(inspected, Notes(answers=[answer]))
    results = checks._try_templates(Mock(ask=lambda *_, **__: answer), leads={"ChatML": 12.0})
    assert (results.better is other) == is_beaten
