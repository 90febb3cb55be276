"""The Python environments that workers run in, which may have other releases of OpenVINO."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbench import registry
from ovbench.schema.address import is_address
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.machine import Environment
from ovbench.schema.model import ModelInfo
from ovbench.schema.plan import split_label
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

CURRENT = "current"
_PACKAGE = "openvino-tokenizers"


@dataclass(frozen=True)
class Interpreter:
    name: str | None
    """None where the plan chose no environment."""
    executable: str | None
    """None for the one that we run in."""
    environment: Environment


def survey(arguments: Sequence[str], runtime: str, own: Environment) -> list[Interpreter]:
    """Ask each environment for its versions and devices. Unlabelled ones are named by their OpenVINO."""
    if not arguments:
        return [Interpreter(None, None, own)]
    found = []
    for label, typed in map(split_label, arguments):
        executable = None if typed == CURRENT else _executable(typed)
        environment = own if executable is None else _ask(typed, executable, runtime)
        found.append(
            (label or f"OpenVINO {environment.versions.get('openvino')}", typed, executable, environment)
        )
    uses = Counter(name for name, *_ in found)
    return [
        Interpreter(name if uses[name] == 1 else f"{name} ({typed})", executable, environment)
        for name, typed, executable, environment in found
    ]


def _executable(typed: str) -> str:
    # Symlinks are not resolved: the link is what makes a virtual environment one.
    path = Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111
    for candidate in (
        path / "bin" / "python",
        path / "Scripts" / "python.exe",
        path / "python.exe",
        path,
        typed,
    ):
        if executable := shutil.which(candidate):
            return str(executable)
    raise InputError(
        f"there is no Python at {typed}.",
        f'Give --python an interpreter, a virtual environment, or "{CURRENT}".',
    )


def _ask(typed: str, executable: str, runtime: str) -> Environment:
    try:
        with Worker(runtime, executable) as worker:
            return worker.call(calls.environment)
    except (OvbenchError, OSError, ValueError) as error:
        raise InputError(
            f"a worker does not start in {typed}: {error}",
            "It needs Python 3.11 or newer with: pip install openvino-genai pydantic psutil",
        ) from None


def tokenizer_is_newer(model: ModelInfo, environment: Environment) -> str | None:
    """The release that converted it, if so. Its tokenizer can crash an older one, as 2026.4 does 2026.3."""
    converter, runtime = (
        _release(versions.get(_PACKAGE, "")) for versions in (model.exporter_versions, environment.versions)
    )
    return ".".join(map(str, converter)) if runtime and converter > runtime else None


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def runtime_for(models: Iterable[str], runtime: str) -> str:
    """Choose a worker's runtime. One that only asks servers starts sooner, and needs no OpenVINO."""
    only_servers = all(is_address(split_label(model)[1]) for model in models)
    return f"ovbench.{registry.place_of('client')}" if only_servers else runtime
