"""Each case in one figure over the work that the cases share, and its speed-up over the baseline."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.matching import (
    Match,
    Side,
    is_imported,
    lengths,
    matches_within,
    without_uneven_answers,
)
from ovbench.analysis.metrics import headlines
from ovbench.analysis.names import case_namer, conditions, marked
from ovbench.analysis.rows import Row, group_rows
from ovbench.analysis.statistics import (
    CONFIDENCE,
    SpeedUp,
    interval,
    log_median,
    ratio_of,
    speed_up_of,
    widened_confidence,
)
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt

Work = tuple[str, str, int]


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None
    high: float | None
    over_processes: bool
    """Otherwise the interval is within one process, and too narrow."""


@dataclass
class Standing:
    """One case on one host."""

    name: str
    short_name: str
    """Without a label that every case has."""
    side: Side
    """Holds only the rows that its figures rest on."""
    ranked: bool
    """Whether those rows are the work that the cases share. If not, its figures compare with no other's."""
    figures: dict[str, Estimate]
    baseline: "Standing | None" = None
    is_baseline: bool = False
    """Of some other case. One that --baseline chose but no case met is neither this, nor has one."""
    speed_ups: dict[str, SpeedUp] = field(default_factory=dict)

    @property
    def first(self) -> dict[str, Any]:
        return self.side.rows[0].values

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(code for row in self.side.rows for code in row["warnings"]))

    def is_estimated(self, key: str) -> bool:
        return any(key in row["estimates"] for row in self.side.rows)


def standings_of(analysed: Analysed, baseline: str | None = None) -> list[Standing]:
    measured = [row for row in analysed.rows if row.readings]
    groups = [_measured_alike(own) for own in group_rows(measured, "host", "case")]
    shared = _shared_work(groups)
    namers = [case_namer((row.values for row in measured), short=short) for short in (False, len(groups) > 1)]
    standings = {}
    for own in groups:
        rows = [row for row in own if _work(row) in shared]
        ranked, first = len(rows) >= len(shared), own[0].values
        side = Side(first["case"], analysed.result_of(first), rows if ranked else own)
        name, short_name = (marked(namer(first), conditions(first)) for namer in namers)
        standings[_place(side)] = Standing(name, short_name, side, ranked, {})
    for key in headlines():
        _add_figures(list(standings.values()), key)
    if len(standings) > 1:
        rows = [row for standing in standings.values() for row in standing.side.rows]
        matches = matches_within(replace(analysed, rows=rows), baseline)
        confidence = widened_confidence(len(matches))
        for match in matches:
            base, own_standing = standings[_place(match.a)], standings[_place(match.b)]
            own_standing.baseline, base.is_baseline = base, True
            found = {key: speed_up(own_standing, base, key, confidence) for key in headlines()}
            own_standing.speed_ups = {key: gain for key, gain in found.items() if gain}
    elif baseline is not None and not any(baseline in (row["label"], row["case"]) for row in measured):
        raise InputError(
            f'no case with timings is called "{excerpt(baseline)}".',
            "Leave out --baseline: speed-ups need two cases that were timed.",
        )
    return list(standings.values())


def speed_up(one: Standing, over: Standing, key: str, confidence: float = CONFIDENCE) -> SpeedUp | None:
    """By the statistics of `ovbench compare`. None where the two did no work alike."""
    match = Match(over.side, one.side)
    if not (pairs := [(a, b) for a, b in match.row_pairs if a[key] and b[key]]):
        return None
    ratio = ratio_of(pairs, key, confidence, paired=match.paired, alternated=match.alternated)
    return speed_up_of(ratio, key)


def _place(side: Side) -> tuple[str, str]:
    return side.rows[0]["host"], side.rows[0]["case"]


def _work(row: Row) -> Work:
    # Another tool's prompts are unknown, so their names do not show that two are the same.
    return (
        row["workload"],
        f"{row['source']} {lengths(row)}" if is_imported(row) else row["mode"],
        row["turn"],
    )


def _measured_alike(rows: Sequence[Row]) -> list[Row]:
    """The later turns of a conversation are warm, and are not pooled with the first."""
    first = conditions(rows[0].values)
    return [row for row in rows if conditions(row.values) == first]


def _shared_work(groups: Sequence[Sequence[Row]]) -> set[Work]:
    """All that is common to the cases which did the most widely done workload."""
    done = Counter(_work(row) for own in groups for row in own)
    if not done:
        return set()
    widest = done.most_common(1)[0][0]
    cases = [rows for own in groups if widest in (rows := {_work(row): row for row in own})]
    common = [[own[work] for own in cases] for work in cases[0] if all(work in own for own in cases)]
    return {_work(rows[0]) for rows in without_uneven_answers(common)}


def _add_figures(standings: Sequence[Standing], key: str) -> None:
    known = [[row for row in standing.side.rows if row[key]] for standing in standings]
    ranked = [
        set(map(_work, rows)) for one, rows in zip(standings, known, strict=True) if one.ranked and rows
    ]
    shared = set.intersection(*ranked) if ranked else set()
    for standing, rows in zip(standings, known, strict=True):
        if used := [row for row in rows if not standing.ranked or _work(row) in shared]:
            standing.figures[key] = _estimate(used, key)


def _estimate(rows: Sequence[Row], key: str) -> Estimate:
    """A round is one sample; with a single one, a repeat is."""
    over_processes = all(row["processes"] > 1 for row in rows)
    samples: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number, row in enumerate(rows):
        for reading in row.readings:
            if figure := reading.figures[key]:
                samples[reading.trial.round if over_processes else reading.trial.repeat][number].append(
                    figure
                )
    means = [
        math.exp(statistics.fmean(map(log_median, by_row.values())))
        for by_row in samples.values()
        if len(by_row) == len(rows)
    ]
    # Over the rounds, as in a speed-up, so that this is the quotient of two figures.
    value = statistics.geometric_mean(means if over_processes and means else [row[key] for row in rows])
    return Estimate(value, *interval([means], value), over_processes)


def standings_basis(standings: Sequence[Standing]) -> str:
    first, *more = next(one for one in standings if one.ranked).side.rows
    work = f"{len(more) + 1:,} workloads" if more else f'"{first["workload"]}", {first["mode"]} mode'
    if first["processes"] > 1:
        return f"Geometric means over the rounds of {work}; the rows have medians, which can differ."
    return f"Geometric means over {work}." if more else f"Medians for {work}."
