"""Find out whether a process held its decode speed under --duration, and if not, what the counters blame.

The counters (`Contention`) are what was read of the machine around a trial: the CPU time of other processes,
swapping, and the CPU's clock and temperature. A row holds the trials of one workload, as its `samples`.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ovbench.analysis.comparison import MARGIN
from ovbench.analysis.counters import counters_of, disturbances, disturbances_in_words
from ovbench.analysis.noise import NOISY_MACHINE, UNSTABLE_TIMING
from ovbench.analysis.rows import GenerationReading, SpeedRow, group_rows
from ovbench.schema.finding import Code, Finding
from ovbench.schema.record import Stored
from ovbench.schema.trial import Contention, Trial, seconds_between

# The first and the last speed of a process are each taken from a fifth of its trials.
_STRETCH_COUNT = 5
# The p-value that a step in speed must reach. Neighbouring trials are correlated, so the usual 0.05 would
# take every slow wave for a step.
_P_LIMIT = 0.001
# A sign of heat is a clock that fell by more than this share, or a CPU within so many degrees of its limit.
_LEAST_CLOCK_DROP = 0.05
_NEAR_THE_LIMIT_C = 3
# A disturbance explains a slowdown only if it grew by this factor, and was not just there from the start.
_LEAST_DISTURBANCE_GROWTH = 1.3

THERMAL_THROTTLING = Code(
    "thermal-throttling",
    severity="warning",
    symptom="figures",
    cause="Under `--duration` the speed fell, while the CPU's clock fell or its temperature was at the "
    "limit. A power limit lowers the clock too.",
    cure="Quote the later speed for long work, or improve the cooling. `--cooldown` measures short work.",
    bends_timings=False,
)


class Moment(NamedTuple):
    """One measured trial, as a point in time."""

    at_s: float
    """The seconds from the start of the process's first measured trial to the start of this one."""
    speed: float
    """Its decode speed, scaled so that an easy and a hard workload give the same."""
    trial: Trial
    counters: Contention | None


@dataclass(frozen=True)
class Timeline:
    """The measured trials of one process in their order, and the rows that they belong to."""

    rows: Sequence[SpeedRow]
    moments: Sequence[Moment]

    @cached_property
    def slowdown_index(self) -> int | None:
        """The index of the moment from which the speed first stays lower by more than 5%, or None."""
        from ovbench.analysis.change_points import find_levels

        # A level is a stretch of steady speed, and each but the first begins with a step.
        levels = find_levels([moment.speed for moment in self.moments], _P_LIMIT)
        step_indexes = [indexes[0] for indexes in levels.indexes[1:]]
        for start, end in pairwise([*step_indexes, len(self.moments)]):
            # The higher of the two counts, so that neither a slow start nor an earlier dip hides this fall.
            speed_before = max(self._first_speed(start), _median_speed(self.moments[:start]))
            # Both the new level and all the rest must be slower.
            speed_after = max(_median_speed(self.moments[start:end]), _median_speed(self.moments[start:]))
            if speed_after < (1 - MARGIN) * speed_before:
                return start
        return None

    @property
    def slowdown_at_s(self) -> float | None:
        if self.slowdown_index is None:
            return None
        return self.moments[self.slowdown_index].at_s

    @property
    def sustained_ratio(self) -> float | None:
        """The speed of the last fifth of the trials over that of the first.

        It is None with fewer than two trials for each workload.

        Neither fifth reaches across a slowdown, since a laptop may be fast for less than a fifth of the time.
        The first is cut short at the slowdown, and the last begins there at the earliest.
        """
        if len(self.moments) < 2 * len(self.rows):
            return None
        from_slowdown = self.moments[self.slowdown_index or 0 :]
        last_speed = _median_speed(from_slowdown[-self._stretch_length :])
        return last_speed / self._first_speed(self.slowdown_index)

    @property
    def _stretch_length(self) -> int:
        return math.ceil(len(self.moments) / _STRETCH_COUNT)

    def _first_speed(self, end: int | None) -> float:
        """Return the speed of the first fifth of the moments, or of those before `end` if they are fewer."""
        moments_before_end = self.moments[:end]
        return _median_speed(moments_before_end[: self._stretch_length])


def _median_speed(moments: Sequence[Moment]) -> float:
    return statistics.median(moment.speed for moment in moments)


def without_abandoned_processes(stored: Stored) -> Stored:
    """Keep the timings of each workload's last process alone, since --resume starts a case anew."""
    last_process_ids = {}
    for trial in stored.trials:
        if _is_timed(trial):
            last_process_ids[trial.host_id, trial.case_id, trial.workload_id] = trial.process_id
    kept_trials = []
    for trial in stored.trials:
        key = (trial.host_id, trial.case_id, trial.workload_id)
        if not _is_timed(trial) or trial.process_id == last_process_ids[key]:
            kept_trials.append(trial)
    return replace(stored, trials=tuple(kept_trials))


def _is_timed(trial: Trial) -> bool:
    return trial.phase == "measured" and trial.payload.kind == "generation"


def timelines_of(rows: Sequence[SpeedRow]) -> Iterator[Timeline]:
    """Yield one timeline for each process. A conversation or an isolated prompt has a process of its own."""
    rows_with_trials = [row for row in rows if row.samples]
    for case_rows in group_rows(rows_with_trials, "host", "case"):
        rows_by_process: dict[str, list[SpeedRow]] = defaultdict(list)
        for row in case_rows:
            rows_by_process[row.samples[0].trial.process_id].append(row)
        for process_rows in rows_by_process.values():
            if moments := _moments(process_rows):
                yield Timeline(process_rows, moments)


def _moments(process_rows: Sequence[SpeedRow]) -> list[Moment]:
    """Return a moment for each trial of one process that has a decode speed, sorted by time.

    Each row's speeds are scaled from their own geometric mean to the geometric mean of all rows.
    """
    trials = [sample.trial for row in process_rows for sample in row.samples]
    first_trial = min(trials, key=lambda trial: trial.started_at)

    samples_by_row = []
    row_means = []
    for row in process_rows:
        samples = [sample for sample in row.samples if _decode_speed(sample)]
        if samples:
            samples_by_row.append(samples)
            row_means.append(statistics.geometric_mean(_decode_speed(sample) for sample in samples))
    if not row_means:
        return []
    overall_mean = statistics.geometric_mean(row_means)

    moments = []
    for samples, row_mean in zip(samples_by_row, row_means, strict=True):
        for sample in samples:
            moment = Moment(
                at_s=seconds_between(first_trial, sample.trial),
                speed=_decode_speed(sample) / row_mean * overall_mean,
                trial=sample.trial,
                counters=counters_of(process_rows[0].case, sample.trial),
            )
            moments.append(moment)
    return sorted(moments, key=lambda moment: moment.at_s)


def _decode_speed(sample: GenerationReading) -> float:
    """Return the tokens/s of a trial's decoding, or 0 if it has no such figure."""
    return sample.figures["decode_tok_s"] or 0


def slowdown_finding(timeline: Timeline, name: str) -> Finding | None:
    """Blame a slowdown on a disturbance, on heat, or on an unknown cause.

    `name` is what the message calls the process. Return None if the timeline has no slowdown.
    """
    index = timeline.slowdown_index
    if index is None:
        return None
    rows = timeline.rows
    moments_before = timeline.moments[:index]
    moments_after = timeline.moments[index:]
    drop = 1 - _median_speed(moments_after) / _median_speed(moments_before)
    symptom = f"{name} slowed by {drop:.0%} after {timeline.slowdown_at_s:,.0f} s"
    evidence = {"slowdown_at_s": timeline.slowdown_at_s, "sustained_ratio": timeline.sustained_ratio}

    counters_before = [moment.counters for moment in moments_before if moment.counters]
    counters_after = [moment.counters for moment in moments_after if moment.counters]
    cores = rows[0].host.logical_cores or 1
    if new_disturbances := _new_disturbances(counters_before, counters_after, cores):
        return NOISY_MACHINE.about(
            rows, f"{symptom}, when {disturbances_in_words(new_disturbances)}.", **evidence
        )
    signs_of_heat = " and ".join(_signs_of_heat(counters_before, counters_after))
    if signs_of_heat and rows[0].ran_on_cpu:
        return THERMAL_THROTTLING.about(rows, f"{symptom}, when {signs_of_heat}.", **evidence)
    message = f"{symptom}. The cause is not known: no counter that can be read here changed with it."
    remedy = "Run it again, to see whether it comes at the same time."
    return UNSTABLE_TIMING.about(rows, message, remedy, **evidence)


def _new_disturbances(
    before: Sequence[Contention], after: Sequence[Contention], cores: int
) -> dict[str, float]:
    """Return the size of each kind of disturbance, such as swapping, that grew clearly with the slowdown."""
    sizes_before = disturbances(before, cores)
    grown = {}
    for kind, size in disturbances(after, cores).items():
        if size > _LEAST_DISTURBANCE_GROWTH * sizes_before.get(kind, 0):
            grown[kind] = size
    return grown


def _signs_of_heat(before: Sequence[Contention], after: Sequence[Contention]) -> Iterator[str]:
    """Yield a clause if the CPU's clock fell with the slowdown, and one if the CPU was near its limit."""
    mhz_before = _median_mhz(before)
    mhz_after = _median_mhz(after)
    if 0 < mhz_after < (1 - _LEAST_CLOCK_DROP) * mhz_before:
        yield f"the CPU's clock fell from {mhz_before:,.0f} to {mhz_after:,.0f} MHz"

    temperatures_c = []
    limits_c = []
    for counters in after:
        if counters.cpu_c and counters.cpu_limit_c:
            temperatures_c.append(counters.cpu_c)
            limits_c.append(counters.cpu_limit_c)
    if temperatures_c:
        temperature_c = statistics.median(temperatures_c)
        limit_c = limits_c[0]
        if temperature_c >= limit_c - _NEAR_THE_LIMIT_C:
            yield f"the CPU was at {temperature_c:.0f} °C, with a limit of {limit_c:.0f} °C"


def _median_mhz(readings: Sequence[Contention]) -> float:
    """Return the median of the CPU's clock, or 0 if it could not be read."""
    clocks_mhz = [counters.cpu_mhz for counters in readings if counters.cpu_mhz]
    return statistics.median(clocks_mhz) if clocks_mhz else 0
