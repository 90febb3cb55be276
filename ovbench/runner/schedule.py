"""Decide how much is measured, as far as the plan and the first trials say.

In each of a run's rounds, every case (a model with its settings) is loaded in a fresh process, which goes
`repeats` times through the prompts. Once through is a "pass". In a `Schedule`, None means not yet decided,
and `sets_aside` means that what other work on the machine disturbed is left out of the figures.
`runs_in_worker` is false for a model on a server.
"""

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
# With fewer rounds, a confidence interval is too often narrow by chance to be a reason to stop.
USUAL_ROUNDS = 5
PRECISION_BUDGET_S = 600.0
# A default run has a minute for each case, of which starting and the report take a little.
_CASE_S = 60.0
_START_AND_REPORT_S = 6.0
# The speed of one process is known well enough after this long. More time is better spent on a fresh process.
_PROCESS_S = 1.5
_SHARE_OF_LOADING = 0.25
# A model that loads for longer than this gets only the fewest rounds.
_QUICK_LOAD_S = 20.0
_MOST_CHOSEN_REPEATS = 30


class Clock:
    """The time that a run has taken, also before it was resumed, and the time that it has left."""

    def __init__(self, plan: Plan, stored: Stored) -> None:
        self.budget_s = budget_s(plan)
        self.limit_s = self.budget_s or default_limit_s(len(stored.record.cases))
        # A resumed run begins with the time that its stored trials took.
        loading_s = sum(trial.process.load_s for trial in stored.trials if trial.process)
        self._began = time.monotonic() - loading_s - generating_s(stored.trials, warm_ups=True)

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def left_s(self) -> float:
        return self.limit_s - self.spent_s


def budget_s(plan: Plan) -> float | None:
    """Return the time that --budget or --precision allows, or None if the plan has neither."""
    if plan.precision:
        return plan.budget or PRECISION_BUDGET_S
    return plan.budget


def default_limit_s(cases: int) -> float:
    """Return the time that a run of so many cases aims to stay within, if it has no budget."""
    return _CASE_S * cases - _START_AND_REPORT_S


def first_schedule(plan: Plan, cases: Collection[Case]) -> Schedule:
    """Return the schedule as far as the plan fixes it. The run chooses the rest as it goes."""
    if plan.duration:
        return Schedule(rounds=1, repeats=1)
    if budget_s(plan):
        return Schedule(repeats=plan.repeats, sets_aside=True)
    if plan.rounds is None and plan.repeats is None and _gains_from_more_rounds(cases):
        return Schedule(sets_aside=True)
    rounds = plan.rounds or rounds_for_default_repeats(len(cases))
    repeats = DEFAULT_REPEATS if plan.repeats is None else plan.repeats
    return Schedule(rounds=rounds, repeats=repeats, sets_aside=True)


def _gains_from_more_rounds(cases: Collection[Case]) -> bool:
    """Tell whether the run should be free to add rounds, which depends on whether it has servers."""
    if all(case.model.runs_in_worker for case in cases):
        return True
    # A round gives a server no fresh process, but rounds do tell several cases apart.
    # A remote server may charge for each request.
    return len(cases) > 1 and all(case.model.is_on_this_machine for case in cases)


def rounds_for_default_repeats(cases: int) -> int:
    """Return the rounds of a run with so many cases, where neither the plan nor the clock decides them."""
    return ROUNDS_FOR_SEVERAL_CASES if cases > 1 else 1


def time_for_a_process_s(loading_s: float) -> float:
    """Return how long to measure in one process. After a slow load, more trials add little to a round."""
    return max(_PROCESS_S, _SHARE_OF_LOADING * loading_s)


def schedule_after_first_pass(
    plan: Plan, stored: Stored, loading_s: float, pass_s: float, *, covers_all_cases: bool
) -> Schedule:
    """Choose the repeats, from what an average case took to load and to go through its prompts once.

    Where loading is slow, the rounds are chosen too, so that the run does not go on adding more.
    """
    schedule = stored.record.schedule
    if budget_s(plan):
        # A case that has not run yet may be far slower.
        most_repeats = _MOST_CHOSEN_REPEATS if covers_all_cases else DEFAULT_REPEATS
        wanted_repeats = math.ceil(time_for_a_process_s(loading_s) / pass_s)
        return schedule.model_copy(update={"repeats": min(wanted_repeats, most_repeats)})

    rounds = None
    has_time_for_fewest_rounds = FEWEST_ROUNDS * (loading_s + pass_s) <= default_limit_s(1)
    if has_time_for_fewest_rounds:
        repeats = min(math.ceil(_PROCESS_S / pass_s), DEFAULT_REPEATS)
    elif loading_s <= 2 * pass_s:
        # Only fresh processes give a true confidence interval, so they are worth some waiting.
        repeats = 1
        if loading_s > _QUICK_LOAD_S:
            rounds = FEWEST_ROUNDS
    else:
        # Loading is most of the cost, so repeats are cheap beside further rounds.
        repeats = DEFAULT_REPEATS
        rounds = rounds_for_default_repeats(len(stored.record.cases))
    return schedule.model_copy(update={"repeats": repeats, "rounds": schedule.rounds or rounds})


def generating_s(trials: Iterable[Trial], *, warm_ups: bool = False) -> float:
    """Add up the time that the model ran in the measured trials, or with `warm_ups` in those of any phase."""
    total_ms = 0.0
    for trial in trials:
        if trial.copy_of is not None or not isinstance(trial.payload, Generation | Calls):
            continue
        if warm_ups or trial.phase == "measured":
            total_ms += trial.payload.e2e_ms
            if isinstance(trial.payload, Generation):
                total_ms += trial.payload.context_ms or 0
    return total_ms / 1000
