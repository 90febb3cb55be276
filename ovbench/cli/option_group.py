"""From declared options to the classes that cyclopts fills, and from what was typed to a Plan's values.

Values are only split here. The Plan is what checks them.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter

from ovbench.schema.errors import InputError
from ovbench.schema.options import OPTIONS, Option, option_name

T = TypeVar("T")


def help_section(title: str, order: int) -> Parameter:
    """Make each field of a dataclass an option, under this title in --help."""
    return Parameter(name="*", group=Group(title, sort_key=order))


def option_group(title: str, order: int, options: Sequence[Option]) -> Callable[[type[T]], type[T]]:
    """Make a class a dataclass with a field for each option. `plan_values` reads those fields."""

    def add_fields(group: type[T]) -> type[T]:
        annotations = dict(group.__annotations__)
        for option in options:
            annotations[option.key] = _annotation(option)
            setattr(group, option.key, _field(option))
        group.__annotations__ = annotations
        as_dataclass = dataclass(frozen=True, kw_only=True)(group)
        return help_section(title, order)(as_dataclass)

    return add_fields


def _annotation(option: Option) -> object:
    parameter = Parameter(
        name=option.flags,
        help=option.help,
        metavar=_metavar(option),
        allow_leading_hyphen=option.is_text and not option.is_keyed,
    )
    if option.is_repeatable:
        return Annotated[list[str], parameter]
    if _takes_a_value(option):
        return Annotated[str | None, parameter]
    return Annotated[bool, parameter]


def _field(option: Option) -> object:
    metadata = {"option": option}
    if option.is_repeatable:
        return field(default_factory=list, metadata=metadata)
    if _takes_a_value(option):
        return field(default=None, metadata=metadata)
    return field(default=False, metadata=metadata)


def _metavar(option: Option) -> str | None:
    if _is_swept_switch(option):
        return "[off,on]"
    if option.is_list:
        return f"{option.metavar},..."
    return option.metavar or None


def _takes_a_value(option: Option) -> bool:
    return option.is_list or not option.is_switch


def _is_swept_switch(option: Option) -> bool:
    return option.is_switch and option.is_list


def spell_out_switches(words: Sequence[str]) -> list[str]:
    """Add =on to a switch that could take a list and has none, since cyclopts knows only one or the other."""
    flags = {option_name(key) for key, option in OPTIONS.items() if _is_swept_switch(option)}
    spelled = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        has_a_list = set(following.lower().split(",")) <= {"on", "off"}
        if word in flags and not has_a_list:
            spelled.append(f"{word}=on")
        else:
            spelled.append(word)
    return spelled


def plan_values(*groups: Any) -> dict[str, object]:
    """Collect the options that were given. A field that no Option declares is passed on as it was typed."""
    values: dict[str, object] = {}
    for group in filter(None, groups):
        for group_field in fields(group):
            value = getattr(group, group_field.name)
            if value is None or value is False or value == []:
                continue
            if option := group_field.metadata.get("option"):
                value = parse_value(option, value)
            values[group_field.name] = value
    return values


def parse_value(option: Option, typed: Any) -> object:
    """Split what was typed, which is a list of texts for a repeatable option."""
    if option.is_keyed:
        return _table(option, typed)
    if not option.is_list:
        return typed
    if option.is_repeatable:
        return [item for text in typed for item in _items(text)]
    if option.key == "device":
        return _devices(typed)
    return _items(typed)


def _table(option: Option, assignments: Sequence[str]) -> dict[str, Any]:
    flag = option_name(option.key)
    table: dict[str, Any] = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        key = name.strip()
        if not key or not text:
            raise InputError(f'{flag} "{name}" lacks a key or a value.', f"Write {flag} KEY=VALUE.")
        if option.is_list:
            table.setdefault(key, []).extend(map(_scalar, _items(text)))
        else:
            table[key] = _scalar(text)
    return table


def _devices(text: str) -> list[str]:
    """In AUTO:GPU,CPU the commas belong to the device."""
    plain, colon, candidates = text.partition(":")
    *others, last = _items(plain)
    return [*others, last + colon + candidates]


def _items(text: str) -> list[str]:
    if text.endswith(","):
        raise InputError(f'the list "{text}" ends with a comma.', "Write a list without spaces, such as 1,2.")
    return [item.strip() for item in text.split(",")]


def _scalar(text: str) -> object:
    """Numbers and switches get their type: an NPU, for one, refuses "1024" as text."""
    try:
        value = json.loads(text.lower())
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)) else text
