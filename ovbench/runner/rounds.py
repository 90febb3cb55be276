"""Round after round, until the plan, the clock or the answer says that it is enough."""

import itertools
import math

from ovbench.analysis.noise import rounds_for_precision
from ovbench.analysis.settled import is_settled, would_settle_ranking
from ovbench.analysis.speed_rows import build_rows
from ovbench.runner.schedule import FEWEST_ROUNDS, USUAL_ROUNDS
from ovbench.runner.session import PreparedCase
from ovbench.runner.short_turns import Work, expected_round_s, short_work
from ovbench.runner.turns import Turns
from ovbench.schema.trial import TIMED_PHASES, Failure

_MOST_DEFAULT_ROUNDS = 10


class Rounds(Turns):
    fewest_cases = 1

    def run(self) -> None:
        resumed_in = max((trial.round for trial in self.recorder.stored.trials), default=0)
        for number in itertools.count(1):
            self.run_round(number, self._short_work())
            if self.schedule.rounds is None or self.clock.budget_s:
                self.cases = [prepared for prepared in self.cases if not self._cannot_run(prepared, number)]
            if len({prepared.case_id for prepared in self.cases}) < self.fewest_cases:
                return
            if self.schedule.rounds is None and number >= resumed_in:
                self._decide(number)
            if self.schedule.rounds and number >= self.schedule.rounds:
                return

    def _short_work(self) -> set[Work]:
        """An amount or a precision that the user asked for is one of whole trials."""
        if not self._goes_by_time or self.plan.repeats is not None or self.plan.precision:
            return set()
        return short_work(build_rows(self.recorder.stored))

    def _cannot_run(self, prepared: PreparedCase, number: int) -> bool:
        """Tell whether the case would only fail again. A crash in mid-trial may have been bad luck."""
        last_rounds: dict[str, int] = {}
        latest = {}
        for trial in self.recorder.stored.trials:
            is_its_own = trial.case_id == prepared.case_id and trial.workload_id in prepared.workloads
            if is_its_own and trial.phase in TIMED_PHASES and trial.round <= number:
                last_rounds[trial.workload_id] = max(trial.round, last_rounds.get(trial.workload_id, 0))
                latest[trial.schedule_key] = trial
        last_trials = [trial for trial in latest.values() if trial.round == last_rounds[trial.workload_id]]
        has_tried_all = len(last_rounds) == len(prepared.workloads)
        return has_tried_all and all(_will_fail_again(trial.payload) for trial in last_trials)

    def _decide(self, finished: int) -> None:
        if self.plan.precision:
            self._decide_by_pilot(finished)
        elif finished == self.plan.rounds or not self._goes_on(finished):
            self._change_schedule(rounds=finished)

    def _goes_on(self, finished: int) -> bool:
        has_time = self._affordable_rounds(finished) > finished
        if self.clock.budget_s:
            return has_time
        if finished < FEWEST_ROUNDS:
            return True
        if finished < USUAL_ROUNDS:
            return has_time or would_settle_ranking(self.recorder.stored, USUAL_ROUNDS)
        return has_time and finished < _MOST_DEFAULT_ROUNDS and not is_settled(self.recorder.stored)

    def _affordable_rounds(self, finished: int) -> int:
        short = self._short_work()
        round_s = expected_round_s(self.recorder.stored, self.clock.spent_s, short)
        return finished + max(0, math.floor(self.clock.left_s / round_s))

    def _decide_by_pilot(self, finished: int) -> None:
        """Fix the rounds once, since to stop when an interval looks narrow would understate it."""
        assert self.plan.precision
        affordable = self._affordable_rounds(finished)
        has_time = affordable > finished
        if has_time and finished < FEWEST_ROUNDS:
            return
        rows = build_rows(self.recorder.stored)
        lacks_a_spread = any(row["processes"] > 1 and row["interval_basis"] is None for row in rows)
        if has_time and lacks_a_spread:
            return
        needed = max(rounds_for_precision(rows, self.plan.precision), FEWEST_ROUNDS)
        rounds = max(finished, min(needed, affordable))
        self._change_schedule(rounds=rounds, rounds_needed=needed)


def _will_fail_again(payload: object) -> bool:
    return isinstance(payload, Failure) and (payload.stage == "load" or payload.cause == "error")
