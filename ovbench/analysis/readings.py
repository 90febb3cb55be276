"""Turn trials into readings: their figures, without the time in which the machine was disturbed.

A disturbed trial is first repaired, by putting calm times in place of its slow ones. A short trial, which
generated only the start of its answer, is completed from the whole trials of its row. The pipeline's formulas
then run on the repaired trial as on any other.

A trial has two "spans": the wait for its first token, and the decoding steps. A span is "lost" if too little
of it was calm. A `JudgedTrial` marks the slow parts of a trial, which are "set aside", or left out.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ovbench.analysis import bursts
from ovbench.analysis.catalogue import speed_metrics
from ovbench.analysis.disturbance import judge_trials
from ovbench.analysis.metrics import Figures
from ovbench.analysis.part import AnalysisPart, parts_of
from ovbench.analysis.profiles import Profile, profile_of, starts_ms
from ovbench.analysis.rows import GenerationReading, Reading
from ovbench.analysis.slow_parts import JudgedTrial
from ovbench.schema.model import Kind
from ovbench.schema.record import Stored
from ovbench.schema.trial import Generation, Trial


def figures_of(trial: Trial, parts: Sequence[AnalysisPart]) -> Figures:
    """Return a trial's figures, with no repair, from the first pipeline or feature that knows its kind."""
    for part in parts:
        if figures := part.figures(trial):
            return figures
    return {}


class Readings:
    """Judges all trials of one result together, and then gives their readings row by row."""

    def __init__(self, stored: Stored) -> None:
        self._parts = parts_of(stored)
        # Keyed by id(trial). Imported and remote trials are absent, as are all of a run that sets none aside.
        self._judged: dict[int, JudgedTrial] = {}
        if stored.record.schedule.sets_aside:
            pipeline = self._parts[0]
            judged = judge_trials(stored.record, stored.trials, pipeline.timing)
            self._judged = {id(entry.trial): entry for entry in judged}

    def of_row(self, trials: Sequence[Trial], kind: Kind) -> tuple[list[Reading], Profile | None]:
        """Return a reading for each of a row's trials, and the profile that completed its short ones."""
        repairer = _RowRepairer(self._judged_among(trials))
        readings = [self._read(trial, repairer, kind) for trial in trials]
        return readings, repairer.profile

    def disturbed_share(self, trials: Sequence[Trial]) -> float:
        """Return the share of these trials' measured time that was set aside."""
        judged = self._judged_among(trials)
        set_aside_ms = sum(entry.set_aside_ms for entry in judged)
        if not set_aside_ms:
            return 0.0
        return set_aside_ms / sum(entry.measured_ms for entry in judged)

    def _judged_among(self, trials: Sequence[Trial]) -> list[JudgedTrial]:
        return [self._judged[id(trial)] for trial in trials if id(trial) in self._judged]

    def _read(self, trial: Trial, repairer: "_RowRepairer", kind: Kind) -> Reading:
        """Make one trial's reading. Its figures are None where the span that they time was lost."""
        entry = self._judged.get(id(trial))
        repaired = repairer.repaired(entry) if entry else trial
        figures = figures_of(repaired, self._parts)
        metrics = speed_metrics(kind)
        if isinstance(trial.payload, Generation):
            reading: Reading = GenerationReading(trial=trial, figures=figures, generation=trial.payload)
        else:
            reading = Reading(trial=trial, figures=dict.fromkeys(metrics) | figures)

        lost = entry.lost if entry else frozenset()
        if trial.phase == "short" and not (entry and repairer.can_complete(entry)):
            lost |= {"steps"}
        lost_figures = {key: None for key, metric in metrics.items() if metric.span in lost}
        reading = replace(reading, figures=reading.figures | lost_figures, lost=lost)
        if not entry:
            return reading
        return replace(
            reading,
            is_cleaned=True,
            set_aside_ms=entry.set_aside_ms,
            extra_work_s=entry.extra_work_s,
            is_explained=entry.is_explained,
        )


class _RowRepairer:
    """Gives the trials of one row as they would have gone on a calm machine, and to their end."""

    def __init__(self, row_trials: Sequence[JudgedTrial]) -> None:
        self._calm_steps_ms = _calm_steps(row_trials)
        self._whole_steps_ms = {
            entry: steps_ms
            for entry, steps_ms in self._calm_steps_ms.items()
            if entry.trial.phase == "measured"
        }
        self._starts_ms = starts_ms(row_trials)
        self.profile = profile_of(self._whole_steps_ms, self._starts_ms)

    def can_complete(self, short: JudgedTrial) -> bool:
        """Tell whether a short trial is to be completed.

        That takes a profile of the row's whole trials, and a calm start. A process that has a calm whole
        trial is measured by that alone.
        """
        if self.profile is None or short not in self._starts_ms:
            return False
        process_id = short.trial.process_id
        return not any(entry.trial.process_id == process_id for entry in self._whole_steps_ms)

    def repaired(self, entry: JudgedTrial) -> Trial:
        """Return a copy of the trial with calm and complete times, or the trial itself if it needs none."""
        generation = entry.trial.payload
        if not isinstance(generation, Generation):
            return entry.trial
        if entry.trial.phase == "short" and self.can_complete(entry):
            generation = self._completed(generation, entry)
        elif entry.set_aside_ms:
            steps_ms = self._calm_steps_ms.get(entry, entry.steps_ms)
            generation = _with_times(generation, entry, steps_ms)
        else:
            return entry.trial
        return entry.trial.model_copy(update={"payload": generation})

    def _completed(self, short: Generation, entry: JudgedTrial) -> Generation:
        """Give a short generation the profile's steps at its own speed, and a whole trial's tokens."""
        first_whole = next(iter(self._whole_steps_ms))
        whole = first_whole.trial.payload
        assert self.profile
        assert isinstance(whole, Generation)
        steps_ms = self.profile.relative_steps * self._starts_ms[entry]
        timed = _with_times(short, entry, steps_ms)
        return timed.model_copy(update={"outputs": whole.outputs, "step_tokens": whole.step_tokens})


def _calm_steps(row_trials: Sequence[JudgedTrial]) -> dict[JudgedTrial, bursts.Times]:
    """Return the step times without bursts, for each trial in which enough steps were calm."""
    if not any(entry.set_aside_ms for entry in row_trials):
        return {entry: entry.steps_ms for entry in row_trials}
    all_steps_ms = [entry.steps_ms for entry in row_trials]
    masks = [entry.slow_steps for entry in row_trials]
    repaired = bursts.without_bursts(all_steps_ms, masks)
    return {entry: steps for entry, steps in zip(row_trials, repaired, strict=True) if steps is not None}


def _with_times(generation: Generation, entry: JudgedTrial, steps_ms: bursts.Times) -> Generation:
    """Copy a generation with these step times, and with the row's best wait in place of a slow one."""
    # The wait has a part in the time of the whole call, even where it gives no TTFT.
    wait_ms = entry.best_wait_ms if entry.is_wait_slow else entry.wait_ms
    if len(steps_ms):
        times_ms = np.cumsum([wait_ms, *steps_ms])
    else:
        # Without judged steps, only the wait changes, and all later times move with it.
        wait_saved_ms = entry.wait_ms - wait_ms
        times_ms = np.array(generation.step_times_ms) - wait_saved_ms
    saved_ms = generation.step_times_ms[-1] - float(times_ms[-1])
    e2e_ms = generation.e2e_ms - saved_ms
    return generation.model_copy(update={"step_times_ms": tuple(times_ms.tolist()), "e2e_ms": e2e_ms})
