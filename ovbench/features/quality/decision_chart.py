"""Speed, memory and quality side by side, with the case to ship marked."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from matplotlib.lines import Line2D

from ovbench.analysis.catalogue import metric_of
from ovbench.features.quality.reasons import title_of
from ovbench.features.quality.recommendation import SPEED_KEY, Choice, Recommendation, recommend
from ovbench.report.charts.bars import Bar, Panel, bar_chart, swatch, whisker_key
from ovbench.report.charts.cases import baseline_note, case_bar
from ovbench.report.charts.style import LIMIT_LINE, MOST_SERIES, Chart
from ovbench.report.conditions import caption
from ovbench.report.subject import Subject

# None of these is the colour of a case in the other charts.
_COLOURS = {"to ship": "#5b4bb7", "would do too": "#bcb4ea", "ruled out": "#d3d6d9"}


def decision_chart(subject: Subject) -> Chart | None:
    if not (recommendation := recommend(subject)):
        return None
    shown = _most_needed(recommendation)
    roles = [_role(choice, recommendation) for choice in shown]
    colours = [_COLOURS[role] for role in roles]
    summaries = [choice.summary for choice in shown if choice.summary]
    panels = [*_cost_panels(shown, colours), _loss_panel(recommendation, shown, colours)]
    scores = recommendation.best.scores
    assert scores
    notes = [baseline_note(summaries), f"Perplexity on {scores['text_name']}."]
    if len(shown) < len(recommendation.choices):
        notes.append(f"{len(shown)} of {len(recommendation.choices):,} cases.")
    rows = [choice.summary.lead if choice.summary else choice.row for choice in shown]
    whiskers = {True, *(row["interval_basis"] == "processes" for row in rows if row["interval_basis"])}
    legend: list[tuple[Any, str]] = [swatch(_COLOURS[role], role) for role in _COLOURS if role in roles]
    legend += whisker_key(whiskers)
    legend.append((Line2D([], [], **LIMIT_LINE), f"limit, {100 * recommendation.limit:g}%"))
    captions = [caption(subject.analysed, rows), " ".join(filter(None, notes))]
    names = [_name(choice, recommendation) for choice in shown]
    return bar_chart(title_of(recommendation), captions, names, panels, legend)


def _most_needed(recommendation: Recommendation) -> list[Choice]:
    fastest_first = sorted(recommendation.choices, key=lambda choice: choice.speed, reverse=True)
    by_need = filter(None, [recommendation.chosen, recommendation.best, *fastest_first])
    kept = list(dict.fromkeys(by_need))[:MOST_SERIES]
    return [choice for choice in recommendation.choices if choice in kept]


def _role(choice: Choice, recommendation: Recommendation) -> str:
    if choice is recommendation.chosen:
        return "to ship"
    return "would do too" if choice in recommendation.allowed else "ruled out"


def _name(choice: Choice, recommendation: Recommendation) -> str:
    """Colour alone would not mark a case in grey print."""
    if choice is recommendation.chosen:
        return f"► {choice.short_name}"
    return f"{choice.short_name}, which {choice.fault}" if choice.fault else choice.short_name


def _cost_panels(shown: Sequence[Choice], colours: Sequence[str]) -> list[Panel]:
    speeds, peaks, sizes = [], [], []
    for choice, colour in zip(shown, colours, strict=True):
        sizes.append([Bar(choice.row["size_mb"], colour)])
        if not (summary := choice.summary):
            speeds.append([Bar(None, colour)])
            peaks.append([Bar(None, colour)])
        else:
            speeds.append([case_bar(summary, SPEED_KEY, colour)])
            peaks.append([Bar(summary.at_its_most("peak_rss_mb")["peak_rss_mb"], colour)])
    timed_peaks = [bar.value for choice, (bar,) in zip(shown, peaks, strict=True) if choice.summary]
    panels = [Panel(metric_of(SPEED_KEY), speeds)] if timed_peaks else []
    if timed_peaks and all(timed_peaks):
        return [*panels, Panel(metric_of("peak_rss_mb"), peaks)]
    return [*panels, Panel(metric_of("size_mb"), sizes)]


def _loss_panel(recommendation: Recommendation, shown: Sequence[Choice], colours: Sequence[str]) -> Panel:
    bars = []
    for choice, colour in zip(shown, colours, strict=True):
        if not (loss := choice.loss):
            bars.append([Bar(None, colour)])
        elif choice is recommendation.best and not recommendation.has_reference:
            bars.append([Bar(0, colour, text="best")])
        else:
            bars.append([Bar(loss.share, colour, loss.low, loss.high, text=loss.signed)])
    yardstick = "the reference" if recommendation.has_reference else "the best"
    metric = replace(metric_of("perplexity_change"), title=f"Perplexity over {yardstick}")
    return Panel(metric, bars, limit=recommendation.limit)
