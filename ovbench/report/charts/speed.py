"""Bars: the cases against their baseline, each prompt and mode, and memory."""

from collections.abc import Sequence

from ovbench.analysis.conditions import case_namer, conditions, marked, method
from ovbench.analysis.metrics import METRICS
from ovbench.analysis.rows import Row, group_rows
from ovbench.analysis.same_work import COMPARED_KEYS
from ovbench.analysis.standings import Standing
from ovbench.report.charts.bars import MOST_BARS, Bar, Panel, bar_chart, swatch, whisker_key
from ovbench.report.charts.style import COLOURS, MODE_COLOURS, MODE_NAMES, MUTED, Chart, first_of, room_for
from ovbench.report.standings import standings_basis

_VERDICT_MARKS = {"same": "\u200a=", "inconclusive": " ?\u200a"}
_WARNED = "!: has a warning or error in the findings."


def cases_chart(standings: Sequence[Standing], caption: str) -> Chart | None:
    ranked = [one for one in standings if one.ranked]
    if len(ranked) < 2:
        return None
    keys = [key for key in COMPARED_KEYS if any(key in one.figures for one in ranked)]
    speeds = {id(one): figure.value for one in ranked if (figure := one.figures.get("decode_tok_s"))}
    ranked.sort(key=lambda one: -speeds.get(id(one), 0))
    baselines_first = sorted(ranked, key=lambda one: not one.is_baseline)
    kept = {id(one) for one in baselines_first[: room_for(len(ranked))]}
    shown = [one for one in ranked if id(one) in kept]
    names = [one.short_name + " !" * bool(one.warnings) for one in shown]
    bases = list(dict.fromkeys(one.baseline.short_name for one in standings if one.baseline))
    verdicts = {gain.verdict for one in shown for gain in one.speed_ups.values()}
    notes = [
        standings_basis(standings),
        f"×: times as fast as the {'most alike ' * (len(bases) > 1)}baseline.",
        "?: the rounds cannot show a difference." * ("inconclusive" in verdicts),
        "=: the same speed." * ("same" in verdicts),
        _WARNED * any(one.warnings for one in shown),
        f"{len(shown)} of {len(ranked):,} cases: baselines, then the fastest." * (len(shown) < len(ranked)),
        "Cases that ran other prompts are left out." * (len(ranked) < len(standings)),
    ]
    drawn = {figure.over_processes for one in shown for figure in one.figures.values() if figure.low}
    legend = [swatch(MUTED, f"baseline: {bases[0]}" if len(bases) == 1 else "baselines"), *whisker_key(drawn)]
    panels = [Panel(METRICS[key], [[_standing_bar(one, key)] for one in shown]) for key in keys]
    captions = [caption, " ".join(filter(None, notes))]
    return bar_chart("Speed of each case", captions, names, panels, legend) if panels else None


def speed_chart(rows: Sequence[Row], caption: str) -> Chart | None:
    if not rows:
        return None
    every = [own for alike in group_rows(rows, "workload") for own in group_rows(alike, "host", "case")]
    modes = [mode for mode in MODE_COLOURS if any(row["mode"] == mode for row in rows)]
    groups = every[: MOST_BARS // len(modes)]
    cases = len(group_rows(rows, "host", "case"))
    if cases > len(groups) or (
        cases > 1 and cases == len(rows) and len(group_rows(rows, "workload", "mode")) == 1
    ):
        # The chart of the cases says all that this one could.
        return None
    name = case_namer((row.values for row in rows), short=True)
    names = [
        marked(f"{name(row.values)}: " * (cases > 1) + row["workload"], _particulars(row))
        + " !" * any(each["warnings"] for each in own)
        for own in groups
        for row in own[:1]
    ]
    keys = [*COMPARED_KEYS, *(["total_tok_s"] if any(row["batch"] > 1 for row in rows) else [])]
    panels = [Panel(METRICS[key], [[_row_bar(row, key) for row in own] for own in groups]) for key in keys]
    drawn = {row["interval_basis"] == "processes" for own in groups for row in own if row["interval_basis"]}
    legend = [*(swatch(MODE_COLOURS[mode], MODE_NAMES[mode]) for mode in modes), *whisker_key(drawn)]
    notes = [
        "Bars are medians.",
        _WARNED * any(row["warnings"] for own in groups for row in own),
        first_of(len(groups), len(every), "prompts and cases"),
    ]
    return bar_chart("Speed by prompt", [caption, " ".join(filter(None, notes))], names, panels, legend)


def memory_chart(rows: Sequence[Row], caption: str) -> Chart | None:
    """The most over each case's rows, which is what a machine has to hold."""
    keys = [key for key in ("peak_rss_mb", "device_memory_mb", "load_s") if any(row[key] for row in rows)]
    if keys in ([], ["load_s"]):
        return None
    every = [
        (own[0].values, {key: max((row[key] for row in own if row[key]), default=None) for key in keys})
        for own in group_rows(rows, "host", "case")
    ]
    known = sorted((case for case in every if any(case[1].values())), key=lambda case: case[1][keys[0]] or 0)
    name = case_namer((row.values for row in rows), short=len(every) > 1)
    shown = known[: room_for(len(known))]
    panels = [Panel(METRICS[key], [[Bar(most[key], COLOURS[2])] for _, most in shown]) for key in keys]
    cut = f" The smallest {len(shown)} of {len(known):,} cases." * (len(shown) < len(known))
    note = f"Of the whole process, over all its prompts.{cut}"
    names = [marked(name(first), method(first)) for first, _ in shown]
    return bar_chart("Memory and load time" if "load_s" in keys else "Memory", [caption, note], names, panels)


def _particulars(row: Row) -> list[str]:
    length = [f"{row['input_tokens']:,.0f} tokens"] if row["input_tokens"] else []
    return [*length, *conditions(row.values)]


def _standing_bar(standing: Standing, key: str) -> Bar:
    colour = MUTED if standing.is_baseline else COLOURS[0]
    if not (figure := standing.figures.get(key)):
        return Bar(None, colour)
    gain = standing.speed_ups.get(key)
    times = f"{gain.times:.2f}×" if gain else "1.00×" * standing.is_baseline
    mark = _VERDICT_MARKS.get(gain.verdict if gain else "", " \u2007")
    # Padded with spaces as wide as a digit, so that the columns line up.
    note = f"{times:\u2007>7}{mark}"
    return Bar(figure.value, colour, figure.low, figure.high, note, standing.is_estimated(key))


def _row_bar(row: Row, key: str) -> Bar:
    colour, estimated = MODE_COLOURS[row["mode"]], key in row["estimates"]
    return Bar(row[key], colour, row[f"{key}_low"], row[f"{key}_high"], estimated=estimated)
