"""Findings that say when timings should not be believed."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ovbench.analysis.catalogue import headlines, main_key, metric_of
from ovbench.analysis.counters import counters_of, disturbances, told
from ovbench.analysis.row_names import naming
from ovbench.analysis.rows import Reading, SpeedRow, group_rows
from ovbench.analysis.statistics import deviation, geometric_median, half_width, student_reach
from ovbench.schema.finding import Code, Finding
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted
from ovbench.schema.trial import Contention

MOST_SET_ASIDE = 2 / 3
FREQUENCY_DROP = 0.2
SPREAD = 0.1
DRIFT = 0.05
_LEAST_SHARE_TO_SAY = 0.01
_MOST_ROUNDS = 10_000
_DRIFT_P_VALUE = 0.01
_FEWEST_ROUNDS_FOR_DRIFT = 4
_FEWEST_TOKENS_FOR_SPREAD = 16
_PASSING = ("other_cores", "steal_share")

NOISY_MACHINE = Code(
    "noisy-machine",
    "warning",
    "figures",
    "The figures may be wrong: other work or the hypervisor took more CPU time than could be set aside, the "
    "machine was hardly ever calm, memory was swapped, or the machine ran on battery. "
    "[Watching the machine](metrics.md#watching-the-machine) gives the limits.",
    "Stop other work, plug in, and run again.",
)
UNSTABLE_TIMING = Code(
    "unstable-timing",
    "warning",
    "figures",
    "Trials of the same work differ widely, or their speed drifts over the rounds, or the CPU's clock fell.",
    "Let the machine idle and cool, and add `--rounds`. Trust the interval, not the figure alone.",
    bends_timings=False,
)
BUDGET_TOO_SMALL = Code(
    "budget-too-small",
    "warning",
    "figures",
    "The budget allowed fewer rounds than `--precision` needs, or it left `tune` fewer than four final "
    "rounds.",
    "Give the command again with `--resume` and a larger `--budget`, or ask for less work or precision.",
    bends_timings=False,
)


def noisy_machine(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    causes = {}
    for case_rows in group_rows(rows, "host", "case"):
        share = share_set_aside(case_rows)
        for row in case_rows:
            found = _disturbances(row)
            if share > MOST_SET_ASIDE or _lost_most_processes(row):
                found["disturbed_share"] = max(share, row["disturbed_share"])
            if found:
                causes[row["id"]] = found
    if not causes:
        return
    worst = {
        kind: max(found.get(kind, 0) for found in causes.values()) for kind in set().union(*causes.values())
    }
    hit = [row for row in rows if row["id"] in causes]
    named = "every prompt" if len(hit) == len(rows) > 2 else naming(hit)
    message = f"While {named} ran, {told(worst)}. These timings may be far too slow, even if they agree."
    yield NOISY_MACHINE.about(hit, message, **worst)


def unstable_timing(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    spreads = {row["id"]: spread for row in rows if (spread := _spread(row)) > SPREAD}
    if scattered := [row for row in rows if row["id"] in spreads]:
        listed = naming(scattered, lambda row: f"{spreads[row['id']]:.0%}")
        message = f"{_title(rows)} scattered widely between trials: {listed}."
        yield UNSTABLE_TIMING.about(scattered, message, spread=max(spreads.values()))
    for own in group_rows(rows, "host", "case"):
        if drift := _drift(own):
            message = f"{_title(rows)} drifted by {drift:+.0%} over the rounds."
            yield UNSTABLE_TIMING.about(own, message, drift=drift)
    for own in group_rows(rows, "host"):
        mhz = {row["id"]: clocks for row in own if (clocks := _clocks_mhz(row))}
        top = max(map(max, mhz.values()), default=0)
        if slowed := [row for row in own if min(mhz.get(row["id"], [top])) < (1 - FREQUENCY_DROP) * top]:
            bottom = min(map(min, mhz.values()))
            message = f"The CPU's clock fell from {top:,.0f} to {bottom:,.0f} MHz on {naming(slowed)}."
            yield UNSTABLE_TIMING.about(slowed, message, cpu_mhz=[bottom, top])


def rounds_for_precision(rows: Sequence[SpeedRow], precision: float) -> int:
    """Tell from a pilot's spread when a typical row of the noisiest case will be within `precision`."""
    variances: dict[tuple[str, str], list[float]] = defaultdict(list)
    for row in rows:
        for key in headlines(row.model_kind):
            logs = [math.log(process.figure) for process in row.by_process(key)]
            if len(logs) > 1:
                variances[row.case_id, key].append(statistics.variance(logs))
    spread = math.sqrt(max(map(statistics.fmean, variances.values()), default=0))
    for rounds in range(2, _MOST_ROUNDS):
        if half_width(spread, rounds) <= math.log1p(precision):
            return rounds
    return _MOST_ROUNDS


def _relative_reach(row: SpeedRow, key: str) -> float | None:
    """Measure from the row's figure to the farther end of its interval, as a share of the figure."""
    low, high = row[f"{key}_low"], row[f"{key}_high"]
    return max(high / row[key] - 1, 1 - low / row[key]) if low and high else None


def missed_precision(record: RunRecord, rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    precision, schedule = record.plan and record.plan.precision, record.schedule
    if not precision or not schedule.rounds or not schedule.rounds_needed:
        return
    reaches = {
        row["id"]: max(_relative_reach(row, key) or 0 for key in headlines(row.model_kind)) for row in rows
    }
    wide = [row for row in rows if reaches[row["id"]] > precision]
    widest = max(reaches.values(), default=0)
    spans = "Intervals" if schedule.rounds > 1 else "The trials' ranges"
    reached = f" {spans} reach {f'{widest:.1%}' if widest < 1 else 'over 99%'}." if wide else ""
    needed = max(rounds_for_precision(rows, precision), schedule.rounds_needed)
    evidence = {"rounds": schedule.rounds, "rounds_needed": needed}
    if schedule.rounds < schedule.rounds_needed:
        message = (
            f"The budget allowed {counted(schedule.rounds, 'round')}. A precision of {100 * precision:g}% "
            f"takes {'about' if schedule.rounds > 1 else 'at least'} {counted(needed, 'round')}.{reached}"
        )
        yield BUDGET_TOO_SMALL.about(wide or rows, message, **evidence)
    elif wide:
        message = f"A precision of {100 * precision:g}% was missed on {naming(wide)}.{reached}"
        yield UNSTABLE_TIMING.about(wide, message, "Add rounds with --resume and --rounds.", **evidence)


def _disturbances(row: SpeedRow) -> dict[str, float]:
    """Find what may have bent a row's figures, in spite of all that was set aside."""
    by_process = defaultdict(list)
    cores = row.host.logical_cores or 1
    for reading in row.timed:
        if counters := counters_of(row.case, reading.trial):
            by_process[reading.trial.process_id].append(_beyond_set_aside(counters, reading, cores))
    # By process, so that a disturbed one is not averaged away by quiet ones.
    of_processes = [disturbances(counters, cores) for counters in by_process.values()]
    found = {}
    for kind in set().union(*of_processes):
        amounts = [seen[kind] for seen in of_processes if kind in seen]
        # The quiet processes are the measure for the others, and the interval holds what is left.
        is_mostly_quiet = 2 * len(amounts) <= len(of_processes)
        if not (row.is_cleaned and kind in _PASSING and is_mostly_quiet):
            found[kind] = max(amounts)
    return found


def _beyond_set_aside(counters: Contention, reading: Reading, cores: int) -> Contention:
    """Take away the other work that fell into the time set aside. What is always there did not."""
    accounted_s = min(cores * reading.set_aside_ms / 1000, reading.extra_work_s)
    if accounted_s <= 0:
        return counters
    steal_s = counters.steal_s or 0
    share_left = 1 - accounted_s / (counters.other_cpu_s + steal_s)
    left = {"other_cpu_s": share_left * counters.other_cpu_s, "steal_s": share_left * steal_s}
    return counters.model_copy(update=left)


def share_set_aside(rows: Sequence[SpeedRow]) -> float:
    """Take several rows together, since one burst can cover much of a short one."""
    weights = [sum(reading.trial.wall_s for reading in row.timed) for row in rows]
    shares = [row["disturbed_share"] for row in rows]
    return statistics.fmean(shares, weights if any(weights) else None)


def set_aside_in_words(rows: Sequence[SpeedRow]) -> str:
    """Say how much was set aside, unless that is next to nothing."""
    share = share_set_aside(rows) if rows else 0
    if share < _LEAST_SHARE_TO_SAY:
        return ""
    readings = [reading for row in rows for reading in row.timed]
    explained_ms = sum(reading.set_aside_ms for reading in readings if reading.is_explained)
    if 2 * explained_ms >= sum(reading.set_aside_ms for reading in readings):
        return f"Other work disturbed {share:.0%} of the measured time, which is set aside."
    return (
        f"Slow stretches of unknown cause took {share:.0%} of the time. They are set aside, "
        "but not in trials.csv."
    )


def _lost_most_processes(row: SpeedRow) -> bool:
    if not row["disturbed_share"]:
        return False
    keys = [key for key in headlines(row.model_kind) if row[key]]
    return any(2 * len(row.by_process(key)) < row["processes"] for key in keys)


def _clocks_mhz(row: SpeedRow) -> list[float]:
    """On a GPU the CPU mostly waits, and its clock says nothing."""
    readings = [sample.trial.contention for sample in row.timed]
    return [reading.cpu_mhz for reading in readings if row.ran_on_cpu and reading and reading.cpu_mhz]


def _title(rows: Sequence[SpeedRow]) -> str:
    return metric_of(main_key(rows[0].model_kind)).title


def _spread(row: SpeedRow) -> float:
    logs = [math.log(speed) for sample in row.timed if (speed := sample.figures[main_key(row.model_kind)])]
    is_brief = row.samples and row["output_tokens"] < _FEWEST_TOKENS_FOR_SPREAD
    return deviation(logs) if len(logs) > 2 and not is_brief else 0


def _drift(rows: Sequence[SpeedRow]) -> float | None:
    relative: dict[int, list[float]] = defaultdict(list)
    for row in rows:
        for sample in row.timed:
            if (speed := sample.figures[main_key(row.model_kind)]) and row[main_key(row.model_kind)]:
                relative[sample.trial.round].append(speed / row[main_key(row.model_kind)])
    if len(relative) < _FEWEST_ROUNDS_FOR_DRIFT:
        return None
    rounds = list(relative)
    logs = [math.log(geometric_median(values)) for values in relative.values()]
    slope, intercept = statistics.linear_regression(rounds, logs)
    residuals = [log - intercept - slope * number for number, log in zip(rounds, logs, strict=True)]
    freedom = len(rounds) - 2
    error = math.hypot(*residuals) / math.sqrt(freedom) / (deviation(rounds) * math.sqrt(len(rounds) - 1))
    is_sure = abs(slope) > student_reach(error, freedom, 1 - _DRIFT_P_VALUE)
    change = math.expm1(slope * (max(rounds) - min(rounds)))
    return change if is_sure and abs(change) > DRIFT else None
