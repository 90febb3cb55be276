"""Start a worker's process. This imports little, so that a command can do it before its own imports."""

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

# One checks the prompts, and one measures the first case.
_AHEAD = 2


@dataclass(frozen=True)
class Launched:
    child: subprocess.Popen[bytes]
    log: IO[bytes]

    def end(self) -> None:
        end_child(self.child)
        self.log.close()


_waiting: list[Launched] = []


def launch(runtime: str, python: str | None = None) -> Launched:
    """A process that has been asked nothing yet."""
    return (
        _waiting.pop(0)
        if _waiting and (runtime, python) == (GENAI_RUNTIME, None)
        else _start(runtime, python)
    )


@contextlib.contextmanager
def launched_ahead(models: Sequence[str]) -> Iterator[None]:
    """A run's first workers import OpenVINO while we import and check. Nothing is being timed by then."""
    try:
        if models and not any(is_address(part) for model in models for part in model.partition("=")):
            _waiting.extend(_start(GENAI_RUNTIME, None) for _ in range(_AHEAD))
        yield
    finally:
        while _waiting:
            _waiting.pop().end()


def _start(runtime: str, python: str | None) -> Launched:
    log, words = tempfile.TemporaryFile(), [runtime, str(time.time())]  # noqa: SIM115
    return Launched(
        start_child("ovbench.worker.child", words, stdout=subprocess.PIPE, stderr=log, python=python), log
    )
