"""What belongs to a question in published data sets: the passage that it is about, and its choices.

A record is one question of such a set, as a dict of fields. A `take_` function removes the fields that it
reads from the record, so that unused fields can be reported.
"""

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
_CHOICE_COLUMN = re.compile(r"(?:option|choice|op)(?P<label>[a-j]|[0-9]{1,2})|(?P<letter>[a-j])")
# A label such as "A." or "2)", or the start of a line with or without a bullet.
_BEFORE_A_CHOICE = r"(?:(?<!\w)\w{1,2}[.):\]]\s*|\n[-*• \t]*)"


class Choices(NamedTuple):
    """The choices of a multiple-choice question."""

    labels: list[str]
    texts: list[str]
    has_own_labels: bool
    """Whether the labels are the file's. Otherwise it gave a plain list, which was labelled here."""

    def lines(self) -> str:
        """Write each choice on a line of its own, as in "A. four"."""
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
    """Copy a record, with the stem and choices lifted out of "question", as ARC and OpenBookQA nest them."""
    match fields.get("question"):
        case {"stem": stem, **rest}:
            inner_fields = {str(name): value for name, value in rest.items()}
            return {**fields, **inner_fields, "question": stem}
    return dict(fields)


def take_passages(fields: Fields, question: str) -> list[str]:
    """Take the passages that the question is about, and return those that it does not quote already.

    A field that is not text, or a list of texts, stays in the record.
    """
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
    """Join a pair of a title and its sentences into one text. Anything else comes back as it is."""
    match item:
        case [str(title), list(sentences)] if all(isinstance(sentence, str) for sentence in sentences):
            body = " ".join(sentence.strip() for sentence in sentences)
            return f"{title}\n{body}"
    return item


def take_choices(fields: Fields) -> Choices | None:
    """Take the choices, from one field or from a column for each.

    None means that the record has no choices in a known form. Its fields then stay.
    """
    for name in CHOICES_FIELDS:
        if choices := _choices_in(fields.get(name)):
            del fields[name]
            return choices
    return _take_choice_columns(fields)


def _choices_in(value: object) -> Choices | None:
    """Read the choices in one field, or return None if it has none of the known forms."""
    if isinstance(value, str):
        # A table can only hold a list as text.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    match value:
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            return _choices_from_pairs(zip(labels, texts, strict=True))
        case dict() if all(len(label) == 1 for label in value):
            return _choices_from_pairs((label.upper(), text) for label, text in value.items())
        case list() if all(isinstance(item, dict) for item in value):
            return _choices_from_pairs((item.get("label"), item.get("text")) for item in value)
        case list():
            return _choices_from_list(value)
    return None


def _take_choice_columns(fields: Fields) -> Choices | None:
    """Take choices that have a column each, named like "Option A" or else by a letter alone."""
    # Both map a choice's label, such as "A", to the name of its column.
    named_columns: dict[str, str] = {}
    letter_columns: dict[str, str] = {}
    for name in fields:
        match = _CHOICE_COLUMN.fullmatch(bare_name(name))
        if not match:
            continue
        if match["label"]:
            named_columns[match["label"].upper()] = name
        else:
            letter_columns[match["letter"].upper()] = name
    # Without a "c", columns "a" and "b" are as often two numbers or two stored answers as they are choices.
    if not named_columns and not letter_columns.keys() >= {"A", "B", "C"}:
        return None
    columns = named_columns or letter_columns
    # The padding puts 2 before 10.
    labels = sorted(columns, key=lambda label: label.zfill(2))
    choices = _choices_from_pairs((label, fields[columns[label]]) for label in labels)
    if choices:
        for name in columns.values():
            del fields[name]
    return choices


def _choices_from_pairs(pairs: Iterable[tuple[object, object]]) -> Choices | None:
    """Make choices of (label, text) pairs, or return None unless there are two or more, all text or numbers.

    A question may have fewer choices than its table has columns, so empty ones are left out.
    """
    choices = Choices([], [], has_own_labels=True)
    for label, text in pairs:
        if is_empty(text):
            continue
        if not _is_text_or_number(label) or not _is_text_or_number(text):
            return None
        choices.labels.append(_as_text(label, "a choice's label"))
        choices.texts.append(_as_text(text, f"choice {choices.labels[-1]}"))
    return choices if len(choices.texts) > 1 else None


def _choices_from_list(items: list[object]) -> Choices | None:
    """Label a plain list of choices from A, or from 1 if the letters do not suffice.

    None means that the list is not two or more texts or numbers.
    """
    if len(items) < 2 or is_empty(items) or not all(map(_is_text_or_number, items)):
        return None
    texts = [_as_text(item, f"choice {index}") for index, item in enumerate(items)]
    if len(texts) <= len(ascii_uppercase):
        labels = list(ascii_uppercase[: len(texts)])
    else:
        labels = [str(number) for number in range(1, len(texts) + 1)]
    return Choices(labels, texts, has_own_labels=False)


def without_repeated_labels(choices: Choices) -> Choices:
    """Drop the labels that some sets repeat in the texts, as in "(A) four", if every text starts with one."""
    texts = []
    for label, text in zip(choices.labels, choices.texts, strict=True):
        match = re.fullmatch(rf"\(?{re.escape(label)}(?:\)|[.:]\s)\s*(\S.*)", text, re.DOTALL)
        if not match:
            return choices
        texts.append(match[1])
    return Choices(choices.labels, texts, has_own_labels=True)


def _is_text_or_number(value: object) -> bool:
    return isinstance(value, str | int | float)


def _as_text(value: object, subject: str) -> str:
    return checked_text(value, subject) if isinstance(value, str) else json.dumps(value)
