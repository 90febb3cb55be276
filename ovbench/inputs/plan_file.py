"""Reading a Plan from a TOML file, whose keys are the options of `ovbench run`."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

from ovbench.inputs.messages import read_messages
from ovbench.inputs.records import note_unused
from ovbench.inputs.text import read_user_text, without_fence
from ovbench.inputs.tools import take_tools
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_NESTING, MAX_PLAN_BYTES, TOO_DEEP, is_too_deep, levels_of
from ovbench.schema.options import OPTIONS, Option
from ovbench.schema.plan import DRAFT_WORDS, Plan, parse_plan, split_label, with_paths_in_rules

_PATHS_IN_RULES = ("model", "models", "lora")
# A dotted key with too many parts. tomllib takes memory by the square of their number, so this is looked for
# before the file is parsed.
_DEEP_KEY = re.compile(
    rf"""(?:^|[\[{{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){{{MAX_NESTING}}}""",
    re.ASCII | re.MULTILINE,
)


def read_plan(path: Path, overrides: Mapping[str, object] | None = None) -> Plan:
    """Read and check a plan file. `overrides` are values by option name that replace those in the file."""
    overrides = overrides or {}
    encoding = str(overrides.get("encoding", "")) or None
    text = read_user_text(path, encoding, max_bytes=MAX_PLAN_BYTES)
    table = _parse_toml(without_fence(text), path)

    values: dict[str, object] = {}
    for written_key, value in table.items():
        key = written_key.replace("-", "_")
        if key in values:
            raise InputError(f"{path} sets {key} twice.", "Keep one, with a list of all its values.")
        if key in OPTIONS and OPTIONS[key].is_path:
            values[key] = _resolve_paths(OPTIONS[key], value, path.parent)
        else:
            values[key] = value
    _refuse_options_under_a_table(path, table)

    try:
        if "prompt" in values:
            values["prompt"] = _with_messages_read(values["prompt"], path)
        plan = parse_plan({**values, **overrides}, name=lambda key: f'"{key}"')
    except InputError as error:
        raise InputError(f"{path}: {error.cause}", error.fix) from None
    plan = with_paths_in_rules(
        plan, ("draft_model",), lambda typed: _draft_beside_the_plan(typed, path.parent)
    )
    return with_paths_in_rules(plan, _PATHS_IN_RULES, lambda typed: _beside_the_plan(typed, path.parent))


def _with_messages_read(prompt: object, path: Path) -> object:
    """Read the "messages" and the tools of a prompt's table, or of each in a list, as a prompt file's are."""
    if isinstance(prompt, list):
        return [_with_messages_read(item, path) for item in prompt]
    if not isinstance(prompt, dict):
        return prompt
    fields = dict(prompt)
    tools = take_tools(fields)
    if "messages" in fields:
        if not fields.keys().isdisjoint(("turns", "history", "recorded")):
            raise InputError('a prompt has "messages" beside "turns" or "history".', "Keep one form.")
        replay = fields.pop("replay") if isinstance(fields.get("replay"), bool) else None
        conversation = read_messages(fields.pop("messages"), replay=replay, has_tools=bool(tools))
        note_unused(path, conversation.unused)
        fields |= {
            "turns": conversation.turns,
            "history": conversation.history,
            "recorded": conversation.recorded,
        }
    return fields | {"tools": tools}


def _parse_toml(text: str, path: Path) -> dict[str, object]:
    """Parse TOML, and refuse it if it is invalid, too deeply nested or holds a huge number."""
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
        # Python refuses to convert a number of thousands of digits.
        raise too_large from None
    if is_too_deep(table):
        raise too_deep
    for level in levels_of(table):
        if any(isinstance(value, int) and value.bit_length() > 64 for value in level):
            raise too_large
    return table


def _refuse_options_under_a_table(path: Path, table: Mapping[str, object]) -> None:
    """Refuse an option that was written below a heading such as [models].

    A TOML table takes every key below it, which would turn the option into a model or a property.
    """
    # The options that may be written as a table, of labels and paths or of keys and values.
    headings = [key for key, option in OPTIONS.items() if option.is_labelled or option.is_keyed]
    for heading in headings:
        inner_table = table.get(heading)
        if not isinstance(inner_table, dict):
            continue
        for key in inner_table:
            if key.replace("-", "_") in Plan.model_fields:
                raise InputError(
                    f'{path}: "{key}" stands under [{heading}].', "Move it above the first [table]."
                )


def _resolve_paths(option: Option, value: object, folder: Path) -> object:
    """Look for an option's paths in the plan's folder, so that the plan runs from any working directory.

    A table of labels and paths becomes a list of LABEL=PATH. Whatever is not text comes back as it is.
    """
    if (
        option.is_labelled
        and isinstance(value, dict)
        and all(isinstance(path, str) for path in value.values())
    ):
        value = [f"{label}={path}" for label, path in value.items()]
    if isinstance(value, list):
        return [_resolve_path(option, item, folder) for item in value]
    return _resolve_path(option, value, folder)


def _resolve_path(option: Option, value: object, folder: Path) -> object:
    """Look for one path in the plan's folder. A LABEL= before the path is kept."""
    if not isinstance(value, str):
        return value
    if option.key == "draft_model":
        return _draft_beside_the_plan(value, folder)
    label = None
    path = value
    if option.is_labelled:
        label, path = split_label(value)
    path = _beside_the_plan(path, folder)
    return f"{label}={path}" if label else path


def _draft_beside_the_plan(typed: str, folder: Path) -> str:
    """Look for a draft model in the plan's folder. The word mtp never means a folder of that name."""
    return typed if typed.lower() in DRAFT_WORDS else _beside_the_plan(typed, folder)


def _beside_the_plan(path: str, folder: Path) -> str:
    """Put the plan's folder before a path that exists in it.

    Any other value stays as it is, since it may be a Hub id, a suite or a path from the working directory.
    """
    if path and folder != Path() and os.path.exists(folder / path):  # noqa: PTH110
        return str(folder / path)
    return path
