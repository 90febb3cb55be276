"""The cases side by side: their speed against the baseline, and their memory."""

from collections.abc import Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary, ranked_by
from ovbench.analysis.catalogue import headlines, metric_of
from ovbench.analysis.row_names import case_namer, marked, method
from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.report.charts.bars import Bar, Panel, bar_chart, case_colour, whisker_key
from ovbench.report.charts.style import Chart, room_for
from ovbench.report.conditions import caption
from ovbench.report.ranking import lead_statements
from ovbench.report.subject import Subject

_VERDICT_MARKS = {"same": ", same", "inconclusive": ", inconclusive"}
_DIFFERENT_MEMORY = 1.1


def cases_chart(subject: Subject) -> Chart | None:
    summaries = subject.summaries
    ranked = [summary for summary in summaries if summary.ranked]
    if len(ranked) < 2:
        return None
    keys = [key for key in headlines(ranked[0].kind) if any(key in summary.leads for summary in ranked)]
    if not keys:
        return None
    baselines = [summary for summary in ranked if summary.is_baseline]
    by_need = [*baselines, *ranked_by(ranked, keys[0]), *ranked]
    kept = list(dict.fromkeys(map(id, by_need)))[: room_for(len(ranked))]
    shown = [summary for summary in ranked if id(summary) in kept]
    colours = {id(summary): case_colour(place, len(summaries)) for place, summary in enumerate(summaries)}
    notes = [baseline_note(summaries)]
    if len(shown) < len(ranked):
        notes.append(f"{len(shown)} of {len(ranked):,} cases: baselines, and the fastest.")
    if len(ranked) < len(summaries):
        notes.append("Cases that ran other prompts are left out.")
    rows = [row for summary in shown for row in summary.leads.values()]
    legend = whisker_key({row["interval_basis"] == "processes" for row in rows if row["interval_basis"]})
    panels = []
    for key in keys:
        bars = [[case_bar(summary, key, colours[id(summary)])] for summary in shown]
        panels.append(Panel(metric_of(key), bars))
    lead = next(lead_statements(subject), None)
    title = lead.title if lead else f"{metric_of(keys[0]).title} by case"
    captions = [caption(subject.analysed, rows), " ".join(filter(None, notes))]
    return bar_chart(title, captions, [summary.short_name for summary in shown], panels, legend)


def baseline_note(summaries: Sequence[CaseSummary]) -> str:
    names = {summary.baseline.short_name for summary in summaries if summary.baseline}
    if len(names) > 1:
        return "×: times as fast as the most alike baseline."
    return f"×: times as fast as {names.pop()}." if names else ""


def case_bar(summary: CaseSummary, key: str, colour: str) -> Bar:
    if not (row := summary.leads.get(key)):
        return Bar(None, colour)
    gain = summary.comparisons.get(key)
    note = f" ({gain.speed_up:.2f}×{_VERDICT_MARKS.get(gain.verdict, '')})" if gain else ""
    return Bar(row[key], colour, row[f"{key}_low"], row[f"{key}_high"], note, summary.is_estimated(key))


def memory_chart(analysed: Analysed, rows: Sequence[SpeedRow]) -> Chart | None:
    """Show the most over each case's rows, which is what a machine has to hold, where the cases differ."""
    keys = [key for key in ("peak_rss_mb", "device_memory_mb") if any(row[key] for row in rows)]
    cases = group_rows(rows, "host", "case")
    peaks = [{key: max(row[key] or 0 for row in case_rows) for key in keys} for case_rows in cases]
    if not any(_differ([peak[key] for peak in peaks]) for key in keys):
        return None
    known = [place for place, peak in enumerate(peaks) if any(peak.values())]
    known.sort(key=lambda place: peaks[place][keys[0]])
    shown = sorted(known[: room_for(len(known))])
    panels = []
    for key in keys:
        bars = [[Bar(peaks[place][key] or None, case_colour(place, len(cases)))] for place in shown]
        panels.append(Panel(metric_of(key), bars))
    note = "Of the whole process, over all its prompts."
    if len(shown) < len(known):
        note += f" The smallest {len(shown)} of {len(known):,} cases."
    name = case_namer(rows, short=True)
    names = [marked(name(cases[place][0]), method(cases[place][0])) for place in shown]
    metric = metric_of(keys[0])
    title = f"{metric.title} is {metric.show_range([peak[keys[0]] for peak in peaks if peak[keys[0]]])}"
    return bar_chart(title, [caption(analysed, rows), note], names, panels)


def _differ(sizes_mb: Sequence[float]) -> bool:
    known = list(filter(None, sizes_mb))
    return bool(known) and max(known) >= _DIFFERENT_MEMORY * min(known)
