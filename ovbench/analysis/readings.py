"""From trials to their figures, without what the machine disturbed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ovbench.analysis import bursts
from ovbench.analysis.catalogue import speed_metrics
from ovbench.analysis.disturbance import judge_trials
from ovbench.analysis.metrics import Figures
from ovbench.analysis.part import AnalysisPart, parts_of
from ovbench.analysis.profiles import Profile, profile_of, starts_ms
from ovbench.analysis.rows import Reading, Sample
from ovbench.analysis.slow_parts import JudgedTrial
from ovbench.schema.model import Kind
from ovbench.schema.record import Stored
from ovbench.schema.trial import Generation, Trial


def figures_of(trial: Trial, parts: Sequence[AnalysisPart]) -> Figures:
    """Ask the parts for a trial's figures as they were measured, until one knows its kind."""
    for part in parts:
        if figures := part.figures(trial):
            return figures
    return {}


class Readings:
    """Reads the trials of one result."""

    def __init__(self, stored: Stored) -> None:
        self._parts = parts_of(stored)
        self._judged: dict[int, JudgedTrial] = {}
        if stored.record.schedule.sets_aside:
            judged = judge_trials(stored.record, stored.trials, self._parts[0].timing)
            self._judged = {id(entry.trial): entry for entry in judged}

    def of_row(self, trials: Sequence[Trial], kind: Kind) -> tuple[list[Reading], Profile | None]:
        """Read a row's trials, and give the profile by which its short ones were completed."""
        calm = _CalmRow(self._judged_among(trials))
        return [self._read(trial, calm, kind) for trial in trials], calm.profile

    def disturbed_share(self, trials: Sequence[Trial]) -> float:
        judged = self._judged_among(trials)
        set_aside_ms = sum(entry.set_aside_ms for entry in judged)
        return set_aside_ms / sum(entry.measured_ms for entry in judged) if set_aside_ms else 0.0

    def _judged_among(self, trials: Sequence[Trial]) -> list[JudgedTrial]:
        return [self._judged[id(trial)] for trial in trials if id(trial) in self._judged]

    def _read(self, trial: Trial, calm: "_CalmRow", kind: Kind) -> Reading:
        entry = self._judged.get(id(trial))
        figures = figures_of(calm.repaired(entry) if entry else trial, self._parts)
        if isinstance(trial.payload, Generation):
            reading: Reading = Sample(trial=trial, figures=figures, generation=trial.payload)
        else:
            reading = Reading(trial=trial, figures=dict.fromkeys(speed_metrics(kind)) | figures)
        lost = entry.lost if entry else frozenset()
        if trial.phase == "short" and not (entry and calm.can_complete(entry)):
            lost |= {"steps"}
        lost_keys = [key for key, metric in speed_metrics(kind).items() if metric.span in lost]
        reading = replace(reading, figures=reading.figures | dict.fromkeys(lost_keys), lost=lost)
        if not entry:
            return reading
        return replace(
            reading,
            is_cleaned=True,
            set_aside_ms=entry.set_aside_ms,
            extra_work_s=entry.extra_work_s,
            is_explained=entry.is_explained,
        )


class _CalmRow:
    """The trials of a row as they would have gone on a calm machine, and to their end."""

    def __init__(self, of_row: Sequence[JudgedTrial]) -> None:
        self._steps_ms = _calm_steps(of_row)
        self._whole = {entry: ms for entry, ms in self._steps_ms.items() if entry.trial.phase == "measured"}
        self._starts_ms = starts_ms(of_row)
        self.profile = profile_of(self._whole, self._starts_ms)

    def can_complete(self, short: JudgedTrial) -> bool:
        """A process that has a whole trial goes by that."""
        has_a_whole = any(entry.trial.process_id == short.trial.process_id for entry in self._whole)
        return self.profile is not None and short in self._starts_ms and not has_a_whole

    def repaired(self, entry: JudgedTrial) -> Trial:
        generation = entry.trial.payload
        if not isinstance(generation, Generation):
            return entry.trial
        if entry.trial.phase == "short" and self.can_complete(entry):
            generation = self._completed(generation, entry)
        elif entry.set_aside_ms:
            generation = _with_times(generation, entry, self._steps_ms.get(entry, entry.steps_ms))
        else:
            return entry.trial
        return entry.trial.model_copy(update={"payload": generation})

    def _completed(self, short: Generation, entry: JudgedTrial) -> Generation:
        whole = next(iter(self._whole)).trial.payload
        assert self.profile
        assert isinstance(whole, Generation)
        timed = _with_times(short, entry, self.profile.relative_steps * self._starts_ms[entry])
        return timed.model_copy(update={"outputs": whole.outputs, "step_tokens": whole.step_tokens})


def _calm_steps(of_row: Sequence[JudgedTrial]) -> dict[JudgedTrial, bursts.Times]:
    """Give the steps without bursts, for each trial in which enough were calm."""
    if not any(entry.set_aside_ms for entry in of_row):
        return {entry: entry.steps_ms for entry in of_row}
    repaired = bursts.without_bursts(
        [entry.steps_ms for entry in of_row], [entry.slow_steps for entry in of_row]
    )
    return {entry: steps for entry, steps in zip(of_row, repaired, strict=True) if steps is not None}


def _with_times(generation: Generation, entry: JudgedTrial, steps_ms: bursts.Times) -> Generation:
    # The wait has a part in the time of the whole call, even where it gives no TTFT.
    wait_ms = entry.best_wait_ms if entry.is_wait_slow else entry.wait_ms
    if len(steps_ms):
        times_ms = np.cumsum([wait_ms, *steps_ms])
    else:
        times_ms = np.array(generation.step_times_ms) - (entry.wait_ms - wait_ms)
    e2e_ms = generation.e2e_ms - (generation.step_times_ms[-1] - float(times_ms[-1]))
    return generation.model_copy(update={"step_times_ms": tuple(times_ms.tolist()), "e2e_ms": e2e_ms})
