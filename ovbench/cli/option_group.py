"""Turn declared options into the classes that cyclopts fills, and what was typed into a Plan's values.

A Plan is the checked description of a run. Values are only split here, and the Plan is what checks them.
An `Option` can be a switch (it needs no value), a list (commas separate values), repeatable, or keyed
(KEY=VALUE).
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter

from ovbench.schema.errors import InputError
from ovbench.schema.options import OPTIONS, Option, option_name

T = TypeVar("T")


def help_section(title: str, order: int) -> Parameter:
    """Return a decorator that makes each field of a dataclass an option, under this title in --help."""
    return Parameter(name="*", group=Group(title, sort_key=order))


def option_group(title: str, order: int, options: Sequence[Option]) -> Callable[[type[T]], type[T]]:
    """Return a decorator that makes a class a dataclass with a field for each option, for `plan_values`."""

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
    """Return the type of an option's field, with its flags and help for cyclopts. Values stay text."""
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
    """Return the dataclass field of an option. Its default stands for "not given"."""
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
    """Tell whether an option is a switch that may also take a list, off,on, to measure both."""
    return option.is_switch and option.is_list


def spell_out_switches(words: Sequence[str]) -> list[str]:
    """Add =on to each switch that could take the list off,on and was given alone.

    cyclopts has no flag with an optional value, so such a switch is declared as always taking one.
    """
    flags = {option_name(key) for key, option in OPTIONS.items() if _is_swept_switch(option)}
    spelled = []
    for word, next_word in pairwise([*words, ""]):
        next_items = set(next_word.lower().split(","))
        has_a_list = next_items <= {"on", "off"}
        if word in flags and not has_a_list:
            spelled.append(f"{word}=on")
        else:
            spelled.append(word)
    return spelled


def plan_values(*groups: Any) -> dict[str, object]:
    """Collect the options that were given, by their keys. A group is None if it got no option.

    A field that no Option declares is passed on as it was typed.
    """
    values: dict[str, object] = {}
    for group in groups:
        if not group:
            continue
        for group_field in fields(group):
            value = getattr(group, group_field.name)
            if value is None or value is False or value == []:
                continue
            if option := group_field.metadata.get("option"):
                value = parse_value(option, value)
            values[group_field.name] = value
    return values


def parse_value(option: Option, typed: Any) -> object:
    """Split an option's text into the list or dict that it stands for. A repeatable one has several texts."""
    if option.is_keyed:
        return _parse_assignments(option, typed)
    if not option.is_list:
        return typed
    if option.is_repeatable:
        items = []
        for text in typed:
            items += _split_list(text)
        return items
    if option.key == "device":
        return _split_devices(typed)
    return _split_list(typed)


def _parse_assignments(option: Option, assignments: Sequence[str]) -> dict[str, Any]:
    """Make a dict of KEY=VALUE texts. For a list option, each key collects a list of values."""
    flag = option_name(option.key)
    table: dict[str, Any] = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        key = name.strip()
        if not key or not text:
            raise InputError(f'{flag} "{name}" lacks a key or a value.', f"Write {flag} KEY=VALUE.")
        if option.is_list:
            values = [_parse_scalar(item) for item in _split_list(text)]
            table.setdefault(key, []).extend(values)
        else:
            table[key] = _parse_scalar(text)
    return table


def _split_devices(text: str) -> list[str]:
    """Split a list of devices. Commas after a colon belong to the last device, as in CPU,AUTO:GPU,CPU."""
    before_colon, colon, candidates = text.partition(":")
    *others, last = _split_list(before_colon)
    return [*others, last + colon + candidates]


def _split_list(text: str) -> list[str]:
    if text.endswith(","):
        raise InputError(f'the list "{text}" ends with a comma.', "Write a list without spaces, such as 1,2.")
    return [item.strip() for item in text.split(",")]


def _parse_scalar(text: str) -> object:
    """Turn a finite number, true or false into its type, and leave other text as it is.

    A property needs its real type: an NPU, for one, refuses the text "1024" where it expects a number.
    """
    try:
        value = json.loads(text.lower())
    except (ValueError, RecursionError):
        return text
    # A bool is an int too.
    if isinstance(value, int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    return text
