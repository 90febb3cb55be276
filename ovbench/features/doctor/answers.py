"""The texts that a model is tried with, all model-written, and what counts as a good answer to them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.pipelines.text.broken import broken_output
from ovbench.pipelines.text.checks.facts import Ids
from ovbench.pipelines.text.metrics import repetition_units
from ovbench.pipelines.text.repetition import find_loop
from ovbench.schema.text import counted
from ovbench.schema.trial import Output

SENTENCES = (
    "There are seven days in a week, twelve months in a year, and twenty-four hours in a day. "
    "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday.",
    "Water freezes at zero degrees Celsius and boils at one hundred degrees Celsius. When it freezes, "
    "it turns into ice, and when it boils, it turns into steam.",
    "She opened the door, took off her coat and sat down at the kitchen table. It had been a long day, "
    "and all she wanted was a cup of tea and a good night's sleep.",
    "The Earth goes around the Sun, and the Moon goes around the Earth. The Sun rises in the east "
    "in the morning and sets in the west in the evening.",
    "If you have any questions about your order, please do not hesitate to contact us. We will do our "
    "best to get back to you as soon as possible.",
    "London is the capital of the United Kingdom, and it is one of the largest cities in Europe. "
    "Millions of people from all over the world visit it every year.",
)
"""Plain and predictable, so that any general model finds them easy."""
SENTENCE_BYTES = sum(len(text.encode()) for text in SENTENCES)
QUESTIONS = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan? Answer in one word.": "tokyo",
}
"""With a word that a right answer holds."""
OPENINGS = ("Once upon a time, a little girl went to the",)
"""For a model that only continues text."""
EVERYDAY = (
    "Hello, world! It's a fine day, isn't it?",
    "In 1984 they paid $3,205.50 for 17 of them (about 8%).",
    "First line\nsecond line\n\nA new paragraph",
)
UNUSUAL = (
    " one space before, two  between and    four more",
    "def add(a, b):\n\treturn a + b",
    "Größere Übungen für zwölf Bären an der Straße",
    "今天天气很好，我们去公园散步吧。",
    "Well done 🎉👍🏽 and thanks",
)
# In nats, for the log-probability of one right answer. On SmolLM2, [INST] costs 11 and a wrong role 2.4.
_CLEAR_LEAD = 3.0
_SOME_LEAD = 1.0


def new_tokens(prompt: str) -> int:
    """The user's own prompts get more."""
    return 48 if prompt in (*QUESTIONS, *OPENINGS) else 128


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
        if self.output.finish_reason == "repetition":
            return 1
        loop = None if self.ended else find_loop(repetition_units(self.output))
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
    """`lead` is how much likelier the model finds a right answer after the other template's prompt."""
    if not answers_well(theirs):
        return False
    if any(symptoms(ours)):
        return True
    return lead is not None and lead > (_CLEAR_LEAD if answers_well(ours) else _SOME_LEAD)
