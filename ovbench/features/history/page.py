"""Write history.html: the conclusion, the lasting steps, and a timeline chart for each track.

A track is one case on one machine over time, and a series is one figure of a track. A measurement is one case
in one result, and so one point in time.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from ovbench.analysis.gate import Decision
from ovbench.analysis.metrics import Metric
from ovbench.features.history.analysis import Trends
from ovbench.features.history.report import noise_in_words, step_events, summary, work_in_words
from ovbench.features.history.results import History, Measurement
from ovbench.features.history.series import Series, Track
from ovbench.host.files import write_atomically
from ovbench.host.privacy import without_home
from ovbench.report.charts.style import MOST_SERIES, Chart, house_style
from ovbench.report.charts.timeline import Trace, timeline_chart
from ovbench.report.page import Picture, is_page, page_templates
from ovbench.report.results import result_names
from ovbench.report.statements import joined_names
from ovbench.report.tables import Table
from ovbench.schema.errors import InputError
from ovbench.schema.text import counted, printable
from ovbench.store.writer import disk_errors

PAGE = "history.html"
_MOST_SERIES_IN_A_TABLE = 8
_MOST_NAMED_POINTS = 100


def check_overwrites_nothing(page: Path) -> None:
    """Refuse a path at which there is anything but an earlier page of `ovbench history`."""
    if os.path.lexists(page) and not is_page(page, "ovbench history"):
        raise InputError(f"{page} would be written over.", "Choose another --out, or move that away.")


def write_page(page: Path, history: History, trends: Trends, decision: Decision | None) -> None:
    """Render the page and write it to the path `page`. `decision` is the gate's, or None without a gate."""
    series_of_tracks = _group_by_track(trends)
    folders = list(history.results)
    names_by_folder = dict(zip(folders, result_names(folders), strict=True))
    pictures = []
    with house_style():
        for track_series in series_of_tracks[:MOST_SERIES]:
            if chart := _chart(track_series, trends, names_by_folder):
                picture = Picture(chart.title, chart.render("png"))
                pictures.append((picture, _points_table(track_series, names_by_folder)))

    source = files("ovbench.features.history").joinpath("page.html").read_text(encoding="utf-8")
    template = page_templates().from_string(source)
    text = template.render(
        models=joined_names(measurement.case.label for measurement in history.measurements),
        summary=summary(history, trends),
        noise=noise_in_words(history),
        gate=decision,
        events=list(reversed(step_events(trends))),
        pictures=pictures,
        cases=len(series_of_tracks),
        passed_over=[result.reason for result in history.unreadable],
    )
    with disk_errors(page):
        page.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(page, printable(without_home(text)))


def _group_by_track(trends: Trends) -> list[list[Series]]:
    """Return the series of each track. The tracks with the newest steps come first."""
    series_by_track: dict[Track, list[Series]] = {}
    for change in reversed(trends.changes):
        series_by_track[change.series.track] = []
    for series in trends.series:
        series_by_track.setdefault(series.track, []).append(series)
    return list(series_by_track.values())


def _chart(
    track_series: Sequence[Series], trends: Trends, names_by_folder: Mapping[Path, str]
) -> Chart | None:
    """Draw the series of one track over time, with a panel for each metric and a line for each workload."""
    # The figures of the whole case, such as its memory, come last.
    ordered_series = sorted(track_series, key=lambda series: series.workload is None)
    work_names = list(dict.fromkeys(work_in_words(series) for series in ordered_series))
    traces_by_metric: dict[Metric, list[Trace]] = defaultdict(list)
    step_starts: list[Measurement] = []
    for series in ordered_series:
        times = [measurement.time for measurement in series.measurements]
        points = list(zip(times, series.values, strict=True))
        starts = [change.first for change in trends.changes_of[series]]
        step_starts += starts
        legend_index = work_names.index(work_in_words(series))
        trace = Trace(legend_index, points, steps=[start.time for start in starts])
        traces_by_metric[series.metric].append(trace)

    measurements = _measurements_by_time(track_series)
    # The chart may lack room to name every result, so they are ranked: those at a step, then the newest.
    newest_first = reversed(measurements[-_MOST_NAMED_POINTS:])
    named_measurements = dict.fromkeys([*step_starts, *newest_first])
    marks = [(measurement.time, names_by_folder[measurement.folder]) for measurement in named_measurements]

    legend = [_legend_entry(name) for name in work_names]
    step_count = len(set(step_starts))
    steps = counted(step_count, "lasting step") if step_count else "no lasting step"
    title = f"{track_series[0].track.name}: {steps} in {counted(len(measurements), 'result')}"
    panels = list(traces_by_metric.items())
    return timeline_chart(title, [_caption(measurements[-1])], legend, panels, "UTC", marks)


def _legend_entry(work_name: str) -> str:
    return "the whole case" if work_name == "all" else work_name


def _caption(newest: Measurement) -> str:
    facts = [newest.case.model.weights, newest.case.device, newest.host.cpu, "each point is one result"]
    return " · ".join(fact for fact in facts if fact)


def _measurements_by_time(track_series: Sequence[Series]) -> list[Measurement]:
    """Return each measurement that is in any of these series, the oldest first."""
    measurements: set[Measurement] = set()
    for series in track_series:
        measurements.update(series.measurements)
    return sorted(measurements, key=lambda measurement: measurement.time)


def _points_table(track_series: Sequence[Series], names_by_folder: Mapping[Path, str]) -> Table:
    """Tabulate a chart's points: a line for each result, the newest first, and a column for each series."""
    shown_series = track_series[:_MOST_SERIES_IN_A_TABLE]
    lines = []
    for measurement in reversed(_measurements_by_time(track_series)):
        line = [names_by_folder[measurement.folder], f"{measurement.time:%Y-%m-%d %H:%M}"]
        for series in shown_series:
            line.append(series.metric.show(measurement.figures.get(series.figure)))
        lines.append(line)
    figure_headings = [f"{series.metric.heading}, {work_in_words(series)}" for series in shown_series]
    is_numeric = [False, False] + [True] * len(shown_series)
    return Table(["result", "started (UTC)", *figure_headings], is_numeric, lines)
