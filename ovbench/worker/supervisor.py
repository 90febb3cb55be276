"""The parent's handle on a worker, which is the child process that holds a model and measures it.

The parent sleeps on the pipe while a call runs, enforces the time limits, and leaves no process behind.
"""

import contextlib
import copy
import functools
import inspect
import json
import os
import secrets
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, Concatenate, Literal, ParamSpec, Self, TypeVar, cast

from ovbench.host.children import KILLED, Messages, end_child, send
from ovbench.registry import GENAI_RUNTIME
from ovbench.schema.backend import Backend, Tokenizing
from ovbench.schema.errors import OvbenchError, unpack_error
from ovbench.worker.calls import WorkerState, declared_type
from ovbench.worker.launch import launch

# The limit for every call but generation. Compiling a large model for an NPU can take many minutes.
SETUP_TIMEOUT_S = 3600.0
_LOG_TAIL_BYTES = 2000
_EXIT_WAIT_S = 2
P = ParamSpec("P")
R = TypeVar("R")


class WorkerLostError(OvbenchError):
    """The worker died or was killed for being late. It answers no more requests."""

    def __init__(self, cause: str, fix: str = "", how: Literal["crash", "timeout"] = "crash") -> None:
        super().__init__(cause, fix)
        self.how = how


class WorkerKilledError(WorkerLostError):
    """The worker got a SIGKILL from outside, as when memory runs out. The call did not crash it."""


@dataclass(frozen=True)
class _CallSettings:
    timeout_s: float = SETUP_TIMEOUT_S
    on_text: Callable[[str], None] | None = None
    """Takes each piece of text that the worker streams before its result."""
    text_restarts_timeout: bool = False


class Worker:
    """A running worker process.

    `runtime` names the module with which it opens models, and a "backend" is one opened model. `python` is
    its interpreter, or None for ours.
    """

    def __init__(self, runtime: str = GENAI_RUNTIME, python: str | None = None) -> None:
        # Not the system's pid, which can be reused and would then merge the samples of two processes.
        self.process_id = secrets.token_hex(6)
        self._launched = launch(runtime, python)
        self._child = self._launched.child
        self._replies = Messages(self._child)
        self._call_settings = _CallSettings()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._launched.end()

    def call(
        self, function: Callable[Concatenate[WorkerState, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run a function in the worker, and return its result.

        The function's annotations say how the arguments and the result travel as JSON. An error in the worker
        is raised here, and WorkerLostError if the worker dies or passes its time limit.
        """
        return self.begin(function, *args, **kwargs)()

    def begin(
        self, function: Callable[Concatenate[WorkerState, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], R]:
        """Send a call without waiting, and return a function that waits for its result.

        Results come in the order of their calls, and have to be waited for in that order.
        """
        # The first parameter is the worker's state, which the worker fills in itself.
        bound = inspect.signature(function).bind(None, *args, **kwargs)
        _, *arguments = bound.arguments.items()
        self._send(call=f"{function.__module__}:{function.__qualname__}", arguments=dict(arguments))
        return lambda: self._wait_for_result(function)

    def _wait_for_result(self, function: Callable[..., R]) -> R:
        settings = self._call_settings
        deadline = time.monotonic() + settings.timeout_s
        reply = self._next_reply(deadline, settings.timeout_s)
        while "text" in reply:
            assert settings.on_text
            settings.on_text(reply["text"])
            if settings.text_restarts_timeout:
                deadline = time.monotonic() + settings.timeout_s
            reply = self._next_reply(deadline, settings.timeout_s)
        if "error" in reply:
            raise unpack_error(reply["error"])
        result: R = declared_type(function, "return").validate_python(reply["result"])
        return result

    def within(
        self,
        timeout_s: float,
        on_text: Callable[[str], None] | None = None,
        *,
        text_restarts_timeout: bool = False,
    ) -> Self:
        """Return another handle on the same process, whose calls have this time limit.

        `on_text` takes each piece of streamed text. With `text_restarts_timeout`, the limit is for
        the wait between two pieces.
        """
        limited = copy.copy(self)
        limited._call_settings = _CallSettings(
            timeout_s, on_text, text_restarts_timeout=text_restarts_timeout
        )
        return limited

    @property
    def backend(self) -> Backend:
        """Return a proxy whose methods run in the worker, on the model that `open_model` has opened."""
        return cast(Backend, _Proxy(self, Backend))

    @property
    def tokenizer(self) -> Tokenizing:
        """Return a proxy like `backend`, for the methods that tokenize."""
        return cast(Tokenizing, _Proxy(self, Tokenizing))

    def cancel(self) -> None:
        """End the streamed answer that is under way; `generate` then returns what there is."""
        self._send(cancel=True)

    def _send(self, **message: Any) -> None:
        assert self._child.stdin
        # A broken pipe means that the child is dead, which reading its reply will show.
        with contextlib.suppress(OSError, ValueError):
            send(self._child.stdin, **message)

    def _next_reply(self, deadline: float, timeout_s: float) -> dict[str, Any]:
        """Wait for the next message. Raise WorkerLostError if the worker dies or misses the deadline."""
        try:
            line = self._replies.next(deadline)
        except TimeoutError:
            end_child(self._child)
            cause = f"no answer within {timeout_s:g} s, so the worker was ended."
            raise WorkerLostError(cause, how="timeout") from None
        if line is None:
            cause = how_it_died("the worker", self._child, self._launched.log)
            if self._child.returncode == KILLED:
                raise WorkerKilledError(cause, "That is how the system ends a process when memory runs out.")
            raise WorkerLostError(cause)
        return dict(json.loads(line))


class _Proxy:
    """A stand-in for the worker's backend, which turns each method of a protocol into a remote call."""

    def __init__(self, worker: Worker, protocol: type) -> None:
        self._worker = worker
        self._protocol = protocol

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._worker.call, getattr(self._protocol, name))


def how_it_died(who: str, child: subprocess.Popen[bytes], log: IO[bytes]) -> str:
    """Make sure that a child is gone, and say how it ended, with the last line of its log.

    `who` is the subject of the sentence, such as "the worker".
    """
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(timeout=_EXIT_WAIT_S)
    end_child(child)
    if child.returncode < 0:
        signal_number = -child.returncode
        ending = f"{who} was ended by signal {signal_number} ({signal.strsignal(signal_number)})."
    else:
        ending = f"{who} exited with code {child.returncode}."

    log_size = log.seek(0, os.SEEK_END)
    log.seek(max(0, log_size - _LOG_TAIL_BYTES))
    lines = log.read().decode(errors="replace").strip().splitlines()
    if not lines:
        return ending
    return f"{ending} Its last words: {lines[-1]}"
