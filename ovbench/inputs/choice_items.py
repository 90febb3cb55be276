"""The items of a --choices file: a context, the choices that may follow it, and which one is right.

A record is one JSON object or table row, as a dict of fields. A `take_` function removes the fields that it
reads from the record, so that unused fields can be reported.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ovbench.inputs.json_records import json_records
from ovbench.inputs.questions import (
    Choices,
    take_choices,
    take_passages,
    with_plain_question,
    without_repeated_labels,
)
from ovbench.inputs.records import (
    Fields,
    Record,
    all_records,
    checked_text,
    filled_names,
    is_empty,
    is_phrase_of,
    note_unused,
    shown,
)
from ovbench.inputs.table_records import TABLE_SUFFIXES, NoColumnError, line_records, sheet_records
from ovbench.inputs.text import ZIP_START, as_text, format_suffix, read_bytes, without_fence
from ovbench.inputs.tools import TOOL_FIELDS
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_FILE_BYTES
from ovbench.schema.text import listed

_FORMAT_ADVICE = (
    'Write one object a line, such as {"context": "Two and two is", "choices": ["four", "six"], '
    '"answer": 0}, or a table with the columns question, A, B, C, D and answer.'
)
_QUESTION_FIELDS = ("question", "question_stem", "prompt")
_ANSWER_FIELDS = ("answer", "answerkey", "answer_index", "answer_idx")


@dataclass(frozen=True)
class Item:
    """One multiple-choice question."""

    place: str
    """The file and the line."""
    context: str
    choices: tuple[str, ...]
    answer: int
    """The index of the right choice."""


def load_choices(path: Path, encoding: str | None = None) -> list[Item]:
    """Read the items of a JSON file, a table or a workbook, and warn of the fields that are not used."""
    items = []
    unused = []
    for record in all_records(_records(path, encoding), path, "items", _FORMAT_ADVICE):
        place = f"{path}, {record.place}"
        if not isinstance(record.value, dict):
            raise InputError(f"{place}: this is not an object.", _FORMAT_ADVICE)
        fields = with_plain_question(record.value)
        try:
            items.append(_take_item(fields, place))
        except InputError as error:
            raise InputError(f"{place}: {error.cause}", error.fix) from None
        unused += filled_names(fields)
    note_unused(path, unused)
    return items


def _records(path: Path, encoding: str | None) -> Iterator[Record]:
    """Return the records of a workbook, of a file that is named as a table, or else of JSON."""
    data = read_bytes(path, MAX_FILE_BYTES)
    try:
        if data.startswith(ZIP_START):
            from ovbench.inputs.workbook import read_sheets

            return sheet_records(read_sheets(data, path), path, None)
        text = without_fence(as_text(data, path, encoding))
        if format_suffix(path) in TABLE_SUFFIXES and not text.lstrip().startswith(("{", "[")):
            return line_records(text, path, None)
    except NoColumnError:
        raise InputError(f'{path} has no "question" column.', _FORMAT_ADVICE) from None
    return json_records(text, path)


def _take_item(fields: Fields, place: str) -> Item:
    for name in TOOL_FIELDS:
        if not is_empty(fields.get(name)):
            raise InputError(
                f'the record has "{name}", but choices are scored without tools.', "Remove them."
            )
    # The choices after a "context" continue its text, so they stay as they are written.
    is_question = fields.get("context") is None
    context = _take_context(fields)
    choices = take_choices(fields)
    if not choices:
        raise InputError('there is no list of two or more "choices".', _FORMAT_ADVICE)
    if is_question:
        choices = without_repeated_labels(choices)
    return Item(place, context, tuple(choices.texts), _take_answer(fields, choices))


def _take_context(fields: Fields) -> str:
    """Take the text that the choices follow.

    That is "context" as it is written. But if the record has a question that the context does not hold, it
    is any passages, the context among them, followed by "Question: ..." and "Answer:".
    """
    written = fields.get("context")
    if written is not None and not isinstance(written, str):
        raise InputError('"context" is not text.', _FORMAT_ADVICE)
    for name in _QUESTION_FIELDS:
        if is_empty(fields.get(name)):
            continue
        question = checked_text(fields.pop(name), f'"{name}"')
        if not is_phrase_of(question, written or ""):
            # In the words of lm-eval's ARC task, so that the figures can be compared.
            passages = take_passages(fields, question)
            return "\n".join([*passages, f"Question: {question}", "Answer:"])
    if written is None:
        raise InputError('"question" or "context" is missing.', _FORMAT_ADVICE)
    del fields["context"]
    if is_empty(written):
        return written
    return checked_text(written, '"context"')


def _take_answer(fields: Fields, choices: Choices) -> int:
    """Take the index of the right choice.

    Where several fields give an answer they have to agree, unless "answer" is the text of the choice that
    another field means. A field that means no choice stays in the record, if another field does mean one.
    """
    names = [name for name in _ANSWER_FIELDS if not is_empty(fields.get(name))]
    if not names:
        raise InputError('"answer" is missing.', _FORMAT_ADVICE)
    indexes_by_field = {}
    for name in names:
        index = _index_of(fields[name], choices)
        if index is not None:
            indexes_by_field[name] = index
    if not indexes_by_field:
        raise _unknown_answer_error(names[0], fields[names[0]], choices)

    all_agree = len(set(indexes_by_field.values())) == 1
    for name, index in indexes_by_field.items():
        # "answer" may be a choice's text that looks like another's label, such as blood group "B".
        is_confirmed = name != "answer" and fields.get("answer") == choices.texts[index]
        if is_confirmed or all_agree:
            for used_name in indexes_by_field:
                del fields[used_name]
            return index
    raise InputError(
        f"{listed(map(shown, indexes_by_field))} mean different choices.", "Keep the one that is right."
    )


def _unknown_answer_error(name: str, answer: object, choices: Choices) -> InputError:
    labels = f"{choices.labels[0]} to {choices.labels[-1]}"
    cause = f"{shown(name)} is {shown(answer)}, but "
    if _is_numbered(choices):
        return InputError(
            f"{cause}the choices are numbered from {labels}.", "Give the right choice's number."
        )
    fix = "Give the right choice's letter. In JSON, its index from 0 will do too, without quotes."
    if isinstance(answer, str) and answer.strip().isdigit():
        return InputError(
            f"{cause}a number in quotes or in a table could count from 0 or from 1, or be a choice's text.",
            fix,
        )
    count = len(choices.texts)
    return InputError(
        f"{cause}with {count} choices it is a number from 0 to {count - 1}, or one of {labels}.",
        fix,
    )


def _index_of(answer: object, choices: Choices) -> int | None:
    """Return the index of the choice that an answer means, which may be an index, a label or a choice's text.

    None means that it fits no choice, or could fit several.
    """
    if isinstance(answer, bool):
        return None
    if isinstance(answer, int | float) and not _is_numbered(choices):
        return int(answer) if answer in range(len(choices.texts)) else None
    written = str(answer).strip()
    by_label = {index for index, label in enumerate(choices.labels) if label.upper() == written.upper()}
    by_text = {index for index, text in enumerate(choices.texts) if text.strip() == written}
    if by_label and choices.has_own_labels:
        candidates = by_label
    elif written.isdigit():
        # "1" in quotes may be an index from 0, a place from 1, or the text of a choice.
        candidates = set()
    else:
        candidates = by_label | by_text
    return candidates.pop() if len(candidates) == 1 else None


def _is_numbered(choices: Choices) -> bool:
    """Tell whether the file labels its choices with numbers, so that a number is a label and no index."""
    return choices.has_own_labels and choices.labels[0].isdigit()
