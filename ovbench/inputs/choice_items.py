"""The items of a --choices file: a context, the choices that may follow it, and which one is right."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ovbench.inputs.json_records import json_records
from ovbench.inputs.messages import refuse_tools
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
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_FILE_BYTES
from ovbench.schema.text import listed

_SHAPE = (
    'Write one object a line, such as {"context": "Two and two is", "choices": ["four", "six"], '
    '"answer": 0}, or a table with the columns question, A, B, C, D and answer.'
)
_QUESTION_FIELDS = ("question", "question_stem", "prompt")
_ANSWER_FIELDS = ("answer", "answerkey", "answer_index", "answer_idx")


@dataclass(frozen=True)
class Item:
    place: str
    """The file and the line."""
    context: str
    choices: tuple[str, ...]
    answer: int


def load_choices(path: Path, encoding: str | None = None) -> list[Item]:
    items, unused = [], []
    for record in all_records(_records(path, encoding), path, "items", _SHAPE):
        place = f"{path}, {record.place}"
        if not isinstance(record.value, dict):
            raise InputError(f"{place}: this is not an object.", _SHAPE)
        fields = with_plain_question(record.value)
        try:
            items.append(_take_item(fields, place))
        except InputError as error:
            raise InputError(f"{place}: {error.cause}", error.fix) from None
        unused += filled_names(fields)
    note_unused(path, unused)
    return items


def _records(path: Path, encoding: str | None) -> Iterator[Record]:
    data = read_bytes(path, MAX_FILE_BYTES)
    try:
        if data.startswith(ZIP_START):
            from ovbench.inputs.workbook import read_sheets

            return sheet_records(read_sheets(data, path), path, None)
        text = without_fence(as_text(data, path, encoding))
        if format_suffix(path) in TABLE_SUFFIXES and not text.lstrip().startswith(("{", "[")):
            return line_records(text, path, None)
    except NoColumnError:
        raise InputError(f'{path} has no "question" column.', _SHAPE) from None
    return json_records(text, path)


def _take_item(fields: Fields, place: str) -> Item:
    refuse_tools(fields)
    is_question = fields.get("context") is None
    context = _take_context(fields)
    choices = take_choices(fields)
    if not choices:
        raise InputError('there is no list of two or more "choices".', _SHAPE)
    if is_question:
        choices = without_repeated_labels(choices)
    return Item(place, context, tuple(choices.texts), _take_answer(fields, choices))


def _take_context(fields: Fields) -> str:
    """Take "context" as it is written, unless there is a question to put after it."""
    written = fields.get("context")
    if written is not None and not isinstance(written, str):
        raise InputError('"context" is not text.', _SHAPE)
    for name in _QUESTION_FIELDS:
        if is_empty(fields.get(name)):
            continue
        question = checked_text(fields.pop(name), f'"{name}"')
        if not is_phrase_of(question, written or ""):
            # In the words of lm-eval's ARC task, so that the figures can be compared.
            return "\n".join([*take_passages(fields, question), f"Question: {question}", "Answer:"])
    if written is None:
        raise InputError('"question" or "context" is missing.', _SHAPE)
    del fields["context"]
    return written if is_empty(written) else checked_text(written, '"context"')


def _take_answer(fields: Fields, choices: Choices) -> int:
    names = [name for name in _ANSWER_FIELDS if not is_empty(fields.get(name))]
    if not names:
        raise InputError('"answer" is missing.', _SHAPE)
    meant = {name: index for name in names if (index := _index_of(fields[name], choices)) is not None}
    for name, index in meant.items():
        # "answer" may be a choice's text that looks like another's label, such as blood group "B".
        is_confirmed = name != "answer" and fields.get("answer") == choices.texts[index]
        if is_confirmed or len(set(meant.values())) == 1:
            for used in meant:
                del fields[used]
            return index
    if meant:
        raise InputError(
            f"{listed(map(shown, meant))} mean different choices.", "Keep the one that is right."
        )
    labels = f"{choices.labels[0]} to {choices.labels[-1]}"
    cause = f"{shown(names[0])} is {shown(fields[names[0]])}, but "
    if _is_numbered(choices):
        raise InputError(f"{cause}the choices are numbered from {labels}.", "Give the right choice's number.")
    count = len(choices.texts)
    raise InputError(
        f"{cause}with {count} choices it is a number from 0 to {count - 1}, or one of {labels}.",
        "Give the right choice's letter. In JSON, its index from 0 will do too, without quotes.",
    )


def _index_of(answer: object, choices: Choices) -> int | None:
    """Find the choice that an index, a label or a choice's own text means, if that is beyond doubt."""
    if isinstance(answer, bool):
        return None
    if isinstance(answer, int | float) and not _is_numbered(choices):
        return int(answer) if answer in range(len(choices.texts)) else None
    written = str(answer).strip()
    by_label = {index for index, label in enumerate(choices.labels) if label.upper() == written.upper()}
    by_text = {index for index, text in enumerate(choices.texts) if text.strip() == written}
    if by_label and choices.has_own_labels:
        meant = by_label
    elif written.isdigit():
        # "1" in quotes may be an index from 0, a place from 1, or the text of a choice.
        meant = set()
    else:
        meant = by_label | by_text
    return meant.pop() if len(meant) == 1 else None


def _is_numbered(choices: Choices) -> bool:
    return choices.has_own_labels and choices.labels[0].isdigit()
