"""The texts that `doctor` tries a model with, all model-written, and what counts as a good answer to them.

A probe is one prompt that is put to the model. A symptom is what is visibly wrong with an answer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ovbench.pipelines.text.broken import broken_output
from ovbench.pipelines.text.checks.facts import Ids
from ovbench.pipelines.text.repetition import find_loop
from ovbench.pipelines.text.repetition_units import repetition_units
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
"""Texts for perplexity. They are plain and predictable, so that any general model finds them easy."""
SENTENCE_BYTES = sum(len(text.encode()) for text in SENTENCES)
QUESTIONS = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan? Answer in one word.": "tokyo",
}
"""Easy questions, each with a word that a right answer holds."""
OPENINGS = ("Once upon a time, a little girl went to the",)
"""Prompts for a model that has no chat template, and only continues text."""
EVERYDAY = (
    "Hello, world! It's a fine day, isn't it?",
    "In 1984 they paid $3,205.50 for 17 of them (about 8%).",
    "First line\nsecond line\n\nA new paragraph",
)
"""Texts for testing a tokenizer, of a kind that many prompts hold."""
UNUSUAL = (
    " one space before, two  between and    four more",
    "def add(a, b):\n\treturn a + b",
    "Größere Übungen für zwölf Bären an der Straße",
    "今天天气很好，我们去公园散步吧。",
    "Well done 🎉👍🏽 and thanks",
)
"""Texts for testing a tokenizer, of a kind that few prompts hold."""
# How far another template must raise the log-probability of a right answer, in nats, to count as better.
# On SmolLM2, a template in the [INST] format lowers it by 11, and one with a wrong role by 2.4.
_CLEAR_LEAD = 3.0
_SOME_LEAD = 1.0
# An easy question takes a few hundred tokens of thought. More would outlast the time limit on a slow CPU.
_MOST_THOUGHT_TOKENS = 512


def new_tokens(prompt: str) -> int:
    """Return the most tokens to generate for a prompt. The user's own prompts get more than ours."""
    is_built_in = prompt in QUESTIONS or prompt in OPENINGS
    return 48 if is_built_in else 128


@dataclass(frozen=True)
class Probe:
    """A prompt, ready to be put to the model."""

    text: str
    ids: Ids
    """The token ids of the prompt, with its chat template. A server's probes have none."""
    new_tokens: int
    expected: str | None = None
    """A word that a right answer holds, or None if any answer will do."""
    templated: bool = False
    thought_tokens: int = 0
    """How many more tokens the model gets, if it turns out to think before it answers."""

    @property
    def fits(self) -> bool:
        """Whether the prompt leaves room for an answer in the model's context."""
        return self.new_tokens > 0


def make_probe(text: str, ids: Ids, room: int | None, *, templated: bool) -> Probe:
    """Make a probe. `room` is the tokens that the context has left after the prompt, if that is known."""
    answer_tokens = new_tokens(text)
    thought_tokens = _MOST_THOUGHT_TOKENS
    if room is not None:
        answer_tokens = min(answer_tokens, room)
        thought_tokens = min(thought_tokens, room - answer_tokens)
    expected = QUESTIONS.get(text) if templated else None
    return Probe(text, ids, answer_tokens, expected, templated, thought_tokens)


@dataclass(frozen=True)
class Answer:
    """What the model wrote for a probe."""

    probe: Probe
    output: Output
    shown: str
    """The text of the output, with special tokens spelled out."""

    @property
    def ids(self) -> Ids:
        return self.output.token_ids or ()

    @property
    def ended(self) -> bool:
        """Whether the model ended the answer itself, before the limit of tokens."""
        return self.output.end_token_at is not None

    @property
    def loop_period(self) -> int | None:
        """The length in tokens of the answer's loop, or None if the answer ended or does not loop."""
        if self.output.finish_reason == "repetition":
            return 1
        if self.ended:
            return None
        loop = find_loop(repetition_units(self.output))
        return loop.period if loop else None

    @property
    def lacks_room(self) -> bool:
        """Whether a reasoning model's thought left it fewer tokens for its answer than others get."""
        thinking_tokens = self.output.thinking_tokens
        if not thinking_tokens or self.ended or self.symptom:
            return False
        return self.output.token_count - thinking_tokens < new_tokens(self.probe.text)

    @property
    def is_right(self) -> bool:
        """Whether this is a right answer to an easy question. What the model only thought does not count."""
        expected = self.probe.expected
        return expected is not None and expected in self.output.answer.lower()

    @property
    def is_unjudged(self) -> bool:
        """Whether the limit of tokens came before there was enough of an answer to judge."""
        if not self.lacks_room:
            return False
        if self.probe.expected:
            return not self.is_right
        return self.output.is_only_thought

    @property
    def misses(self) -> bool:
        """Whether this is a wrong answer to an easy question."""
        return bool(self.probe.expected) and not self.is_right and not self.is_unjudged

    @property
    def breakage(self) -> str | None:
        """What makes the output no usable text at all, such as that it is blank, or None if nothing does."""
        return broken_output(self.output, templated=self.probe.templated)

    @property
    def may_be_a_greedy_loop(self) -> bool:
        """Whether the answer loops in a way that greedy decoding alone could explain.

        A sound model may continue a text with one token throughout, but in a chat that is a fault.
        """
        if not self.loop_period:
            return False
        return not (self.probe.templated and self.breakage)

    @property
    def symptom(self) -> str | None:
        """What is wrong with the output whatever was asked, in words, or None if nothing is."""
        if breakage := self.breakage:
            return breakage
        if period := self.loop_period:
            place = " in its thought" if self.output.is_only_thought else ""
            return f"a loop of {counted(period, 'token')}{place}"
        if self.ended and self.output.is_only_thought:
            return "a thought and no answer"
        return None

    @property
    def sound(self) -> bool:
        """Whether the answer has no symptom and is not wrong. It may be unjudged, or too wordy to end."""
        return not self.symptom and not self.misses

    @property
    def sound_and_ended(self) -> bool:
        return self.ended and self.sound


def ask_with_room_to_think(ask: Callable[[Probe], Answer], probe: Probe) -> Answer:
    """Ask a probe, and again with more tokens if the model spent those of its answer on thought."""
    answer = ask(probe)
    if not answer.lacks_room or not probe.thought_tokens:
        return answer
    all_tokens = probe.new_tokens + probe.thought_tokens
    return ask(replace(probe, new_tokens=all_tokens, thought_tokens=0))


class BadAnswer(NamedTuple):
    answer: Answer
    symptom: str


def bad_answers(answers: Sequence[Answer]) -> list[BadAnswer]:
    """List the answers that are broken or loop, and the wrong ones if every easy question was missed.

    A small model may get one question wrong, so that alone is no symptom.
    """
    question_answers = [answer for answer in answers if answer.probe.expected]
    misses_every_question = all(answer.misses for answer in question_answers)
    bad = []
    for answer in answers:
        if symptom := answer.symptom:
            bad.append(BadAnswer(answer, symptom))
        elif misses_every_question and answer.misses:
            bad.append(BadAnswer(answer, "a wrong answer"))
    return bad


def all_right(answers: Sequence[Answer]) -> bool | None:
    """Tell whether easy questions got sound answers. Return None if that is mixed, or none can be judged."""
    verdicts = {answer.sound for answer in answers if not answer.is_unjudged}
    return verdicts.pop() if len(verdicts) == 1 else None


def answers_well(answers: Sequence[Answer]) -> bool:
    """Tell whether every answer is sound, and at least one of them ended."""
    return all(answer.sound for answer in answers) and any(answer.ended for answer in answers)


def other_template_is_better(
    other_answers: Sequence[Answer], own_answers: Sequence[Answer], lead: float | None
) -> bool:
    """Tell whether the model does better with another chat template than with the one in effect.

    `lead` is how much likelier, in nats, the model finds a right answer after the other template's prompt.
    It is None if that was not measured. It decides only where neither template gives a bad answer.
    """
    if not answers_well(other_answers):
        return False
    if bad_answers(own_answers):
        return True
    if lead is None:
        return False
    needed_lead = _CLEAR_LEAD if answers_well(own_answers) else _SOME_LEAD
    return lead > needed_lead
