"""Start the process of a worker, which is the child that holds a model and measures it.

This module imports little, so that a command can start its first workers before its own imports. A worker's
`runtime` is the name of the module that gives it its backend.
"""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from ovbench.host.children import end_child, start_child
from ovbench.registry import GENAI_RUNTIME
from ovbench.schema.address import is_address


@dataclass(frozen=True)
class Launched:
    """A worker's process, and the temporary file that takes its stderr."""

    child: subprocess.Popen[bytes]
    log: IO[bytes]

    def end(self) -> None:
        end_child(self.child)
        self.log.close()


_spares: list[Launched] = []


def launch(runtime: str, python: str | None = None) -> Launched:
    """Return a worker that has been asked nothing yet: a spare from `launched_ahead`, or else a new one."""
    if _spares and runtime == GENAI_RUNTIME and python is None:
        return _spares.pop(0)
    return _start(runtime, python)


@contextlib.contextmanager
def launched_ahead(models: Sequence[str]) -> Iterator[None]:
    """Start a spare worker for `launch` to hand out, and end it on leaving if it is unused.

    It imports OpenVINO while the parent does its own imports or checks, when nothing is being timed yet.
    None is started if `models` is empty, or if one of them is a server.
    """
    try:
        if models and not any(_names_a_server(model) for model in models):
            _spares.append(_start(GENAI_RUNTIME, None))
        yield
    finally:
        while _spares:
            _spares.pop().end()


def _names_a_server(model: str) -> bool:
    """Tell whether a model as it was typed is URL or LABEL=URL."""
    before, _, after = model.partition("=")
    return is_address(before) or is_address(after)


def _start(runtime: str, python: str | None) -> Launched:
    log = tempfile.TemporaryFile()  # noqa: SIM115
    # The worker counts its import time from this moment.
    arguments = [runtime, str(time.time())]
    child = start_child("ovbench.worker.child", arguments, stdout=subprocess.PIPE, stderr=log, python=python)
    return Launched(child, log)
