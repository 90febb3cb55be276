"""What belongs to a question in published sets: the passage that it is about, and its choices."""

import contextlib
import json
import re
from collections.abc import Iterable
from string import ascii_uppercase
from typing import NamedTuple

from ovbench.inputs.records import Fields, bare_name, checked_text, is_empty, is_phrase_of

PASSAGE_FIELDS = ("context", "passage", "article")  # SQuAD, BoolQ, RACE
CHOICES_FIELDS = ("choices", "options")  # MMLU and ARC, MMLU-Pro
# As in A, "Option A", choice_1 and MedMCQA's opa.
_CHOICE_COLUMN = re.compile(r"(?:option|choice|op)([a-j]|[0-9]{1,2})|([a-j])")
_BEFORE_A_CHOICE = r"(?:(?<!\w)\w{1,2}[.):\]]\s*|\n[-*• \t]*)"


class Choices(NamedTuple):
    labels: list[str]
    texts: list[str]
    has_own_labels: bool
    """Otherwise the file gave a plain list, which was lettered from A."""

    def lines(self) -> str:
        return "\n".join(f"{label}. {text}" for label, text in zip(self.labels, self.texts, strict=True))

    def are_in(self, question: str) -> bool:
        """Tell whether the question lists them already, each after a label or at the start of a line."""
        for text in map(str.strip, self.texts):
            if text not in question or not re.search(_BEFORE_A_CHOICE + re.escape(text), question):
                return False
        return True


def is_choice_column(name: str) -> bool:
    return bool(_CHOICE_COLUMN.fullmatch(bare_name(name)))


def with_plain_question(fields: Fields) -> Fields:
    """Lift the stem and the choices out of "question", where ARC's and OpenBookQA's own files have them."""
    match fields.get("question"):
        case {"stem": stem, **rest}:
            return {**fields, **{str(name): value for name, value in rest.items()}, "question": stem}
    return dict(fields)


def take_passages(fields: Fields, question: str) -> list[str]:
    """Take the texts that the question is about, and give those that it does not hold already."""
    passages = []
    for name in PASSAGE_FIELDS:
        parts = _paragraphs(fields.get(name))
        if all(isinstance(part, str) for part in parts):
            fields.pop(name)
            passages += [checked_text(part, f'"{name}"') for part in parts if not is_empty(part)]
    return [passage for passage in passages if not is_phrase_of(passage, question)]


def _paragraphs(value: object) -> list[object]:
    """List a passage's parts. HotpotQA has a title and a list of sentences for each, in two forms."""
    match value:
        case {"title": list(titles), "sentences": list(bodies)} if len(titles) == len(bodies):
            return [_paragraph(list(pair)) for pair in zip(titles, bodies, strict=True)]
        case list():
            return [_paragraph(item) for item in value]
    return [value]


def _paragraph(item: object) -> object:
    match item:
        case [str(title), list(sentences)] if all(isinstance(sentence, str) for sentence in sentences):
            body = " ".join(sentence.strip() for sentence in sentences)
            return f"{title}\n{body}"
    return item


def take_choices(fields: Fields) -> Choices | None:
    """Take the choices, from one field or from a column for each. A field of any other form stays."""
    for name in CHOICES_FIELDS:
        if choices := _choices_in(fields.get(name)):
            del fields[name]
            return choices
    return _take_columns(fields)


def _choices_in(value: object) -> Choices | None:
    if isinstance(value, str):
        # A table can only hold a list as text.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    match value:
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            return _labelled(zip(labels, texts, strict=True))
        case dict() if all(len(label) == 1 for label in value):
            return _labelled((label.upper(), text) for label, text in value.items())
        case list() if all(isinstance(item, dict) for item in value):
            return _labelled((item.get("label"), item.get("text")) for item in value)
        case list():
            return _lettered(value)
    return None


def _take_columns(fields: Fields) -> Choices | None:
    named: dict[str, str] = {}
    lettered: dict[str, str] = {}
    for name in fields:
        if found := _CHOICE_COLUMN.fullmatch(bare_name(name)):
            columns = named if found[1] else lettered
            columns[(found[1] or found[2]).upper()] = name
    # Alone, "a" and "b" are as often two numbers or two stored answers.
    if not named and not lettered.keys() >= {"A", "B", "C"}:
        return None
    columns = named or lettered
    labels = sorted(columns, key=lambda label: label.zfill(2))
    choices = _labelled((label, fields[columns[label]]) for label in labels)
    if choices:
        for name in columns.values():
            del fields[name]
    return choices


def _labelled(pairs: Iterable[tuple[object, object]]) -> Choices | None:
    """A question may have fewer choices than its table has columns, so empty ones are left out."""
    choices = Choices([], [], has_own_labels=True)
    for label, text in pairs:
        if is_empty(text):
            continue
        if not _is_plain(label) or not _is_plain(text):
            return None
        choices.labels.append(_as_text(label, "a choice's label"))
        choices.texts.append(_as_text(text, f"choice {choices.labels[-1]}"))
    return choices if len(choices.texts) > 1 else None


def _lettered(items: list[object]) -> Choices | None:
    if len(items) < 2 or is_empty(items) or not all(map(_is_plain, items)):
        return None
    texts = [_as_text(item, f"choice {index}") for index, item in enumerate(items)]
    if len(texts) <= len(ascii_uppercase):
        labels = list(ascii_uppercase[: len(texts)])
    else:
        labels = [str(number) for number in range(1, len(texts) + 1)]
    return Choices(labels, texts, has_own_labels=False)


def without_repeated_labels(choices: Choices) -> Choices:
    """Drop the letters that some sets write into each choice, as in "(A) four"."""
    texts = []
    for label, text in zip(choices.labels, choices.texts, strict=True):
        found = re.fullmatch(rf"\(?{re.escape(label)}(?:\)|[.:]\s)\s*(\S.*)", text, re.DOTALL)
        if not found:
            return choices
        texts.append(found[1])
    return Choices(choices.labels, texts, has_own_labels=True)


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int | float)


def _as_text(value: object, what: str) -> str:
    return checked_text(value, what) if isinstance(value, str) else json.dumps(value)
