"""The tasks that Dask runs on a host of a fleet, on behalf of the coordinator of a sweep.

Each task is `perform` with one of the actions below. Every answer goes back as a Dask event, so nobody has to
connect to the host. Bundles (sets of files), versions and jobs arrive as JSON text.
"""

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
_WATCH_INTERVAL_S = 0.5
_CLEAN_UP_S = 5.0
Action = Callable[..., Iterator[str]]
"""A function that yields JSON lines, of which the last is a "result" or an "error"."""


def perform(topic: str, action: Action, *arguments: object) -> None:
    """Run an action, and publish each of its lines under `topic`, together with this task's key."""
    worker = get_worker()
    key = worker.get_current_task()
    try:
        for line in action(*arguments):
            worker.log_event(topic, [key, line])
    except Exception as error:
        error_line = json.dumps({"error": pack_error(error)})
        worker.log_event(topic, [key, error_line])


def offer(bundle_json: str) -> Iterator[str]:
    """Answer which files of a bundle this host lacks, and how many bytes of each it has."""
    bundle = received.Bundle.model_validate_json(bundle_json)
    wanted = received.lacking(bundle, get_worker().name)
    yield json.dumps({"result": wanted})


def deliver(bundle_json: str, name: str, offset: int, piece: bytes) -> Iterator[str]:
    """Store a piece of one file of a bundle."""
    bundle = received.Bundle.model_validate_json(bundle_json)
    received.add_piece(bundle, get_worker().name, name, offset, piece)
    yield json.dumps({"result": None})


def run_job(release_json: str, job_json: str) -> Iterator[str]:
    """Have an agent carry out a job, and pass its messages on.

    The agent is a process of its own, which can be ended at any moment and leaves nothing in Dask's.
    """
    with tempfile.TemporaryFile() as log:
        agent = start_child("ovbench.features.fleet.agent", stdout=subprocess.PIPE, stderr=log)
        assert agent.stdin
        assert agent.stdout
        with _end_when_cancelled(agent) as cancelled, agent.stdout as lines:
            # If the agent has died already, its return code says so below.
            with contextlib.suppress(OSError):
                agent.stdin.write(f"{release_json}\n{job_json}\n".encode())
                agent.stdin.flush()
            for line in lines:
                if is_message(line):
                    yield line.decode()
            with contextlib.suppress(subprocess.TimeoutExpired):
                agent.wait(_CLEAN_UP_S)
            if agent.returncode and not cancelled.is_set():
                raise OvbenchError(how_it_died("its sweep", agent, log))


def measure(release_json: str, job_json: str) -> Iterator[str]:
    """Do as `run_job`, and meanwhile tell this host's own terminal that it is measuring."""
    progress = get_worker().extensions.get(PROGRESS, Progress())
    progress.note("Measuring: leave this machine alone.")
    try:
        yield from run_job(release_json, job_json)
    finally:
        progress.note("Idle.")


@contextlib.contextmanager
def _end_when_cancelled(agent: subprocess.Popen[bytes]) -> Iterator[threading.Event]:
    """End the agent on leaving the block, or earlier if this task is cancelled, which sets the event.

    Dask cannot stop a running task. It only marks the task as cancelled once the coordinator is gone, even
    by kill -9.
    """
    worker = get_worker()
    key = worker.get_current_task()
    finished = threading.Event()
    cancelled = threading.Event()

    def watch() -> None:
        while not finished.wait(_WATCH_INTERVAL_S):
            task = worker.state.tasks.get(key)
            if worker.status != Status.running or task is None or task.state != "executing":
                cancelled.set()
                # Ask first, so that the agent can end its workers and remove its temporary folders.
                # On Windows, `terminate` kills it at once.
                agent.terminate()
                finished.wait(_CLEAN_UP_S)
                break
        end_child(agent)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield cancelled
    finally:
        finished.set()
        watcher.join()
