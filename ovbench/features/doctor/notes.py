"""What an examination of a model has shown so far: findings, checks, answers and experiments.

A check is one line of `doctor`'s checklist. An experiment asks a prompt again with one thing changed. A
finding is one fault with its remedy, and its `Code` is the kind of fault. A probe is a prompt ready to ask.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ovbench.features.doctor.answers import Answer, bad_answers
from ovbench.features.doctor.causes import (
    CAUSES_OF_BAD_ANSWERS,
    CONTEXT_OVERFLOW,
    UNEXPLAINED,
    code_of,
    root_cause_first,
)
from ovbench.pipelines.text.checks.remedies import Commands, has_error
from ovbench.pipelines.text.findings import GREEDY_LOOP
from ovbench.schema.base import Frozen
from ovbench.schema.case import Sampling
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import counted, excerpt

_CHECK_NAMES = (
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
"""The sampling settings that may end a greedy loop, each with the value to try."""
# In characters, for a prompt that is shown in an experiment or a remedy.
_LONGEST_PROMPT = 200


class Check(Frozen):
    name: str
    status: Literal["passed", "failed", "not checked"]
    detail: str | None = None
    """What was found, or why nothing was."""


class Experiment(Frozen):
    """One prompt, asked twice: one thing was changed, and all else stayed as before."""

    name: str
    change: str
    prompt: str
    before: str
    after: str
    cured: bool | None
    """Whether the change cured the answer, or None if this answer needed no cure or stayed the same."""

    @property
    def outcome(self) -> str:
        if self.cured is None:
            # This speaks only of the one answer. The model may still have a fault that a finding names.
            return "the same answer" if self.before == self.after else "this answer was sound before"
        return "cured" if self.cured else "not cured"


@dataclass
class Notes:
    """The record that each step of an examination adds to."""

    findings: list[Finding] = field(default_factory=list)
    answers: Sequence[Answer] = ()
    """The model's answers with nothing changed."""
    experiments: list[Experiment] = field(default_factory=list)
    _checks: dict[str, Check] = field(default_factory=dict)

    @property
    def question_answers(self) -> list[Answer]:
        """The answers to the easy questions, which are either right or wrong."""
        return [answer for answer in self.answers if answer.probe.expected]

    @property
    def explains_bad_answers(self) -> bool:
        """Whether a fault has been found that would account for any bad answer."""
        for finding in self.findings:
            # A prompt that was too long was not run, so it explains no answer.
            if finding.severity == "info" or finding.is_of(CONTEXT_OVERFLOW):
                continue
            if finding.severity == "error" or finding.is_of(*CAUSES_OF_BAD_ANSWERS):
                return True
        return False

    def has_error(self, *codes: Code) -> bool:
        """Tell whether a finding of one of these kinds has the severity of an error."""
        return has_error(finding for finding in self.findings if finding.is_of(*codes))

    def record(
        self, name: str, findings: Iterable[Finding] = (), detail: str | None = None, *, failed: bool = False
    ) -> None:
        """Note that the check `name` was made, and keep its findings.

        It counts as failed if `failed` says so, or if the Code of any warning or error names this check.
        """
        status: Literal["passed", "failed"] = "failed" if failed else "passed"
        self._checks[name] = Check(name=name, status=status, detail=detail)
        self.findings += findings

    def skip(self, why: str, *names: str) -> None:
        """Note that the checks `names` were not made. A later `record` of one of them replaces this."""
        for name in names:
            self._checks[name] = Check(name=name, status="not checked", detail=why.rstrip("."))

    def add_experiment(
        self, name: str, change: str, before: Answer, after: Answer, cured: bool | None
    ) -> None:
        self.add_experiment_from_texts(name, change, before.probe.text, before.shown, after.shown, cured)

    def add_experiment_from_texts(
        self, name: str, change: str, prompt: str, before: str, after: str, cured: bool | None
    ) -> None:
        prompt = excerpt(prompt, _LONGEST_PROMPT)
        self.experiments.append(
            Experiment(name=name, change=change, prompt=prompt, before=before, after=after, cured=cured)
        )

    def checks(self, why_not_reached: str = "") -> list[Check]:
        """Return the whole checklist in order. A check that findings fail shows the root cause's code."""
        checks = {}
        for name in _CHECK_NAMES:
            checks[name] = Check(name=name, status="not checked", detail=why_not_reached)
        checks |= self._checks
        # Backwards, so that the root cause is written last.
        for finding in reversed(root_cause_first(self.findings)):
            failed_name = code_of(finding).check
            if failed_name and finding.severity != "info":
                checks[failed_name] = Check(name=failed_name, status="failed", detail=finding.code)
        return list(checks.values())

    def judge_answers(
        self, ask: Callable[..., Answer], commands: Commands, breakers: Iterable[str] = LOOP_BREAKERS
    ) -> None:
        """Make the check "answers", which comes last. A bad answer that nothing explains gets a finding.

        `ask` takes a Probe, and changes to its Workload as keywords. `breakers` are the keys of LOOP_BREAKERS
        to try on an answer that loops.
        """
        if not self.answers:
            self.skip("no prompt fits the context", "answers")
            return
        bad = bad_answers(self.answers)
        cures = [experiment.change for experiment in self.experiments if experiment.cured]
        if self.explains_bad_answers and bad:
            self.record("answers", detail=bad[0].symptom, failed=True)
            return
        if self.explains_bad_answers and cures:
            self.record("answers", detail=f"cured by {excerpt(cures[0])}", failed=True)
            return

        first_finding_by_code: dict[Code, Finding] = {}
        for answer, symptom in bad:
            finding = None
            if answer.may_be_a_greedy_loop:
                finding = self._try_loop_breakers(answer, ask, breakers, commands)
            if finding is None:
                finding = self._unexplained_finding(answer, symptom, commands)
            first_finding_by_code.setdefault(code_of(finding), finding)
        prompts_tried = f"{counted(len(self.answers), 'prompt')} tried"
        self.record("answers", first_finding_by_code.values(), prompts_tried)
        unjudged = [answer for answer in self.answers if answer.is_unjudged]
        if unjudged:
            first = unjudged[0]
            self.skip(
                f'the thought about "{excerpt(first.probe.text)}" left no room for an answer in '
                f"{counted(first.output.token_count, 'token')}",
                "answers",
            )

    def _try_loop_breakers(
        self, answer: Answer, ask: Callable[..., Answer], breakers: Iterable[str], commands: Commands
    ) -> Finding | None:
        """Ask again with each sampling setting. Return a finding for the first that cures it, else None."""
        prompt = answer.probe.text
        for key in breakers:
            value = LOOP_BREAKERS[key]
            after = ask(answer.probe, sampling=Sampling.model_validate({key: value}))
            option = f"--{key.replace('_', '-')} {value}"
            self.add_experiment("sampler", option, answer, after, cured=after.sound)
            if after.sound:
                return GREEDY_LOOP.finding(
                    f'Greedy decoding of "{excerpt(prompt)}" falls into {answer.symptom}, and '
                    f"{option} ends it. Small and base models do this by themselves.",
                    commands.run(*prompt_option(prompt), *option.split()),
                    text=answer.shown,
                    loop_period=answer.loop_period,
                )
        return None

    def _unexplained_finding(self, answer: Answer, symptom: str, commands: Commands) -> Finding:
        ruled_out = [check.name for check in self.checks() if check.status == "passed"]
        if commands.reference:
            remedy = "Try the prompt on the original model; this may be how it behaves."
        else:
            remedy = commands.compare()
        return UNEXPLAINED.finding(
            f'"{excerpt(answer.probe.text)}" gives {symptom}, and no check or experiment explains it. '
            f"Ruled out: {', '.join(ruled_out) or 'nothing'}.",
            remedy,
            text=answer.shown,
            ruled_out=ruled_out,
        )


def prompt_option(prompt: str) -> tuple[str, ...]:
    """Return the words that give this prompt to the command in a remedy.

    There are none for a long prompt or one of several lines, which would not survive being shown and pasted.
    """
    if prompt.isprintable() and len(prompt) <= _LONGEST_PROMPT:
        return ("-p", prompt)
    return ()
