"""How to install an extra into the environment that we run in."""

import sys
from importlib import metadata
from typing import Literal

from ovbench.schema.text import shell_line


def install_hint(extra: Literal["export", "eval", "fleet"]) -> str:
    """Names the libraries, not "ovbench[extra]": no index holds ovbench, and its clone may be gone."""
    try:
        declared = [line.partition(";") for line in metadata.requires("ovbench") or ()]
    except metadata.PackageNotFoundError:
        declared = []
    libraries = [library for library, _, marker in declared if extra in marker]
    where = "" if libraries else ", in the clone of ovbench"
    command = shell_line([sys.executable, "-m", "pip", "install", *(libraries or [f".[{extra}]"])])
    return f"Install the {extra} extra{where}:\n  {command}"
