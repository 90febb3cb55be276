"""Prompts from a built-in suite, a user's file or the command line."""

import difflib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ovbench.inputs.records import Record, all_records, checked_text, to_prompt
from ovbench.inputs.text import nearest_path, read_user_text, without_fence
from ovbench.schema.case import Prompt
from ovbench.schema.errors import InputError

# Brackets and then a key, a string or nothing: "[INST] Hello" and "{name} is here" are prose.
_JSON_START = re.compile(r"""\s*+[\[{][\s\[\]{}]*+(?:["'“]|\w+\s*:\s*["']|\Z)""")


def suite_names() -> list[str]:
    return sorted(path.stem for path in _suite_folder().glob("*.jsonl"))


def load_prompts(file_or_suite: str, encoding: str | None = None) -> tuple[Prompt, ...]:
    """The prompts of a suite or a file. Those without an id get p1, p2, ... by position."""
    # os.path, since pathlib raises on an unknown ~user or a name that is too long.
    path = Path(os.path.expanduser(file_or_suite))  # noqa: PTH111
    exists = bool(file_or_suite) and os.path.exists(path)  # noqa: PTH110
    if (suite := file_or_suite if exists else file_or_suite.lower()) in suite_names():
        lines = (_suite_folder() / f"{suite}.jsonl").read_bytes().splitlines()
        return tuple(to_prompt(json.loads(line), f"p{position}") for position, line in enumerate(lines, 1))
    if not exists:
        raise _not_found(file_or_suite, path)
    records = all_records(_records(path, encoding), path, "prompts", "Add one, or name a built-in suite.")
    prompts = []
    places: dict[str, str] = {}
    for position, (place, value) in enumerate(records, 1):
        try:
            prompt = to_prompt(value, f"p{position}")
        except InputError as error:
            raise InputError(f"{path}, {place}: {error.cause}", error.fix) from error
        if prompt.id in places:
            raise InputError(
                f'{path}, {place}: the id "{prompt.id}" is already used by {places[prompt.id]}.',
                "Give each prompt an id of its own.",
            )
        places[prompt.id] = place
        prompts.append(prompt)
    return tuple(prompts)


def prompts_from_texts(texts: Sequence[str]) -> tuple[Prompt, ...]:
    """One prompt for each text, exactly as given."""
    return tuple(
        Prompt(id=f"p{position}", turns=(checked_text(text, f"prompt {position}"),))
        for position, text in enumerate(texts, 1)
    )


def _suite_folder() -> Path:
    """The wheel carries the suites inside the package; a checkout has them at its top."""
    package = Path(__file__).resolve().parent
    packaged = package / "builtin"
    return packaged if packaged.is_dir() else package.parents[1] / "prompts"


def _not_found(name: str, path: Path) -> InputError:
    suites = suite_names()
    alike = difflib.get_close_matches(path.stem.lower(), suites, n=1) if len(path.parts) == 1 else []
    nearest = nearest_path(path) or next(iter(alike), None)
    hint = f'Did you mean "{nearest}"?' if nearest else "Check the path; to give a prompt's text, use -p."
    return InputError(
        f'there is no prompt file or suite "{name}".', f"{hint} The suites are: {', '.join(suites)}."
    )


def _records(path: Path, encoding: str | None) -> Iterator[Record]:
    """Each reader is imported only for a file that needs it."""
    text = without_fence(read_user_text(path, encoding))
    if _JSON_START.match(text):
        from ovbench.inputs.json_records import json_records

        return json_records(text, path)
    from ovbench.inputs.table_records import line_records

    return line_records(text, path)
