"""Run one round: its cases are loaded in fresh processes, and take turns trial by trial.

A case is a model with its settings, and a `CaseSession` holds it in a process. Cases that fit in memory
together form a group, and the groups run one after another. A `Slot` is one repeat of one workload (a prompt
with its lengths), which every case of the group then runs. Slots that are stored already are passed over,
which is how a run resumes.

`schedule.sets_aside` means that what other work on the machine disturbed is left out of the figures. Without
it, the cases run one after another, and there are no extra or copied trials.
"""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Collection, Iterable, Sequence

from ovbench.analysis.names import case_names
from ovbench.analysis.profiles import SHORT_TOKENS
from ovbench.host.memory import available_bytes
from ovbench.runner.make_up import make_up
from ovbench.runner.pipeline import pipeline_for
from ovbench.runner.schedule import (
    FEWEST_ROUNDS,
    USUAL_ROUNDS,
    Clock,
    generating_s,
    schedule_after_first_pass,
)
from ovbench.runner.session import CaseSession, PreparedCase, Recorder, Slot
from ovbench.runner.short_turns import Work
from ovbench.runner.together import groups_of
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import Schedule

# A case's memory is only estimated, and other programs may grow. Cases that fit one by one must not run out
# of memory because they were loaded together.
_SAFE_MEMORY_SHARE = 0.5


class Turns:
    """The runner of single rounds. A subclass or a caller decides how many there are."""

    def __init__(
        self,
        plan: Plan,
        cases: Sequence[PreparedCase],
        recorder: Recorder,
        progress: Progress,
        *,
        memory_share: float = _SAFE_MEMORY_SHARE,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """Get ready to run these cases.

        They are loaded together within `memory_share` of the free memory. A round ends early once
        `should_stop()` is true.
        """
        self.plan = plan
        self.cases = cases
        self.recorder = recorder
        self.clock = Clock(plan, recorder.stored)
        self._progress = progress
        self._memory_share = memory_share
        self._should_stop = should_stop
        self._names = case_names(recorder.writer.record.cases)
        self._slots_done = 0
        self._has_run_a_trial = False
        self._slots_per_repeat = sum(len(prepared.workloads) for prepared in cases)
        self._short: Collection[Work] = ()
        self._ids_loaded_before = {trial.case_id for trial in recorder.stored.trials if trial.process}

    @property
    def schedule(self) -> Schedule:
        return self.recorder.writer.record.schedule

    @property
    def _goes_by_time(self) -> bool:
        """Tell whether the run chooses by the clock how much it measures.

        It does not where the user or a slow load has fixed the rounds. Then exactly those are measured.
        """
        if not self.schedule.sets_aside or self.plan.rounds is not None:
            return False
        return self.clock.budget_s is not None or self.schedule.rounds is None

    def _change_schedule(self, **changes: object) -> None:
        self.recorder.writer.update(schedule=self.schedule.model_copy(update=changes))

    def run_round(self, number: int, short: Collection[Work] = ()) -> None:
        """Measure each case once more. For the cases and workloads in `short`, time only the first tokens."""
        self._short = short
        # The seed is the same when a run is resumed.
        shuffler = random.Random(f"{self.recorder.writer.record.started_at} {number}")
        for group in self._groups(shuffler):
            self._run_group(group, number, shuffler)

    def _groups(self, shuffler: random.Random) -> list[list[PreparedCase]]:
        """Shuffle the cases, so that none always follows the same neighbour, and group them."""
        cases = shuffler.sample(self.cases, len(self.cases))
        # A run is no longer `interleaved` once --resume has added trials long after the others.
        may_take_turns = self.schedule.sets_aside and self.schedule.interleaved
        if self.plan.isolate or not may_take_turns:
            return [[prepared] for prepared in cases]
        groups = groups_of(cases, available_bytes(), self._memory_share)
        some_take_turns = len(groups) < len(cases)
        if some_take_turns and not self.schedule.alternated:
            self._change_schedule(alternated=True)
        return groups

    def _run_group(self, cases: Sequence[PreparedCase], number: int, shuffler: random.Random) -> None:
        """Load a group of cases, and run its slots of round `number`.

        If the repeats are not decided yet, one pass through the workloads comes first, and decides them.
        """
        began = time.monotonic()
        generated_before_s = generating_s(self.recorder.stored.trials)
        repeats = self.schedule.repeats
        first_repeats = 1 if repeats is None else repeats
        slots = self._slots(cases, first_repeats)
        slots += self._failed_extra_slots(cases, number, slots)

        with contextlib.ExitStack() as stack:
            sessions = [CaseSession(prepared, self.recorder, self.plan.timeout, number) for prepared in cases]
            for session in sessions:
                stack.callback(session.close)
            # With --repeats 0, every case is still loaded, although it may have no slot.
            needed = [session for session in sessions if repeats == 0 or _lacks_any(session, slots)]
            self._load(needed)
            loading_s = time.monotonic() - began
            self._measure(sessions, self._slots_of_round(cases, slots, loading_s), shuffler)

            if repeats is None:
                generated_s = generating_s(self.recorder.stored.trials) - generated_before_s
                overhead_s = time.monotonic() - began - generated_s
                repeats = self._choose_repeats(cases, number, overhead_s)
                later_slots = [slot for slot in self._slots(cases, repeats) if slot.repeat > 1]
                self._measure(sessions, later_slots, shuffler)

            may_add_trials = self._goes_by_time and self.plan.repeats is None and not self.plan.cooldown
            if needed and may_add_trials:
                # This measures again what other work on the machine has disturbed.
                make_up(needed, repeats, self._short, shuffler, self._must_stop)

    def _must_stop(self) -> bool:
        return self._should_stop() or self.clock.left_s <= 0

    def _load(self, sessions: Sequence[CaseSession]) -> None:
        at_once = self._loads_at_once(sessions)
        for position, session in enumerate(sessions):
            if self._should_stop():
                return
            self._show_progress(session, "loading")
            if at_once > 1:
                for upcoming in sessions[position : position + at_once]:
                    upcoming.begin_loading(is_alone=False)
            session.start()
            self._ids_loaded_before.add(session.prepared.case_id)

    def _loads_at_once(self, sessions: Sequence[CaseSession]) -> int:
        """Say how many cases may load at the same time: one for each core, unless their load times count.

        Load times count in a run with a fixed number of trials, with --compile-cache, and the first time that
        a case is loaded.
        """
        if self.plan.compile_cache or not self._goes_by_time:
            return 1
        if any(session.prepared.case_id not in self._ids_loaded_before for session in sessions):
            return 1
        host = next(iter(self.recorder.writer.record.hosts.values()))
        return min(host.usable_cores or 1, len(sessions))

    def _slots(self, cases: Sequence[PreparedCase], repeats: int) -> list[Slot]:
        """List the slots for so many repeats of all the cases' workloads, in the order in which they run."""
        workloads = {}
        for prepared in cases:
            workloads.update(prepared.workloads)
        numbers = self._repeat_numbers(repeats)
        # With a prefix cache, another prompt in between would push this one out of it.
        if self.plan.order == "by-prompt" or any(prepared.case.prefix_cache for prepared in cases):
            return [Slot(key, repeat) for key, repeat in itertools.product(workloads, numbers)]
        # Interleaved, so that a slow spell of the machine does not fall on one prompt.
        return [Slot(key, repeat) for repeat, key in itertools.product(numbers, workloads)]

    def _failed_extra_slots(
        self, cases: Sequence[PreparedCase], number: int, slots: Sequence[Slot]
    ) -> list[Slot]:
        """Find this round's failed trials beyond the regular `slots`, which --resume runs again too.

        Those were extra trials, to make up for disturbed ones.
        """
        case_ids = {prepared.case_id for prepared in cases}
        extra_slots = []
        for place in sorted(self.recorder.reopened):
            slot = Slot(place.workload_id, place.repeat)
            if place.case_id in case_ids and place.round == number and slot not in slots:
                extra_slots.append(slot)
        return extra_slots

    def _slots_of_round(
        self, cases: Sequence[PreparedCase], slots: Sequence[Slot], loading_s: float
    ) -> Iterable[Slot]:
        """Choose which of the slots this round runs. That is all, unless a subclass has shorter rounds."""
        return slots

    def _repeat_numbers(self, repeats: int) -> range:
        """Number the repeats from 1, or from 0 if a warm-up of full length comes first."""
        first = 0 if self.plan.warm_up == "full" else 1
        return range(first, repeats + 1)

    def _measure(
        self, sessions: Sequence[CaseSession], slots: Iterable[Slot], shuffler: random.Random
    ) -> None:
        """Run each slot on every case that lacks it. The cases are shuffled anew for each slot."""
        for slot in slots:
            for session in shuffler.sample(sessions, len(sessions)):
                if session.is_missing(slot) and not self._should_stop():
                    self._fill(session, slot)
                if slot.workload_id in session.prepared.workloads:
                    self._slots_done += 1

    def _fill(self, session: CaseSession, slot: Slot) -> None:
        """Run a slot's trial, whole or short, or copy a trial of another workload that did the same work."""
        pipeline = pipeline_for(session.prepared.case.model.kind)
        work = Work(session.prepared.case_id, slot.workload_id)
        is_short = work in self._short and slot.repeat > 0
        if self.schedule.sets_aside:
            same_trials = pipeline.same_trials(session, slot)
            # A short trial cannot stand for a whole one.
            if same_trials and (is_short or same_trials[0].phase == "measured"):
                session.record_copies(same_trials, slot)
                return

        self._cool_down()
        workload = session.prepared.workloads[slot.workload_id]
        self._show_progress(session, workload.prompt.id)
        if is_short:
            pipeline.run_short(session, slot, SHORT_TOKENS)
        else:
            pipeline.run_trial(session, slot)

    def _cool_down(self) -> None:
        """Pause for --cooldown, except before the run's first trial."""
        if self.plan.cooldown and self._has_run_a_trial:
            self._progress.status(f"cooling down for {self.plan.cooldown:g} s")
            time.sleep(self.plan.cooldown)
        self._has_run_a_trial = True

    def _choose_repeats(self, cases: Sequence[PreparedCase], number: int, overhead_s: float) -> int:
        """Decide the schedule's repeats from the first pass of these cases, and return them.

        `overhead_s` is the time that the group took for all but its measured trials. It counts as loading.
        """
        stored = self.recorder.stored
        case_ids = {prepared.case_id for prepared in cases}
        trials = [trial for trial in stored.trials if trial.case_id in case_ids and trial.round == number]
        pass_s = generating_s(trials)
        # Cases that failed say nothing of the others.
        if self.schedule.repeats is None and pass_s:
            schedule = schedule_after_first_pass(
                self.plan,
                stored,
                loading_s=max(overhead_s, 0) / len(cases),
                pass_s=pass_s / len(cases),
                covers_all_cases=len(cases) == len(self.cases),
            )
            self.recorder.writer.update(schedule=schedule)
        return self.schedule.repeats or 1

    def _show_progress(self, session: CaseSession, activity: str) -> None:
        """Show what a case is doing. Progress is in trials where their number is known, and else in time."""
        schedule = self.schedule
        text = f"{self._names[session.prepared.case_id]}, {activity}"
        if schedule.rounds and schedule.repeats is not None:
            total = schedule.rounds * self._slots_per_round(schedule.repeats)
            self._progress.status(f"trial {self._slots_done + 1} of {total}: {text}", self._slots_done, total)
        else:
            expected_s = self.clock.budget_s or self._expected_s(session.round)
            spent_s = min(self.clock.spent_s, expected_s)
            self._progress.status(f"round {session.round}: {text}", spent_s, expected_s)

    def _slots_per_round(self, repeats: int) -> int:
        return len(self._repeat_numbers(repeats)) * self._slots_per_repeat

    def _expected_s(self, round_number: int) -> float:
        """Estimate how long a default run will take, if it needs no more than its usual rounds."""
        if not self._slots_done:
            return self.clock.limit_s
        slots_per_round = self._slots_per_round(self.schedule.repeats or 1)
        round_s = self.clock.spent_s * slots_per_round / self._slots_done
        usual_s = min(self.clock.limit_s, USUAL_ROUNDS * round_s)
        least_s = round_s * max(round_number, FEWEST_ROUNDS)
        return max(usual_s, least_s)


def _lacks_any(session: CaseSession, slots: Iterable[Slot]) -> bool:
    return any(session.is_missing(slot) for slot in slots)
