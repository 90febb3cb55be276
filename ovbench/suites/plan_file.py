"""A Plan from a TOML file. Its keys are the options of `ovbench run`."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path

from ovbench.schema.errors import InputError
from ovbench.schema.plan import Plan, parse_plan, split_label
from ovbench.suites.text import read_user_text

_PATH_KEYS = (
    "models",
    "draft_model",
    "lora",
    "prompts",
    "chat_template",
    "python",
    "text",
    "choices",
    "include_path",
    "reference",
)
_LABELLED_KEYS = ("models", "python")


def read_plan(path: Path, overrides: Mapping[str, object] | None = None) -> Plan:
    try:
        table = tomllib.loads(read_user_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}.",
            "Text needs straight quotes, and a Windows path single ones: models = ['C:\\models\\a'].",
        ) from None
    except RecursionError:
        raise InputError(
            f"{path} is nested too deeply.", "A plan holds only values and lists of them."
        ) from None
    values: dict[str, object] = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key in values:
            raise InputError(f"{path} sets {key} twice.", "Keep one, with a list of all its values.")
        values[key] = _with_paths(key, value, path.parent) if key in _PATH_KEYS else value
    _refuse_keys_under_a_table(path, table)
    try:
        return parse_plan({**values, **(overrides or {})}, name=lambda key: f'"{key}"')
    except InputError as error:
        raise InputError(f"{path}: {error.cause}", error.fix) from None


def _refuse_keys_under_a_table(path: Path, table: Mapping[str, object]) -> None:
    """A TOML table takes every key below it, which would turn a setting into a model or property."""
    for heading in ("models", "python", "set", "template_var"):
        inner = table.get(heading)
        for key in inner if isinstance(inner, dict) else ():
            if key.replace("-", "_") in Plan.model_fields:
                raise InputError(
                    f'{path}: "{key}" stands under [{heading}].', "Move it above the first [table]."
                )


def _with_paths(key: str, value: object, folder: Path) -> object:
    """Paths are relative to the plan, so that it runs from any working directory."""
    if (
        isinstance(value, dict)
        and key in _LABELLED_KEYS
        and all(isinstance(one, str) for one in value.values())
    ):
        value = [f"{label}={one}" for label, one in value.items()]
    if isinstance(value, list):
        return [_with_paths(key, one, folder) if isinstance(one, str) else one for one in value]
    if not isinstance(value, str):
        return value
    label, place = split_label(value) if key in _LABELLED_KEYS else (None, value)
    if place and folder != Path() and os.path.exists(folder / place):  # noqa: PTH110
        place = str(folder / place)
    return f"{label}={place}" if label else place
