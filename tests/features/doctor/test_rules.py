"""The pure rules, at their edges."""

import json
import math
from pathlib import Path

import pytest

from ovbench.features.doctor.notes import Experiment
from ovbench.features.doctor.rules import version_findings
from ovbench.features.doctor.weights import (
    Fluency,
    findings_against_reference,
    findings_without_reference,
    fluency,
    is_better_than_reference,
)
from ovbench.pipelines.text.broken import broken_output
from ovbench.pipelines.text.checks.files import harmful_defaults, read_declared
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.schema.trial import Output

COMMANDS = Commands("model", "model", Path("model"))


def output(ids: list[int], answer: str, end: int | None = None) -> Output:
    reason = "stop" if end == len(ids) else "length"
    return Output(
        token_ids=tuple(ids),
        token_count=len(ids),
        finish_reason=reason,
        end_token_at=end,
        text=answer,
        answer=answer,
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (output([0] * 32, ""), "one token (id 0) 32 times"),
        (output([7] * 32, "!" * 32), "one token (id 7)"),
        (output([5, 6, 7] + [0] * 29, "Fine so far" + "!" * 29), "after token 3"),
        (output([2], "", 1), "empty"),
        (output([9, 2, 4, 5], "\n", 2), "empty"),
        (output(list(range(20)), "\ufffd" * 20), "not valid text"),
    ],
)
def test_broken_output(given: Output, expected: str) -> None:
    assert expected in broken_output(given)


@pytest.mark.parametrize(
    "given",
    [
        output([4, 5, 6] * 20, "so it is " * 20),
        output([9] * 32, "\n" * 32),
        output([4, 5] + [6] * 30, "He said" + " no" * 30),
        output([4, 2] + [0] * 30, "Yes", 2),
        output([9], " "),
        output([4, 5], "好\ufffd"),
    ],
    ids=["loop", "line breaks", "late run", "forced tail", "one token", "cut character"],
)
def test_ordinary_output_is_not_broken(given: Output) -> None:
    assert broken_output(given) is None


def test_line_breaks_may_continue_a_text_but_answer_no_chat() -> None:
    assert broken_output(output([9] * 8, "\n" * 8), templated=True) == "nothing but spaces and line breaks"
    assert broken_output(output([9], "\n"), templated=True) is None


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.1, "presence_penalty": 1.5}, []),
        ({"temperature": 2.0}, []),
        ({"do_sample": True, "temperature": 2.0, "top_k": 1}, []),
        ({"do_sample": True, "temperature": "hot", "repetition_penalty": None}, []),
        ({"do_sample": True, "temperature": 2}, ["temperature"]),
        ({"repetition_penalty": 1.8, "ignore_eos": True}, ["repetition_penalty", "ignore_eos"]),
        ({"repetition_penalty": 0.5}, ["repetition_penalty"]),
    ],
)
def test_harmful_defaults(generation: dict[str, object], expected: list[str]) -> None:
    assert list(harmful_defaults(generation)) == expected


@pytest.mark.parametrize(
    ("tokenizers", "made_by", "count"),
    [
        ("2026.4.1.0", "2025.1.0", 0),
        ("2026.4.1.0", "2027.0.0", 1),
        ("2026.4.1.0", "2024.3.0", 1),
        ("2026.3.0", "", 1),
    ],
)
def test_versions(tokenizers: str, made_by: str, count: int) -> None:
    installed = {"openvino": "2026.4.1", "openvino-genai": "2026.4.1.0", "openvino-tokenizers": tokenizers}
    assert len(list(version_findings(installed, {"openvino-tokenizers": made_by}, COMMANDS))) == count


def test_fluency_is_per_token_and_per_byte() -> None:
    measured = fluency([(-math.log(4),) * 3, (-math.log(4),)], 16)
    assert (measured.perplexity, measured.bits_per_byte) == pytest.approx((4, 0.5))
    lost = fluency([(-1.0, None)], 8)
    assert lost.absurd
    assert lost.as_evidence() == {"perplexity": None, "bits_per_byte": None}


@pytest.mark.parametrize(
    ("weights", "change", "kl", "expected"),
    [
        ("int8", 0.02, 0.01, []),
        ("int4", 0.04, 0.04, []),
        ("int4", 0.04, 0.2, ["quantization-damage"]),
        ("int4", 0.28, 0.3, ["quantization-damage"]),
        ("int8", 0.01, 0.06, ["quantization-damage"]),
        ("int4", 99, 5, ["broken-weights"]),
        ("fp16", 0.28, 0.3, ["broken-weights"]),
        ("fp16", 0.01, 0.06, ["broken-weights"]),
        ("f32", 0.06, 0.01, ["broken-weights"]),
    ],
)
def test_against_a_reference(weights: str, change: float, kl: float, expected: list[str]) -> None:
    figures = {
        "perplexity_change": change,
        "perplexity_change_stderr": 0.01,
        "kl_mean": kl,
        "top1_agreement": 0.8,
    }
    found = findings_against_reference(figures, weights, COMMANDS)
    assert [finding.code for finding in found] == expected


@pytest.mark.parametrize(
    ("bits", "parameters", "answers_right", "expected"),
    [
        (0.9, 40e6, False, []),
        (0.9, 100e6, True, ["warning"]),
        (2, 1e9, True, ["warning"]),
        (2, 1e6, None, ["error"]),
        (0.9, 100e6, False, ["error"]),
    ],
)
def test_without_a_reference(
    bits: float, parameters: int, answers_right: bool | None, expected: list[str]
) -> None:
    found = findings_without_reference(
        Fluency(20, bits), parameters, "fp16", COMMANDS, answers_right=answers_right
    )
    assert [finding.severity for finding in found] == expected


@pytest.mark.parametrize(
    ("weights", "change", "kl", "expected"),
    [
        ("int4", -0.07, 0.1, True),
        ("fp16", -0.02, 0.1, True),
        ("int4", -0.02, 0.1, False),
        ("fp16", 0, 0, False),
    ],
)
def test_a_worse_reference_is_no_yardstick(weights: str, change: float, kl: float, expected: bool) -> None:
    figures = {"perplexity_change": change, "perplexity_change_stderr": 0.01, "kl_mean": kl}
    assert is_better_than_reference(figures, weights) == expected


@pytest.mark.parametrize(("weights", "code"), [("int4", "quantization-damage"), (None, "broken-weights")])
def test_only_weights_that_are_known_to_have_few_bits_suffered_from_that(
    weights: str | None, code: str
) -> None:
    (finding,) = findings_without_reference(Fluency(20, 0.9), 10**9, weights, COMMANDS, answers_right=True)
    assert finding.code == code


def test_a_word_is_not_mistaken_for_the_entry_that_quotes_it(tmp_path: Path) -> None:
    (tmp_path / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": {'"the': 1, "the": 2, '"and': 3}}})
    )
    assert read_declared(tmp_path).words == {"the": 2}


@pytest.mark.parametrize(
    ("after", "outcome"), [("Paris.", "the same answer"), ("It is Paris.", "this answer was sound before")]
)
def test_an_experiment_on_a_sound_answer_does_not_clear_the_model(after: str, outcome: str) -> None:
    experiment = Experiment(name="reference", change="", prompt="", before="Paris.", after=after, cured=None)
    assert experiment.outcome == outcome
