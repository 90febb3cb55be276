"""The parent's side of a worker: it sleeps on the pipe, owns the deadlines, and leaves no process behind."""

import contextlib
import json
import secrets
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import IO, Any, Literal, Self

from ovbench.host.children import KILLED, Messages, end_child
from ovbench.measure.bench import LoadTested, Measured, Probed
from ovbench.measure.scoring import Diverged, Scored
from ovbench.schema.backend import Demand, Prepared
from ovbench.schema.case import Case, Formatting, Workload
from ovbench.schema.description import Description
from ovbench.schema.errors import OvbenchError
from ovbench.schema.load import Load
from ovbench.schema.machine import Environment
from ovbench.schema.prompt import Message
from ovbench.schema.scoring import LogProbs, Span
from ovbench.schema.trial import Process
from ovbench.worker.launch import GENAI_RUNTIME, launch
from ovbench.worker.messages import send, unpack_error

# For all but generation. Compiling a large model for an NPU can take many minutes.
SETUP_TIMEOUT_S = 3600.0
# Beyond a request's timeout, for working out the result of a level of load.
SILENCE_GRACE_S = 60.0
_LOG_TAIL_BYTES = 2000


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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._launched.end()

    def environment(self) -> Environment:
        return Environment.model_validate(self._call("environment"))

    def check(self, case: Case) -> None:
        self._call("check", case=case)

    def probe(self, device: str, threads: int | None) -> Probed:
        return Probed.model_validate(self._call("probe", device=device, threads=threads))

    def open(self, case: Case, location: str) -> None:
        self._call("open", case=case, location=location)

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> Prepared:
        return Prepared.model_validate(self._call("prepare", workload=workload, messages=list(messages)))

    def load(self, demand: Demand) -> Process:
        return Process.model_validate(self._call("load", demand=demand))

    def generate(
        self,
        workload: Workload,
        prepared: Prepared,
        timeout_s: float,
        on_text: Callable[[str], None] | None = None,
    ) -> Measured:
        reply = self._call(
            "generate", timeout_s, on_text, workload=workload, prepared=prepared, stream=bool(on_text)
        )
        return Measured.model_validate(reply)

    def load_for_many(self, demand: Demand) -> Process:
        return Process.model_validate(self._call("load_for_many", demand=demand))

    def apply_load(
        self, load: Load, mix: Sequence[tuple[Workload, Prepared]], on_progress: Callable[[float], None]
    ) -> LoadTested:
        """The worker gives up late requests by itself. It is ended only if it falls silent."""
        reply = self._call(
            "apply_load",
            load.timeout_s + SILENCE_GRACE_S,
            lambda share: on_progress(float(share)),
            renewed=True,
            load=load,
            mix=list(mix),
        )
        return LoadTested.model_validate(reply)

    def forget(self) -> None:
        self._call("forget")

    def describe(self) -> Description:
        return Description.model_validate(self._call("describe"))

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        return str(self._call("render", formatting=formatting, messages=list(messages), reply=reply))

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(self._call("encode", text=text, add_special_tokens=add_special_tokens))

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return str(self._call("decode", ids=list(ids), special_tokens=special_tokens))

    def score(self, spans: Sequence[Span], timeout_s: float = SETUP_TIMEOUT_S) -> Scored:
        return Scored.model_validate(self._call("score", timeout_s, spans=list(spans)))

    def spool(self, span: Span, file: str, timeout_s: float) -> LogProbs:
        return tuple(self._call("spool", timeout_s, span=span, file=file))

    def diverge(self, span: Span, file: str, timeout_s: float) -> Diverged:
        return Diverged.model_validate(self._call("diverge", timeout_s, span=span, file=file))

    def cancel(self) -> None:
        """End the streamed answer that is under way; `generate` then returns what there is."""
        self._send(cancel=True)

    def _send(self, **message: Any) -> None:
        assert self._child.stdin
        # A broken pipe means that the child is dead, which reading its reply will show.
        with contextlib.suppress(OSError, ValueError):
            send(self._child.stdin, **message)

    def _call(
        self,
        name: str,
        timeout_s: float = SETUP_TIMEOUT_S,
        on_text: Callable[[str], None] | None = None,
        *,
        renewed: bool = False,
        **arguments: Any,
    ) -> Any:
        """With `renewed`, the time starts again at each piece of text."""
        self._send(call=name, arguments=arguments)
        deadline = time.monotonic() + timeout_s
        while "text" in (reply := self._next_reply(deadline, timeout_s)):
            assert on_text
            on_text(reply["text"])
            if renewed:
                deadline = time.monotonic() + timeout_s
        if "error" in reply:
            raise unpack_error(reply["error"])
        return reply["result"]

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
