"""The process that carries out a Job on a host of a fleet, as `ovbench sweep` would do locally.

It reads the coordinator's versions and the job from stdin. It writes JSON lines to stdout, which are passed
on to the coordinator: any number of "note", "status", "done", "record" and "trial", then "result" or "error".
The coordinator is the command that runs the sweep. A job either surveys the host, or measures one "share",
which is the part of the plan's cases that is given to one host.
"""

import json
import math
import signal
import sys
import time
from typing import IO, Any

from ovbench.features.fleet.job import Job
from ovbench.features.fleet.release import own_release, require_same_release
from ovbench.features.fleet.shares import share_of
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
# The coordinator has these fields of a record already, so they are sent empty.
_EMPTIED_FIELDS: dict[str, Any] = {"plan": None, "workloads": {}}


class Survey(Frozen):
    """What a host is, and what of the plan it can run."""

    setup: RunRecord
    """A record with only the host and its Python environments."""
    shares: tuple[str, ...]
    """The names of the shares of which it can run some case."""
    skipped: tuple[Finding, ...]
    """Why it cannot run the other cases."""


class _Uplink(Writer, Progress):
    """Both the result folder and the terminal of a run on a host: it sends all to the coordinator."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._last_progress_time = -math.inf
        self.measuring = False

    def note(self, text: str) -> None:
        self._send(note=text)

    def status(self, text: str, done: float | None = None, total: float | None = None) -> None:
        """Send a status. One with `done` and `total` is sent at most once a second.

        While measuring, such a status is sent as only the fraction that is done.
        """
        if done is None or not total:
            self._send(status=text)
            return
        if time.monotonic() - self._last_progress_time < _STATUS_INTERVAL_S:
            return
        self._last_progress_time = time.monotonic()
        if self.measuring:
            self._send(done=done / total)
        else:
            self._send(status=f"{text}, {done / total:.0%}")

    def end_with(self, **message: Any) -> None:
        """Send the last message, which is a `result` or an `error`."""
        send(self._pipe, **without_home(message))

    def _put_record(self, data: dict[str, Any]) -> None:
        self._send(record=data | _EMPTIED_FIELDS)

    def _put_trial(self, data: dict[str, Any]) -> None:
        self._send(trial=data)

    def _send(self, **message: Any) -> None:
        send(self._pipe, **message)
        time.sleep(_SETTLE_S)


def _survey(job: Job, uplink: _Uplink) -> Survey:
    """Work out which of the plan's cases this host can run, without measuring anything."""
    uplink.status("looking at its devices")
    plan = job.run_request(uplink).plan
    with Worker(job.runtime) as worker:
        expansion = _expand_here(job, plan, worker)
    record = new_record(plan, expansion, command=None, host=_this_host(job))
    shares = [share_of(case, job.shared_by) for case, _ in expansion.cases]
    return Survey(
        setup=record.model_copy(update=_EMPTIED_FIELDS),
        shares=tuple(dict.fromkeys(shares)),
        skipped=tuple(skip_findings(expansion.skips)),
    )


def _measure(job: Job, uplink: _Uplink) -> None:
    """Do an ordinary run of the cases in the job's share, whose record and trials go to the coordinator."""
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
    """Multiply the plan into cases on this host."""
    # A missing device is no error, since another host may have it.
    return expand(plan, job.located(), worker, job.runtime, skip_absent_devices=True)


def _this_host(job: Job) -> Host:
    """Describe this machine under the name by which it has joined the fleet."""
    return probed_host().model_copy(update={"name": job.host_name})


def main() -> None:
    uplink = _Uplink(take_stdout())
    release_json = sys.stdin.buffer.readline()
    job_json = sys.stdin.buffer.readline()
    exit_with_parent()
    # Treat SIGTERM like Ctrl-C, so that the workers are ended and the temporary folders removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # The host's ovbench may have been updated since it joined.
        require_same_release(json.loads(release_json), own_release(), "the coordinator")
        job = Job.model_validate_json(job_json)
        if job.share is None:
            survey = _survey(job, uplink)
            uplink.end_with(result=survey.model_dump(mode="json"))
        else:
            with scratch_folder() as folder:
                use_copies(job.media, folder)
                _measure(job, uplink)
            uplink.end_with(result=None)
    except KeyboardInterrupt:
        # Exit with an error, which the Dask task reports. Unless that task was cancelled, the coordinator is
        # still waiting for an answer.
        sys.exit("It was told to stop.")
    except Exception as error:
        uplink.end_with(error=pack_error(error))


if __name__ == "__main__":
    main()
