"""The worker's entry point: answer the supervisor's requests, and end when it is gone."""

import importlib
import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import IO, Any, cast

from pydantic import validate_call

from ovbench.host.children import take_stdin, take_stdout
from ovbench.measure.bench import Bench
from ovbench.schema.backend import Runtime
from ovbench.worker.messages import pack_error, send


def serve(runtime_name: str, incoming: IO[bytes], replies: IO[bytes], on_closed: Callable[[], None]) -> None:
    runtime = cast(Runtime, importlib.import_module(runtime_name))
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

    bench = Bench(runtime, sink)
    calls: dict[str, Any] = {}
    while request := requests.get():
        name = request["call"]
        try:
            if name not in calls:
                calls[name] = validate_call(getattr(bench, name))
            send(replies, result=calls[name](**request["arguments"]))
        except Exception as error:
            send(replies, error=pack_error(error))


if __name__ == "__main__":
    # The pipe closes when the parent dies, even by kill -9. Do not wait for a generation to end.
    serve(sys.argv[1], replies=take_stdout(), incoming=take_stdin(), on_closed=lambda: os._exit(0))
