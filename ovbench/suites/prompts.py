"""Prompts from a built-in suite, a user's file or the command line."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path

from ovbench.host.near_paths import nearest_path
from ovbench.schema.errors import InputError
from ovbench.schema.prompt import Prompt
from ovbench.suites.formats import read_records
from ovbench.suites.records import all_records, checked_text, to_prompt
from ovbench.suites.text import read_user_text


def suite_names() -> list[str]:
    return sorted(path.stem for path in _suite_folder().glob("*.jsonl"))


def load_prompts(file_or_suite: str) -> tuple[Prompt, ...]:
    """The prompts of a suite or a file. Those without an id get p1, p2, ... by position."""
    path = _locate(file_or_suite)
    found = read_records(read_user_text(path), path)
    records = all_records(found, path, "prompts", "Add one, or name a built-in suite.")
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


def _locate(name: str) -> Path:
    # os.path, since pathlib raises on an unknown ~user or a name that is too long.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    exists = bool(name) and os.path.exists(path)  # noqa: PTH110
    suites = suite_names()
    if name in suites or (name.lower() in suites and not exists):
        return _suite_folder() / f"{name.lower()}.jsonl"
    if exists:
        return path
    nearest = _nearest(path, suites)
    hint = f'Did you mean "{nearest}"?' if nearest else "Check the path; to give a prompt's text, use -p."
    raise InputError(
        f'there is no prompt file or suite "{name}".', f"{hint} The suites are: {', '.join(suites)}."
    )


def _nearest(path: Path, suites: list[str]) -> Path | str | None:
    if (near := nearest_path(path)) and near != path:
        return near
    alike = difflib.get_close_matches(path.stem.lower(), suites, n=1) if len(path.parts) == 1 else []
    return next(iter(alike), None)
