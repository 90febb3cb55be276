"""Which trial comes when: interleaved, shuffled rounds, as many as the plan, a pilot or the budget say."""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Callable, Collection, Sequence

from ovbench.analysis.names import case_names
from ovbench.analysis.noise import rounds_for_precision
from ovbench.analysis.speed_rows import build_rows
from ovbench.devices import kind_of
from ovbench.host.memory import available_bytes
from ovbench.runner.pipeline import pipeline_for
from ovbench.runner.session import CaseSession, PreparedCase, Recorder, Slot
from ovbench.schema.case import Case
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import Schedule, Stored
from ovbench.schema.trial import Calls, Failure, Generation

DEFAULT_REPEATS = 3
ROUNDS_FOR_SEVERAL_CASES = 3
PILOT_ROUNDS = 3
# Where nothing says how much to measure and loading is cheap: what fits in that time for each case.
_FEWEST_ROUNDS, _MOST_ROUNDS, _DEFAULT_RUN_S = 3, 5, 52.0
PRECISION_BUDGET_S = 600.0
COMPARE_BUDGET_S = 120.0
# Measured: a worker holds about three times its weights, once they are repacked, on top of the runtime.
_MEMORY_PER_WEIGHT_BYTE, _RUNTIME_BYTES = 3, 300 * 2**20
_ROUNDS_THAT_A_COMPARISON_WANTS = 6
_MOST_CHOSEN_REPEATS = 30


def budget_s(plan: Plan, *, paired: bool = False) -> float | None:
    if plan.precision:
        return plan.budget or PRECISION_BUDGET_S
    return plan.budget or (COMPARE_BUDGET_S if paired and not plan.rounds else None)


def first_schedule(plan: Plan, cases: Collection[Case], *, paired: bool = False) -> Schedule:
    if plan.duration:
        return Schedule(rounds=1, repeats=1)
    by_time = budget_s(plan, paired=paired) is not None
    # A fresh worker of ours is no fresh process of a server.
    can_load_afresh = all(case.model.runs_in_worker for case in cases)
    if can_load_afresh and not (by_time or plan.rounds) and plan.repeats is None:
        return Schedule()
    default_repeats = None if paired and by_time else DEFAULT_REPEATS
    return Schedule(
        rounds=None if by_time else plan.rounds or rounds_of_three_repeats(len(cases)),
        repeats=default_repeats if plan.repeats is None else plan.repeats,
    )


def rounds_of_three_repeats(cases: int) -> int:
    return ROUNDS_FOR_SEVERAL_CASES if cases > 1 else 1


def fit_in_memory_together(cases: Sequence[PreparedCase]) -> bool:
    return all(map(_fit_at_once, _loaded_together(cases)))


def _loaded_together(cases: Sequence[PreparedCase]) -> list[list[PreparedCase]]:
    """A case's conversations have a process of their own, which is never loaded beside its other one."""
    groups = ([one for one in cases if one.demand.keep_history == kind] for kind in (False, True))
    return list(filter(None, groups))


def _fit_at_once(cases: Sequence[PreparedCase]) -> bool:
    needs = [
        pair
        for each in cases
        for pair in pipeline_for(each.case.model.kind).memory_needs(each.case, each.demand).items()
    ]
    for device in (device for prepared in cases for device in prepared.interpreter.environment.devices):
        on_device = sum(
            1.5 * need.weights_bytes + need.cache_bytes for name, need in needs if name == device.name
        )
        if kind_of(device.name) != "CPU" and device.memory_mb and on_device > device.memory_mb * 2**20:
            return False
    held = sum(_MEMORY_PER_WEIGHT_BYTE * need.weights_bytes + need.cache_bytes for _, need in needs)
    return held + _RUNTIME_BYTES * len(cases) < available_bytes()


class Rounds:
    def __init__(
        self,
        plan: Plan,
        cases: Sequence[PreparedCase],
        recorder: Recorder,
        progress: Progress,
        *,
        paired: bool,
        enough: Callable[[], bool] = lambda: False,
    ) -> None:
        """Once `enough` says so, the rest of a round is left out."""
        self._enough = enough
        self._plan = plan
        self._paired = paired
        self._cases = cases
        self._recorder = recorder
        self._progress = progress
        self._budget_s = budget_s(plan, paired=paired)
        self._began = time.monotonic() - sum(_loading_and_generating_s(recorder.stored))
        self._names = case_names(recorder.writer.record.cases)
        self._slots_done, self._is_warm = 0, False
        self._slots_per_repeat = sum(len(prepared.workloads) for prepared in cases)

    @property
    def _schedule(self) -> Schedule:
        return self._recorder.writer.record.schedule

    def run(self) -> None:
        resumed_in = max((trial.round for trial in self._recorder.stored.trials), default=0)
        for number in itertools.count(1):
            self.run_round(number)
            if self._budget_s:
                self._cases = [prepared for prepared in self._cases if not self._cannot_run(prepared, number)]
                if len({prepared.case_id for prepared in self._cases}) < (2 if self._paired else 1):
                    return
            if self._schedule.rounds is None and number >= resumed_in:
                self._decide(number)
            if self._schedule.rounds and number >= self._schedule.rounds:
                return

    def run_round(self, number: int) -> None:
        shuffler = random.Random(f"{self._recorder.writer.record.started_at} {number}")
        for group in self._groups(shuffler):
            self._run_group(group, number, shuffler)

    def _cannot_run(self, prepared: PreparedCase, number: int) -> bool:
        """It would spend the budget on failing again. A crash in mid-trial may have been bad luck."""
        latest = {
            trial.schedule_key: trial.payload
            for trial in self._recorder.stored.trials
            if (trial.case_id, trial.round) == (prepared.case_id, number)
            and trial.workload_id in prepared.workloads
        }
        return all(
            isinstance(payload, Failure) and (payload.stage == "load" or payload.cause == "error")
            for payload in latest.values()
        )

    def _groups(self, shuffler: random.Random) -> list[list[PreparedCase]]:
        """Cases that are loaded together. Shuffled, so that no case always follows the same neighbour."""
        cases = shuffler.sample(self._cases, len(self._cases))
        return _loaded_together(cases) if self._schedule.alternated else [[prepared] for prepared in cases]

    def _run_group(self, cases: Sequence[PreparedCase], number: int, shuffler: random.Random) -> None:
        began, repeats = time.monotonic(), self._schedule.repeats
        slots = self._slots(cases, 1 if repeats is None else repeats)
        with contextlib.ExitStack() as stack:
            sessions = [
                stack.enter_context(
                    contextlib.closing(CaseSession(each, self._recorder, self._plan.timeout, number))
                )
                for each in cases
            ]
            for session in sessions:
                if (repeats == 0 or any(map(session.is_missing, slots))) and not self._enough():
                    self._show(session.prepared, number, "loading")
                    session.start()
            self._measure(sessions, slots, number, shuffler)
            if repeats is None:
                repeats = self._choose_repeats(time.monotonic() - began, len(slots) * len(cases))
                rest = [slot for slot in self._slots(cases, repeats) if slot.repeat > 1]
                self._measure(sessions, rest, number, shuffler)

    def _slots(self, cases: Sequence[PreparedCase], repeats: int) -> list[Slot]:
        workload_ids = dict.fromkeys(key for prepared in cases for key in prepared.workloads)
        numbers = self._repeat_numbers(repeats)
        # With a prefix cache, another prompt in between would push this one out of it.
        if self._plan.order == "by-prompt" or any(prepared.case.prefix_cache for prepared in cases):
            return [Slot(key, repeat) for key in workload_ids for repeat in numbers]
        # Interleaved, so that a slow spell of the machine does not fall on one prompt.
        return [Slot(key, repeat) for repeat in numbers for key in workload_ids]

    def _repeat_numbers(self, repeats: int) -> range:
        return range(0 if self._plan.warm_up == "full" else 1, repeats + 1)

    def _measure(
        self, sessions: Sequence[CaseSession], slots: Sequence[Slot], number: int, shuffler: random.Random
    ) -> None:
        for slot in slots:
            for session in shuffler.sample(sessions, len(sessions)):
                if session.is_missing(slot) and not self._enough():
                    self._cool_down()
                    workload = session.prepared.workloads[slot.workload_id]
                    self._show(session.prepared, number, workload.prompt.id)
                    pipeline_for(session.prepared.case.model.kind).run_trial(session, slot)
                self._slots_done += slot.workload_id in session.prepared.workloads

    def _cool_down(self) -> None:
        if self._plan.cooldown and self._is_warm:
            self._progress.status(f"cooling down for {self._plan.cooldown:g} s")
            time.sleep(self._plan.cooldown)
        self._is_warm = True

    def _choose_repeats(self, spent_s: float, slots_done: int) -> int:
        """Single trials are noisy and loading is dead time, so a few long rounds do best."""
        generating_s = max(_loading_and_generating_s(self._recorder.stored)[1], 1e-3)
        loading_s = max(spent_s - generating_s, 0)
        if self._budget_s:
            share_of_round = slots_done / self._slots_per_repeat
            round_s = share_of_round * self._budget_s / _ROUNDS_THAT_A_COMPARISON_WANTS
            room_s = min(2 * loading_s, round_s - loading_s)
            repeats = max(1, min(int(room_s / generating_s), _MOST_CHOSEN_REPEATS))
        else:
            # Only fresh processes give a true interval, so they are worth some waiting.
            repeats = 1 if loading_s <= 2 * generating_s else DEFAULT_REPEATS
        self._recorder.writer.update(schedule=self._schedule.model_copy(update={"repeats": repeats}))
        return repeats

    def _decide(self, finished: int) -> None:
        """Only time and the pilot decide. Stopping once an interval looks narrow would understate it."""
        schedule, spent_s = self._schedule, time.monotonic() - self._began
        round_s = spent_s / finished
        limit_s = self._budget_s or _DEFAULT_RUN_S * len(self._names)
        affordable = finished + max(0, math.floor((limit_s - spent_s) / round_s))
        if not self._budget_s:
            rounds = min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS)
            rounds = rounds if schedule.repeats == 1 else rounds_of_three_repeats(len(self._names))
            schedule = schedule.model_copy(update={"rounds": max(rounds, finished)})
        elif self._plan.precision and (finished >= PILOT_ROUNDS or affordable == finished):
            needed = rounds_for_precision(build_rows(self._recorder.stored), self._plan.precision)
            needed = max(needed, PILOT_ROUNDS)
            rounds = max(finished, min(needed, affordable))
            schedule = schedule.model_copy(update={"rounds": rounds, "rounds_needed": needed})
        elif affordable == finished or finished == self._plan.rounds:
            schedule = schedule.model_copy(update={"rounds": finished})
        if schedule != self._schedule:
            self._recorder.writer.update(schedule=schedule)

    def _show(self, prepared: PreparedCase, number: int, what: str) -> None:
        schedule, what = self._schedule, f"{self._names[prepared.case_id]}, {what}"
        if schedule.rounds and schedule.repeats is not None:
            total = schedule.rounds * len(self._repeat_numbers(schedule.repeats)) * self._slots_per_repeat
            self._progress.status(f"trial {self._slots_done + 1} of {total}: {what}", self._slots_done, total)
        elif self._budget_s:
            spent_s = min(time.monotonic() - self._began, self._budget_s)
            self._progress.status(f"round {number}: {what}", spent_s, self._budget_s)
        else:
            total = len(self._repeat_numbers(schedule.repeats or 1)) * self._slots_per_repeat
            self._progress.status(f"round {number}: {what}", self._slots_done % total, total)


def _loading_and_generating_s(stored: Stored) -> tuple[float, float]:
    """Warm-ups count as loading."""
    seconds = {"warm-up": 0.0, "measured": 0.0}
    for trial in stored.trials:
        seconds["warm-up"] += trial.process.load_s if trial.process else 0
        if isinstance(trial.payload, Generation | Calls):
            seconds["measured" if trial.phase == "measured" else "warm-up"] += trial.payload.e2e_ms / 1000
    return seconds["warm-up"], seconds["measured"]
