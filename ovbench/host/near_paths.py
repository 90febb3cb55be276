"""Guess what a mistyped path was meant to be."""

import difflib
from pathlib import Path


def nearest_path(path: Path) -> Path | None:
    """Correct each part of the path in turn."""
    found = Path()
    try:
        for part in path.parts:
            if not (found / part).exists():
                names = {entry.name.lower(): entry.name for entry in found.iterdir()}
                close = difflib.get_close_matches(part.lower(), names, n=1, cutoff=0.75)
                if not close:
                    return None
                found /= names[close[0]]
            else:
                found /= part
    except (OSError, ValueError):
        return None
    return found
