"""One round: its cases are loaded in fresh processes, and take turns trial by trial."""

import contextlib
import random
import time
from collections.abc import Callable, Collection, Iterable, Sequence

from ovbench.analysis.names import case_names
from ovbench.analysis.profiles import SHORT_TOKENS
from ovbench.host.memory import available_bytes
from ovbench.runner.make_up import make_up
from ovbench.runner.pipeline import pipeline_for
from ovbench.runner.schedule import FEWEST_ROUNDS, USUAL_ROUNDS, Clock, chosen_by_first_pass, generating_s
from ovbench.runner.session import CaseSession, PreparedCase, Recorder, Slot
from ovbench.runner.short_turns import Work
from ovbench.runner.together import groups_of
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import Schedule

# The estimate of a case's memory lacks its activations, and a sweep that ran one by one must not fail.
_SAFE_MEMORY_SHARE = 0.5


class Turns:
    def __init__(
        self,
        plan: Plan,
        cases: Sequence[PreparedCase],
        recorder: Recorder,
        progress: Progress,
        *,
        memory_share: float = _SAFE_MEMORY_SHARE,
        enough: Callable[[], bool] = lambda: False,
    ) -> None:
        """Cases are loaded together within `memory_share` of what is free. `enough` ends a round early."""
        self.plan = plan
        self.cases = cases
        self.recorder = recorder
        self.clock = Clock(plan, recorder.stored)
        self._progress = progress
        self._memory_share = memory_share
        self._enough = enough
        self._names = case_names(recorder.writer.record.cases)
        self._slots_done, self._is_warm = 0, False
        self._slots_per_repeat = sum(len(prepared.workloads) for prepared in cases)
        self._short: Collection[Work] = ()
        self._loaded_alone = {trial.case_id for trial in recorder.stored.trials if trial.process}

    @property
    def schedule(self) -> Schedule:
        return self.recorder.writer.record.schedule

    @property
    def _goes_by_time(self) -> bool:
        """Where the user or a slow load has fixed the amount, exactly that is measured."""
        is_open = self.clock.budget_s is not None or self.schedule.rounds is None
        return self.schedule.sets_aside and is_open and self.plan.rounds is None

    def _change_schedule(self, **changes: object) -> None:
        self.recorder.writer.update(schedule=self.schedule.model_copy(update=changes))

    def run_round(self, number: int, short: Collection[Work] = ()) -> None:
        """Measure each case once more. Of the work in `short`, only the start is run."""
        self._short = short
        shuffler = random.Random(f"{self.recorder.writer.record.started_at} {number}")
        for group in self._groups(shuffler):
            self._run_group(group, number, shuffler)

    def _groups(self, shuffler: random.Random) -> list[list[PreparedCase]]:
        """Shuffle the cases, so that none always follows the same neighbour, and group them."""
        cases = shuffler.sample(self.cases, len(self.cases))
        if self.plan.isolate or not (self.schedule.sets_aside and self.schedule.interleaved):
            return [[prepared] for prepared in cases]
        groups = groups_of(cases, available_bytes(), self._memory_share)
        if len(groups) < len(cases) and not self.schedule.alternated:
            self._change_schedule(alternated=True)
        return groups

    def _run_group(self, cases: Sequence[PreparedCase], number: int, shuffler: random.Random) -> None:
        began = time.monotonic()
        generated_before_s = generating_s(self.recorder.stored.trials)
        repeats = self.schedule.repeats
        slots = self._slots(cases, 1 if repeats is None else repeats)
        slots += self._failed_extra_slots(cases, number, slots)
        with contextlib.ExitStack() as stack:
            sessions = [CaseSession(prepared, self.recorder, self.plan.timeout, number) for prepared in cases]
            for session in sessions:
                stack.callback(session.close)
            needed = [session for session in sessions if repeats == 0 or any(map(session.is_missing, slots))]
            self._load(needed)
            loading_s = time.monotonic() - began
            self._measure(sessions, self._of_this_round(cases, slots, loading_s), shuffler)
            if repeats is None:
                generated_s = generating_s(self.recorder.stored.trials) - generated_before_s
                repeats = self._choose_repeats(cases, number, time.monotonic() - began - generated_s)
                self._measure(
                    sessions, [slot for slot in self._slots(cases, repeats) if slot.repeat > 1], shuffler
                )
            if needed and self._goes_by_time and self.plan.repeats is None and not self.plan.cooldown:
                make_up(needed, repeats, self._short, shuffler, self._must_stop)

    def _must_stop(self) -> bool:
        return self._enough() or self.clock.left_s <= 0

    def _load(self, sessions: Sequence[CaseSession]) -> None:
        """Load as many at once as there are cores, but each case's first time alone, for its load time."""
        cores = next(iter(self.recorder.writer.record.hosts.values())).usable_cores or 1
        is_timed = bool(self.plan.compile_cache) or not self._goes_by_time
        is_first = any(session.prepared.case_id not in self._loaded_alone for session in sessions)
        at_once = 1 if is_timed or is_first else min(cores, len(sessions))
        for position, session in enumerate(sessions):
            if self._enough():
                return
            self._show(session, "loading")
            if at_once > 1:
                for ahead in sessions[position : position + at_once]:
                    ahead.begin_loading(is_alone=False)
            session.start()
            self._loaded_alone.add(session.prepared.case_id)

    def _slots(self, cases: Sequence[PreparedCase], repeats: int) -> list[Slot]:
        workload_ids = dict.fromkeys(key for prepared in cases for key in prepared.workloads)
        numbers = self._repeat_numbers(repeats)
        # With a prefix cache, another prompt in between would push this one out of it.
        if self.plan.order == "by-prompt" or any(prepared.case.prefix_cache for prepared in cases):
            return [Slot(key, repeat) for key in workload_ids for repeat in numbers]
        # Interleaved, so that a slow spell of the machine does not fall on one prompt.
        return [Slot(key, repeat) for repeat in numbers for key in workload_ids]

    def _failed_extra_slots(
        self, cases: Sequence[PreparedCase], number: int, slots: Sequence[Slot]
    ) -> list[Slot]:
        """Find the trials that were to make up for others and failed, which --resume runs again too."""
        case_ids = {prepared.case_id for prepared in cases}
        extra = []
        for case_id, workload_id, round_number, repeat in sorted(self.recorder.reopened):
            if case_id in case_ids and round_number == number and Slot(workload_id, repeat) not in slots:
                extra.append(Slot(workload_id, repeat))
        return extra

    def _of_this_round(
        self, cases: Sequence[PreparedCase], slots: Sequence[Slot], loading_s: float
    ) -> Iterable[Slot]:
        """A round has all the slots, except in `compare`."""
        return slots

    def _repeat_numbers(self, repeats: int) -> range:
        return range(0 if self.plan.warm_up == "full" else 1, repeats + 1)

    def _measure(
        self, sessions: Sequence[CaseSession], slots: Iterable[Slot], shuffler: random.Random
    ) -> None:
        for slot in slots:
            for session in shuffler.sample(sessions, len(sessions)):
                if session.is_missing(slot) and not self._enough():
                    self._fill(session, slot)
                self._slots_done += slot.workload_id in session.prepared.workloads

    def _fill(self, session: CaseSession, slot: Slot) -> None:
        pipeline = pipeline_for(session.prepared.case.model.kind)
        is_short = (session.prepared.case_id, slot.workload_id) in self._short and slot.repeat > 0
        same = pipeline.same_trials(session, slot) if self.schedule.sets_aside else ()
        if same and (is_short or same[0].phase == "measured"):
            session.record_copies(same, slot)
            return
        self._cool_down()
        self._show(session, session.prepared.workloads[slot.workload_id].prompt.id)
        if is_short:
            pipeline.run_short(session, slot, SHORT_TOKENS)
        else:
            pipeline.run_trial(session, slot)

    def _cool_down(self) -> None:
        if self.plan.cooldown and self._is_warm:
            self._progress.status(f"cooling down for {self.plan.cooldown:g} s")
            time.sleep(self.plan.cooldown)
        self._is_warm = True

    def _choose_repeats(self, cases: Sequence[PreparedCase], number: int, loading_s: float) -> int:
        """Choose by the first pass of these cases. Their warm-ups count as loading."""
        stored = self.recorder.stored
        case_ids = {prepared.case_id for prepared in cases}
        pass_s = generating_s(
            trial for trial in stored.trials if trial.case_id in case_ids and trial.round == number
        )
        # Cases that failed say nothing of the others.
        if self.schedule.repeats is None and pass_s:
            is_of_all = len(cases) == len(self.cases)
            schedule = chosen_by_first_pass(
                self.plan, stored, max(loading_s, 0) / len(cases), pass_s / len(cases), is_of_all=is_of_all
            )
            self.recorder.writer.update(schedule=schedule)
        return self.schedule.repeats or 1

    def _show(self, session: CaseSession, what: str) -> None:
        schedule, what = self.schedule, f"{self._names[session.prepared.case_id]}, {what}"
        if schedule.rounds and schedule.repeats is not None:
            total = schedule.rounds * len(self._repeat_numbers(schedule.repeats)) * self._slots_per_repeat
            self._progress.status(f"trial {self._slots_done + 1} of {total}: {what}", self._slots_done, total)
        else:
            expected_s = self.clock.budget_s or self._expected_s(session.round)
            spent_s = min(self.clock.spent_s, expected_s)
            self._progress.status(f"round {session.round}: {what}", spent_s, expected_s)

    def _expected_s(self, round_number: int) -> float:
        """Guess how long a default run will take, if it needs no more than its usual rounds."""
        if not self._slots_done:
            return self.clock.limit_s
        per_round = len(self._repeat_numbers(self.schedule.repeats or 1)) * self._slots_per_repeat
        round_s = self.clock.spent_s * per_round / self._slots_done
        usual_s = min(self.clock.limit_s, USUAL_ROUNDS * round_s)
        return max(usual_s, round_s * max(round_number, FEWEST_ROUNDS))
