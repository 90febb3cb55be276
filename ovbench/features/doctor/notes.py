"""Which checks passed, which failed, and which could not be made."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ovbench.features.doctor.answers import (
    Answer,
    Experiment,
    experiment,
    greedy_loop_finding,
    symptoms,
    unexplained_finding,
)
from ovbench.pipelines.text.checks.remedies import Commands, has_error
from ovbench.schema.base import Frozen
from ovbench.schema.case import Sampling
from ovbench.schema.finding import CODES, Finding
from ovbench.schema.text import counted, excerpt

_CHECKS = (
    "files",
    "versions",
    "tokenizer",
    "template",
    "BOS",
    "stop set",
    "sampling defaults",
    "context",
    "weights",
    "perplexity",
    "quantization",
    "device",
    "answers",
)
Ask = Callable[..., Answer]
"""Takes a Probe, and changes to its Workload."""
# Faults that explain any bad answer, even at the level of a warning.
_SPOILERS = (
    *("wrong-chat-template", "end-token-not-stop", "stop-set-conflict", "missing-bos", "double-bos"),
    *("broken-weights", "quantization-damage", "gguf-misread"),
)
LOOP_BREAKERS = {"repetition_penalty": 1.2, "temperature": 0.7}


class Check(Frozen):
    name: str
    status: Literal["passed", "failed", "not checked"]
    detail: str | None = None
    """What was found, or why nothing was."""


def passed(name: str, detail: str | None = None) -> Check:
    return Check(name=name, status="passed", detail=detail)


def failed(name: str, detail: str) -> Check:
    return Check(name=name, status="failed", detail=detail)


def not_checked(name: str, why: str) -> Check:
    return Check(name=name, status="not checked", detail=why)


def settle(made: Mapping[str, Check], findings: Sequence[Finding], why_not: str) -> list[Check]:
    """Every check in order. A finding fails its check, and one that was never reached is not checked."""
    faults = [finding.code for finding in findings if finding.severity != "info"]
    return [
        next(
            (failed(name, code) for code in faults if CODES[code].check == name),
            made.get(name) or not_checked(name, why_not),
        )
        for name in _CHECKS
    ]


@dataclass
class Notes:
    findings: list[Finding] = field(default_factory=list)
    checks: dict[str, Check] = field(default_factory=dict)
    answers: Sequence[Answer] = ()
    """With nothing changed."""
    experiments: list[Experiment] = field(default_factory=list)

    @property
    def questions(self) -> list[Answer]:
        """The answers that are either right or wrong."""
        return [answer for answer in self.answers if answer.probe.expected]

    @property
    def explained(self) -> bool:
        # A prompt that was too long was not run, so it explains no answer.
        faults = [one for one in self.findings if one.severity != "info" and one.code != "context-overflow"]
        return has_error(faults) or any(one.code in _SPOILERS for one in faults)

    def record(self, check: Check, findings: Iterable[Finding] = ()) -> None:
        self.checks[check.name] = check
        self.findings += findings

    def skip(self, why: str, *names: str) -> None:
        self.checks |= {name: not_checked(name, why.rstrip(".")) for name in names}

    def tried(self, name: str, change: str, before: Answer, after: Answer, cured: bool | None) -> None:
        self.experiments.append(experiment(name, change, before, after, cured))

    def has_error(self, *codes: str) -> bool:
        return has_error(one for one in self.findings if one.code in codes)

    def judge_answers(self, ask: Ask, commands: Commands, breakers: Iterable[str] = LOOP_BREAKERS) -> None:
        """Comes last: a bad answer that no finding explains gets one of its own."""
        bad = list(symptoms(self.answers))
        fine = passed("answers", f"{counted(len(self.answers), 'prompt')} tried")
        if self.explained:
            cured = ["cured by " + excerpt(one.change) for one in self.experiments if one.cured]
            wrong = [*(symptom for _, symptom in bad), *cured]
            return self.record(failed("answers", wrong[0]) if wrong else fine)
        ruled_out = [one.name for one in settle(self.checks, self.findings, "") if one.status == "passed"]
        found: dict[str, Finding] = {}
        for answer, symptom in bad:
            cure = self._end_loop(answer, ask, breakers) if answer.may_be_a_greedy_loop else None
            finding = (
                greedy_loop_finding(answer, cure, commands)
                if cure
                else unexplained_finding(answer, symptom, ruled_out, commands)
            )
            found.setdefault(finding.code, finding)
        return self.record(fine, found.values())

    def _end_loop(self, answer: Answer, ask: Ask, breakers: Iterable[str]) -> tuple[str, str] | None:
        """The option that does, with its value."""
        for key in breakers:
            after = ask(answer.probe, sampling=Sampling.model_validate({key: LOOP_BREAKERS[key]}))
            option = (f"--{key.replace('_', '-')}", str(LOOP_BREAKERS[key]))
            self.tried("sampler", " ".join(option), answer, after, after.sound)
            if after.sound:
                return option
        return None
