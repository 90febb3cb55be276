"""The schedule of --duration: each case generates in one process until its time is up.

A `CaseSession` holds that process, and a slot is one repeat of one workload.
"""

import contextlib
import itertools
import random
from collections.abc import Iterator, Sequence

from ovbench.runner.pipeline import pipeline_for
from ovbench.runner.rounds import Rounds
from ovbench.runner.session import CaseSession, PreparedCase, Slot
from ovbench.schema.trial import Trial, seconds_between


class Sustained(Rounds):
    """A schedule that runs a case's workloads over and over, in place of a set number of repeats."""

    def _run_group(self, cases: Sequence[PreparedCase], number: int, shuffler: random.Random) -> None:
        """Run one case in round `number` until a trial fails, or the time is up and all workloads ran.

        Under --duration every group holds a single case, so `shuffler` is not needed.
        """
        (prepared,) = cases
        duration_s = self.plan.duration or 0
        with contextlib.closing(CaseSession(prepared, self.recorder, self.plan.timeout, number)) as session:
            # A resumed case starts anew, since a new process on a rested machine is no continuation.
            if self._is_complete(prepared, duration_s):
                return
            self._cool_down()
            name = self._names[prepared.case_id]
            self._progress.status(f"{name}, loading")
            first_trial = None
            for slots_done, slot in enumerate(_endless_slots(session), start=1):
                pipeline_for(prepared.case.model.kind).run_trial(session, slot)
                trial = self.recorder.last
                if trial.payload.kind == "failure":
                    return
                if first_trial is None:
                    first_trial = trial
                spent_s = _span_s(first_trial, trial)
                if spent_s >= duration_s and slots_done >= len(prepared.workloads):
                    return
                self._progress.status(f"{name}, {spent_s:.0f} of {duration_s:g} s", spent_s, duration_s)

    def _is_complete(self, prepared: PreparedCase, duration_s: float) -> bool:
        """Tell whether the case's last stored process ran every workload, and lasted the whole duration."""
        trials = []
        for trial in self.recorder.stored.trials:
            is_of_case = trial.case_id == prepared.case_id and trial.workload_id in prepared.workloads
            if is_of_case and trial.phase == "measured":
                trials.append(trial)
        if not trials or trials[-1].payload.kind == "failure":
            return False
        last_process_id = trials[-1].process_id
        process_trials = [trial for trial in trials if trial.process_id == last_process_id]
        workloads_run = {trial.workload_id for trial in process_trials}
        if workloads_run != prepared.workloads.keys():
            return False
        return _span_s(process_trials[0], process_trials[-1]) >= duration_s


def _endless_slots(session: CaseSession) -> Iterator[Slot]:
    """Yield repeat 1 of every workload, then repeat 2 and so on, but no slot that is stored already."""
    for repeat in itertools.count(1):
        for workload_id in session.prepared.workloads:
            slot = Slot(workload_id, repeat)
            if session.is_missing(slot):
                yield slot


def _span_s(first: Trial, last: Trial) -> float:
    """Return the seconds from the start of one trial to the end of another."""
    return seconds_between(first, last) + last.wall_s
