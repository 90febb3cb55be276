"""Run round after round, until the plan, the clock or the figures say that it is enough.

In a round, every case (a model with its settings) is measured once more in a fresh process. Where the plan
does not fix the number of rounds, `schedule.rounds` is None until it is decided here. A workload is a
prompt with its lengths, and a row has the figures of one workload on one case.
"""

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
    """All the rounds of a run. The base class runs a single one."""

    fewest_cases = 1
    """The run ends once fewer cases than this can still run."""

    def run(self) -> None:
        """Run the rounds. A resumed run begins at 1 too, and passes over the trials that are stored."""
        last_stored_round = max((trial.round for trial in self.recorder.stored.trials), default=0)
        for number in itertools.count(1):
            self.run_round(number, self._short_work())
            if self.schedule.rounds is None or self.clock.budget_s:
                self.cases = [prepared for prepared in self.cases if not self._cannot_run(prepared, number)]
            case_ids = {prepared.case_id for prepared in self.cases}
            if len(case_ids) < self.fewest_cases:
                return
            if self.schedule.rounds is None and number >= last_stored_round:
                self._decide_rounds(number)
            if self.schedule.rounds and number >= self.schedule.rounds:
                return

    def _short_work(self) -> set[Work]:
        """Find the cases and workloads of which the next round needs to time only the first tokens."""
        # A user who asks for a number of trials or for a precision means whole trials.
        if not self._goes_by_time or self.plan.repeats is not None or self.plan.precision:
            return set()
        return short_work(build_rows(self.recorder.stored))

    def _cannot_run(self, prepared: PreparedCase, finished: int) -> bool:
        """Tell whether each workload of the case has failed for good, in the last round that tried it."""
        last_round_by_workload: dict[str, int] = {}
        # A trial that was run again takes the place of the earlier one.
        latest_by_place = {}
        for trial in self.recorder.stored.trials:
            if trial.case_id != prepared.case_id or trial.workload_id not in prepared.workloads:
                continue
            if trial.phase in TIMED_PHASES and trial.round <= finished:
                last_round = last_round_by_workload.get(trial.workload_id, 0)
                last_round_by_workload[trial.workload_id] = max(trial.round, last_round)
                latest_by_place[trial.schedule_key] = trial

        if len(last_round_by_workload) < len(prepared.workloads):
            return False
        for trial in latest_by_place.values():
            is_in_last_round = trial.round == last_round_by_workload[trial.workload_id]
            if is_in_last_round and not _will_fail_again(trial.payload):
                return False
        return True

    def _decide_rounds(self, finished: int) -> None:
        """Fix the number of rounds in the schedule, if that can be done after `finished` of them."""
        if self.plan.precision:
            self._decide_by_pilot(finished)
        elif finished == self.plan.rounds or not self._needs_another_round(finished):
            self._change_schedule(rounds=finished)

    def _needs_another_round(self, finished: int) -> bool:
        """Tell whether another round should follow.

        A run with a time budget goes on while there is time. Any other does `FEWEST_ROUNDS`, and then more as
        far as time allows: up to `USUAL_ROUNDS`, or beyond until its figures are precise enough ("settled").
        It may pass its time to reach `USUAL_ROUNDS`, if that is likely to decide the ranking of its cases.
        """
        has_time = self._affordable_rounds(finished) > finished
        if self.clock.budget_s:
            return has_time
        if finished < FEWEST_ROUNDS:
            return True
        if finished < USUAL_ROUNDS:
            return has_time or would_settle_ranking(self.recorder.stored, USUAL_ROUNDS)
        if not has_time or finished >= _MOST_DEFAULT_ROUNDS:
            return False
        return not is_settled(self.recorder.stored)

    def _affordable_rounds(self, finished: int) -> int:
        """Estimate how many rounds fit into the run's time, with the finished ones."""
        short = self._short_work()
        round_s = expected_round_s(self.recorder.stored, self.clock.spent_s, short)
        further_rounds = math.floor(self.clock.left_s / round_s)
        return finished + max(0, further_rounds)

    def _decide_by_pilot(self, finished: int) -> None:
        """Fix the rounds that --precision needs, from the spread of the first ones (the pilot).

        While there is time, this decides nothing until the pilot gives a spread. It decides only once, since
        stopping as soon as a confidence interval looks narrow would understate the interval.
        """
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
    """Tell whether a trial ended in an error or did not load. A crash in mid-trial may have been bad luck."""
    if not isinstance(payload, Failure):
        return False
    return payload.stage == "load" or payload.cause == "error"
