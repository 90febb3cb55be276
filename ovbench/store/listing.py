"""Find the result folders near the working directory, and the newest of them."""

import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from ovbench.schema.errors import InputError
from ovbench.schema.record import RunRecord
from ovbench.store.reader import RUN_FILE, TRIALS_FILE, read_record

LATEST = "latest"
USUAL_PLACES = (Path(), Path("results"))


def result_folders(places: Iterable[Path], *, at_any_depth: bool = False) -> list[Path]:
    """Find the result folders at or directly in these places, or with `at_any_depth` anywhere below them.

    Links are followed, and a folder with several paths is listed only once.
    """
    folders = []
    visited = set()
    waiting = deque((place, 0) for place in places)
    while waiting:
        folder, depth = waiting.popleft()
        real_path = folder.resolve()
        is_new = real_path not in visited
        visited.add(real_path)
        if is_new and _is_result_folder(folder):
            folders.append(folder)
        # A link may lead back up, so only a place that was asked for is entered again.
        if depth == 0 or (at_any_depth and is_new):
            for subfolder in sorted(folder.glob("*/")):
                waiting.append((subfolder, depth + 1))
    return folders


def _is_result_folder(folder: Path) -> bool:
    return os.path.lexists(folder / RUN_FILE) or os.path.lexists(folder / TRIALS_FILE)


def find_results(places: Iterable[Path]) -> tuple[dict[Path, RunRecord], list[InputError]]:
    """Read the records of the result folders at or directly in these places.

    Return the records by folder, oldest first, and an error for each record that cannot be read.
    """
    records = {}
    errors = []
    for folder in result_folders(places):
        if not os.path.lexists(folder / RUN_FILE):
            continue
        try:
            records[folder] = read_record(folder / RUN_FILE)
        except InputError as error:
            errors.append(error)
    oldest_first = sorted(records, key=lambda folder: records[folder].started_at)
    return {folder: records[folder] for folder in oldest_first}, errors


def named_folder(typed: Path) -> Path:
    """Return the folder that is meant. `latest` is the newest result, unless something has that name."""
    if str(typed) != LATEST or os.path.lexists(typed):
        return typed
    records, errors = find_results(USUAL_PLACES)
    if errors:
        raise InputError(
            f"{LATEST} is unknown, since a result cannot be read: {errors[0].cause}",
            "Name the folder that you mean; `ovbench list` shows them.",
        )
    if not records:
        raise InputError(
            f"{LATEST} names the newest result in this folder or in results/, and there is none.",
            "Give the result's own folder.",
        )
    return list(records)[-1]
