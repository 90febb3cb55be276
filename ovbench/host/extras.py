"""Have start.py install an extra at the moment when it is needed, in the .venv that start.py has made.

Any other environment is the user's own, and is never changed. Run as a program, this file runs start.py, and
makes it exit if the parent process dies.
"""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Literal

from ovbench.host.children import exit_with_parent
from ovbench.host.installer import run_installer
from ovbench.schema.errors import InputError

Extra = Literal["export", "eval", "fleet"]
_SIZES = {"export": "about 6 GB on Linux", "eval": "about 0.4 GB", "fleet": "about 50 MB"}
# start.py keeps a file in this folder for each extra that it has installed to the end.
_STAMPS = Path(sys.prefix, "installed-by-start")
_START = Path(sys.prefix).parent / "start.py"


def is_installed_on_demand(extra: Extra) -> bool:
    """Tell whether this is the environment of start.py, and that has yet to install the extra."""
    return _STAMPS.is_dir() and _START.is_file() and not (_STAMPS / extra).exists()


def install_on_demand(extra: Extra) -> None:
    """Install an extra if that is up to start.py. The caller still has to check for its libraries."""
    if not is_installed_on_demand(extra):
        return
    print(f"Installing the {extra} extra into {sys.prefix}, once: {_SIZES[extra]}.", file=sys.stderr)
    if failure := run_installer(__name__, ["install", extra]):
        raise InputError(f"the {extra} extra could not be installed.", failure)
    importlib.invalidate_caches()


if __name__ == "__main__":
    exit_with_parent()
    runpy.run_path(str(_START), run_name="__main__")
