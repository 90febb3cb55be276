"""history.html."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from ovbench.analysis.gate import Decision
from ovbench.analysis.metrics import Metric
from ovbench.features.history.analysis import Trends
from ovbench.features.history.report import events, noise_in_words, summary, work_in_words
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
_MOST_FIGURES = 8
_MOST_NAMED_POINTS = 100


def check_place(page: Path) -> None:
    if os.path.lexists(page) and not is_page(page, "ovbench history"):
        raise InputError(f"{page} would be written over.", "Choose another --out, or move that away.")


def write_page(page: Path, history: History, trends: Trends, decision: Decision | None) -> None:
    # The cases with a step come first.
    by_track: dict[Track, list[Series]] = {change.series.track: [] for change in reversed(trends.changes)}
    for series in trends.series:
        by_track.setdefault(series.track, []).append(series)
    names = _result_names(history)
    pictures = []
    with house_style():
        for of_track in list(by_track.values())[:MOST_SERIES]:
            if chart := _chart(of_track, trends, names):
                pictures.append((Picture(chart.title, chart.render("png")), _points_table(of_track, names)))
    template = files("ovbench.features.history").joinpath("page.html").read_text(encoding="utf-8")
    text = (
        page_templates()
        .from_string(template)
        .render(
            models=joined_names(measurement.case.label for measurement in history.measurements),
            summary=summary(history, trends),
            noise=noise_in_words(history),
            gate=decision,
            events=list(events(trends))[::-1],
            pictures=pictures,
            cases=len(by_track),
            passed_over=[result.reason for result in history.unreadable],
        )
    )
    with disk_errors(page):
        page.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(page, printable(without_home(text)))


def _result_names(history: History) -> dict[Path, str]:
    folders = list(history.results)
    return dict(zip(folders, result_names(folders), strict=True))


def _chart(of_track: Sequence[Series], trends: Trends, names: Mapping[Path, str]) -> Chart | None:
    ordered = sorted(of_track, key=lambda series: series.workload is None)
    works = list(dict.fromkeys(map(work_in_words, ordered)))
    panels: dict[Metric, list[Trace]] = defaultdict(list)
    first_after_steps = []
    for series in ordered:
        times = [measurement.time for measurement in series.measurements]
        firsts = [change.first for change in trends.changes_of[series]]
        first_after_steps += firsts
        points = list(zip(times, series.values, strict=True))
        trace = Trace(works.index(work_in_words(series)), points, [first.time for first in firsts])
        panels[series.metric].append(trace)
    measurements = _measurements(of_track)
    # Where there is no room for all names, these come first.
    by_need = dict.fromkeys([*first_after_steps, *reversed(measurements[-_MOST_NAMED_POINTS:])])
    marks = [(measurement.time, names[measurement.folder]) for measurement in by_need]
    legend = ["the whole case" if work == "all" else work for work in works]
    newest = measurements[-1]
    facts = [newest.case.model.weights, newest.case.device, newest.host.cpu, "each point is one result"]
    steps = counted(len(set(first_after_steps)), "lasting step") if first_after_steps else "no lasting step"
    title = f"{ordered[0].track.name}: {steps} in {counted(len(measurements), 'result')}"
    return timeline_chart(
        title, [" · ".join(filter(None, facts))], legend, list(panels.items()), "UTC", marks
    )


def _measurements(of_track: Sequence[Series]) -> list[Measurement]:
    distinct = {measurement for series in of_track for measurement in series.measurements}
    return sorted(distinct, key=lambda measurement: measurement.time)


def _points_table(of_track: Sequence[Series], names: Mapping[Path, str]) -> Table:
    shown = of_track[:_MOST_FIGURES]
    lines = []
    for measurement in reversed(_measurements(of_track)):
        figures = [series.metric.show(measurement.figures.get(series.figure)) for series in shown]
        lines.append([names[measurement.folder], f"{measurement.time:%Y-%m-%d %H:%M}", *figures])
    headings = [f"{series.metric.heading}, {work_in_words(series)}" for series in shown]
    return Table(["result", "started (UTC)", *headings], [False, False, *[True] * len(shown)], lines)
