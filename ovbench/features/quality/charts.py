"""Scatter charts of quality against speed, or against size where nothing was timed, with the Pareto front.

Each point is one case. Its cost, which is its speed or its size, goes across, and its score goes up.
"""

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
from ovbench.features.quality.analysis import accuracy_basis, quality_of
from ovbench.features.quality.decision_chart import decision_chart
from ovbench.report.charts.against import in_a_title
from ovbench.report.charts.bars import case_colour
from ovbench.report.charts.placing import Place, add_label
from ovbench.report.charts.style import COLOURS, FAINT, INK, MUTED, Chart, axis_title, new_figure, tick_format
from ovbench.report.charts.wrapping import wrap_label, wrap_labels
from ovbench.report.conditions import caption
from ovbench.report.subject import Subject

_BODY_HEIGHT_IN = 5.0
# Up to this many points have their name beside them. With more, they get numbers and a list of names.
_MOST_LABELLED_POINTS = 6
# Points beyond this many are plain dots.
_MOST_NUMBERED_POINTS = 11
# An axis that was stretched over a tiny difference would make it look large, so each has a least extent:
# a share of the lowest score, and a ratio of the highest cost to the lowest.
_LEAST_SCORE_RANGE = 0.05
_LEAST_COST_RATIO = 1.5


@dataclass(frozen=True)
class _Point:
    name: str
    cost: float
    """The case's speed, or its size."""
    row: Row
    """The row that gives the cost."""
    scores: Row
    """The case's quality row."""
    colour: str
    cost_low: float | None = None
    """The lower end of the speed's confidence interval, or None if there is no interval."""
    cost_high: float | None = None


def quality_charts(subject: Subject) -> Iterator[tuple[str, Chart | None]]:
    """Yield the file name of each chart with the chart, or with None if the result has no data for it."""
    yield "decision", decision_chart(subject)
    yield "quality", _scatter_chart(subject, "perplexity")
    yield "quality_kl", _scatter_chart(subject, "kl_mean")
    yield "quality_accuracy", _scatter_chart(subject, "acc")


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """Return the indices of the points that no other point dominates, sorted by the points' first value.

    More is better in both values.
    """
    front = []
    for index, point in enumerate(points):
        if not any(_dominates(other, point) for other in points):
            front.append(index)
    return sorted(front, key=lambda index: points[index])


def _dominates(point: tuple[float, float], other: tuple[float, float]) -> bool:
    """Tell whether `point` is better than `other` in one value, and no worse in the other."""
    x, y = point
    other_x, other_y = other
    return point != other and x >= other_x and y >= other_y


def _scatter_chart(subject: Subject, key: str) -> Chart | None:
    """Chart the score `key` against cost. Return None unless two cases have scores that compare.

    Bits per byte take the place of perplexity where the cases have different tokenizers.
    """
    x_metric, all_points = _cost_metric_and_points(subject.analysed, subject.summaries, key)
    if not all_points:
        return None
    points = _largest_comparable_group(all_points, key)
    tokenizers = {point.scores["tokenizer_id"] for point in points}
    if key == "perplexity" and len(tokenizers) > 1:
        key = "bits_per_byte"
        points = [point for point in points if point.scores[key]]
    if len(points) < 2:
        return None
    y_metric = metric_of(key)

    title = _title(points, y_metric)
    conditions = caption(subject.analysed, [point.row for point in points])
    notes = _notes(points, key, left_out=len(all_points) - len(points))
    ordered, front_size = _front_first(points, x_metric, y_metric)
    legend = []
    # A front of one point has no line.
    if front_size > 1:
        legend.append(
            (Line2D([], [], color=COLOURS[0]), "Pareto front: no other case measured better in both")
        )
    figure = new_figure(title, [conditions, notes], _BODY_HEIGHT_IN, legend)

    if len(ordered) <= _MOST_LABELLED_POINTS:
        _draw_points(figure.subplots(), ordered, front_size, x_metric, y_metric)
        return Chart(title, figure)
    axes, list_axes = figure.subplots(1, 2, width_ratios=(5, 3))
    _draw_points(axes, ordered, front_size, x_metric, y_metric)
    _draw_name_list(list_axes, ordered, front_size, x_metric, y_metric)
    return Chart(title, figure, least_body_in=_BODY_HEIGHT_IN)


def _cost_metric_and_points(
    analysed: Analysed, summaries: Sequence[CaseSummary], key: str
) -> tuple[Metric, list[_Point]]:
    """Choose speed as the cost, or size if too few cases were timed, and make a point of each scored case."""
    timed_points = _timed_points(analysed, summaries, key)
    sized_rows = [row for row in analysed.of_kind("quality") if row[key] is not None and row["size_mb"]]
    if len(timed_points) > 1 or (timed_points and len(sized_rows) < 2):
        return metric_of("decode_tok_s"), timed_points

    name_of = case_namer(sized_rows, short=len(sized_rows) > 1)
    sized_points = []
    for index, row in enumerate(sized_rows):
        colour = case_colour(index, len(sized_rows))
        sized_points.append(_Point(name_of(row), row["size_mb"], row=row, scores=row, colour=colour))
    return metric_of("size_mb"), sized_points


def _timed_points(analysed: Analysed, summaries: Sequence[CaseSummary], key: str) -> list[_Point]:
    points = []
    for index, summary in enumerate(summaries):
        speed_row = summary.leads.get("decode_tok_s")
        scores = quality_of(analysed, summary, key)
        if not (summary.ranked and speed_row and scores):
            continue
        low = high = None
        # Only several processes give a confidence interval. One gives a mere range of trials.
        if speed_row["interval_basis"] == "processes":
            low = speed_row["decode_tok_s_low"]
            high = speed_row["decode_tok_s_high"]
        colour = case_colour(index, len(summaries))
        speed = speed_row["decode_tok_s"]
        points.append(_Point(summary.short_name, speed, speed_row, scores, colour, low, high))
    return points


def _largest_comparable_group(points: Sequence[_Point], key: str) -> list[_Point]:
    """Keep the points of the text or task that most cases share, since scores compare only within one."""
    groups: dict[object, list[_Point]] = defaultdict(list)
    for point in points:
        scores = point.scores
        if key == "acc":
            groups[accuracy_basis(scores)].append(point)
        elif key == "kl_mean":
            groups[scores["text_id"], scores["reference"]].append(point)
        else:
            groups[scores["text_id"]].append(point)
    return max(groups.values(), key=len)


def _merit(metric: Metric, value: float) -> float:
    """Give a value the sign with which more is better."""
    return value if metric.better == "higher" else -value


def _front_first(points: Sequence[_Point], x_metric: Metric, y_metric: Metric) -> tuple[list[_Point], int]:
    """Return the points with the Pareto front first, from its best cost on, and the size of that front."""
    merits = []
    for point in points:
        merits.append((_merit(x_metric, point.cost), _merit(y_metric, point.scores[y_metric.key])))
    front_indices = pareto_front(merits)
    front = [points[index] for index in reversed(front_indices)]
    rest = [point for index, point in enumerate(points) if index not in front_indices]
    return front + rest, len(front)


def _title(points: Sequence[_Point], metric: Metric) -> str:
    def merit(point: _Point) -> float:
        return _merit(metric, point.scores[metric.key])

    def describe(point: _Point) -> str:
        return f"{metric.show(point.scores[metric.key])} for {point.name}"

    best = max(points, key=merit)
    worst = min(points, key=merit)
    best_score = metric.show(best.scores[metric.key])
    if best_score == metric.show(worst.scores[metric.key]):
        return f"{metric.title} is {best_score} for every case"
    return f"{metric.title} goes from {describe(best)} to {describe(worst)}"


def _notes(points: Sequence[_Point], key: str, left_out: int) -> str:
    """Write the second line of the caption."""
    name_key = "acc_task" if key == "acc" else "text_name"
    notes = [f"On {points[0].scores[name_key]}."]
    if any(point.cost_low for point in points):
        notes.append("Lines: the 95% interval of speed.")
    if key == "acc":
        notes.append("Vertical lines: one standard error.")
    if left_out:
        notes.append(f"{left_out:,} scores on other data are left out.")
    return " ".join(notes)


def _draw_points(
    axes: Axes, points: Sequence[_Point], front_size: int, x_metric: Metric, y_metric: Metric
) -> None:
    """Draw the scatter plot. The first `front_size` points are the Pareto front, and a line joins them."""
    costs = [point.cost for point in points]
    scores = [point.scores[y_metric.key] for point in points]
    axes.plot(costs[:front_size], scores[:front_size], color=COLOURS[0], linewidth=1.5, gid="front")

    unnamed = slice(_MOST_NUMBERED_POINTS, None)
    unnamed_on_front = slice(_MOST_NUMBERED_POINTS, front_size)
    axes.plot(costs[unnamed], scores[unnamed], "o", color=MUTED, markersize=5)
    axes.plot(costs[unnamed_on_front], scores[unnamed_on_front], "o", color=COLOURS[0], markersize=5)

    # Backwards, so that the front lies on top.
    named_count = min(len(points), _MOST_NUMBERED_POINTS)
    for index in reversed(range(named_count)):
        point = points[index]
        score = scores[index]
        _draw_error_bars(axes, point, y_metric.key)
        if len(points) > _MOST_LABELLED_POINTS:
            _draw_badge(axes, point.cost, score, index, front_size)
        else:
            axes.plot(point.cost, score, "o", color=point.colour, markersize=10)
            text = f"{wrap_label(point.name, width=24, lines=1)}: {y_metric.show(score)}"
            add_label(axes, text, (point.cost, score), _places_around_a_dot(), is_needed=True)

    _set_extent(axes, costs, scores)
    for axis, metric in ((axes.xaxis, x_metric), (axes.yaxis, y_metric)):
        axis.set_label_text(axis_title(metric))
        axis.set_major_formatter(tick_format(metric))
    axes.grid()


def _draw_error_bars(axes: Axes, point: _Point, key: str) -> None:
    """Draw the interval of a point's speed, and the standard error of its score if that is an accuracy."""
    score = point.scores[key]
    if point.cost_low and point.cost_high:
        axes.plot([point.cost_low, point.cost_high], [score, score], color=FAINT, linewidth=1)
    error = point.scores["acc_stderr"]
    if key == "acc" and error:
        axes.plot([point.cost, point.cost], [score - error, score + error], color=FAINT, linewidth=1)


def _places_around_a_dot() -> list[Place]:
    """List where a dot's label may go: above or below it, the nearest places first."""
    places = []
    for distance in (14, 28, 42):
        for alignment in ("center", "right", "left"):
            places.append(Place((0, distance), alignment, "center"))
            places.append(Place((0, -distance), alignment, "center"))
    return places


def _set_extent(axes: Axes, costs: Sequence[float], scores: Sequence[float]) -> None:
    """Make the axes hold every point, and span at least their least extents."""
    axes.update_datalim(list(zip(costs, scores, strict=True)))
    lowest_score = min(scores)
    least_top = lowest_score + _LEAST_SCORE_RANGE * abs(lowest_score)
    axes.update_datalim([(costs[0], least_top)])
    least_left = max(costs) / _LEAST_COST_RATIO
    axes.update_datalim([(least_left, scores[0])])
    axes.margins(0.15)


def _draw_badge(axes: Axes, x: float, y: float, index: int, front_size: int) -> None:
    """Draw a point's number in a circle, since names that are long or many would cover each other."""
    is_on_front = index < front_size
    face = COLOURS[0] if is_on_front else MUTED
    ink = "white" if is_on_front else INK
    circle = {"boxstyle": "circle,pad=0.25", "facecolor": face, "edgecolor": "white"}
    axes.text(x, y, str(index + 1), ha="center", va="center", color=ink, fontsize=9, bbox=circle)


def _draw_name_list(
    axes: Axes, points: Sequence[_Point], front_size: int, x_metric: Metric, y_metric: Metric
) -> None:
    """List the number, name and figures of each numbered point, from the top down, in axes of their own."""
    listed_points = points[:_MOST_NUMBERED_POINTS]
    names = wrap_labels([point.name for point in listed_points], width=46, lines=1)
    badge_x = 0.03
    text_x = 0.08
    for index, (point, name) in enumerate(zip(listed_points, names, strict=True)):
        cost = f"{x_metric.show(point.cost)} {x_metric.unit}"
        score = f"{in_a_title(y_metric)} {y_metric.show(point.scores[y_metric.key])}"
        _draw_badge(axes, badge_x, index, index, front_size)
        axes.text(text_x, index - 0.08, name, in_layout=False)
        axes.text(text_x, index + 0.38, f"{cost}, {score}", fontsize=8.5, color=FAINT, in_layout=False)
    if left_out := len(points) - len(listed_points):
        axes.text(text_x, len(listed_points), f"and {left_out:,} more", va="center", color=FAINT)
    axes.set_ylim(_MOST_NUMBERED_POINTS + 0.3, -0.5)
    axes.set_axis_off()
