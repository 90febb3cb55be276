"""The schedule of --duration: one process generates until the time is up."""

import contextlib
import itertools
import random
from collections.abc import Sequence

from ovbench.runner.pipeline import pipeline_for
from ovbench.runner.rounds import Rounds
from ovbench.runner.session import CaseSession, PreparedCase, Slot
from ovbench.schema.trial import Trial, seconds_between


class Sustained(Rounds):
    def _run_group(self, cases: Sequence[PreparedCase], number: int, shuffler: random.Random) -> None:
        (prepared,), duration_s = cases, self.plan.duration or 0
        with contextlib.closing(CaseSession(prepared, self.recorder, self.plan.timeout, number)) as session:
            # A resumed case starts anew, since a new process on a rested machine is no continuation.
            if self._has_lasted(session, duration_s):
                return
            self._cool_down()
            slots = (Slot(key, repeat) for repeat in itertools.count(1) for key in prepared.workloads)
            first, name = None, self._names[prepared.case_id]
            self._progress.status(f"{name}, loading")
            for done, slot in enumerate(filter(session.is_missing, slots), start=1):
                pipeline_for(prepared.case.model.kind).run_trial(session, slot)
                trial = self.recorder.last
                spent_s = _span_s(first := first or trial, trial)
                if trial.payload.kind == "failure" or (
                    spent_s >= duration_s and done >= len(prepared.workloads)
                ):
                    return
                self._progress.status(f"{name}, {spent_s:.0f} of {duration_s:g} s", spent_s, duration_s)

    def _has_lasted(self, session: CaseSession, duration_s: float) -> bool:
        """Whether the case's last process ran every workload, and ended only when the time was up."""
        case_id, workloads = session.prepared.case_id, session.prepared.workloads
        trials = [
            trial
            for trial in self.recorder.stored.trials
            if trial.case_id == case_id and trial.workload_id in workloads and trial.phase == "measured"
        ]
        if not trials or trials[-1].payload.kind == "failure":
            return False
        of_last_process = [trial for trial in trials if trial.process_id == trials[-1].process_id]
        ran_all = {trial.workload_id for trial in of_last_process} == workloads.keys()
        return ran_all and _span_s(of_last_process[0], of_last_process[-1]) >= duration_s


def _span_s(first: Trial, last: Trial) -> float:
    return seconds_between(first, last) + last.wall_s
