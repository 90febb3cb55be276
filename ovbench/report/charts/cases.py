"""Two bar charts that put the cases side by side: their speed against the baseline, and their memory.

A case is a model with its device and settings, and has a row of figures for each workload. It is ranked if it
ran the workloads that the cases share. Ranking goes by headline figures, such as decode speed, and a case's
`leads` give the row that stands for it in each of those. Its baseline is the case that it is compared with.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary, ranked_by
from ovbench.analysis.catalogue import headlines, metric_of
from ovbench.analysis.row_names import case_namer, timing_marks, with_marks
from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.report.charts.bars import Bar, Panel, bar_chart, case_colour, whisker_legend
from ovbench.report.charts.style import Chart, cases_to_show, join_notes
from ovbench.report.conditions import caption
from ovbench.report.ranking import lead_statements
from ovbench.report.subject import Subject

_VERDICT_MARKS = {"same": ", same", "inconclusive": ", inconclusive"}
# Memory gets a chart only if the largest case takes this many times what the smallest does.
_LEAST_MEMORY_RATIO = 1.1


def cases_chart(subject: Subject) -> Chart | None:
    """Draw a panel for each headline figure. Return None without such a figure, or two ranked cases."""
    summaries = subject.summaries
    ranked = [summary for summary in summaries if summary.ranked]
    if len(ranked) < 2:
        return None
    keys = _measured_headlines(ranked)
    if not keys:
        return None
    shown = _cases_that_fit(ranked, keys[0])

    # Numbered among all cases, so that leaving some out changes no colour. A summary is not hashable.
    colours = {id(summary): case_colour(number, len(summaries)) for number, summary in enumerate(summaries)}
    panels = []
    for key in keys:
        groups = [[case_bar(summary, key, colours[id(summary)])] for summary in shown]
        panels.append(Panel(metric_of(key), groups))

    rows: list[SpeedRow] = []
    for summary in shown:
        rows += summary.leads.values()
    over_processes = {row["interval_basis"] == "processes" for row in rows if row["interval_basis"]}
    legend = whisker_legend(over_processes)

    notes = [baseline_note(summaries)]
    if len(shown) < len(ranked):
        notes.append(f"{len(shown)} of {len(ranked):,} cases: baselines, and the fastest.")
    if len(ranked) < len(summaries):
        notes.append("Cases that ran other prompts are left out.")
    captions = [caption(subject.analysed, rows), join_notes(notes)]

    first_statement = next(lead_statements(subject), None)
    title = first_statement.title if first_statement else f"{metric_of(keys[0]).title} by case"
    names = [summary.short_name for summary in shown]
    return bar_chart(title, captions, names, panels, legend)


def _measured_headlines(summaries: Sequence[CaseSummary]) -> list[str]:
    """Return the keys of the headline figures that at least one of these cases has."""
    keys = []
    for key in headlines(summaries[0].kind):
        if any(key in summary.leads for summary in summaries):
            keys.append(key)
    return keys


def _cases_that_fit(summaries: Sequence[CaseSummary], key: str) -> list[CaseSummary]:
    """Return the cases in their order. If not all fit, keep the baselines, and then the best by `key`."""
    baselines = [summary for summary in summaries if summary.is_baseline]
    by_priority = [*baselines, *ranked_by(summaries, key), *summaries]
    distinct_ids = list(dict.fromkeys(id(summary) for summary in by_priority))
    kept_ids = distinct_ids[: cases_to_show(len(summaries))]
    return [summary for summary in summaries if id(summary) in kept_ids]


def baseline_note(summaries: Sequence[CaseSummary]) -> str:
    """Say what the speed-ups at the bars refer to. The text is empty if no case has one."""
    names = {summary.baseline.short_name for summary in summaries if summary.baseline and summary.comparisons}
    if not names:
        return ""
    if len(names) > 1:
        return "×: times as fast as the most alike baseline."
    return f"×: times as fast as {names.pop()}."


def case_bar(summary: CaseSummary, key: str, colour: str) -> Bar:
    """Make the bar for one figure of a case, with its interval and its speed-up over the baseline."""
    row = summary.leads.get(key)
    if not row:
        return Bar(None, colour)
    note = ""
    if comparison := summary.comparisons.get(key):
        verdict = _VERDICT_MARKS.get(comparison.verdict, "")
        note = f" ({comparison.speed_up:.2f}×{verdict})"
    return Bar(row[key], colour, row[f"{key}_low"], row[f"{key}_high"], note, summary.is_estimated(key))


class _CaseMemory(NamedTuple):
    first_row: SpeedRow
    colour: str
    peaks_mb: dict[str, float]
    """The highest value in the case's rows, by the key of each kind of memory. It is 0 where unknown."""


def memory_chart(analysed: Analysed, rows: Sequence[SpeedRow]) -> Chart | None:
    """Draw the most memory that each case took over all its rows, which is what a machine has to hold.

    Return None if no memory was recorded, or the cases hardly differ in it.
    """
    keys = []
    for key in ("peak_rss_mb", "device_memory_mb"):
        if any(row[key] for row in rows):
            keys.append(key)
    cases = _memory_by_case(rows, keys)
    if not any(_memory_differs(cases, key) for key in keys):
        return None

    first_key = keys[0]
    known = [case for case in cases if any(case.peaks_mb.values())]
    smallest_first = sorted(known, key=lambda case: case.peaks_mb[first_key])
    smallest = smallest_first[: cases_to_show(len(known))]
    shown = [case for case in known if case in smallest]
    panels = []
    for key in keys:
        groups = [[Bar(case.peaks_mb[key] or None, case.colour)] for case in shown]
        panels.append(Panel(metric_of(key), groups))

    note = "Of the whole process, over all its prompts."
    if len(shown) < len(known):
        note += f" The smallest {len(shown)} of {len(known):,} cases."
    case_name = case_namer(rows, short=True)
    names = [with_marks(case_name(case.first_row), timing_marks(case.first_row)) for case in shown]
    metric = metric_of(first_key)
    peak_range = metric.show_range(_known_peaks_mb(cases, first_key))
    title = f"{metric.title} is {peak_range}"
    return bar_chart(title, [caption(analysed, rows), note], names, panels)


def _memory_by_case(rows: Sequence[SpeedRow], keys: Sequence[str]) -> list[_CaseMemory]:
    rows_by_case = group_rows(rows, "host", "case")
    cases = []
    for number, case_rows in enumerate(rows_by_case):
        peaks_mb = {}
        for key in keys:
            peaks_mb[key] = max(row[key] or 0 for row in case_rows)
        cases.append(_CaseMemory(case_rows[0], case_colour(number, len(rows_by_case)), peaks_mb))
    return cases


def _known_peaks_mb(cases: Sequence[_CaseMemory], key: str) -> list[float]:
    return [case.peaks_mb[key] for case in cases if case.peaks_mb[key]]


def _memory_differs(cases: Sequence[_CaseMemory], key: str) -> bool:
    peaks_mb = _known_peaks_mb(cases, key)
    return bool(peaks_mb) and max(peaks_mb) >= _LEAST_MEMORY_RATIO * min(peaks_mb)
