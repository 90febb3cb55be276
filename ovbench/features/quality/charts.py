"""Quality against speed, or against size where nothing was timed, with the Pareto front."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Metric
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import Row
from ovbench.features.quality.analysis import accuracy_items, quality_of
from ovbench.features.quality.decision_chart import decision_chart
from ovbench.report.charts.against import in_a_title
from ovbench.report.charts.bars import case_colour
from ovbench.report.charts.placing import Place, add_label
from ovbench.report.charts.style import (
    COLOURS,
    FAINT,
    INK,
    MUTED,
    Chart,
    axis_title,
    label,
    labels,
    new_figure,
    tick_format,
)
from ovbench.report.conditions import caption
from ovbench.report.subject import Subject

_MOST_NAMED = 11
_MOST_AT_THEIR_POINT = 6
_LEAST_RANGE, _LEAST_FACTOR = 0.05, 1.5
_AROUND_A_DOT = [
    Place((0, side * distance), ha, "center")
    for distance in (14, 28, 42)
    for ha in ("center", "right", "left")
    for side in (1, -1)
]


@dataclass(frozen=True)
class _Point:
    name: str
    cost: float
    """Its speed, or its size."""
    row: Row
    """The one that gives the cost."""
    scores: Row
    colour: str
    low: float | None = None
    high: float | None = None


def quality_charts(subject: Subject) -> Iterator[tuple[str, Chart | None]]:
    yield "decision", decision_chart(subject)
    for name, key in (("quality", "perplexity"), ("quality_kl", "kl_mean"), ("quality_accuracy", "acc")):
        yield name, _chart(subject, key)


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """Which points no other equals or beats in both, where more is better; by their first value."""
    front = [
        number
        for number, point in enumerate(points)
        if not any(other != point and other[0] >= point[0] and other[1] >= point[1] for other in points)
    ]
    return sorted(front, key=points.__getitem__)


def _chart(subject: Subject, key: str) -> Chart | None:
    x, every = _points(subject.analysed, subject.summaries, key)
    if not every:
        return None
    # Scores compare only on one text or task. The one that most cases share is drawn.
    by_data: dict[object, list[_Point]] = defaultdict(list)
    for one in every:
        text = one.scores["text_id"], one.scores["reference"] if key == "kl_mean" else None
        by_data[accuracy_items(one.scores) if key == "acc" else text].append(one)
    shown = max(by_data.values(), key=len)
    if key == "perplexity" and len({one.scores["tokenizer_id"] for one in shown}) > 1:
        key, shown = "bits_per_byte", [one for one in shown if one.scores["bits_per_byte"]]
    if len(shown) < 2:
        return None
    y = metric_of(key)
    signs = [1 if metric.better == "higher" else -1 for metric in (x, y)]
    front = pareto_front([(signs[0] * one.cost, signs[1] * one.scores[key]) for one in shown])
    ordered = [shown[at] for at in reversed(front)] + [one for at, one in enumerate(shown) if at not in front]
    notes = [
        f"On {shown[0].scores['text_name']}." if key != "acc" else f"On {shown[0].scores['acc_task']}.",
        "Lines: the 95% interval of speed." * any(one.low for one in shown),
        "Vertical lines: one standard error." * (key == "acc"),
        f"{len(every) - len(shown):,} scores on other data are left out." * (len(shown) < len(every)),
    ]
    legend = [(Line2D([], [], color=COLOURS[0]), "Pareto front: no other case measured better in both")]
    worst, best = (pick(shown, key=lambda one: signs[1] * one.scores[key]) for pick in (min, max))
    ends = (f"{y.show(one.scores[key])} for {one.name}" for one in (best, worst))
    title = f"{y.title} goes from {' to '.join(ends)}"
    provenance = caption(subject.analysed, [point.row for point in shown])
    figure = new_figure(title, [provenance, " ".join(filter(None, notes))], 5.0, legend)
    if len(ordered) <= _MOST_AT_THEIR_POINT:
        _draw(figure.subplots(), ordered, len(front), x, y)
    else:
        axes, key_axes = figure.subplots(1, 2, width_ratios=(5, 3))
        _draw(axes, ordered, len(front), x, y)
        _list_names(key_axes, ordered, len(front), x, y)
        return Chart(title, figure, least_body_in=5.0)
    return Chart(title, figure)


def _points(analysed: Analysed, summaries: Sequence[CaseSummary], key: str) -> tuple[Metric, list[_Point]]:
    timed = []
    for number, one in enumerate(summaries):
        speed, scores = one.leads.get("decode_tok_s"), quality_of(analysed, one, key)
        if one.ranked and speed and scores:
            has_interval = speed["interval_basis"] == "processes"
            ends = (speed["decode_tok_s_low"], speed["decode_tok_s_high"]) if has_interval else ()
            colour = case_colour(number, len(summaries))
            timed.append(_Point(one.short_name, speed["decode_tok_s"], speed, scores, colour, *ends))
    sized = [row for row in analysed.of_kind("quality") if row[key] is not None and row["size_mb"]]
    if len(timed) > 1 or (timed and len(sized) < 2):
        return metric_of("decode_tok_s"), timed
    name = case_namer(sized, short=len(sized) > 1)
    return metric_of("size_mb"), [
        _Point(name(row), row["size_mb"], row, row, case_colour(number, len(sized)))
        for number, row in enumerate(sized)
    ]


def _draw(axes: Axes, points: Sequence[_Point], on_front: int, x: Metric, y: Metric) -> None:
    costs, scores = [one.cost for one in points], [one.scores[y.key] for one in points]
    axes.plot(costs[:on_front], scores[:on_front], color=COLOURS[0], linewidth=1.5, gid="front")
    axes.plot(costs[_MOST_NAMED:], scores[_MOST_NAMED:], "o", color=MUTED, markersize=5)
    axes.plot(costs[_MOST_NAMED:on_front], scores[_MOST_NAMED:on_front], "o", color=COLOURS[0], markersize=5)
    for number, one in reversed(list(enumerate(points[:_MOST_NAMED]))):
        score, error = scores[number], one.scores["acc_stderr"] if y.key == "acc" else None
        if one.low and one.high:
            axes.plot([one.low, one.high], [score, score], color=FAINT, linewidth=1)
        if error:
            axes.plot([one.cost] * 2, [score - error, score + error], color=FAINT, linewidth=1)
        if len(points) > _MOST_AT_THEIR_POINT:
            _badge(axes, one.cost, score, number, on_front)
            continue
        axes.plot(one.cost, score, "o", color=one.colour, markersize=10)
        name = f"{label(one.name, 24, 1)}: {y.show(score)}"
        add_label(axes, name, (one.cost, score), _AROUND_A_DOT, is_needed=True)
    axes.update_datalim(list(zip(costs, scores, strict=True)))
    # An axis that was stretched over a tiny difference would make it look large.
    axes.update_datalim([(costs[0], min(scores) + _LEAST_RANGE * abs(min(scores)))])
    axes.update_datalim([(max(costs) / _LEAST_FACTOR, scores[0])])
    axes.margins(0.15)
    for axis, metric in ((axes.xaxis, x), (axes.yaxis, y)):
        axis.set_label_text(axis_title(metric))
        axis.set_major_formatter(tick_format(metric))
    axes.grid()


def _badge(axes: Axes, x: float, y: float, number: int, on_front: int) -> None:
    """Points carry numbers, since names that are long or many would cover each other."""
    face, ink = (COLOURS[0], "white") if number < on_front else (MUTED, INK)
    circle = {"boxstyle": "circle,pad=0.25", "facecolor": face, "edgecolor": "white"}
    axes.text(x, y, str(number + 1), ha="center", va="center", color=ink, fontsize=9, bbox=circle)


def _list_names(axes: Axes, points: Sequence[_Point], on_front: int, x: Metric, y: Metric) -> None:
    shown = points[:_MOST_NAMED]
    names = labels([one.name for one in shown], 46, 1)
    for number, (one, name) in enumerate(zip(shown, names, strict=True)):
        _badge(axes, 0.03, number, number, on_front)
        figures = f"{x.show(one.cost)} {x.unit}, {in_a_title(y)} {y.show(one.scores[y.key])}"
        axes.text(0.08, number - 0.08, name, in_layout=False)
        axes.text(0.08, number + 0.38, figures, fontsize=8.5, color=FAINT, in_layout=False)
    if left_out := len(points) - len(shown):
        axes.text(0.08, len(shown), f"and {left_out:,} more", va="center", color=FAINT)
    axes.set_ylim(_MOST_NAMED + 0.3, -0.5)
    axes.set_axis_off()
