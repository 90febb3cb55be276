"""The worker process's entry point: answer the parent's JSON lines, and end when the parent is gone.

From the parent:  {"call": "MODULE:FUNCTION", "arguments": {...}}  or  {"cancel": true}
To the parent:    any number of {"text": PIECE}, then {"result": ...} or {"error": {"kind", "cause", "fix"}}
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
    """Import the runtime's module, and answer one call after another until `incoming` closes.

    `started` is the `time.time()` at which the parent launched us. `on_closed` is called from another thread
    as soon as `incoming` closes, even in the middle of a call.
    """
    runtime = cast(Runtime, importlib.import_module(runtime_name))
    elapsed_s = time.time() - started - _waited_for_a_core_s()
    import_s = max(round(elapsed_s, 4), 0)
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
        """Stream a piece of text to the parent, and tell whether to go on generating."""
        send(replies, text=text)
        return not cancelled.is_set()

    state = WorkerState(runtime, sink, import_s)
    while request := requests.get():
        try:
            # The result gets no name, so that it is freed before the next call measures the memory.
            send(replies, result=_run_call(state, request["call"], request["arguments"]))
        except Exception as error:
            send(replies, error=pack_error(error))


def _waited_for_a_core_s() -> float:
    """Return how long this thread has waited for a free core. Only Linux reports that, so elsewhere it is 0.

    A run's first workers start at the same time and compete for cores. An application would start alone, so
    this wait does not count as import time.
    """
    schedstat = Path("/proc/thread-self/schedstat")
    if not (sys.platform == "linux" and schedstat.exists()):
        return 0
    waited_ns = int(schedstat.read_bytes().split()[1])
    return waited_ns / 1e9


def _run_call(state: WorkerState, name: str, json_arguments: dict[str, Any]) -> object:
    """Run the function "MODULE:FUNCTION", with its arguments turned into the types that it declares."""
    function = pkgutil.resolve_name(name)
    arguments = {}
    for parameter, value in json_arguments.items():
        arguments[parameter] = declared_type(function, parameter).validate_python(value)

    # A method of a protocol, such as `Backend.describe`, stands for that method of the open backend.
    is_method = function.__name__ != function.__qualname__
    if is_method:
        method = getattr(state.backend, function.__name__)
        return method(**arguments)
    return function(state, **arguments)


if __name__ == "__main__":
    # The pipe closes when the parent dies, even by kill -9. Do not wait for a generation to end.
    serve(
        runtime_name=sys.argv[1],
        started=float(sys.argv[2]),
        replies=take_stdout(),
        incoming=take_stdin(),
        on_closed=lambda: os._exit(0),
    )
