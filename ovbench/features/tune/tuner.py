"""Spend a tuning run's budget: on the search, and then on final rounds of its choice against the defaults.

A candidate is a set of changes to the default settings, and `DEFAULTS` is the empty set. Each step of the
search either times a candidate for one round, in a fresh process, or scores its perplexity. The final rounds
measure the two finalists, the search's choice and the defaults, afresh and side by side. The baseline is
the defaults' speed and text on each prompt. A challenger is a timed candidate other than the defaults.
"""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.speed_rows import build_rows
from ovbench.features.tune.candidates import LOOKUP, Baseline, Changes, assess, changes_of, setting_words
from ovbench.features.tune.search import DEFAULTS, Search, Step
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.runner.run import Run
from ovbench.runner.session import PreparedCase
from ovbench.runner.turns import Turns
from ovbench.schema.axes import NAMED_PROPERTIES, comparable_text
from ovbench.schema.progress import Progress
from ovbench.schema.record import Final, RunRecord, Stored, Tuning
from ovbench.schema.trial import Failure, Generation, Trial

_FINALISTS = 2
_FINAL_ROUNDS_FOR_A_VERDICT = 2
_WANTED_FINAL_ROUNDS = 6
_MOST_FINAL_ROUNDS = 10
_MOST_FINAL_REPEATS = 4
# The share of the budget that is kept for the final rounds.
_LEAST_FINAL_SHARE = 0.3
_MOST_FINAL_SHARE = 0.5
# A gain is the logarithm of a speed-up, so this is 1.5 times as slow as the defaults.
_HOPELESS_GAIN = -math.log(1.5)


class Tuner:
    """Carries out a tuning run. It stores its progress after each step, so that the run can be resumed."""

    def __init__(self, run: Run) -> None:
        assert run.scoring
        assert run.request.plan.budget
        self._run = run
        self._recorder = run.recorder
        self._scoring = run.scoring
        self._budget_s = run.request.plan.budget
        self._began_s = time.monotonic() - self._tuning.spent_s
        self._space = _group_by_changes(run.prepared.cases)
        """The candidates that may be tried, each with its prepared cases."""
        self._durations_s: dict[str, list[float]] = defaultdict(list)
        """How long each step took, by its action."""
        self._pruned_devices: set[str] = set()

    def run(self) -> None:
        """Search, unless that was finished before a resume, and then run the final rounds."""
        try:
            if not self._tuning.final:
                self._search()
            if self._tuning.final:
                self._run_final_rounds(self._tuning.final)
        except KeyboardInterrupt:
            self._store_progress()
            raise

    @property
    def _record(self) -> RunRecord:
        return self._recorder.writer.record

    @property
    def _tuning(self) -> Tuning:
        assert self._record.tuning
        return self._record.tuning

    @property
    def _left_s(self) -> float:
        return self._budget_s - (time.monotonic() - self._began_s)

    def _search(self) -> None:
        """Take steps until none is worth its time. Give up at once if the defaults cannot be timed."""
        if not self._count_whole_rounds(self._space[DEFAULTS]):
            self._take_step(Step("time", DEFAULTS), baseline=None)
        while True:
            baseline, candidates = assess(self._recorder.stored)
            if candidates[self._tuning.defaults_id].rejection or not baseline.counted:
                return
            self._prune_space(baseline)
            search = Search(list(self._space), candidates.values())
            wanted_step = search.next_step()
            step = self._affordable_step(wanted_step, search.last_check())
            if not step:
                self._end_search(search, settled=wanted_step is None)
                return
            self._take_step(step, baseline)

    def _affordable_step(self, wanted_step: Step | None, last_check: Step | None) -> Step | None:
        """Choose the step that the search wants if there is time for it, or else the last check, or None.

        The last check scores the best challenger, if that has no score yet. Any other step must leave time
        for it. The check itself may take half of the time that is kept for the final rounds.
        """
        reserved_s = self._reserved_for_final_s()
        if wanted_step:
            cost_s = self._cost_s(wanted_step)
            if last_check and last_check != wanted_step:
                cost_s += self._cost_s(last_check)
            if self._left_s - cost_s >= reserved_s:
                return wanted_step
        if last_check and self._left_s - self._cost_s(last_check) > reserved_s / 2:
            return last_check
        return None

    def _end_search(self, search: Search, *, settled: bool) -> None:
        """Set up the final rounds, if there is a challenger and time enough for a verdict on it.

        `settled` means that the search had nothing left to try, and did not just run out of time.
        """
        choice = search.choice()
        if choice:
            least_processes = _FINALISTS * _FINAL_ROUNDS_FOR_A_VERDICT
            if self._left_s > least_processes * self._cost_s(Step("time", choice)):
                self._begin_final(choice, settled=settled)
                return
        has_challenger = bool(choice or search.last_check())
        # A challenger that got no final rounds leaves the run without a verdict.
        self._store_progress(settled=settled and not has_challenger)

    def _prune_space(self, baseline: Baseline) -> None:
        """Drop prompt lookup where it cannot be judged, and settings that a device chooses by itself."""
        dropped: set[Changes] = set()
        if not baseline.can_judge_lookup:
            dropped = {changes for changes in self._space if LOOKUP in changes}
        for changes, cases in self._space.items():
            # A candidate that changes nothing but the device shows that device's own choices.
            shows_device_defaults = all(key == "device" for key, _ in changes)
            device = cases[0].case.device
            if not shows_device_defaults or device in self._pruned_devices:
                continue
            if rows := self._rows_of(cases[0].case_id):
                self._pruned_devices.add(device)
                dropped |= _restating_defaults(rows[0], self._candidates_on(device))
        for changes in dropped:
            del self._space[changes]

    def _candidates_on(self, device: str) -> list[Changes]:
        return [changes for changes, cases in self._space.items() if cases[0].case.device == device]

    def _take_step(self, step: Step, baseline: Baseline | None) -> None:
        """Time or score one candidate, and note how long that took. The defaults are scored first."""
        cases = self._space[step.changes]
        self._store_cases(cases)
        if step.action == "score" and step.changes != DEFAULTS and not self._defaults_are_scored():
            self._take_step(Step("score", DEFAULTS), baseline)
        started_s = time.monotonic()
        if step.action == "score":
            self._show(f"scoring {setting_words(step.changes)}")
            self._scoring.run(self._recorder, only=[cases[0].case_id])
        else:
            self._show(f"timing {setting_words(step.changes)}")
            self._time_candidate(step.changes, baseline)
        self._durations_s[step.action].append(time.monotonic() - started_s)
        self._store_progress()

    def _time_candidate(self, changes: Changes, baseline: Baseline | None) -> None:
        """Run a round of one candidate, and end it early if it fails, is hopeless, or the budget is spent.

        Without a baseline, this is the defaults' first round, which always runs to its end.
        """
        trials_before = len(self._recorder.stored.trials)

        def should_stop() -> bool:
            if baseline is None:
                return False
            new_trials = self._recorder.stored.trials[trials_before:]
            if self._left_s <= 0 or _has_failure(new_trials):
                return True
            # Prompt lookup can lose on one prompt and win on the next.
            return LOOKUP not in changes and _is_hopelessly_slow(new_trials, baseline)

        self._run_round(self._space[changes], should_stop)

    def _begin_final(self, choice: Changes, *, settled: bool) -> None:
        """Store the finalists and their schedule, which ends the search for good."""
        defaults, tuned = self._finalists(choice)
        schedule = self._record.schedule.model_copy(update={"repeats": self._final_repeats()})
        chosen = self._space[choice][0]
        final = Final(
            chosen_id=chosen.case_id,
            defaults_id=defaults[0].case_id,
            tuned_id=tuned[0].case_id,
            location=chosen.location,
        )
        self._store_progress()
        tuning = self._tuning.model_copy(update={"final": final, "settled": settled})
        self._store_cases([*defaults, *tuned], schedule=schedule, tuning=tuning)

    def _final_repeats(self) -> int:
        """Decide how often each process of the final rounds runs the prompts."""
        process_s = self._cost_s(Step("time", DEFAULTS))
        generating_ms = sum(row["e2e_ms"] or 0 for row in self._rows_of(self._tuning.defaults_id))
        generating_s = max(generating_ms, 1) / 1000
        loading_s = process_s - generating_s
        spare_s = self._left_s / _WANTED_FINAL_ROUNDS / _FINALISTS - process_s
        # Repeats save on loading, but more processes narrow the interval more than longer ones do. So extra
        # repeats get only the spare time, and at most half as long as loading takes.
        extra_repeats = int(min(spare_s, loading_s / 2) / generating_s)
        return max(1, min(1 + extra_repeats, _MOST_FINAL_REPEATS))

    def _finalists(self, choice: Changes) -> tuple[list[PreparedCase], list[PreparedCase]]:
        """Return the cases of the defaults and of the choice, relabelled to keep their trials apart."""
        return _relabelled(self._space[DEFAULTS], "defaults"), _relabelled(self._space[choice], "tuned")

    def _run_final_rounds(self, final: Final) -> None:
        """Run rounds of both finalists until there are enough, the time is up, or one of them fails.

        The measured gain never ends the rounds, since to stop once it looks sure would overstate it.
        """
        changes_by_case = {cases[0].case_id: changes for changes, cases in self._space.items()}
        choice = changes_by_case[final.chosen_id]
        defaults, tuned = self._finalists(choice)
        cases = [*defaults, *tuned]
        longest_round_s = 0.0
        while True:
            rounds_done = self._count_whole_rounds(cases)
            if rounds_done >= _MOST_FINAL_ROUNDS or self._left_s < longest_round_s:
                return
            if _has_failure(self._trials_of(final.defaults_id) + self._trials_of(final.tuned_id)):
                return
            self._show(f"final round {rounds_done + 1}: {setting_words(choice)} against the defaults")
            started_s = time.monotonic()
            self._run_round(cases, should_stop=lambda: self._left_s <= 0)
            longest_round_s = max(longest_round_s, time.monotonic() - started_s)
            self._store_progress()

    def _run_round(self, cases: Sequence[PreparedCase], should_stop: Callable[[], bool]) -> None:
        """Run a new round. An interrupted one is never completed, since conditions may have changed since."""
        last_round = max((trial.round for trial in self._recorder.stored.trials), default=0)
        plan = self._run.request.plan
        turns = Turns(plan, cases, self._recorder, Progress(), memory_share=1, should_stop=should_stop)
        turns.run_round(last_round + 1)

    def _count_whole_rounds(self, cases: Sequence[PreparedCase]) -> int:
        """Count the rounds that all of these cases ran to their end."""
        begun_rounds = {trial.round for trial in self._trials_of(cases[0].case_id)}
        return sum(1 for round_number in begun_rounds if self._is_whole_round(cases, round_number))

    def _is_whole_round(self, cases: Sequence[PreparedCase], round_number: int) -> bool:
        """Tell whether the last repeat of each workload's last turn is stored, for every case."""
        last_repeat = self._record.schedule.repeats or 1
        for prepared in cases:
            for workload_id, workload in prepared.workloads.items():
                last_turn = len(workload.prompt.turns)
                if not self._recorder.stored_kind(
                    prepared.case_id, workload_id, round_number, last_repeat, last_turn
                ):
                    return False
        return True

    def _trials_of(self, case_id: str) -> tuple[Trial, ...]:
        return tuple(trial for trial in self._recorder.stored.trials if trial.case_id == case_id)

    def _rows_of(self, case_id: str) -> list[SpeedRow]:
        return build_rows(Stored(self._record, self._trials_of(case_id)))

    def _defaults_are_scored(self) -> bool:
        trials = self._trials_of(self._tuning.defaults_id)
        return any(trial.workload_id in self._record.exams for trial in trials)

    def _cost_s(self, step: Step) -> float:
        """Estimate how long a step will take, from the earlier steps of its kind."""
        if self._durations_s["time"]:
            timing_s = statistics.median(self._durations_s["time"])
        else:
            # After a resume, nothing has been clocked yet.
            processes = {trial.process_id for trial in self._recorder.stored.trials}
            timing_s = self._tuning.spent_s / len(processes)
        if step.action == "time":
            return timing_s
        # Until one has been clocked, scoring is assumed to take twice as long as timing.
        scoring_s = 2 * timing_s
        if self._durations_s["score"]:
            scoring_s = statistics.median(self._durations_s["score"])
        # The first candidate that is scored needs the defaults' score as well.
        return scoring_s if self._defaults_are_scored() else 2 * scoring_s

    def _reserved_for_final_s(self) -> float:
        """Return the time that is kept for the final rounds."""
        wanted_s = _FINALISTS * _WANTED_FINAL_ROUNDS * self._cost_s(Step("time", DEFAULTS))
        least_s = _LEAST_FINAL_SHARE * self._budget_s
        most_s = _MOST_FINAL_SHARE * self._budget_s
        return min(max(wanted_s, least_s), most_s)

    def _store_cases(self, new_cases: Sequence[PreparedCase], **record_changes: object) -> None:
        """Add cases to the record, which holds only those that were tried.

        Each finding about a model is pointed at all the recorded cases that run that model.
        """
        cases = self._record.cases | {prepared.case_id: prepared.case for prepared in new_cases}
        model_findings = []
        for finding in self._run.prepared.model_findings:
            concerned = [
                prepared for prepared in self._run.prepared.cases if prepared.case_id in finding.case_ids
            ]
            model_hash = concerned[0].case.model.content_hash
            case_ids = [case_id for case_id, case in cases.items() if case.model.content_hash == model_hash]
            model_findings.append(finding.model_copy(update={"case_ids": tuple(case_ids)}))
        self._recorder.writer.update(cases=cases, model_findings=tuple(model_findings), **record_changes)

    def _store_progress(self, **tuning_changes: object) -> None:
        """Store the time that was spent and, during the search, how many candidates are left in all."""
        tuning_changes["spent_s"] = round(time.monotonic() - self._began_s, 1)
        if not self._tuning.final:
            tuning_changes["candidates"] = len(self._space)
        self._recorder.writer.update(tuning=self._tuning.model_copy(update=tuning_changes))

    def _show(self, status: str) -> None:
        spent_s = self._budget_s - max(self._left_s, 0)
        self._run.request.progress.status(status, spent_s, self._budget_s)


def _group_by_changes(cases: Sequence[PreparedCase]) -> dict[Changes, list[PreparedCase]]:
    """Group cases by how they differ from the first, which is the defaults.

    A group that cannot run all of the defaults' workloads is no candidate, and is left out.
    """
    groups: dict[Changes, list[PreparedCase]] = defaultdict(list)
    workload_ids: dict[Changes, set[str]] = defaultdict(set)
    for prepared in cases:
        changes = changes_of(prepared.case, cases[0].case)
        groups[changes].append(prepared)
        workload_ids[changes].update(prepared.workloads)
    needed_ids = workload_ids[DEFAULTS]
    return {changes: group for changes, group in groups.items() if workload_ids[changes] >= needed_ids}


def _relabelled(cases: Sequence[PreparedCase], suffix: str) -> list[PreparedCase]:
    """Copy a candidate's cases with a word added to their label, which gives them a new case id."""
    original = cases[0].case
    case = original.model_copy(update={"label": f"{original.label} {suffix}"})
    return [replace(prepared, case=case, case_id=case.id) for prepared in cases]


def _has_failure(trials: Iterable[Trial]) -> bool:
    return any(isinstance(trial.payload, Failure) for trial in trials)


def _is_hopelessly_slow(trials: Sequence[Trial], baseline: Baseline) -> bool:
    """Tell whether the first prompts of a round, two at least, make the others a waste of time."""
    gains = []
    for trial in trials:
        if trial.phase == "measured" and isinstance(trial.payload, Generation):
            gain = baseline.gain((trial.workload_id, trial.turn), generation_figures(trial.payload))
            if gain is not None:
                gains.append(gain)
    return len(gains) > 1 and statistics.fmean(gains) < _HOPELESS_GAIN


def _restating_defaults(row: SpeedRow, candidates: Iterable[Changes]) -> set[Changes]:
    """Find the candidates that ask this row's device for something that it chose by itself.

    Each of them has a twin without that change, which runs in the same way.
    """
    if not row.description:
        return set()
    effective = row.description.effective
    device_choices: dict[str, object] = dict(effective)
    for key, property_name in NAMED_PROPERTIES.items():
        device_choices[key] = effective.get(property_name)
    device_choices["threads"] = row["threads"]
    device_choices["attention"] = row["attention"]
    restating = set()
    for changes in candidates:
        for key, value in changes:
            if key in device_choices and comparable_text(value) == comparable_text(device_choices[key]):
                restating.add(changes)
    return restating
