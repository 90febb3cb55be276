"""Spend a budget: first on the search, then on fresh paired rounds of its choice against the defaults."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.speed_rows import build_rows
from ovbench.features.tune.candidates import LOOKUP, Baseline, Changes, assess, changes_of
from ovbench.features.tune.report import setting_words
from ovbench.features.tune.search import DEFAULTS, Search, Step
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.runner.run import Run
from ovbench.runner.session import PreparedCase
from ovbench.runner.turns import Turns
from ovbench.schema.axes import NAMED_PROPERTIES, comparable_text
from ovbench.schema.progress import Progress
from ovbench.schema.record import Final, RunRecord, Stored, Tuning
from ovbench.schema.trial import Failure, Generation, Trial

_WANTED_FINAL_ROUNDS, _MOST_FINAL_ROUNDS = 6, 10
_LEAST_FINAL_SHARE, _MOST_FINAL_SHARE = 0.3, 0.5
_MOST_FINAL_REPEATS = 4
_HOPELESS_GAIN = -math.log(1.5)


class Tuner:
    def __init__(self, run: Run) -> None:
        assert run.scoring
        assert run.request.plan.budget
        self._run, self._recorder, self._scoring = run, run.recorder, run.scoring
        self._budget_s = run.request.plan.budget
        self._began = time.monotonic() - self._tuning.spent_s
        self._space = _candidates(run.prepared.cases)
        self._lengths_s: dict[str, list[float]] = defaultdict(list)
        self._seen_devices: set[str] = set()

    def run(self) -> None:
        try:
            if not self._tuning.final:
                self._search()
            if self._tuning.final:
                self._confirm(self._tuning.final)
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
        return self._budget_s - (time.monotonic() - self._began)

    def _search(self) -> None:
        if not self._whole_rounds(self._space[DEFAULTS]):
            self._take(Step("time", DEFAULTS), None)
        while True:
            baseline, candidates = assess(self._recorder.stored)
            if candidates[self._tuning.defaults_id].rejection or not baseline.counted:
                return
            self._drop_needless(baseline)
            search = Search(list(self._space), candidates.values())
            step = search.next_step()
            settled, final_s = step is None, self._final_s()
            # The last check is paid for before the search may go on.
            check = search.last_check()
            if not step or self._left_s - sum(map(self._cost_s, {step, check})) < final_s:
                step = check if check and self._left_s - self._cost_s(check) > final_s / 2 else None
            if not step:
                choice = search.choice()
                if choice and self._left_s > 4 * self._cost_s(Step("time", choice)):
                    self._begin_final(choice, settled=settled)
                else:
                    self._store_progress(settled=settled and not (choice or check))
                return
            self._take(step, baseline)

    def _drop_needless(self, baseline: Baseline) -> None:
        """Prompt lookup where it cannot be judged, and settings that a device chooses by itself."""
        dropped = set() if baseline.can_judge_lookup else {one for one in self._space if LOOKUP in one}
        for changes, (prepared, *_) in self._space.items():
            device = prepared.case.device
            if {key for key, _ in changes} <= {"device"} and device not in self._seen_devices:
                for row in self._rows_of(prepared.case_id)[:1]:
                    self._seen_devices.add(device)
                    there = [one for one, cases in self._space.items() if cases[0].case.device == device]
                    dropped |= _restated_defaults(row, there)
        self._space = {changes: cases for changes, cases in self._space.items() if changes not in dropped}

    def _take(self, step: Step, baseline: Baseline | None) -> None:
        cases = self._space[step.changes]
        self._store_cases(cases)
        if step.action == "score" and step.changes and not self._defaults_are_scored():
            self._take(Step("score", DEFAULTS), baseline)
        started, before = time.monotonic(), len(self._recorder.stored.trials)

        def enough() -> bool:
            new = self._recorder.stored.trials[before:]
            # Prompt lookup can lose on one prompt and win on the next.
            judge = None if LOOKUP in step.changes else baseline
            return baseline is not None and (self._left_s <= 0 or _is_lost(new, judge))

        self._show(f"{'timing' if step.action == 'time' else 'scoring'} {setting_words(step.changes)}")
        if step.action == "score":
            self._scoring.run(self._recorder, only=[cases[0].case_id])
        else:
            self._run_round(cases, enough)
        self._lengths_s[step.action].append(time.monotonic() - started)
        self._store_progress()

    def _begin_final(self, choice: Changes, *, settled: bool) -> None:
        defaults, tuned = self._finalists(choice)
        process_s = self._cost_s(Step("time", DEFAULTS))
        generating_ms = sum(row["e2e_ms"] or 0 for row in self._rows_of(self._tuning.defaults_id))
        generating_s = max(generating_ms, 1) / 1000
        spare_s = self._left_s / _WANTED_FINAL_ROUNDS / 2 - process_s
        # Loading is dead time, but more processes tell more than longer ones.
        more = int(min(spare_s, (process_s - generating_s) / 2) / generating_s)
        repeats = max(1, min(1 + more, _MOST_FINAL_REPEATS))
        schedule = self._record.schedule.model_copy(update={"repeats": repeats})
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

    def _finalists(self, choice: Changes) -> tuple[list[PreparedCase], list[PreparedCase]]:
        return _labelled(self._space[DEFAULTS], "defaults"), _labelled(self._space[choice], "tuned")

    def _confirm(self, final: Final) -> None:
        """Only the clock ends it. To stop once the gain looks sure would overstate it."""
        choice = next(one for one, cases in self._space.items() if cases[0].case_id == final.chosen_id)
        defaults, tuned = self._finalists(choice)
        lengths_s: list[float] = []
        while (done := self._whole_rounds(defaults, tuned)) < _MOST_FINAL_ROUNDS:
            trials = (*self._trials_of(final.defaults_id), *self._trials_of(final.tuned_id))
            if self._left_s < max(lengths_s, default=0) or any(map(_failed, trials)):
                return
            self._show(f"final round {done + 1}: {setting_words(choice)} against the defaults")
            started = time.monotonic()
            self._run_round([*defaults, *tuned], lambda: self._left_s <= 0)
            lengths_s.append(time.monotonic() - started)
            self._store_progress()

    def _run_round(self, cases: Sequence[PreparedCase], enough: Callable[[], bool]) -> None:
        """Always a new one: the rest of an interrupted round would meet another machine."""
        number = 1 + max((trial.round for trial in self._recorder.stored.trials), default=0)
        turns = Turns(
            self._run.request.plan, cases, self._recorder, Progress(), memory_share=1, enough=enough
        )
        turns.run_round(number)

    def _whole_rounds(self, *sides: Sequence[PreparedCase]) -> int:
        last = self._record.schedule.repeats or 1
        numbers = {trial.round for trial in self._trials_of(sides[0][0].case_id)}
        return sum(
            all(
                self._recorder.kind(prepared.case_id, key, number, last, len(workload.prompt.turns))
                for side in sides
                for prepared in side
                for key, workload in prepared.workloads.items()
            )
            for number in numbers
        )

    def _trials_of(self, case_id: str) -> tuple[Trial, ...]:
        return tuple(trial for trial in self._recorder.stored.trials if trial.case_id == case_id)

    def _defaults_are_scored(self) -> bool:
        return any(
            trial.workload_id in self._record.exams for trial in self._trials_of(self._tuning.defaults_id)
        )

    def _rows_of(self, case_id: str) -> list[SpeedRow]:
        return build_rows(Stored(self._record, self._trials_of(case_id)))

    def _cost_s(self, step: Step | None) -> float:
        if step is None:
            return 0.0
        # After a resume, nothing has been clocked yet.
        processes = len({trial.process_id for trial in self._recorder.stored.trials})
        process_s = statistics.median(self._lengths_s["time"] or [self._tuning.spent_s / processes])
        if step.action == "time":
            return process_s
        score_s = statistics.median(self._lengths_s["score"] or [2 * process_s])
        return score_s if self._defaults_are_scored() else 2 * score_s

    def _final_s(self) -> float:
        """The time that is kept for the final rounds."""
        wanted_s = 2 * _WANTED_FINAL_ROUNDS * self._cost_s(Step("time", DEFAULTS))
        return min(max(wanted_s, _LEAST_FINAL_SHARE * self._budget_s), _MOST_FINAL_SHARE * self._budget_s)

    def _store_cases(self, new: Sequence[PreparedCase], **changes: object) -> None:
        """The record holds only the cases that were tried."""
        cases = self._record.cases | {prepared.case_id: prepared.case for prepared in new}
        about = []
        for each in self._run.prepared.model_findings:
            model = next(one.case.model for one in self._run.prepared.cases if one.case_id in each.case_ids)
            ids = tuple(key for key, case in cases.items() if case.model.content_hash == model.content_hash)
            about.append(each.model_copy(update={"case_ids": ids}))
        self._recorder.writer.update(cases=cases, model_findings=tuple(about), **changes)

    def _store_progress(self, **changes: object) -> None:
        changes["spent_s"] = round(time.monotonic() - self._began, 1)
        if not self._tuning.final:
            changes["candidates"] = len(self._space)
        self._recorder.writer.update(tuning=self._tuning.model_copy(update=changes))

    def _show(self, what: str) -> None:
        self._run.request.progress.status(what, self._budget_s - max(self._left_s, 0), self._budget_s)


def _candidates(cases: Sequence[PreparedCase]) -> dict[Changes, list[PreparedCase]]:
    """The first case is of the defaults. A case that cannot do all of their work is no candidate."""
    space: dict[Changes, list[PreparedCase]] = defaultdict(list)
    for prepared in cases:
        space[changes_of(prepared.case, cases[0].case)].append(prepared)
    work = {
        changes: {key for prepared in own for key in prepared.workloads} for changes, own in space.items()
    }
    return {changes: own for changes, own in space.items() if work[changes] >= work[DEFAULTS]}


def _labelled(cases: Sequence[PreparedCase], word: str) -> list[PreparedCase]:
    case = cases[0].case.model_copy(update={"label": f"{cases[0].case.label} {word}"})
    return [replace(prepared, case=case, case_id=case.id) for prepared in cases]


def _failed(trial: Trial) -> bool:
    return isinstance(trial.payload, Failure)


def _is_lost(trials: Sequence[Trial], baseline: Baseline | None) -> bool:
    """Whether the first prompts of a round make the others a waste of time."""
    gains = [
        gain
        for trial in trials
        if baseline and trial.phase == "measured" and isinstance(trial.payload, Generation)
        if (gain := baseline.gain((trial.workload_id, trial.turn), generation_figures(trial.payload)))
        is not None
    ]
    return any(map(_failed, trials)) or (len(gains) > 1 and statistics.fmean(gains) < _HOPELESS_GAIN)


def _restated_defaults(row: SpeedRow, space: Iterable[Changes]) -> set[Changes]:
    """The candidates that ask this row's device for what it chose by itself, and so have a plainer twin."""
    if not (ran := row.description):
        return set()
    chosen = ran.effective | {key: ran.effective.get(name) for key, name in NAMED_PROPERTIES.items()}
    chosen = {**chosen, "threads": row["threads"], "attention": row["attention"]}
    return {
        changes
        for changes in space
        if any(
            key in chosen and comparable_text(value) == comparable_text(chosen[key]) for key, value in changes
        )
    }
