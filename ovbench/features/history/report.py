"""A history in words, as JSON and as a page."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from ovbench.analysis.metrics import metric_of
from ovbench.features.history.analysis import Change, Slowdown, Trends, loss
from ovbench.features.history.series import METRICS, History, Series
from ovbench.host.files import write_atomically
from ovbench.host.privacy import without_home
from ovbench.report.charts.style import MOST_SERIES, Chart, house_style
from ovbench.report.charts.timeline import Trace, timeline_chart
from ovbench.report.page import Picture, is_page, page_templates
from ovbench.report.tables import Table
from ovbench.schema.errors import InputError
from ovbench.schema.text import counted, printable, shell_line
from ovbench.store.writer import disk_errors

PAGE = "history.html"
FEWEST_RESULTS = 4


def summary(history: History, trends: Trends) -> str:
    first, last = (f"{pick(history.results.values()):%Y-%m-%d}" for pick in (min, max))
    span = f"{counted(len(history.results), 'result')} " + (
        f"of {last}" if first == last else f"from {first} to {last}"
    )
    if all(len(one.points) < FEWEST_RESULTS for one in trends.series):
        return f"{span}. A step shows only once {FEWEST_RESULTS} of them share a host, label and settings."
    if not trends.changes:
        return f"{span}: no lasting step."
    worse = sum(loss(change.series, change.step.ratio) > 0 for change in trends.changes)
    return f"{span}: {counted(len(trends.changes), 'lasting step')}, {worse:,} for the worse."


def events(trends: Trends) -> Iterator[tuple[str, str, Table]]:
    """For each case and result with steps: a heading, what differed, and the steps."""
    grouped: dict[tuple[Path, str, str], list[Change]] = defaultdict(list)
    for change in trends.changes:
        grouped[change.first.folder, change.series.host, change.series.case].append(change)
    for (folder, host, case), own in grouped.items():
        differences = (f"{what}: {then} to {now}" for what, (then, now) in own[0].differences.items())
        cells = [
            [
                metric_of(one.series.metric).title,
                _work(one.series),
                f"{one.step.ratio - 1:+.1%}",
                f"{one.step.low - 1:+.1%} to {one.step.high - 1:+.1%}",
                "worse" if loss(one.series, one.step.ratio) > 0 else "better",
            ]
            for one in own
        ]
        yield (
            f"{case} on {host}, from {folder} ({own[0].first.time:%Y-%m-%d %H:%M} UTC)",
            f"Against the result before: {'; '.join(differences) or 'nothing that is recorded differs'}.",
            Table(
                ["figure", "workload", "change", "95% interval", ""], [False, False, True, True, False], cells
            ),
        )


def slowdown_in_words(one: Slowdown) -> str:
    series = one.series
    when = (
        f"since {one.first.folder}" if one.is_lasting else f"in the newest result alone, {one.first.folder}"
    )
    what = f"{metric_of(series.metric).title} of {series.case} on {series.host} ({_work(series)})"
    return f"{what} is {loss(series, one.ratio):.1%} worse {when}."


def accepting(slowdowns: Sequence[Slowdown]) -> str:
    return shell_line(["--since", str(max(slowdowns, key=lambda one: one.first.time).first.folder)])


def as_json(history: History, trends: Trends, slowdowns: Sequence[Slowdown] | None) -> dict[str, Any]:
    def whose(series: Series) -> dict[str, str | None]:
        return {key: getattr(series, key) for key in ("metric", "host", "case", "workload", "mode")}

    changes = [
        {
            **whose(one.series),
            **{key: getattr(one.step, key) for key in ("ratio", "low", "high")},
            "first_result": str(one.first.folder),
            "started_at": one.first.time.isoformat(timespec="milliseconds"),
            "differences": one.differences,
        }
        for one in trends.changes
    ]
    failures = [
        {
            **whose(one.series),
            "ratio": one.ratio,
            "first_result": str(one.first.folder),
            "lasting": one.is_lasting,
        }
        for one in slowdowns or ()
    ]
    return {
        "results": list(map(str, history.results)),
        "passed_over": [
            {"folder": str(folder), "reason": why} for folder, why in history.passed_over.items()
        ],
        "changes": changes,
        "gate": None if slowdowns is None else {"passed": not failures, "failures": failures},
    }


def check_place(page: Path) -> None:
    if os.path.lexists(page) and not is_page(page, "ovbench history"):
        raise InputError(f"{page} would be written over.", "Choose another --out, or move that away.")


def write_page(page: Path, history: History, trends: Trends, failures: Sequence[str]) -> None:
    by_case: dict[tuple[str, str], list[Series]] = defaultdict(list)
    # The cases with a step come first.
    for change in reversed(trends.changes):
        by_case[change.series.host, change.series.case] = []
    for series in trends.series:
        by_case[series.host, series.case].append(series)
    with house_style():
        charts = (_chart(own, trends.changes) for own in list(by_case.values())[:MOST_SERIES])
        pictures = [Picture(chart.title, chart.render("png")) for chart in charts if chart]
    template = files("ovbench.features.history").joinpath("page.html").read_text(encoding="utf-8")
    text = (
        page_templates()
        .from_string(template)
        .render(
            summary=summary(history, trends),
            failures=failures,
            events=list(events(trends))[::-1],
            pictures=pictures,
            cases=len(by_case),
            passed_over=history.passed_over.values(),
        )
    )
    with disk_errors(page):
        page.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(page, printable(without_home(text)))


def _work(series: Series) -> str:
    return ", ".join(filter(None, (series.workload, series.mode))) or "all"


def _chart(own: Sequence[Series], changes: Sequence[Change]) -> Chart | None:
    def trace(series: Series) -> Trace:
        steps = [change.first.time for change in changes if change.series is series]
        return Trace(names.index(_work(series)), [(of.time, value) for of, value in series.points], steps)

    own = sorted(own, key=lambda series: series.workload is None)
    names = list(dict.fromkeys(map(_work, own)))
    panels = [(metric_of(key), [trace(one) for one in own if one.metric == key]) for key in METRICS]
    legend = ["the whole case" if name == "all" else name for name in names]
    return timeline_chart(
        f"{own[0].case} on {own[0].host}", ["Each point is one result."], legend, panels, "UTC"
    )
