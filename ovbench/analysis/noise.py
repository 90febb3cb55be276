"""Findings that say when timings should not be believed.

There are three: the machine was disturbed, the timings scatter or drift, or the run missed the precision that
was asked for. Time that is "set aside" was slowed down by a burst of other work, and is already left out of
the figures. Cases are ranked by their "headline figures", and first by the "main figure", such as decode
speed. A row's `timed` readings are its successful trials with their figures.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ovbench.analysis.catalogue import headlines, main_key, metric_of
from ovbench.analysis.counters import counters_of, disturbances, disturbances_in_words
from ovbench.analysis.row_names import rows_in_words
from ovbench.analysis.rows import Reading, SpeedRow, group_rows
from ovbench.analysis.statistics import deviation, geometric_median, half_width_of_mean, student_half_width
from ovbench.schema.finding import Code, Finding
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted
from ovbench.schema.trial import Contention

# The shares beyond which there is a finding.
MOST_SET_ASIDE = 2 / 3
FREQUENCY_DROP = 0.2
SPREAD = 0.1
WIDE_SPREAD = 0.25
"""The limit where there are only two trials, and for TTFT, which is a single step and scatters more."""
DRIFT = 0.05

_LEAST_SHARE_TO_SAY = 0.01
_MOST_ROUNDS = 10_000
_DRIFT_P_VALUE = 0.01
_FEWEST_ROUNDS_FOR_DRIFT = 4
_FEWEST_TRIALS_FOR_SPREAD = 3
_FEWEST_TOKENS_FOR_SPREAD = 16
_SHORTEST_TTFT_FOR_SPREAD_MS = 200
_FEWEST_QUIET_PROCESSES = 2
# The kinds of disturbance that come in bursts, and so can be set aside.
_TRANSIENT_KINDS = ("other_cores", "steal_share")

NOISY_MACHINE = Code(
    "noisy-machine",
    severity="warning",
    symptom="figures",
    cause="The figures may be wrong: other work or the hypervisor took more CPU time than could be set "
    "aside, the machine was hardly ever calm, memory was swapped, or the machine ran on battery. [Watching "
    "the machine](metrics.md#watching-the-machine) gives the limits.",
    cure="Stop other work, plug in, and run again.",
)
UNSTABLE_TIMING = Code(
    "unstable-timing",
    severity="warning",
    symptom="figures",
    cause="Trials of the same work differ widely, or their speed drifts over the rounds, or the CPU's clock "
    "fell.",
    cure="Let the machine idle and cool, and add `--rounds`. Trust the interval, not the figure alone.",
    bends_timings=False,
)
BUDGET_TOO_SMALL = Code(
    "budget-too-small",
    severity="warning",
    symptom="figures",
    cause="The budget allowed fewer rounds than `--precision` needs, or it left `tune` fewer than four final "
    "rounds.",
    cure="Give the command again with `--resume` and a larger `--budget`, or ask for less work or precision.",
    bends_timings=False,
)


def noisy_machine(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Yield one finding for all rows that the machine disturbed, with the worst amount of each cause."""
    causes_by_row = {}
    for case_rows in group_rows(rows, "host", "case"):
        case_share = share_set_aside(case_rows)
        for row in case_rows:
            causes = _remaining_disturbances(row)
            if case_share > MOST_SET_ASIDE or _lost_most_processes(row):
                causes["disturbed_share"] = max(case_share, row["disturbed_share"])
            if causes:
                causes_by_row[row["id"]] = causes
    if not causes_by_row:
        return
    worst = {kind: max(amounts) for kind, amounts in _amounts_by_kind(causes_by_row.values()).items()}
    disturbed = [row for row in rows if row["id"] in causes_by_row]
    is_all_of_many = len(rows) > 2 and len(disturbed) == len(rows)
    prompts = "every prompt" if is_all_of_many else rows_in_words(disturbed)
    cause = disturbances_in_words(worst)
    message = f"While {prompts} ran, {cause}. These timings may be far too slow, even if they agree."
    yield NOISY_MACHINE.about(disturbed, message, **worst)


def _remaining_disturbances(row: SpeedRow) -> dict[str, float]:
    """Return the worst amount of each kind of disturbance that setting aside has not dealt with.

    Bursts of other work count as dealt with if they hit at most half of the row's processes, and spared two.
    """
    cores = row.host.logical_cores or 1
    # By process, so that a disturbed one is not averaged away by quiet ones.
    counters_by_process = defaultdict(list)
    for reading in row.timed:
        if counters := counters_of(row.case, reading.trial):
            remaining = _without_set_aside(counters, reading, cores)
            counters_by_process[reading.trial.process_id].append(remaining)
    process_causes = [disturbances(counters, cores) for counters in counters_by_process.values()]
    worst = {}
    for kind, amounts in _amounts_by_kind(process_causes).items():
        # Quiet processes show what to set aside in the others, and any rest widens the confidence interval.
        # One quiet process gives no interval, so a disturbed one beside it stays in the figures.
        quiet_count = len(process_causes) - len(amounts)
        is_mostly_quiet = quiet_count >= max(len(amounts), _FEWEST_QUIET_PROCESSES)
        is_dealt_with = row.is_cleaned and kind in _TRANSIENT_KINDS and is_mostly_quiet
        if not is_dealt_with:
            worst[kind] = max(amounts)
    return worst


def _amounts_by_kind(all_causes: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    amounts = defaultdict(list)
    for causes in all_causes:
        for kind, amount in causes.items():
            amounts[kind].append(amount)
    return amounts


def _without_set_aside(counters: Contention, reading: Reading, cores: int) -> Contention:
    """Return the counters without the other work that fell into the time set aside.

    The background work that is always there stays in them.
    """
    # At most all cores were busy in that time, and only work beyond the usual background is taken away.
    accounted_s = min(cores * reading.set_aside_ms / 1000, reading.extra_work_s)
    if accounted_s <= 0:
        return counters
    steal_s = counters.steal_s or 0
    share_left = 1 - accounted_s / (counters.other_cpu_s + steal_s)
    return counters.model_copy(
        update={"other_cpu_s": share_left * counters.other_cpu_s, "steal_s": share_left * steal_s}
    )


def _lost_most_processes(row: SpeedRow) -> bool:
    """Tell whether so much was set aside that a headline figure rests on under half of the processes."""
    if not row["disturbed_share"]:
        return False
    keys = [key for key in headlines(row.model_kind) if row[key]]
    return any(len(row.by_process(key)) < row["processes"] / 2 for key in keys)


def share_set_aside(rows: Sequence[SpeedRow]) -> float:
    """Return the share of time that was set aside in these rows, each weighted by how long it ran.

    Rows are taken together since one burst can cover much of a short one.
    """
    shares = []
    walls_s = []
    for row in rows:
        shares.append(row["disturbed_share"])
        walls_s.append(sum(reading.trial.wall_s for reading in row.timed))
    weights = walls_s if any(walls_s) else None
    return statistics.fmean(shares, weights)


def set_aside_in_words(rows: Sequence[SpeedRow]) -> str:
    """Say how much was set aside and why. The text is empty where that is next to nothing."""
    share = share_set_aside(rows) if rows else 0
    if share < _LEAST_SHARE_TO_SAY:
        return ""
    readings = []
    for row in rows:
        readings += row.timed
    set_aside_ms = sum(reading.set_aside_ms for reading in readings)
    explained_ms = sum(reading.set_aside_ms for reading in readings if reading.is_explained)
    if explained_ms >= set_aside_ms / 2:
        return f"Other work disturbed {share:.0%} of the measured time, which the figures leave out."
    return (
        f"Slow stretches of unknown cause took {share:.0%} of the measured time. They often come from other "
        "work on the machine, so the figures leave them out."
    )


def unstable_timing(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Yield findings for trials that scatter, for cases that drift, and for hosts whose CPU clock fell."""
    yield from _scatter(rows)
    for case_rows in group_rows(rows, "host", "case"):
        if drift := _drift(case_rows):
            message = f"{_main_title(rows)} drifted by {drift:+.0%} over the rounds."
            yield UNSTABLE_TIMING.about(case_rows, message, drift=drift)
    for host_rows in group_rows(rows, "host"):
        yield from _clock_drop(host_rows)


def _scatter(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Yield a finding for each headline figure that scatters. A row is named only for its first."""
    if not rows:
        return
    for key in headlines(rows[0].model_kind):
        spreads = {row: spread for row in rows if (spread := _excessive_spread(row, key))}
        if spreads:
            yield _scatter_finding(key, spreads)
        rows = [row for row in rows if row not in spreads]


def _scatter_finding(key: str, spreads: Mapping[SpeedRow, float]) -> Finding:
    scattered = list(spreads)
    prompts = rows_in_words(scattered, lambda row: f"{spreads[row]:.0%}")
    message = f"{metric_of(key).title} scattered widely between trials: {prompts}."
    return UNSTABLE_TIMING.about(scattered, message, spread=max(spreads.values()))


def _main_title(rows: Sequence[SpeedRow]) -> str:
    key = main_key(rows[0].model_kind)
    return metric_of(key).title


def _main_figures(row: SpeedRow) -> Iterator[tuple[int, float]]:
    """Yield the round and the main figure of each timed trial that has one."""
    key = main_key(row.model_kind)
    for reading in row.timed:
        if figure := reading.figures[key]:
            yield reading.trial.round, figure


def _excessive_spread(row: SpeedRow, key: str) -> float | None:
    """Return the standard deviation of a figure's logarithm over the trials, if it is past its limit."""
    logs = [math.log(figure) for reading in row.timed if (figure := reading.figures[key])]
    if len(logs) < 2 or _is_too_brief_to_judge(row, key):
        return None
    is_main = key == main_key(row.model_kind)
    limit = SPREAD if is_main and len(logs) >= _FEWEST_TRIALS_FOR_SPREAD else WIDE_SPREAD
    spread = deviation(logs)
    return spread if spread > limit else None


def _is_too_brief_to_judge(row: SpeedRow, key: str) -> bool:
    """Tell whether a figure covers so little time that one pause of the system would make it scatter."""
    if key == "ttft_ms":
        return bool((row[key] or 0) < _SHORTEST_TTFT_FOR_SPREAD_MS)
    # Only the row of a language model has `samples`, and a number of output tokens.
    return bool(row.samples and row["output_tokens"] < _FEWEST_TOKENS_FOR_SPREAD)


def _drift(case_rows: Sequence[SpeedRow]) -> float | None:
    """Return the relative change of the main figure from the first round to the last, by a fitted line.

    Return None if the change is small, or its slope is not significant, or there are too few rounds.
    """
    # Each trial counts relative to its row's figure, so that different workloads can be pooled.
    ratios_by_round: dict[int, list[float]] = defaultdict(list)
    for row in case_rows:
        if row_figure := row[main_key(row.model_kind)]:
            for round_number, figure in _main_figures(row):
                ratios_by_round[round_number].append(figure / row_figure)
    if len(ratios_by_round) < _FEWEST_ROUNDS_FOR_DRIFT:
        return None
    rounds = list(ratios_by_round)
    logs = [math.log(geometric_median(ratios)) for ratios in ratios_by_round.values()]
    slope, intercept = statistics.linear_regression(rounds, logs)
    residuals = [log - intercept - slope * number for number, log in zip(rounds, logs, strict=True)]
    # The slope and the intercept each take a degree of freedom.
    freedom = len(rounds) - 2
    residual_deviation = math.hypot(*residuals) / math.sqrt(freedom)
    slope_error = residual_deviation / (deviation(rounds) * math.sqrt(len(rounds) - 1))
    is_significant = abs(slope) > student_half_width(slope_error, freedom, 1 - _DRIFT_P_VALUE)
    change = math.expm1(slope * (max(rounds) - min(rounds)))
    if is_significant and abs(change) > DRIFT:
        return change
    return None


def _clock_drop(host_rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Yield a finding for the rows in which the CPU's clock was far under the highest on this host."""
    top_mhz = 0.0
    lowest_mhz_by_row = {}
    for row in host_rows:
        if clocks_mhz := _clocks_mhz(row):
            top_mhz = max(top_mhz, *clocks_mhz)
            lowest_mhz_by_row[row] = min(clocks_mhz)
    limit_mhz = (1 - FREQUENCY_DROP) * top_mhz
    slowed = [row for row, lowest_mhz in lowest_mhz_by_row.items() if lowest_mhz < limit_mhz]
    if slowed:
        bottom_mhz = min(lowest_mhz_by_row.values())
        message = (
            f"The CPU's clock fell from {top_mhz:,.0f} to {bottom_mhz:,.0f} MHz on {rows_in_words(slowed)}."
        )
        yield UNSTABLE_TIMING.about(slowed, message, cpu_mhz=[bottom_mhz, top_mhz])


def _clocks_mhz(row: SpeedRow) -> list[float]:
    """Return the CPU's clock in each trial for which it is known."""
    # On a GPU the CPU mostly waits, and its clock says nothing.
    if not row.ran_on_cpu:
        return []
    all_counters = [reading.trial.contention for reading in row.timed]
    return [counters.cpu_mhz for counters in all_counters if counters and counters.cpu_mhz]


def rounds_for_precision(rows: Sequence[SpeedRow], precision: float) -> int:
    """Estimate from a pilot run how many rounds bring the intervals within `precision` of their figures.

    This goes by the noisiest headline figure of the noisiest case, averaged over that case's rows.
    """
    variances: dict[tuple[str, str], list[float]] = defaultdict(list)
    for row in rows:
        for key in headlines(row.model_kind):
            logs = [math.log(process.figure) for process in row.by_process(key)]
            if len(logs) > 1:
                variances[row.case_id, key].append(statistics.variance(logs))
    mean_variances = [statistics.fmean(row_variances) for row_variances in variances.values()]
    spread = math.sqrt(max(mean_variances, default=0))
    for rounds in range(2, _MOST_ROUNDS):
        if half_width_of_mean(spread, rounds) <= math.log1p(precision):
            return rounds
    return _MOST_ROUNDS


def missed_precision(record: RunRecord, rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Yield a finding if --precision needed more rounds than the budget allowed, or was missed anyway."""
    precision = record.plan.precision if record.plan else None
    schedule = record.schedule
    if not precision or not schedule.rounds or not schedule.rounds_needed:
        return
    reached = {row["id"]: _precision_of(row) for row in rows}
    imprecise = [row for row in rows if reached[row["id"]] > precision]
    remark = ""
    if imprecise:
        remark = " " + _widest_interval_in_words(max(reached.values()), schedule.rounds)
    needed = max(rounds_for_precision(rows, precision), schedule.rounds_needed)
    evidence = {"rounds": schedule.rounds, "rounds_needed": needed}
    if schedule.rounds < schedule.rounds_needed:
        roughly = "about" if schedule.rounds > 1 else "at least"
        message = (
            f"The budget allowed {counted(schedule.rounds, 'round')}. A precision of {100 * precision:g}% "
            f"takes {roughly} {counted(needed, 'round')}.{remark}"
        )
        yield BUDGET_TOO_SMALL.about(imprecise or rows, message, **evidence)
    elif imprecise:
        message = f"A precision of {100 * precision:g}% was missed on {rows_in_words(imprecise)}.{remark}"
        yield UNSTABLE_TIMING.about(imprecise, message, "Add rounds with --resume and --rounds.", **evidence)


def _precision_of(row: SpeedRow) -> float:
    """Return the farthest that a headline figure's interval reaches, as a share of that figure.

    A row without any interval gives 0.
    """
    widest = 0.0
    for key in headlines(row.model_kind):
        low = row[f"{key}_low"]
        high = row[f"{key}_high"]
        if low and high:
            above = high / row[key] - 1
            below = 1 - low / row[key]
            widest = max(widest, above, below)
    return widest


def _widest_interval_in_words(widest: float, rounds: int) -> str:
    # A single round gives no confidence interval, and rows hold the range of their trials in its place.
    subject = "Intervals" if rounds > 1 else "The trials' ranges"
    amount = f"{widest:.1%}" if widest < 1 else "over 99%"
    return f"{subject} reach {amount}."
