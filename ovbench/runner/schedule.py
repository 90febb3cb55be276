"""How much is measured, as far as the plan and the first trials say."""

import math
import time
from collections.abc import Collection, Iterable

from ovbench.schema.case import Case
from ovbench.schema.plan import Plan
from ovbench.schema.record import Schedule, Stored
from ovbench.schema.trial import Calls, Generation, Trial

DEFAULT_REPEATS = 3
ROUNDS_FOR_SEVERAL_CASES = 3
FEWEST_ROUNDS = 3
# Among fewer rounds, an interval is too often narrow by chance to stop on it.
USUAL_ROUNDS = 5
PRECISION_BUDGET_S = 600.0
# A default run has a minute for each case, of which starting and the report take a little.
_CASE_S, _START_AND_REPORT_S = 60.0, 6.0
# A process is known well enough after this long. More time is better spent on another process.
_PROCESS_S = 1.5
_QUICK_LOAD_S = 20.0
_MOST_CHOSEN_REPEATS = 30


class Clock:
    """The time that a run has taken, also before it was resumed."""

    def __init__(self, plan: Plan, stored: Stored) -> None:
        self.budget_s = budget_s(plan)
        self.limit_s = self.budget_s or default_limit_s(len(stored.record.cases))
        loading_s = sum(trial.process.load_s for trial in stored.trials if trial.process)
        self._began = time.monotonic() - loading_s - generating_s(stored.trials, warm_ups=True)

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def left_s(self) -> float:
        return self.limit_s - self.spent_s


def budget_s(plan: Plan) -> float | None:
    if plan.precision:
        return plan.budget or PRECISION_BUDGET_S
    return plan.budget


def default_limit_s(cases: int) -> float:
    return _CASE_S * cases - _START_AND_REPORT_S


def first_schedule(plan: Plan, cases: Collection[Case]) -> Schedule:
    """Give what the plan fixes. The run chooses the rest as it goes."""
    if plan.duration:
        return Schedule(rounds=1, repeats=1)
    if budget_s(plan):
        return Schedule(repeats=plan.repeats, sets_aside=True)
    # A fresh worker of ours is no fresh process of a server.
    can_load_afresh = all(case.model.runs_in_worker for case in cases)
    # But rounds do tell servers apart. A remote one may charge for each request.
    is_a_local_sweep = len(cases) > 1 and all(case.model.is_on_this_machine for case in cases)
    if (can_load_afresh or is_a_local_sweep) and plan.rounds is None and plan.repeats is None:
        return Schedule(sets_aside=True)
    return Schedule(
        rounds=plan.rounds or rounds_of_three_repeats(len(cases)),
        repeats=DEFAULT_REPEATS if plan.repeats is None else plan.repeats,
        sets_aside=True,
    )


def rounds_of_three_repeats(cases: int) -> int:
    return ROUNDS_FOR_SEVERAL_CASES if cases > 1 else 1


def time_for_a_process_s(loading_s: float) -> float:
    """Say how long one process is worth measuring. The slower its loading, the less that adds to a round."""
    return max(_PROCESS_S, loading_s / 4)


def chosen_by_first_pass(
    plan: Plan, stored: Stored, loading_s: float, pass_s: float, *, is_of_all: bool
) -> Schedule:
    """Choose the repeats, from what one case took to load and to go through its prompts once.

    Where loading is slow, the rounds are chosen too, so that the run does not go on to settle anything.
    """
    schedule = stored.record.schedule
    if budget_s(plan):
        # A case that has not run yet may be far slower.
        most = _MOST_CHOSEN_REPEATS if is_of_all else DEFAULT_REPEATS
        repeats = min(math.ceil(time_for_a_process_s(loading_s) / pass_s), most)
        return schedule.model_copy(update={"repeats": repeats})
    rounds = None
    if FEWEST_ROUNDS * (loading_s + pass_s) <= default_limit_s(1):
        repeats = min(math.ceil(_PROCESS_S / pass_s), DEFAULT_REPEATS)
    elif loading_s <= 2 * pass_s:
        # Only fresh processes give a true interval, so they are worth some waiting.
        repeats = 1
        rounds = None if loading_s <= _QUICK_LOAD_S else FEWEST_ROUNDS
    else:
        repeats = DEFAULT_REPEATS
        rounds = rounds_of_three_repeats(len(stored.record.cases))
    return schedule.model_copy(update={"repeats": repeats, "rounds": schedule.rounds or rounds})


def generating_s(trials: Iterable[Trial], *, warm_ups: bool = False) -> float:
    total_ms = 0.0
    for trial in trials:
        is_counted = trial.copy_of is None and (warm_ups or trial.phase == "measured")
        if is_counted and isinstance(trial.payload, Generation | Calls):
            total_ms += trial.payload.e2e_ms
    return total_ms / 1000
