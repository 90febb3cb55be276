"""What an examination has shown so far: findings, checks, answers and experiments."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ovbench.features.doctor.answers import Answer, symptoms
from ovbench.features.doctor.causes import CONTEXT_OVERFLOW, SPOILERS, UNEXPLAINED, code_of, root_cause_first
from ovbench.pipelines.text.checks.remedies import Commands, has_error
from ovbench.pipelines.text.findings import GREEDY_LOOP
from ovbench.schema.base import Frozen
from ovbench.schema.case import Sampling
from ovbench.schema.finding import Code, Finding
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
LOOP_BREAKERS = {"repetition_penalty": 1.2, "temperature": 0.7}
_LONGEST_PROMPT = 200


class Check(Frozen):
    name: str
    status: Literal["passed", "failed", "not checked"]
    detail: str | None = None
    """What was found, or why nothing was."""


class Experiment(Frozen):
    """One thing changed, all else as before."""

    name: str
    change: str
    prompt: str
    before: str
    after: str
    cured: bool | None
    """None where there was nothing to cure."""

    @property
    def outcome(self) -> str:
        return {True: "cured", False: "not cured", None: "nothing to cure"}[self.cured]


@dataclass
class Notes:
    findings: list[Finding] = field(default_factory=list)
    answers: Sequence[Answer] = ()
    """With nothing changed."""
    experiments: list[Experiment] = field(default_factory=list)
    _checks: dict[str, Check] = field(default_factory=dict)

    @property
    def questions(self) -> list[Answer]:
        """The answers that are either right or wrong."""
        return [answer for answer in self.answers if answer.probe.expected]

    @property
    def explained(self) -> bool:
        faults = [finding for finding in self.findings if finding.severity != "info"]
        # A prompt that was too long was not run, so it explains no answer.
        faults = [fault for fault in faults if not fault.is_of(CONTEXT_OVERFLOW)]
        return has_error(faults) or any(fault.is_of(*SPOILERS) for fault in faults)

    def has_error(self, *codes: Code) -> bool:
        return has_error(finding for finding in self.findings if finding.is_of(*codes))

    def record(
        self, name: str, findings: Iterable[Finding] = (), detail: str | None = None, *, failed: bool = False
    ) -> None:
        """This check was made. It also fails if the Code of any warning or error names it."""
        self._checks[name] = Check(name=name, status="failed" if failed else "passed", detail=detail)
        self.findings += findings

    def skip(self, why: str, *names: str) -> None:
        for name in names:
            self._checks[name] = Check(name=name, status="not checked", detail=why.rstrip("."))

    def tried(self, name: str, change: str, before: Answer, after: Answer, cured: bool | None) -> None:
        self.tried_texts(name, change, before.probe.text, before.shown, after.shown, cured)

    def tried_texts(
        self, name: str, change: str, prompt: str, before: str, after: str, cured: bool | None
    ) -> None:
        prompt = excerpt(prompt, _LONGEST_PROMPT)
        self.experiments.append(
            Experiment(name=name, change=change, prompt=prompt, before=before, after=after, cured=cured)
        )

    def checks(self, why_not_reached: str = "") -> list[Check]:
        """All of them, in order."""
        checks = {name: Check(name=name, status="not checked", detail=why_not_reached) for name in _CHECKS}
        checks |= self._checks
        for finding in reversed(root_cause_first(self.findings)):
            if finding.severity != "info" and (name := code_of(finding).check):
                checks[name] = Check(name=name, status="failed", detail=finding.code)
        return list(checks.values())

    def judge_answers(
        self, ask: Callable[..., Answer], commands: Commands, breakers: Iterable[str] = LOOP_BREAKERS
    ) -> None:
        """Comes last: a bad answer that no finding explains gets one of its own.

        `ask` takes a Probe, and changes to its Workload.
        """
        bad, tried = list(symptoms(self.answers)), f"{counted(len(self.answers), 'prompt')} tried"
        if self.explained:
            cured = ["cured by " + excerpt(one.change) for one in self.experiments if one.cured]
            wrong = [*(symptom for _, symptom in bad), *cured]
            return self.record("answers", (), wrong[0] if wrong else tried, failed=bool(wrong))
        found: dict[Code, Finding] = {}
        for answer, symptom in bad:
            loop = self._end_loop(answer, ask, breakers, commands) if answer.may_be_a_greedy_loop else None
            finding = loop or self._unexplained(answer, symptom, commands)
            found.setdefault(code_of(finding), finding)
        return self.record("answers", found.values(), tried)

    def _end_loop(
        self, answer: Answer, ask: Callable[..., Answer], breakers: Iterable[str], commands: Commands
    ) -> Finding | None:
        for key in breakers:
            after = ask(answer.probe, sampling=Sampling.model_validate({key: LOOP_BREAKERS[key]}))
            option = f"--{key.replace('_', '-')} {LOOP_BREAKERS[key]}"
            self.tried("sampler", option, answer, after, after.sound)
            if after.sound:
                return GREEDY_LOOP.finding(
                    f'Greedy decoding of "{excerpt(answer.probe.text)}" falls into {answer.symptom}, and '
                    f"{option} ends it. Small and base models do this by themselves.",
                    commands.run(*prompt_option(answer.probe.text), *option.split()),
                    text=answer.shown,
                    loop_period=answer.loop_period,
                )
        return None

    def _unexplained(self, answer: Answer, symptom: str, commands: Commands) -> Finding:
        ruled_out = [check.name for check in self.checks() if check.status == "passed"]
        return UNEXPLAINED.finding(
            f'"{excerpt(answer.probe.text)}" gives {symptom}, and no check or experiment explains it. '
            f"Ruled out: {', '.join(ruled_out) or 'nothing'}.",
            "Try the prompt on the original model; this may be how it behaves."
            if commands.reference
            else commands.compare(),
            text=answer.shown,
            ruled_out=ruled_out,
        )


def prompt_option(prompt: str) -> tuple[str, ...]:
    """For a remedy. A long prompt, or one of several lines, would not survive being shown and pasted."""
    return ("-p", prompt) if prompt.isprintable() and len(prompt) <= _LONGEST_PROMPT else ()
