"""The results that lie near the working directory, and the newest of them."""

import os
from collections.abc import Iterable
from pathlib import Path

from ovbench.schema.errors import InputError
from ovbench.schema.record import RunRecord
from ovbench.store.reader import RUN_FILE, read_record

LATEST = "latest"
USUAL_PLACES = (Path(), Path("results"))


def find_results(places: Iterable[Path]) -> tuple[dict[Path, RunRecord], list[InputError]]:
    """The result folders at or directly in these places, oldest first; and why any cannot be read."""
    records, errors = {}, []
    for path in (path for place in places for name in ("", "*/") for path in place.glob(name + RUN_FILE)):
        try:
            records[path.parent] = read_record(path)
        except InputError as error:
            errors.append(error)
    return dict(sorted(records.items(), key=lambda found: found[1].started_at)), errors


def named_folder(typed: Path) -> Path:
    """`latest` is the newest result, unless something has that name."""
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
