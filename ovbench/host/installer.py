"""Write and run the commands that install libraries, whichever tool has made this Python environment.

pip and uv do not read each other's settings, such as the index, and pipx and `uv tool` keep only what they
have installed themselves. So a command is for the tool that installed ovbench.
"""

import json
import shutil
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ovbench.host.children import run_child
from ovbench.host.installer_log import ending
from ovbench.schema.text import shell_line

# What our `uv tool install` repeats of a receipt, which is uv's record of how a tool was installed.
_REPEATED_KEYS = {"requirements", "python", "entrypoints"}
_PLAIN_REQUIREMENT_KEYS = {"name", "extras", "specifier"}


def pip_install(python: str | None = None) -> list[str]:
    """Return the words that stand for `pip install` here. `python` is another environment to install into."""
    if uses_uv():
        return ["uv", "pip", "install", "--python", python or sys.executable]
    if python:
        return [sys.executable, "-m", "pip", "--python", python, "install"]
    return [sys.executable, "-m", "pip", "install"]


def uses_uv() -> bool:
    """Tell whether uv has installed ovbench and is on PATH. Otherwise pip is used, which is always there."""
    return _install_record("INSTALLER").strip() == "uv" and bool(shutil.which("uv"))


def run_installer(module: str, arguments: Sequence[str]) -> str | None:
    """Run a module of ours that installs something, in a child. Return why it failed, or else None."""
    with tempfile.TemporaryFile() as log:
        status = run_child(module, arguments, log)
        if status == 0:
            return None
        log.seek(0)
        output = log.read().decode(errors="replace")
    return ending(output) or f"The installer ended with status {status}, and printed nothing."


def upgrade_command(*libraries: str) -> str:
    return shell_line([*pip_install(), "--upgrade", *libraries])


def install_hint(extra: str) -> str:
    """Return a sentence with the command that adds an extra, which is a set of optional dependencies.

    No package index holds ovbench, so the command never asks one for "ovbench[extra]". Where it can, it
    names the libraries alone, since the clone or the wheel that ovbench came from may be gone.
    """
    libraries = _libraries_of_extra(extra)
    if not libraries:
        command = shell_line([*pip_install(), f".[{extra}]"])
        return f"Install the {extra} extra, in the clone of ovbench:\n  {command}"
    receipt = Path(sys.prefix, "uv-receipt.toml")
    if receipt.is_file() and (source := _source()):
        command = _uv_tool_install(extra, source, receipt)
    elif name := _pipx_name():
        # Without --force, pipx refuses a library that another has brought along.
        command = shell_line(["pipx", "inject", "--force", name, *libraries])
    else:
        command = shell_line([*pip_install(), *libraries])
    return f"Install the {extra} extra:\n  {command}"


def _libraries_of_extra(extra: str) -> list[str]:
    """List the requirements of an extra. The list is empty if ovbench itself is not installed."""
    try:
        requirements = metadata.requires("ovbench") or []
    except metadata.PackageNotFoundError:
        return []
    libraries = []
    for requirement in requirements:
        library, _, marker = requirement.partition(";")
        if extra in marker:
            libraries.append(library)
    return libraries


def _install_record(name: str) -> str:
    """Return the text of a file that the installer has left about ovbench, or "" if there is none."""
    try:
        return metadata.distribution("ovbench").read_text(name) or ""
    except metadata.PackageNotFoundError:
        return ""


def _pipx_name() -> str | None:
    """Return the name by which pipx knows this environment. With --suffix, that is not "ovbench"."""
    prefix = Path(sys.prefix)
    # The passing environments of `pipx run` lie elsewhere, and have no name.
    if prefix.parent.name == "venvs" and (prefix / "pipx_metadata.json").is_file():
        return prefix.name
    return None


def _source() -> str | None:
    """Return the address that ovbench was installed from, or None if that is unknown or gone."""
    # Imported here, since it takes long, and every export imports this module.
    from urllib.request import url2pathname

    origin = json.loads(_install_record("direct_url.json") or "{}")
    address: str | None = origin.get("url")
    if not address:
        return None
    parts = urlsplit(address)
    if parts.scheme == "file" and not Path(url2pathname(parts.path)).exists():
        return None
    if repository := origin.get("vcs_info"):
        address = f"{repository['vcs']}+{address}"
        if revision := repository.get("requested_revision"):
            address += f"@{revision}"
    if subdirectory := origin.get("subdirectory"):
        address += f"#subdirectory={subdirectory}"
    return address


def _uv_tool_install(extra: str, source: str, receipt: Path) -> str:
    """Write the `uv tool install` that made this environment, with one more extra.

    `uv tool upgrade` removes what was added in any other way, and this command what it does not repeat.
    """
    tool = tomllib.loads(receipt.read_text(encoding="utf-8"))["tool"]
    words = ["uv", "tool", "install"]
    if python := tool.get("python"):
        words += ["--python", python]
    is_whole = tool.keys() <= _REPEATED_KEYS
    # ovbench need not be the tool itself, which comes first. It can have been added to another with --with.
    for position, requirement in enumerate(tool["requirements"]):
        if requirement["name"] == "ovbench":
            extras = sorted({*requirement.get("extras", ()), extra})
            text = f"ovbench[{','.join(extras)}] @ {source}"
        elif requirement.keys() <= _PLAIN_REQUIREMENT_KEYS:
            text = _plain_requirement(requirement)
        else:
            is_whole = False
            continue
        if "editable" in requirement:
            words.append("--with-editable" if position else "--editable")
        elif position:
            words.append("--with")
        words.append(text)
    command = shell_line(words)
    if is_whole:
        return command
    return f"{command}\nAdd the other options that you gave it, or uv forgets them. They are in {receipt}."


def _plain_requirement(requirement: dict[str, Any]) -> str:
    text: str = requirement["name"]
    if extras := requirement.get("extras"):
        text += f"[{','.join(extras)}]"
    return f"{text}{requirement.get('specifier', '')}"
