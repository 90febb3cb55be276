"""What a model answered, what is wrong with that, and what a change did to it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.analysis.diagnosis.facts import Ids
from ovbench.analysis.diagnosis.output import broken_output
from ovbench.analysis.diagnosis.remedies import Commands
from ovbench.analysis.repetition import find_loop
from ovbench.schema.base import Frozen
from ovbench.schema.finding import Finding
from ovbench.schema.text import counted, excerpt
from ovbench.schema.trial import Output

# In nats, for the log-probability of one right answer. On SmolLM2, [INST] costs 11 and a wrong role 2.4.
_CLEAR_LEAD = 3.0
_SOME_LEAD = 1.0


@dataclass(frozen=True)
class Probe:
    text: str
    ids: Ids
    new_tokens: int
    expected: str | None = None
    """A word that a right answer holds."""
    templated: bool = False
    opens_a_thought: bool = False
    """The prompt itself begins the model's reasoning, so the output shows no mark of it."""


@dataclass(frozen=True)
class Answer:
    probe: Probe
    output: Output
    shown: str
    """With special tokens spelled out."""

    @property
    def ids(self) -> Ids:
        return self.output.token_ids or ()

    @property
    def ended(self) -> bool:
        return self.output.end_token_at is not None

    @property
    def loop_period(self) -> int | None:
        # Words and signs stand in where a server gives no ids.
        loop = None if self.ended else find_loop(self.ids or re.findall(r"\w+|\S", self.shown))
        return loop.period if loop else None

    @property
    def is_thinking(self) -> bool:
        """It has not come to its answer yet. A server sends the reasoning apart from that."""
        apart = self.output.text != self.output.answer
        return not self.ended and (self.probe.opens_a_thought or apart or "think" in self.shown.lower())

    @property
    def misses(self) -> bool:
        expected = self.probe.expected
        return bool(expected and expected not in self.shown.lower() and not self.is_thinking)

    @property
    def broken(self) -> str | None:
        return broken_output(self.output, templated=self.probe.templated)

    @property
    def may_be_a_greedy_loop(self) -> bool:
        """A sound model may continue a text with one token throughout, but never answers a chat so."""
        return bool(self.loop_period) and not (self.probe.templated and self.broken)

    @property
    def symptom(self) -> str | None:
        if broken := self.broken:
            return broken
        return f"a loop of {counted(self.loop_period, 'token')}" if self.loop_period else None

    @property
    def sound(self) -> bool:
        """It may be too wordy to have ended."""
        return not self.symptom and not self.misses

    @property
    def good(self) -> bool:
        return self.ended and self.sound


class Experiment(Frozen):
    """One thing changed, all else as before."""

    name: str
    change: str
    prompt: str
    before: str
    after: str
    cured: bool | None
    """None where there was nothing to cure."""


def experiment(name: str, change: str, before: Answer, after: Answer, cured: bool | None) -> Experiment:
    return Experiment(
        name=name,
        change=change,
        prompt=excerpt(before.probe.text, 200),
        before=before.shown,
        after=after.shown,
        cured=cured,
    )


def symptoms(answers: Sequence[Answer]) -> Iterator[tuple[Answer, str]]:
    """A small model may get one question wrong. Getting all of them wrong is a symptom."""
    questions = [answer for answer in answers if answer.probe.expected]
    lost = all(answer.misses for answer in questions)
    for answer in answers:
        if symptom := answer.symptom or ("a wrong answer" if lost and answer.misses else None):
            yield answer, symptom


def answers_well(answers: Sequence[Answer]) -> bool:
    return all(answer.sound for answer in answers) and any(answer.ended for answer in answers)


def does_better(theirs: Sequence[Answer], ours: Sequence[Answer], lead: float | None) -> bool:
    """`lead` is how much likelier the model finds a right answer after the rival's prompt."""
    if not answers_well(theirs):
        return False
    if any(symptoms(ours)):
        return True
    return lead is not None and lead > (_CLEAR_LEAD if answers_well(ours) else _SOME_LEAD)


def forced_length_finding(answer: Answer, forced: Answer, commands: Commands) -> Finding:
    return Finding(
        code="forced-length",
        severity="info",
        message=f'The answer to "{excerpt(answer.probe.text)}" ends at token {answer.output.end_token_at}. '
        "A benchmark that forces a fixed length runs on from there, and the rest is made up and may repeat. "
        "That is no fault of the model.",
        evidence={"end_token_at": answer.output.end_token_at, "tail": forced.output.tail},
        remedy="Judge the text with end tokens heeded:\n"
        + commands.run_prompt(answer.probe.text, "--mode", "eos"),
    )


def greedy_loop_finding(answer: Answer, option: Sequence[str], commands: Commands) -> Finding:
    return Finding(
        code="greedy-loop",
        severity="info",
        message=f'Greedy decoding of "{excerpt(answer.probe.text)}" falls into {answer.symptom}, and '
        f"{' '.join(option)} ends it. Small and base models do this by themselves.",
        evidence={"text": answer.shown, "loop_period": answer.loop_period},
        remedy=commands.run_prompt(answer.probe.text, *option),
    )


def unexplained_finding(
    answer: Answer, symptom: str, ruled_out: Sequence[str], commands: Commands
) -> Finding:
    return Finding(
        code="unexplained",
        severity="warning",
        message=f'"{excerpt(answer.probe.text)}" gives {symptom}, and no check or experiment explains it. '
        f"Ruled out: {', '.join(ruled_out) or 'nothing'}.",
        evidence={"text": answer.shown, "ruled_out": list(ruled_out)},
        remedy="Try the prompt on the original model; this may be how it behaves."
        if commands.reference
        else commands.compare(),
    )
