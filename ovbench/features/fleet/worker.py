"""What Dask runs on a host. Every answer goes back as an event, so nobody has to connect to the host."""

import contextlib
import json
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator

from distributed import get_worker
from distributed.core import Status

from ovbench.features.fleet import received
from ovbench.host.children import end_child, is_message, start_child
from ovbench.schema.errors import OvbenchError, pack_error
from ovbench.schema.progress import Progress
from ovbench.worker.supervisor import how_it_died

PROGRESS = "ovbench-progress"
"""Under this key, the Dask worker has the terminal of `ovbench fleet join`."""
_WATCH_INTERVAL_S, _CLEAN_UP_S = 0.5, 5.0
Action = Callable[..., Iterator[str]]
"""Yields JSON lines, of which the last is a "result" or an "error"."""


def perform(topic: str, action: Action, *arguments: object) -> None:
    worker = get_worker()
    key = worker.get_current_task()
    try:
        for line in action(*arguments):
            worker.log_event(topic, [key, line])
    except Exception as error:
        worker.log_event(topic, [key, json.dumps({"error": pack_error(error)})])


def offer(bundle: str) -> Iterator[str]:
    wanted = received.lacking(received.Bundle.model_validate_json(bundle), get_worker().name)
    yield json.dumps({"result": wanted})


def deliver(bundle: str, name: str, offset: int, piece: bytes) -> Iterator[str]:
    received.add_piece(received.Bundle.model_validate_json(bundle), get_worker().name, name, offset, piece)
    yield json.dumps({"result": None})


def run_job(release: str, job: str) -> Iterator[str]:
    """In a process of its own, which can be ended at any moment and leaves nothing in Dask's."""
    with tempfile.TemporaryFile() as log:
        agent = start_child("ovbench.features.fleet.agent", stdout=subprocess.PIPE, stderr=log)
        assert agent.stdin
        assert agent.stdout
        with _ended_when_unwanted(agent) as unwanted, agent.stdout as lines:
            with contextlib.suppress(OSError):
                agent.stdin.write(f"{release}\n{job}\n".encode())
                agent.stdin.flush()
            yield from (line.decode() for line in filter(is_message, lines))
            with contextlib.suppress(subprocess.TimeoutExpired):
                agent.wait(_CLEAN_UP_S)
            if agent.returncode and not unwanted.is_set():
                raise OvbenchError(how_it_died("its sweep", agent, log))


def measure(release: str, job: str) -> Iterator[str]:
    progress = get_worker().extensions.get(PROGRESS, Progress())
    progress.note("Measuring: leave this machine alone.")
    try:
        yield from run_job(release, job)
    finally:
        progress.note("Idle.")


@contextlib.contextmanager
def _ended_when_unwanted(agent: subprocess.Popen[bytes]) -> Iterator[threading.Event]:
    """Dask cannot stop a running task. It marks it as cancelled once its client is gone, even by kill -9."""
    worker, over, unwanted = get_worker(), threading.Event(), threading.Event()
    key = worker.get_current_task()

    def watch() -> None:
        while not over.wait(_WATCH_INTERVAL_S):
            task = worker.state.tasks.get(key)
            if worker.status != Status.running or task is None or task.state != "executing":
                unwanted.set()
                agent.terminate()
                over.wait(_CLEAN_UP_S)
                break
        end_child(agent)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield unwanted
    finally:
        over.set()
        watcher.join()
