"""The worker's entry point: answer the supervisor's requests, and end when it is gone."""

import importlib
import json
import os
import queue
import sys
import threading
from typing import IO, Any, cast

from pydantic import validate_call

from ovbench.host.children import take_stdin, take_stdout
from ovbench.measure.bench import Bench
from ovbench.schema.backend import Runtime
from ovbench.worker.messages import pack_error, send


def main(runtime_module: str) -> None:
    replies = take_stdout()
    runtime = cast(Runtime, importlib.import_module(runtime_module))
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    cancelled = threading.Event()
    threading.Thread(target=_listen, args=(take_stdin(), requests, cancelled), daemon=True).start()

    def sink(text: str) -> bool:
        send(replies, text=text)
        return not cancelled.is_set()

    bench = Bench(runtime, sink)
    calls: dict[str, Any] = {}
    while True:
        request = requests.get()
        name = request["call"]
        try:
            if name not in calls:
                calls[name] = validate_call(getattr(bench, name))
            send(replies, result=calls[name](**request["arguments"]))
        except Exception as error:
            send(replies, error=pack_error(error))


def _listen(pipe: IO[bytes], requests: queue.SimpleQueue[dict[str, Any]], cancelled: threading.Event) -> None:
    try:
        for line in pipe:
            message = json.loads(line)
            if "cancel" in message:
                cancelled.set()
            else:
                cancelled.clear()
                requests.put(message)
    finally:
        # The pipe closes when the parent dies, even by kill -9. Do not wait for a generation to end.
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
