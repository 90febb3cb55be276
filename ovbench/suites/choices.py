"""Multiple-choice items from a JSON Lines file."""

from dataclasses import dataclass
from pathlib import Path

from ovbench.schema.errors import InputError
from ovbench.suites.fields import refuse_unread
from ovbench.suites.formats import without_fence
from ovbench.suites.json_records import json_records
from ovbench.suites.records import all_records, shown
from ovbench.suites.text import read_user_text

_SHAPE = (
    'Write one object a line, such as {"context": "Two and two is", "choices": ["four", "six"], "answer": 0}.'
)


@dataclass(frozen=True)
class Item:
    place: str
    """The file and the line."""
    context: str
    choices: tuple[str, ...]
    answer: int


def load_choices(path: Path) -> list[Item]:
    items = []
    for record in all_records(json_records(without_fence(read_user_text(path)), path), path, "items", _SHAPE):
        place = f"{path}, {record.place}"
        try:
            items.append(_item(place, record.value))
        except InputError as error:
            raise InputError(f"{place}: {error.cause}", error.fix) from None
    return items


def _item(place: str, fields: object) -> Item:
    if not isinstance(fields, dict):
        raise InputError("this is not an object.", _SHAPE)
    for key in ("context", "choices", "answer"):
        if fields.get(key) is None:
            raise InputError(f'"{key}" is missing.', _SHAPE)
    context, choices = fields["context"], fields["choices"]
    if not isinstance(context, str):
        raise InputError('"context" is not text.', _SHAPE)
    if not isinstance(choices, list) or len(choices) < 2:
        raise InputError('"choices" is not a list of two or more.', _SHAPE)
    for index, choice in enumerate(choices):
        if not isinstance(choice, str) or not choice.strip():
            raise InputError(f"choice {index} is {shown(choice)}.", "Give each choice as text in quotes.")
    try:
        "".join([context, *choices]).encode()
    except UnicodeEncodeError:
        raise InputError("the text holds half of a surrogate pair.", "Remove that \\u escape.") from None
    refuse_unread(fields, ("context", "choices"), [context])
    return Item(place, context, tuple(choices), _answer(fields["answer"], len(choices)))


def _answer(value: object, count: int) -> int:
    # Not "1" in quotes, which may as well be the text of the right choice.
    if isinstance(value, bool) or not isinstance(value, int | float) or value not in range(count):
        raise InputError(
            f'"answer" is {shown(value)}, but with {count} choices it is a number from 0 to {count - 1}.',
            "Give the index of the right choice, counting from 0, without quotes.",
        )
    return int(value)
