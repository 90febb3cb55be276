"""From trials to their figures, without what the machine disturbed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ovbench.analysis import bursts
from ovbench.analysis.catalogue import speed_metrics
from ovbench.analysis.disturbance import judge_trials
from ovbench.analysis.metrics import Figures
from ovbench.analysis.part import AnalysisPart, parts_of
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

    def of_row(self, trials: Sequence[Trial], kind: Kind) -> list[Reading]:
        repaired = _repaired_trials(self._judged_among(trials))
        return [self._read(trial, repaired.get(id(trial), trial), kind) for trial in trials]

    def disturbed_share(self, trials: Sequence[Trial]) -> float:
        judged = self._judged_among(trials)
        set_aside_ms = sum(entry.set_aside_ms for entry in judged)
        return set_aside_ms / sum(entry.measured_ms for entry in judged) if set_aside_ms else 0.0

    def _judged_among(self, trials: Sequence[Trial]) -> list[JudgedTrial]:
        return [self._judged[id(trial)] for trial in trials if id(trial) in self._judged]

    def _read(self, trial: Trial, repaired: Trial, kind: Kind) -> Reading:
        figures = figures_of(repaired, self._parts)
        if isinstance(trial.payload, Generation):
            reading: Reading = Sample(trial=trial, figures=figures, generation=trial.payload)
        else:
            reading = Reading(trial=trial, figures=dict.fromkeys(speed_metrics(kind)) | figures)
        if not (entry := self._judged.get(id(trial))):
            return reading
        lost = entry.lost
        lost_keys = [key for key, metric in speed_metrics(kind).items() if metric.span in lost]
        return replace(
            reading,
            figures=reading.figures | dict.fromkeys(lost_keys),
            is_cleaned=True,
            set_aside_ms=entry.set_aside_ms,
            extra_work_s=entry.extra_work_s,
            is_explained=entry.is_explained,
            lost=lost,
        )


def _repaired_trials(of_row: Sequence[JudgedTrial]) -> dict[int, Trial]:
    """Give each disturbed generation as it would have gone on a calm machine, by the id of its trial."""
    if not any(entry.set_aside_ms for entry in of_row):
        return {}
    calm_steps = bursts.without_bursts(
        [entry.steps_ms for entry in of_row], [entry.slow_steps for entry in of_row]
    )
    repaired = {}
    for entry, steps_ms in zip(of_row, calm_steps, strict=True):
        generation = entry.trial.payload
        if not entry.set_aside_ms or not isinstance(generation, Generation):
            continue
        calm = _with_times(generation, entry, entry.steps_ms if steps_ms is None else steps_ms)
        repaired[id(entry.trial)] = entry.trial.model_copy(update={"payload": calm})
    return repaired


def _with_times(generation: Generation, entry: JudgedTrial, steps_ms: bursts.Times) -> Generation:
    # The wait has a part in the time of the whole call, even where it gives no TTFT.
    wait_ms = entry.best_wait_ms if entry.is_wait_slow else entry.wait_ms
    saved_wait_ms = entry.wait_ms - wait_ms
    times_ms = np.array(generation.step_times_ms) - saved_wait_ms
    if len(steps_ms):
        times_ms[1:] = times_ms[0] + np.cumsum(steps_ms)
    e2e_ms = generation.e2e_ms - (generation.step_times_ms[-1] - float(times_ms[-1]))
    return generation.model_copy(update={"step_times_ms": tuple(times_ms.tolist()), "e2e_ms": e2e_ms})
