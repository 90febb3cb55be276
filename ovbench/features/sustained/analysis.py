"""Whether a process held its speed, and what the counters say about why not."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ovbench.analysis.comparison import MARGIN
from ovbench.analysis.counters import counters_of, disturbances, told
from ovbench.analysis.noise import NOISY_MACHINE, UNSTABLE_TIMING
from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.schema.finding import Code, Finding
from ovbench.schema.record import Stored
from ovbench.schema.trial import Contention, Trial, seconds_between

_STRETCHES = 5
# Neighbouring trials are alike, so the usual 0.05 would take every slow wave for a step.
_P_LIMIT = 0.001
_CLOCK_DROP = 0.05
_NEAR_THE_LIMIT_C = 3

THERMAL_THROTTLING = Code(
    "thermal-throttling",
    "warning",
    "figures",
    "Under `--duration` the speed fell, while the CPU's clock fell or its temperature was at the limit. "
    "A power limit lowers the clock too.",
    "Quote the later speed for long work, or improve the cooling. `--cooldown` measures short work.",
    bends_timings=False,
)


class Moment(NamedTuple):
    at_s: float
    speed: float
    """Its decode speed, scaled so that an easy and a hard workload give the same."""
    trial: Trial
    counters: Contention | None


@dataclass(frozen=True)
class Course:
    """The measured trials of one process, and the rows that they belong to."""

    rows: Sequence[SpeedRow]
    moments: Sequence[Moment]

    @cached_property
    def _edges(self) -> list[int]:
        from ovbench.analysis.steps import find_levels

        levels = find_levels([moment.speed for moment in self.moments], _P_LIMIT)
        return [places[0] for places in levels.places[1:]]

    @cached_property
    def slowdown(self) -> int | None:
        """The first step to a speed that stays lower."""
        for edge, end in zip(self._edges, [*self._edges[1:], None], strict=False):
            # A slow start is no excuse for a later fall, and neither is an earlier fall.
            before = max(self._first_speed(edge), _speed(self.moments[:edge]))
            after = max(_speed(self.moments[edge:end]), _speed(self.moments[edge:]))
            if after < (1 - MARGIN) * before:
                return edge
        return None

    @property
    def slowdown_at_s(self) -> float | None:
        return None if self.slowdown is None else self.moments[self.slowdown].at_s

    @property
    def sustained_ratio(self) -> float | None:
        if len(self.moments) < 2 * len(self.rows):
            return None
        last_speed = _speed(self.moments[self.slowdown or 0 :][-self._stretch :])
        return last_speed / self._first_speed(self.slowdown)

    @property
    def _stretch(self) -> int:
        return math.ceil(len(self.moments) / _STRETCHES)

    def _first_speed(self, edge: int | None) -> float:
        # A laptop may be fast for less than a fifth of the time, so the stretch ends at the slowdown.
        return _speed(self.moments[:edge][: self._stretch])


def without_abandoned_processes(stored: Stored) -> Stored:
    """Keep the timings of each workload's last process alone, since --resume starts a case anew."""
    last_process = {}
    for trial in filter(_is_timed, stored.trials):
        last_process[trial.host_id, trial.case_id, trial.workload_id] = trial.process_id
    kept = []
    for trial in stored.trials:
        place = (trial.host_id, trial.case_id, trial.workload_id)
        if not _is_timed(trial) or trial.process_id == last_process[place]:
            kept.append(trial)
    return replace(stored, trials=tuple(kept))


def _is_timed(trial: Trial) -> bool:
    return trial.phase == "measured" and trial.payload.kind == "generation"


def courses_of(rows: Sequence[SpeedRow]) -> Iterator[Course]:
    """Yield one course for each process. A conversation or an isolated prompt has its own."""
    for case_rows in group_rows([row for row in rows if row.samples], "host", "case"):
        by_process: dict[str, list[SpeedRow]] = defaultdict(list)
        for row in case_rows:
            by_process[row.samples[0].trial.process_id].append(row)
        for process_rows in by_process.values():
            if moments := _moments(process_rows):
                yield Course(process_rows, moments)


def slowdown_finding(course: Course, name: str) -> Finding | None:
    if (edge := course.slowdown) is None:
        return None
    rows, stretches = course.rows, (course.moments[:edge], course.moments[edge:])
    before, after = ([one.counters for one in own if one.counters] for own in stretches)
    fall = 1 - _speed(stretches[1]) / _speed(stretches[0])
    said = f"{name} slowed by {fall:.0%} after {course.slowdown_at_s:,.0f} s"
    evidence = {"slowdown_at_s": course.slowdown_at_s, "sustained_ratio": course.sustained_ratio}
    earlier, later = (disturbances(own, rows[0].host.logical_cores or 1) for own in (before, after))
    # What was there from the start explains no step.
    if new := {kind: value for kind, value in later.items() if value > 1.3 * earlier.get(kind, 0)}:
        message = f"{said}, when {told(new)}."
        return NOISY_MACHINE.about(rows, message, **evidence)
    if rows[0].ran_on_cpu and (signs := " and ".join(_signs_of_heat(before, after))):
        return THERMAL_THROTTLING.about(rows, f"{said}, when {signs}.", **evidence)
    message = f"{said}. The cause is not known: no counter that can be read here changed with it."
    return UNSTABLE_TIMING.about(
        rows, message, "Run it again, to see whether it comes at the same time.", **evidence
    )


def _signs_of_heat(before: Sequence[Contention], after: Sequence[Contention]) -> Iterator[str]:
    first, later = ([one.cpu_mhz for one in own if one.cpu_mhz] for own in (before, after))
    top, bottom = (statistics.median(own or [0]) for own in (first, later))
    if 0 < bottom < (1 - _CLOCK_DROP) * top:
        yield f"the CPU's clock fell from {top:,.0f} to {bottom:,.0f} MHz"
    read = [(one.cpu_c, one.cpu_limit_c) for one in after if one.cpu_c and one.cpu_limit_c]
    if read and (heat := statistics.median(now for now, _ in read)) >= read[0][1] - _NEAR_THE_LIMIT_C:
        yield f"the CPU was at {heat:.0f} °C, with a limit of {read[0][1]:.0f} °C"


def _speed(moments: Sequence[Moment]) -> float:
    return statistics.median(moment.speed for moment in moments)


def _moments(rows: Sequence[SpeedRow]) -> list[Moment]:
    by_row = [row.samples for row in rows]
    first = min((one.trial for own in by_row for one in own), key=lambda trial: trial.started_at)
    timed = [[(one, speed) for one in own if (speed := one.figures["decode_tok_s"])] for own in by_row]
    usual = [statistics.geometric_mean(speed for _, speed in own) for own in timed if own]
    moments = [
        Moment(
            seconds_between(first, one.trial),
            speed / own_usual * statistics.geometric_mean(usual),
            one.trial,
            counters_of(rows[0].case, one.trial),
        )
        for own, own_usual in zip(filter(None, timed), usual, strict=True)
        for one, speed in own
    ]
    return sorted(moments, key=lambda moment: moment.at_s)
