"""Read paths as users type them."""

import os
from pathlib import Path


def expand_home(typed: str | Path) -> Path:
    """Replace a leading ~ or ~user with that home folder. Where no such user exists, it is a plain name."""
    # Path.expanduser would raise an error for an unknown user.
    return Path(os.path.expanduser(typed))  # noqa: PTH111
