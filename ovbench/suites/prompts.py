"""Prompts from a built-in suite, a user's file or the command line."""

import difflib
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ovbench.schema.errors import InputError
from ovbench.schema.prompt import Prompt
from ovbench.suites.formats import read_records
from ovbench.suites.records import checked_text, to_prompt
from ovbench.suites.text import read_user_text

MAX_PROMPTS = 100_000


def suite_names() -> list[str]:
    return sorted(path.stem for path in _suite_folder().glob("*.jsonl"))


def load_prompts(file_or_suite: str) -> tuple[Prompt, ...]:
    """The prompts of a suite or a file. Those without an id get p1, p2, ... by position."""
    path = _locate(file_or_suite)
    records = list(islice(read_records(read_user_text(path), path), MAX_PROMPTS + 1))
    if not records:
        raise InputError(f"{path} holds no prompts.", "Add one, or name a built-in suite.")
    if len(records) > MAX_PROMPTS:
        raise InputError(f"{path} holds more than {MAX_PROMPTS:,} prompts.", "Split it into smaller files.")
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


def _nearest(path: Path, suites: list[str]) -> str | None:
    """The closest suite or neighbour of the first part of the path that is missing."""
    with suppress(OSError, ValueError):
        missing = next((part for part in (*reversed(path.parents), path) if not part.exists()), path)
        rest = path.relative_to(missing)
        choices = {entry.name.lower(): str(entry / rest) for entry in islice(missing.parent.iterdir(), 5000)}
        if len(path.parts) == 1:
            choices |= {spelling: suite for suite in suites for spelling in (suite, suite + path.suffix)}
        for match in difflib.get_close_matches(missing.name.lower(), choices, n=1):
            return choices[match]
    return None
