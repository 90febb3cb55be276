"""Find the Python environments that --python names, which may have other releases of OpenVINO.

A worker, the child process that measures, can run in any of them. Its `runtime` is the name of the module
that gives it its backend.
"""

import re
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ovbench import registry
from ovbench.host.installer import pip_install
from ovbench.host.paths import expand_home
from ovbench.schema.address import is_address
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.machine import Environment
from ovbench.schema.model import ModelInfo
from ovbench.schema.plan import split_label
from ovbench.schema.text import shell_line
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

CURRENT = "current"
_TOKENIZERS_PACKAGE = "openvino-tokenizers"


@dataclass(frozen=True)
class Interpreter:
    """A Python environment that workers run in."""

    name: str | None
    """The environment's name in reports, or None where the plan chose no environment."""
    executable: str | None
    """The path of its Python, or None for the one that we run in."""
    environment: Environment


def survey_interpreters(arguments: Sequence[str], runtime: str, current: Environment) -> list[Interpreter]:
    """Ask each environment of --python for its versions and devices. `current` describes our own.

    An argument is [LABEL=]PATH. One without a label is named by its OpenVINO version. Where a name would
    occur twice, the path is added to it.
    """
    if not arguments:
        return [Interpreter(None, None, current)]
    surveyed = []
    for argument in arguments:
        label, typed = split_label(argument)
        if typed == CURRENT:
            executable = None
            environment = current
        else:
            executable = _find_executable(typed)
            environment = _ask_for_environment(typed, executable, runtime)
        name = label or f"OpenVINO {environment.versions.get('openvino')}"
        surveyed.append((typed, Interpreter(name, executable, environment)))

    name_counts = Counter(interpreter.name for _, interpreter in surveyed)
    interpreters = []
    for typed, interpreter in surveyed:
        if name_counts[interpreter.name] == 1:
            interpreters.append(interpreter)
        else:
            interpreters.append(replace(interpreter, name=f"{interpreter.name} ({typed})"))
    return interpreters


def _find_executable(typed: str) -> str:
    """Find the Python that was typed as an environment's folder, as a file, or as a command on the PATH."""
    # Symlinks are not resolved: the link is what makes a virtual environment one.
    path = expand_home(typed).absolute()
    candidates = (path / "bin" / "python", path / "Scripts" / "python.exe", path / "python.exe", path, typed)
    for candidate in candidates:
        if executable := shutil.which(candidate):
            return str(executable)
    raise InputError(
        f"there is no Python at {typed}.",
        f'Give --python an interpreter, a virtual environment, or "{CURRENT}".',
    )


def _ask_for_environment(typed: str, executable: str, runtime: str) -> Environment:
    try:
        with Worker(runtime, executable) as worker:
            return worker.call(calls.environment)
    except (OvbenchError, OSError, ValueError) as error:
        command = shell_line([*pip_install(executable), "openvino-genai", "pydantic", "psutil"])
        raise InputError(
            f"a worker does not start in {typed}: {error}",
            f"It needs Python 3.11 or newer with: {command}",
        ) from None


def newer_tokenizer_release(model: ModelInfo, environment: Environment) -> str | None:
    """Return the release that converted the model's tokenizer if it is newer than this environment's.

    Such a tokenizer can crash the older release: one converted by 2026.4 crashes 2026.3. None means that the
    converting release is not newer, or that a version is unknown.
    """
    converted_by = _major_and_minor(model.exporter_versions.get(_TOKENIZERS_PACKAGE, ""))
    installed = _major_and_minor(environment.versions.get(_TOKENIZERS_PACKAGE, ""))
    if installed and converted_by > installed:
        return ".".join(str(number) for number in converted_by)
    return None


def _major_and_minor(version: str) -> tuple[int, ...]:
    numbers = re.findall(r"\d+", version)
    return tuple(int(number) for number in numbers[:2])


def runtime_for(models: Iterable[str], runtime: str) -> str:
    """Choose a worker's runtime: the HTTP client if all the models are servers, or else `runtime`.

    A worker that only asks servers starts sooner, and needs no OpenVINO.
    """
    for model in models:
        _, typed = split_label(model)
        if not is_address(typed):
            return runtime
    return f"ovbench.{registry.place_of('client')}"
