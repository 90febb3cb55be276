"""The worker's entry point: answer the supervisor's JSON lines, and end when it is gone.

Down:  {"call": "MODULE:FUNCTION", "arguments": {...}}  or  {"cancel": true}
Up:    any number of {"text": PIECE}, then {"result": ...} or {"error": {"kind", "cause", "fix"}}
"""

import importlib
import json
import os
import pkgutil
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, cast

from ovbench.host.children import send, take_stdin, take_stdout
from ovbench.schema.backend import Runtime
from ovbench.schema.errors import pack_error
from ovbench.worker.calls import WorkerState, declared_type


def serve(
    runtime_name: str, started: float, incoming: IO[bytes], replies: IO[bytes], on_closed: Callable[[], None]
) -> None:
    runtime = cast(Runtime, importlib.import_module(runtime_name))
    import_s = max(round(time.time() - started - _waited_for_a_core_s(), 4), 0)
    requests: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
    cancelled = threading.Event()

    def listen() -> None:
        try:
            for message in map(json.loads, incoming):
                if "cancel" in message:
                    cancelled.set()
                else:
                    cancelled.clear()
                    requests.put(message)
        finally:
            on_closed()
            requests.put(None)

    threading.Thread(target=listen, daemon=True).start()

    def sink(text: str) -> bool:
        send(replies, text=text)
        return not cancelled.is_set()

    state = WorkerState(runtime, sink, import_s)
    while request := requests.get():
        try:
            send(replies, result=_answer(state, request["call"], request["arguments"]))
        except Exception as error:
            send(replies, error=pack_error(error))


def _waited_for_a_core_s() -> float:
    """A run's first workers start beside each other, which an application would not. Only Linux tells."""
    counters = Path("/proc/thread-self/schedstat")
    return int(counters.read_bytes().split()[1]) / 1e9 if sys.platform == "linux" and counters.exists() else 0


def _answer(state: WorkerState, name: str, given: dict[str, Any]) -> object:
    function = pkgutil.resolve_name(name)
    arguments = {key: declared_type(function, key).validate_python(value) for key, value in given.items()}
    # `Backend.x` stands for the method of the open backend. Any other call is a module's function.
    if function.__name__ != function.__qualname__:
        return getattr(state.backend, function.__name__)(**arguments)
    return function(state, **arguments)


if __name__ == "__main__":
    # The pipe closes when the parent dies, even by kill -9. Do not wait for a generation to end.
    serve(
        sys.argv[1],
        float(sys.argv[2]),
        replies=take_stdout(),
        incoming=take_stdin(),
        on_closed=lambda: os._exit(0),
    )
