"""The parent's side of a worker: it sleeps on the pipe, owns the deadlines, and leaves no process behind."""

import contextlib
import copy
import functools
import inspect
import json
import secrets
import signal
import subprocess
import time
from collections.abc import Callable
from typing import IO, Any, Concatenate, Literal, ParamSpec, Self, TypeVar, cast

from ovbench.host.children import KILLED, Messages, end_child, send
from ovbench.registry import GENAI_RUNTIME
from ovbench.schema.backend import Backend, Tokenizing
from ovbench.schema.errors import OvbenchError, unpack_error
from ovbench.worker.calls import WorkerState, declared_type
from ovbench.worker.launch import launch

# For all but generation. Compiling a large model for an NPU can take many minutes.
SETUP_TIMEOUT_S = 3600.0
_LOG_TAIL_BYTES = 2000
P = ParamSpec("P")
R = TypeVar("R")


class WorkerLostError(OvbenchError):
    """The worker died or was killed for being late. It answers no more requests."""

    def __init__(self, cause: str, fix: str = "", how: Literal["crash", "timeout"] = "crash") -> None:
        super().__init__(cause, fix)
        self.how = how


class WorkerKilledError(WorkerLostError):
    """It was ended from outside, so what it was doing is not to blame."""


class Worker:
    def __init__(self, runtime: str = GENAI_RUNTIME, python: str | None = None) -> None:
        # Not the system's pid, which can come again and would merge two samples.
        self.process_id = secrets.token_hex(6)
        self._launched = launch(runtime, python)
        self._child = self._launched.child
        self._replies = Messages(self._child)
        self._call_settings: tuple[float, Callable[[str], None] | None, bool] = SETUP_TIMEOUT_S, None, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._launched.end()

    def call(
        self, function: Callable[Concatenate[WorkerState, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run a function in the worker. Its annotations say how the arguments and the result travel."""
        return self.begin(function, *args, **kwargs)()

    def begin(
        self, function: Callable[Concatenate[WorkerState, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], R]:
        """Send a call, and give what waits for its result. Results come in the order of their calls."""
        bound = inspect.signature(function).bind(None, *args, **kwargs)
        _, *arguments = bound.arguments.items()
        self._send(call=f"{function.__module__}:{function.__qualname__}", arguments=dict(arguments))
        return lambda: self._result_of(function)

    def _result_of(self, function: Callable[..., R]) -> R:
        timeout_s, on_text, renewed = self._call_settings
        deadline = time.monotonic() + timeout_s
        while "text" in (reply := self._next_reply(deadline, timeout_s)):
            assert on_text
            on_text(reply["text"])
            if renewed:
                deadline = time.monotonic() + timeout_s
        if "error" in reply:
            raise unpack_error(reply["error"])
        result: R = declared_type(function, "return").validate_python(reply["result"])
        return result

    def within(
        self, timeout_s: float, on_text: Callable[[str], None] | None = None, *, renewed: bool = False
    ) -> Self:
        """The same worker, for calls with this time limit. If `renewed`, each piece of text restarts it."""
        limited = copy.copy(self)
        limited._call_settings = timeout_s, on_text, renewed
        return limited

    @property
    def backend(self) -> Backend:
        """That of the model which `open_model` has opened."""
        return cast(Backend, _Remote(self, Backend))

    @property
    def tokenizer(self) -> Tokenizing:
        return cast(Tokenizing, _Remote(self, Tokenizing))

    def cancel(self) -> None:
        """End the streamed answer that is under way; `generate` then returns what there is."""
        self._send(cancel=True)

    def _send(self, **message: Any) -> None:
        assert self._child.stdin
        # A broken pipe means that the child is dead, which reading its reply will show.
        with contextlib.suppress(OSError, ValueError):
            send(self._child.stdin, **message)

    def _next_reply(self, deadline: float, timeout_s: float) -> dict[str, Any]:
        try:
            line = self._replies.next(deadline)
        except TimeoutError:
            end_child(self._child)
            late = f"no answer within {timeout_s:g} s, so the worker was ended."
            raise WorkerLostError(late, how="timeout") from None
        if line is None:
            cause = how_it_died("the worker", self._child, self._launched.log)
            if self._child.returncode == KILLED:
                raise WorkerKilledError(cause, "That is how the system ends a process when memory runs out.")
            raise WorkerLostError(cause)
        return dict(json.loads(line))


class _Remote:
    """Turns the methods of a protocol into calls."""

    def __init__(self, worker: Worker, protocol: type) -> None:
        self._worker = worker
        self._protocol = protocol

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._worker.call, getattr(self._protocol, name))


def how_it_died(who: str, child: subprocess.Popen[bytes], log: IO[bytes]) -> str:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(timeout=2)
    end_child(child)
    code = child.returncode
    how = f"exited with code {code}"
    if code < 0:
        how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
    log.seek(max(0, log.seek(0, 2) - _LOG_TAIL_BYTES))
    last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
    return " Its last words: ".join([f"{who} {how}.", *last_words])
