"""One trial of such a pipeline, after a warm-up that is the same call."""

from collections.abc import Callable

from ovbench.runner.session import CaseSession, FailedStage, Slot, TrialFailedError
from ovbench.store.writer import timestamp
from ovbench.worker.calls import Watched


def run_call(session: CaseSession, slot: Slot, call: Callable[[], Watched]) -> None:
    place, started_at = {"workload_id": slot.workload_id, "repeat": slot.repeat}, timestamp()
    try:
        session.worker()
        stages: list[FailedStage] = (
            ["generate"] if slot.workload_id in session.warmed else ["warm-up", "generate"]
        )
        for stage in stages:
            started_at = timestamp()
            with session.stage(stage):
                outcome = call()
            session.record(
                outcome, phase="measured" if stage == "generate" else stage, started_at=started_at, **place
            )
        session.warmed.add(slot.workload_id)
    except TrialFailedError as failed:
        session.record(failed.failure, started_at=started_at, **place)
