"""A bar chart of speed, memory and loss of quality side by side, with the case to ship marked.

A candidate is a case that could be shipped. Its loss is its rise in perplexity, and it has a `summary` only
if it was timed. Each panel has one list of bars for each candidate, and here every list holds a single bar.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from matplotlib.lines import Line2D

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.rows import Row
from ovbench.features.quality.reasons import recommendation_title
from ovbench.features.quality.recommendation import (
    SPEED_KEY,
    Candidate,
    Recommendation,
    fastest_first,
    recommend,
)
from ovbench.report.charts.bars import Bar, Panel, bar_chart, swatch, whisker_legend
from ovbench.report.charts.cases import baseline_note, case_bar
from ovbench.report.charts.style import LIMIT_LINE, MOST_SERIES, Chart
from ovbench.report.conditions import caption
from ovbench.report.subject import Subject

# None of these is the colour of a case in the other charts.
_COLOUR_BY_ROLE = {"to ship": "#5b4bb7", "would do too": "#bcb4ea", "ruled out": "#d3d6d9"}


def decision_chart(subject: Subject) -> Chart | None:
    """Draw the chart, or return None if the result has no recommendation."""
    recommendation = recommend(subject)
    if not recommendation:
        return None
    shown = _candidates_to_show(recommendation)
    roles = [_role(candidate, recommendation) for candidate in shown]
    colours = [_COLOUR_BY_ROLE[role] for role in roles]
    names = [_marked_name(candidate, recommendation) for candidate in shown]
    rows = [_main_row(candidate) for candidate in shown]

    panels = _cost_panels(shown, colours)
    panels.append(_loss_panel(recommendation, shown, colours))
    captions = [caption(subject.analysed, rows), _notes(recommendation, shown)]
    legend = _legend(recommendation, roles, rows)
    return bar_chart(recommendation_title(recommendation), captions, names, panels, legend)


def _candidates_to_show(recommendation: Recommendation) -> list[Candidate]:
    """Keep as many candidates as fit, preferring the chosen, the best scoring and then the fastest."""
    by_priority = [recommendation.best, *fastest_first(recommendation.candidates)]
    if recommendation.chosen:
        by_priority.insert(0, recommendation.chosen)
    kept = list(dict.fromkeys(by_priority))[:MOST_SERIES]
    return [candidate for candidate in recommendation.candidates if candidate in kept]


def _role(candidate: Candidate, recommendation: Recommendation) -> str:
    if candidate is recommendation.chosen:
        return "to ship"
    if candidate in recommendation.allowed:
        return "would do too"
    return "ruled out"


def _marked_name(candidate: Candidate, recommendation: Recommendation) -> str:
    """Name a candidate with an arrow or its fault, since colour alone would not mark it in grey print."""
    if candidate is recommendation.chosen:
        return f"► {candidate.short_name}"
    if candidate.fault:
        return f"{candidate.short_name}, which {candidate.fault}"
    return candidate.short_name


def _main_row(candidate: Candidate) -> Row:
    """Return the speed row that stands for a timed candidate, or else its quality row."""
    if candidate.summary:
        return candidate.summary.lead
    return candidate.row


def _notes(recommendation: Recommendation, shown: Sequence[Candidate]) -> str:
    """Write the second line of the caption."""
    notes = []
    summaries = [candidate.summary for candidate in shown if candidate.summary]
    if note := baseline_note(summaries):
        notes.append(note)
    scores = recommendation.best.scores
    assert scores
    notes.append(f"Perplexity on {scores['text_name']}.")
    if len(shown) < len(recommendation.candidates):
        notes.append(f"{len(shown)} of {len(recommendation.candidates):,} cases.")
    return " ".join(notes)


def _legend(
    recommendation: Recommendation, roles: Sequence[str], rows: Sequence[Row]
) -> list[tuple[Any, str]]:
    """List the legend's symbols with their labels: the colours in use, the whiskers and the limit."""
    legend: list[tuple[Any, str]] = []
    for role, colour in _COLOUR_BY_ROLE.items():
        if role in roles:
            legend.append(swatch(colour, role))

    # True stands for a confidence interval, which the losses have, and False for a mere range of trials.
    whisker_kinds = {True}
    for row in rows:
        if row["interval_basis"]:
            whisker_kinds.add(row["interval_basis"] == "processes")
    legend += whisker_legend(whisker_kinds)

    limit_line = Line2D([], [], **LIMIT_LINE)
    legend.append((limit_line, f"limit, {100 * recommendation.limit:g}%"))
    return legend


def _cost_panels(shown: Sequence[Candidate], colours: Sequence[str]) -> list[Panel]:
    """Make the panels of speed and peak memory.

    The model's size stands in for a peak that some timed case lacks, and for both where nothing was timed.
    """
    speed_bars = []
    peak_bars = []
    size_bars = []
    timed_peaks_mb = []
    for candidate, colour in zip(shown, colours, strict=True):
        size_bars.append([Bar(candidate.row["size_mb"], colour)])
        if summary := candidate.summary:
            peak_mb = summary.row_with_highest("peak_rss_mb")["peak_rss_mb"]
            timed_peaks_mb.append(peak_mb)
            speed_bars.append([case_bar(summary, SPEED_KEY, colour)])
            peak_bars.append([Bar(peak_mb, colour)])
        else:
            speed_bars.append([Bar(None, colour)])
            peak_bars.append([Bar(None, colour)])

    size_panel = Panel(metric_of("size_mb"), size_bars)
    if not timed_peaks_mb:
        return [size_panel]
    speed_panel = Panel(metric_of(SPEED_KEY), speed_bars)
    if all(timed_peaks_mb):
        return [speed_panel, Panel(metric_of("peak_rss_mb"), peak_bars)]
    return [speed_panel, size_panel]


def _loss_panel(recommendation: Recommendation, shown: Sequence[Candidate], colours: Sequence[str]) -> Panel:
    """Make the panel of each candidate's rise in perplexity, with a line at the limit."""
    bars = []
    for candidate, colour in zip(shown, colours, strict=True):
        loss = candidate.loss
        if not loss:
            bar = Bar(None, colour)
        elif candidate is recommendation.best and not recommendation.has_reference:
            bar = Bar(0, colour, text="best")
        else:
            bar = Bar(loss.share, colour, loss.low, loss.high, text=loss.signed)
        bars.append([bar])
    base = "the reference" if recommendation.has_reference else "the best"
    metric = replace(metric_of("perplexity_change"), title=f"Perplexity over {base}")
    return Panel(metric, bars, limit=recommendation.limit)
