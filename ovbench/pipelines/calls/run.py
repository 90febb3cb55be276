"""Run one trial of a pipeline whose trial is a plain call, such as an embedding or a transcription.

A `CaseSession` holds the worker process that has the model. A `Slot` names a workload and its repeat.
"""

from collections.abc import Callable

from ovbench.runner.session import CaseSession, Slot, TrialFailedError
from ovbench.store.writer import timestamp
from ovbench.worker.calls import Watched


def run_call(session: CaseSession, slot: Slot, call: Callable[[], Watched]) -> None:
    """Make `call`, and record its outcome or its failure as the trial of `slot`.

    The first time that a worker process gets a workload, the same call is made once before, as a warm-up.
    """
    place = {"workload_id": slot.workload_id, "repeat": slot.repeat}
    started_at = timestamp()
    try:
        # This starts the worker process and loads the model, if that has not happened yet.
        session.worker()
        if slot.workload_id not in session.warmed:
            started_at = timestamp()
            with session.stage("warm-up"):
                outcome = call()
            session.record(outcome, phase="warm-up", started_at=started_at, **place)
        started_at = timestamp()
        with session.stage("generate"):
            outcome = call()
        session.record(outcome, phase="measured", started_at=started_at, **place)
        session.warmed.add(slot.workload_id)
    except TrialFailedError as failed:
        session.record(failed.failure, started_at=started_at, **place)
