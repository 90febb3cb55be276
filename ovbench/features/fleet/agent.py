"""The process that carries out a Job on a host. It is to the worker what `ovbench sweep` is locally.

Its JSON lines are any number of "note", "status", "done", "record" and "trial", then "result" or "error".
"""

import json
import math
import signal
import sys
import time
from typing import IO, Any

from ovbench.features.fleet.job import Job, own_release, require_same_release, share_of
from ovbench.host.children import exit_with_parent, send, take_stdout
from ovbench.host.files import scratch_folder
from ovbench.host.privacy import without_home
from ovbench.inputs.media import use_copies
from ovbench.runner.expand import Expansion, expand
from ovbench.runner.prepare import skip_findings
from ovbench.runner.run import Run, new_record, open_scoring, probed_host
from ovbench.schema.base import Frozen
from ovbench.schema.errors import pack_error
from ovbench.schema.finding import Finding
from ovbench.schema.machine import Host
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import RunRecord
from ovbench.store.writer import Writer
from ovbench.worker.supervisor import Worker

# Dask passes a message on within a few milliseconds. That must be over before the next trial is timed.
_SETTLE_S = 0.02
_STATUS_INTERVAL_S = 1.0
_COORDINATOR_HAS: dict[str, Any] = {"plan": None, "workloads": {}}


class Survey(Frozen):
    """What a host is, and what of the plan it can run."""

    setup: RunRecord
    shares: tuple[str, ...]
    skipped: tuple[Finding, ...]


class _Uplink(Writer, Progress):
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._status_at = -math.inf
        self.measuring = False

    def note(self, text: str) -> None:
        self._send(note=text)

    def status(self, text: str, done: float | None = None, total: float | None = None) -> None:
        if done is None or not total:
            self._send(status=text)
        elif time.monotonic() - self._status_at >= _STATUS_INTERVAL_S:
            self._status_at = time.monotonic()
            self._send(
                **{"done": done / total} if self.measuring else {"status": f"{text}, {done / total:.0%}"}
            )

    def end_with(self, **message: Any) -> None:
        send(self._pipe, **without_home(message))

    def _put_record(self, data: dict[str, Any]) -> None:
        self._send(record=data | _COORDINATOR_HAS)

    def _put_trial(self, data: dict[str, Any]) -> None:
        self._send(trial=data)

    def _send(self, **message: Any) -> None:
        send(self._pipe, **message)
        time.sleep(_SETTLE_S)


def _survey(job: Job, uplink: _Uplink) -> Survey:
    uplink.status("looking at its devices")
    plan = job.run_request(uplink).plan
    with Worker(job.runtime) as worker:
        expansion = _expand_here(job, plan, worker)
    return Survey(
        setup=new_record(plan, expansion, None, _this_host(job)).model_copy(update=_COORDINATOR_HAS),
        shares=tuple(dict.fromkeys(share_of(case, job.shared_by) for case, _ in expansion.cases)),
        skipped=tuple(skip_findings(expansion.skips)),
    )


def _measure(job: Job, uplink: _Uplink) -> None:
    request = job.run_request(uplink)
    with open_scoring(request) as scoring, Worker(job.runtime) as worker:
        expansion = _expand_here(job, request.plan, worker)
        expansion.cases = [
            (case, workload_ids)
            for case, workload_ids in expansion.cases
            if share_of(case, job.shared_by) == job.share
        ]
        host = _this_host(job)
        run = Run(request, expansion, worker, host=host, writer=uplink, earlier=job.earlier, scoring=scoring)
        run.prepare()
        run.start_with_schedule()
        uplink.measuring = True
        run.measure()
        run.finish()


def _expand_here(job: Job, plan: Plan, worker: Worker) -> Expansion:
    # Another host may have a device that this one lacks.
    return expand(plan, job.located(), worker, job.runtime, skip_absent_devices=True)


def _this_host(job: Job) -> Host:
    return probed_host().model_copy(update={"name": job.host_name})


def main() -> None:
    uplink = _Uplink(take_stdout())
    release, text = sys.stdin.buffer.readline(), sys.stdin.buffer.readline()
    exit_with_parent()
    # Asked to stop, it ends its workers and removes its temporary folders.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # The host's ovbench may have been updated since it joined.
        require_same_release(json.loads(release), own_release(), "the coordinator")
        job = Job.model_validate_json(text)
        if job.share is None:
            uplink.end_with(result=_survey(job, uplink).model_dump(mode="json"))
        else:
            with scratch_folder() as folder:
                use_copies(job.media, folder)
                _measure(job, uplink)
            uplink.end_with(result=None)
    except KeyboardInterrupt:
        # Not with 0: unless it was Dask that asked, the coordinator still waits for an answer.
        sys.exit("It was told to stop.")
    except Exception as error:
        uplink.end_with(error=pack_error(error))


if __name__ == "__main__":
    main()
