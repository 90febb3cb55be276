"""Round after round, until the plan, the clock or the answer says that it is enough."""

import itertools
import math

from ovbench.analysis.noise import rounds_for_precision
from ovbench.analysis.settled import is_settled, would_settle_ranking
from ovbench.analysis.speed_rows import build_rows
from ovbench.runner.schedule import FEWEST_ROUNDS
from ovbench.runner.session import PreparedCase
from ovbench.runner.turns import Turns
from ovbench.schema.trial import Failure

# Among fewer than the usual rounds, an interval is too often narrow by chance to stop on it.
_USUAL_ROUNDS, _MOST_DEFAULT_ROUNDS = 5, 10


class Rounds(Turns):
    fewest_cases = 1

    def run(self) -> None:
        resumed_in = max((trial.round for trial in self.recorder.stored.trials), default=0)
        for number in itertools.count(1):
            self.run_round(number)
            if self.schedule.rounds is None or self.clock.budget_s:
                self.cases = [prepared for prepared in self.cases if not self._cannot_run(prepared)]
            if len({prepared.case_id for prepared in self.cases}) < self.fewest_cases:
                return
            if self.schedule.rounds is None and number >= resumed_in:
                self._decide(number)
            if self.schedule.rounds and number >= self.schedule.rounds:
                return

    def _cannot_run(self, prepared: PreparedCase) -> bool:
        """It would spend the time on failing again. A crash in mid-trial may have been bad luck."""
        latest = {}
        for trial in self.recorder.stored.trials:
            if trial.case_id == prepared.case_id and trial.phase == "measured":
                latest[trial.workload_id, trial.turn, trial.repeat] = trial.payload
        payloads = [payload for key, payload in latest.items() if key[0] in prepared.workloads]
        has_tried_all = prepared.workloads.keys() <= {workload_id for workload_id, _, _ in latest}
        return has_tried_all and all(map(_will_fail_again, payloads))

    def _decide(self, finished: int) -> None:
        if self.plan.precision:
            self._decide_by_pilot(finished)
        elif finished == self.plan.rounds or not self._goes_on(finished):
            self.recorder.writer.update(schedule=self.schedule.model_copy(update={"rounds": finished}))

    def _goes_on(self, finished: int) -> bool:
        has_time = self._affordable_rounds(finished) > finished
        if self.clock.budget_s:
            return has_time
        if finished < FEWEST_ROUNDS:
            return True
        if finished < _USUAL_ROUNDS:
            return has_time or would_settle_ranking(self.recorder.stored, _USUAL_ROUNDS)
        return has_time and finished < _MOST_DEFAULT_ROUNDS and not is_settled(self.recorder.stored)

    def _affordable_rounds(self, finished: int) -> int:
        round_s = self.clock.spent_s / finished
        return finished + max(0, math.floor(self.clock.left_s / round_s))

    def _decide_by_pilot(self, finished: int) -> None:
        """Fix the rounds once, since to stop when an interval looks narrow would understate it."""
        assert self.plan.precision
        affordable = self._affordable_rounds(finished)
        rows = build_rows(self.recorder.stored)
        lacks_a_spread = any(row["processes"] > 1 and row["interval_basis"] is None for row in rows)
        if (finished < FEWEST_ROUNDS or lacks_a_spread) and affordable > finished:
            return
        needed = rounds_for_precision(rows, self.plan.precision)
        needed = max(needed, FEWEST_ROUNDS)
        rounds = max(finished, min(needed, affordable))
        schedule = self.schedule.model_copy(update={"rounds": rounds, "rounds_needed": needed})
        self.recorder.writer.update(schedule=schedule)


def _will_fail_again(payload: object) -> bool:
    return isinstance(payload, Failure) and (payload.stage == "load" or payload.cause == "error")
