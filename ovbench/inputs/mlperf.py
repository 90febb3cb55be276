"""MLPerf Client's prompt files: settings, and beside them a list of "prompts".

An item of that list is a text, or has a text for each of some roles. In an agent's scenario, the items are
the messages of one conversation, and those of the "agent" are its recorded answers.
"""

import os
from pathlib import Path

from ovbench.inputs.records import Fields, checked_text, shown
from ovbench.inputs.text import note, read_user_text
from ovbench.schema.errors import InputError

# In the order in which the texts of one item are sent.
_ROLES_BY_KEY = {"system": "system", "user": "user", "assistant": "assistant", "agent": "assistant"}


def take_settings(fields: Fields, items: list[object]) -> Fields:
    """Take MLPerf Client's settings out of the fields, and return what they mean for each prompt.

    The rest of "model_config" stays in `fields` under dotted names, so that it is reported as unused. For a
    file in any other form, nothing is taken.
    """
    match fields:
        case {"model_config": {"search": {"max_length": length, **search}, **config}}:
            del fields["model_config"]
            fields |= {f"model_config.{name}": value for name, value in config.items()}
            fields |= {f"model_config.search.{name}": value for name, value in search.items()}
            # Before MLPerf Client 2, each prompt was a string with one model's chat template in it.
            wants_template = fields.pop("apply_chat_template", False)
            if not wants_template and all(isinstance(item, str) for item in items):
                return {"max_new_tokens": length, "raw": True}
            return {"max_new_tokens": length}
    return {}


def with_texts_of_files(items: list[object], path: Path, encoding: str | None) -> list[object]:
    """Replace each name of a file with its text, as "prompt_files" asks. `path` is the prompt file."""
    filled: list[object] = []
    for number, item in enumerate(items, 1):
        try:
            if isinstance(item, dict):
                roles = [key for key in item if key in _ROLES_BY_KEY]
                texts = {key: _text_of(item[key], path.parent, encoding) for key in roles}
                filled.append(item | texts)
            else:
                filled.append(_text_of(item, path.parent, encoding))
        except InputError as error:
            raise InputError(f"{path}, item {number}: {error.cause}", error.fix) from error
    return filled


def is_scenario(items: list[object]) -> bool:
    """Tell whether the items are an agent's conversation. Elsewhere, "agent" may be a prompt's label."""
    return any(isinstance(item, dict) and item.keys() == {"agent"} for item in items)


def scenario_record(items: list[object], path: Path) -> Fields:
    """Join the items of a scenario into the record of one conversation that is replayed."""
    messages = []
    other_fields: Fields = {}
    if not is_scenario(items[:2]):
        note(f"{path}: the first item is left out. It is MLPerf Client's warm-up, and ovbench has its own.")
        items = items[1:]
    for item in items:
        texts = item if isinstance(item, dict) else {"user": item}
        for key, role in _ROLES_BY_KEY.items():
            if key in texts:
                messages.append({"role": role, "content": texts[key]})
        other_fields |= {f"prompts.{key}": texts[key] for key in texts if key not in _ROLES_BY_KEY}
    return other_fields | {"messages": messages, "replay": True}


def _text_of(name: object, folder: Path, encoding: str | None) -> str:
    """Read a file that a prompt file names.

    It has to lie in that file's folder, so that a downloaded scenario cannot send just any file to a server.
    """
    relative = Path(os.path.normpath(checked_text(name, "the name of a file")))
    if not str(name).isprintable() or not _lies_within(folder, relative):
        raise InputError(
            f'with "prompt_files", {shown(name)} has to name a file in the same folder, or below it.',
            "Move that file there.",
        )
    return read_user_text(folder / relative, encoding)


def _lies_within(folder: Path, relative: Path) -> bool:
    """Tell whether a path stays in the folder, also where it leads through a link."""
    if relative.anchor or os.pardir in relative.parts:
        return False
    return Path(os.path.realpath(folder / relative)).is_relative_to(os.path.realpath(folder))
