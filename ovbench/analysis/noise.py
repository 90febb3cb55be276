"""Findings that say when timings should not be believed."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ovbench.analysis.catalogue import headlines, main_key, metric_of
from ovbench.analysis.row_names import naming
from ovbench.analysis.rows import Reading, SpeedRow, group_rows
from ovbench.analysis.statistics import deviation, half_width, log_median
from ovbench.schema.address import parse_address
from ovbench.schema.finding import Code, Finding
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted
from ovbench.schema.trial import Contention

OTHER_CORES = 0.2
# CPU time is counted in ticks of 10 ms, so less than this proves nothing.
LEAST_CPU_S = 0.08
STEAL_SHARE = 0.05
SWAPPED_MB = 1.0
FREQUENCY_DROP = 0.2
SPREAD = 0.1
DRIFT = 0.05
_MOST_ROUNDS = 10_000
_PROXY_CORES = 0.04
_DRIFT_P_VALUE = 0.01
_FEWEST_ROUNDS_FOR_DRIFT = 4
_FEWEST_TOKENS_FOR_SPREAD = 16
_WORDING = {
    "other_cores": "other processes kept {:.1f} cores busy",
    "steal_share": "the hypervisor took {:.0%} of the CPU time",
    "swapped_mb": "{:.0f} MiB were swapped",
    "on_battery": "the machine ran on battery",
}

NOISY_MACHINE = Code(
    "noisy-machine",
    "warning",
    "figures",
    "Other work or the hypervisor took CPU time, memory was swapped, or the machine ran on battery. "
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
    causes = {row["id"]: found for row in rows if (found := _disturbances(row))}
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
            logs = [log_median(values) for _, values in row.by_process(key)]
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


def told(worst: Mapping[str, float]) -> str:
    return "; ".join(text.format(worst[kind]) for kind, text in _WORDING.items() if kind in worst)


def disturbances(readings: Sequence[Contention], cores: int) -> dict[str, float]:
    wall_s = sum(each.wall_s for each in readings) or math.inf
    own_s, other_s = sum(each.own_cpu_s for each in readings), sum(each.other_cpu_s for each in readings)
    steal_s, swapped_mb = (
        sum(getattr(each, key) or 0 for each in readings) for key in ("steal_s", "swapped_mb")
    )
    # On a large machine with cores to spare, a little other work does no harm.
    crowded = other_s >= 0.05 * cores * wall_s or own_s + other_s >= 0.9 * cores * wall_s
    measured = {
        "other_cores": other_s / wall_s
        if crowded and other_s >= max(LEAST_CPU_S, OTHER_CORES * wall_s)
        else 0,
        "steal_share": steal_s / (own_s + steal_s) if steal_s >= max(LEAST_CPU_S, STEAL_SHARE * own_s) else 0,
        "swapped_mb": swapped_mb if swapped_mb >= SWAPPED_MB else 0,
        "on_battery": any(each.on_battery for each in readings),
    }
    return {kind: value for kind, value in measured.items() if value}


def beside_a_server(reading: Contention, server_cpu_s: float | None) -> Contention:
    """A server's work counts as our own. Where it could not be seen, all other work may have been its."""
    # A listener that did next to nothing is a container's port, or a proxy.
    if server_cpu_s is None or server_cpu_s < _PROXY_CORES * reading.wall_s:
        server_cpu_s = max(reading.other_cpu_s, 0)
    return reading.model_copy(
        update={
            "own_cpu_s": reading.own_cpu_s + server_cpu_s,
            "other_cpu_s": reading.other_cpu_s - server_cpu_s,
        }
    )


def counters_of(row: SpeedRow, sample: Reading) -> Contention | None:
    """Those of this machine say nothing of a server on another."""
    reading, exchange = sample.trial.contention, getattr(sample.trial.payload, "exchange", None)
    if not row.runs_in_worker and not parse_address(row.case.model.source).is_loopback:
        return None
    return beside_a_server(reading, exchange.server_cpu_s) if reading and exchange else reading


def _disturbances(row: SpeedRow) -> dict[str, float]:
    """By round, so that one disturbed process is not averaged away by quiet ones."""
    found: dict[str, float] = {}
    by_process = defaultdict(list)
    for sample in row.measured:
        if reading := counters_of(row, sample):
            by_process[sample.trial.process_id].append(reading)
    for readings in by_process.values():
        measured = disturbances(readings, row.host.logical_cores or 1)
        found |= {kind: max(value, found.get(kind, 0)) for kind, value in measured.items()}
    return found


def _clocks_mhz(row: SpeedRow) -> list[float]:
    """On a GPU the CPU mostly waits, and its clock says nothing."""
    readings = [sample.trial.contention for sample in row.measured]
    return [reading.cpu_mhz for reading in readings if row.ran_on_cpu and reading and reading.cpu_mhz]


def _title(rows: Sequence[SpeedRow]) -> str:
    return metric_of(main_key(rows[0].model_kind)).title


def _spread(row: SpeedRow) -> float:
    logs = [math.log(speed) for sample in row.measured if (speed := sample.figures[main_key(row.model_kind)])]
    is_brief = row.samples and row["output_tokens"] < _FEWEST_TOKENS_FOR_SPREAD
    return deviation(logs) if len(logs) > 2 and not is_brief else 0


def _drift(rows: Sequence[SpeedRow]) -> float | None:
    relative: dict[int, list[float]] = defaultdict(list)
    for row in rows:
        for sample in row.measured:
            if (speed := sample.figures[main_key(row.model_kind)]) and row[main_key(row.model_kind)]:
                relative[sample.trial.round].append(speed / row[main_key(row.model_kind)])
    if len(relative) < _FEWEST_ROUNDS_FOR_DRIFT:
        return None
    from scipy.stats import linregress

    trend = linregress(list(relative), [log_median(values) for values in relative.values()])
    change = math.expm1(trend.slope * (max(relative) - min(relative)))
    return change if abs(change) > DRIFT and trend.pvalue < _DRIFT_P_VALUE else None
