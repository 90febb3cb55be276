"""A Plan from a TOML file. Its keys are the options of `ovbench run`."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

from ovbench.inputs.text import read_user_text
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_NESTING, MAX_PLAN_BYTES, TOO_DEEP, is_too_deep, levels_of
from ovbench.schema.options import OPTIONS, Option
from ovbench.schema.plan import Plan, parse_plan, split_label

# tomllib takes memory by the square of a key's parts, so these are looked for first.
_DEEP_KEY = re.compile(
    rf"""(?:^|[\[{{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){{{MAX_NESTING}}}""",
    re.ASCII | re.MULTILINE,
)


def read_plan(path: Path, overrides: Mapping[str, object] | None = None) -> Plan:
    overrides = overrides or {}
    encoding = str(overrides.get("encoding", "")) or None
    table = _table(read_user_text(path, encoding, max_bytes=MAX_PLAN_BYTES), path)
    values: dict[str, object] = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key in values:
            raise InputError(f"{path} sets {key} twice.", "Keep one, with a list of all its values.")
        values[key] = value
        if key in OPTIONS and OPTIONS[key].is_path:
            values[key] = _with_paths(OPTIONS[key], value, path.parent)
    _refuse_keys_under_a_table(path, table)
    try:
        return parse_plan({**values, **overrides}, name=lambda key: f'"{key}"')
    except InputError as error:
        raise InputError(f"{path}: {error.cause}", error.fix) from None


def _table(text: str, path: Path) -> dict[str, object]:
    too_deep = InputError(f"{path} is {TOO_DEEP}.", "A plan holds only values and lists of them.")
    too_large = InputError(f"{path} holds a whole number of more than 64 bits.", "Correct it.")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}.",
            "Text needs straight quotes, and a Windows path single ones: models = ['C:\\models\\a'].",
        ) from None
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise too_large from None
    if is_too_deep(table):
        raise too_deep
    if any(isinstance(one, int) and one.bit_length() > 64 for level in levels_of(table) for one in level):
        raise too_large
    return table


def _refuse_keys_under_a_table(path: Path, table: Mapping[str, object]) -> None:
    """A TOML table takes every key below it, which would turn a setting into a model or property."""
    headings = [key for key, option in OPTIONS.items() if option.is_labelled or option.is_keyed]
    for heading in headings:
        inner = table.get(heading)
        for key in inner if isinstance(inner, dict) else ():
            if key.replace("-", "_") in Plan.model_fields:
                raise InputError(
                    f'{path}: "{key}" stands under [{heading}].', "Move it above the first [table]."
                )


def _with_paths(option: Option, value: object, folder: Path) -> object:
    """Paths are relative to the plan, so that it runs from any working directory."""
    if option.is_labelled and isinstance(value, dict) and all(isinstance(one, str) for one in value.values()):
        value = [f"{label}={one}" for label, one in value.items()]
    if isinstance(value, list):
        return [_with_paths(option, one, folder) if isinstance(one, str) else one for one in value]
    if not isinstance(value, str):
        return value
    label, place = split_label(value) if option.is_labelled else (None, value)
    if place and folder != Path() and os.path.exists(folder / place):  # noqa: PTH110
        place = str(folder / place)
    return f"{label}={place}" if label else place
