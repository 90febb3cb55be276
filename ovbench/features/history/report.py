"""A history in words, as JSON and as a page."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from ovbench.analysis.differences import differences_in_words
from ovbench.analysis.gate import Decision
from ovbench.analysis.metrics import Metric
from ovbench.cli.console import print_text
from ovbench.cli.show import show_gate, show_paragraph, show_table
from ovbench.features.history.analysis import Change, Trends
from ovbench.features.history.missing import standing_faults
from ovbench.features.history.results import History, Measurement
from ovbench.features.history.series import FEWEST_RESULTS, Series, Track
from ovbench.host.files import write_atomically
from ovbench.host.privacy import without_home
from ovbench.report.charts.style import MOST_SERIES, Chart, house_style
from ovbench.report.charts.timeline import Trace, timeline_chart
from ovbench.report.page import Picture, is_page, page_templates
from ovbench.report.tables import Table
from ovbench.schema.errors import InputError
from ovbench.schema.text import counted, listed, printable, shell_line
from ovbench.store.writer import disk_errors

PAGE = "history.html"
_MOST_SHOWN = 10


def show_history(
    history: History, tracks: Sequence[Track], trends: Trends, decision: Decision | None, page: Path
) -> None:
    show_paragraph(summary(history, trends), style="bold")
    if noise := noise_in_words(history):
        show_paragraph(noise)
    all_events = list(events(trends))
    if len(all_events) > _MOST_SHOWN:
        print_text("The newest are below, and the page has all.")
    for heading, differences, table in all_events[-_MOST_SHOWN:]:
        print_text(f"\n{heading}", style="bold")
        show_paragraph(differences)
        show_table(table, stack_headings=False)
    if decision:
        show_gate(decision)
        if not decision.passed and (decision.decided or not decision.judged):
            print_text(way_out(history, tracks, trends, decision))
    print_text(f"\nPage: {page}")


def summary(history: History, trends: Trends) -> str:
    first = f"{min(history.results.values()):%Y-%m-%d}"
    last = f"{max(history.results.values()):%Y-%m-%d}"
    days = f"of {last}" if first == last else f"from {first} to {last}"
    span = f"{counted(len(history.results), 'result')} {days}"
    if all(len(series.measurements) < FEWEST_RESULTS for series in trends.series):
        return f"{span}. A step shows only once {FEWEST_RESULTS} of them share a machine, model and settings."
    if not trends.changes:
        return f"{span}: no lasting step."
    worse = sum(change.comparison.loss > 0 for change in trends.changes)
    return f"{span}: {counted(len(trends.changes), 'lasting step')}, {worse:,} for the worse."


def noise_in_words(history: History) -> str:
    if not (noisy := _noisy_results(history)):
        return ""
    codes = ", ".join(dict.fromkeys(code for codes in noisy.values() for code in codes))
    newest_first = listed(map(str, reversed(noisy)))
    return f"The machine was noisy in {counted(len(noisy), 'result')} ({codes}): {newest_first}."


def events(trends: Trends) -> Iterator[tuple[str, str, Table]]:
    """For each case and result with steps, yield a heading, what differed, and the steps."""
    grouped: dict[Measurement, list[Change]] = defaultdict(list)
    for change in trends.changes:
        grouped[change.first].append(change)
    for first, changes in grouped.items():
        heading = f"{changes[0].series.track.name}, from {first.folder} ({first.time:%Y-%m-%d %H:%M} UTC)"
        differences = differences_in_words(changes[0].differences) or "nothing that is recorded differs"
        headings = [
            "figure",
            "workload",
            "change",
            f"{changes[0].comparison.confidence_in_words} interval",
            "",
        ]
        table = Table(
            headings, [False, False, True, True, False], [_step_cells(change) for change in changes]
        )
        yield heading, f"Against the result before: {differences}.", table


def way_out(history: History, tracks: Sequence[Track], trends: Trends, decision: Decision) -> str:
    """Say how to go on after a failure."""
    results = list(map(str, history.results))
    if decision.failures and len(decision.failures) == len(decision.reasons):
        # From the newest step on, the history is flat.
        firsts = {failure["first_result"] for failure in decision.failures}
        firsts.update(str(change.first.folder) for change in trends.changes)
        results = [folder for folder in results if folder in firsts]
    elif history.unreadable or any(any(standing_faults(track)) for track in tracks):
        return "After a failed, unfinished or damaged result: run its command again, or move it away."
    elif not decision.decided:
        return "A series needs four results. A model whose path changes needs a label: nightly=builds/1042"
    return (
        f"To accept that: {shell_line(['--since', results[-1]])}\n"
        "For a case or a host that you no longer run: --retire NAME"
    )


def as_json(history: History, trends: Trends, decision: Decision | None) -> dict[str, Any]:
    noisy = _noisy_results(history)
    return {
        "results": list(map(str, history.results)),
        "passed_over": [
            {"folder": str(result.folder), "reason": result.reason} for result in history.unreadable
        ],
        "noisy": [{"folder": str(folder), "warnings": codes} for folder, codes in noisy.items()],
        "changes": [_change_json(change) for change in trends.changes],
        "gate": decision and decision.model_dump(mode="json"),
    }


def check_place(page: Path) -> None:
    if os.path.lexists(page) and not is_page(page, "ovbench history"):
        raise InputError(f"{page} would be written over.", "Choose another --out, or move that away.")


def write_page(page: Path, history: History, trends: Trends, decision: Decision | None) -> None:
    # The cases with a step come first.
    by_track: dict[Track, list[Series]] = {change.series.track: [] for change in reversed(trends.changes)}
    for series in trends.series:
        by_track.setdefault(series.track, []).append(series)
    with house_style():
        charts = [_chart(of_track, trends) for of_track in list(by_track.values())[:MOST_SERIES]]
        pictures = [Picture(chart.title, chart.render("png")) for chart in charts if chart]
    template = files("ovbench.features.history").joinpath("page.html").read_text(encoding="utf-8")
    text = (
        page_templates()
        .from_string(template)
        .render(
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


def _noisy_results(history: History) -> dict[Path, list[str]]:
    noisy: dict[Path, list[str]] = {}
    for measurement in history.measurements:
        if measurement.noise:
            noisy[measurement.folder] = sorted({*noisy.get(measurement.folder, ()), *measurement.noise})
    return noisy


def _step_cells(change: Change) -> list[str]:
    step = change.comparison
    assert step.low
    assert step.high
    return [
        step.metric.title,
        _work(change.series),
        f"{step.ratio - 1:+.1%}",
        f"{step.low - 1:+.1%} to {step.high - 1:+.1%}",
        "worse" if step.loss > 0 else "better",
    ]


def _change_json(change: Change) -> dict[str, Any]:
    return {
        **change.series.keys,
        "ratio": change.comparison.ratio,
        "low": change.comparison.low,
        "high": change.comparison.high,
        "first_result": str(change.first.folder),
        "started_at": change.first.time.isoformat(timespec="milliseconds"),
        "differences": change.differences,
    }


def _work(series: Series) -> str:
    return ", ".join(filter(None, (series.workload, series.mode))) or "all"


def _chart(of_track: Sequence[Series], trends: Trends) -> Chart | None:
    ordered = sorted(of_track, key=lambda series: series.workload is None)
    names = list(dict.fromkeys(map(_work, ordered)))
    panels: dict[Metric, list[Trace]] = defaultdict(list)
    for series in ordered:
        times = [measurement.time for measurement in series.measurements]
        steps = [change.first.time for change in trends.changes_of[series]]
        points = list(zip(times, series.values, strict=True))
        panels[series.metric].append(Trace(names.index(_work(series)), points, steps))
    legend = ["the whole case" if name == "all" else name for name in names]
    title = ordered[0].track.name
    return timeline_chart(title, ["Each point is one result."], legend, list(panels.items()), "UTC")
