"""A history in words and as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ovbench.analysis.differences import differences_in_words
from ovbench.analysis.gate import Decision
from ovbench.cli.console import print_text
from ovbench.cli.show import show_gate, show_paragraph, show_table
from ovbench.features.history.analysis import Change, Trends
from ovbench.features.history.missing import unresolved_faults
from ovbench.features.history.results import History, Measurement
from ovbench.features.history.series import FEWEST_RESULTS, Series, Track
from ovbench.report.tables import Table
from ovbench.schema.text import counted, listed, shell_line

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
    elif history.unreadable or any(any(unresolved_faults(track)) for track in tracks):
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
        work_in_words(change.series),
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


def work_in_words(series: Series) -> str:
    return ", ".join(filter(None, (series.workload, series.mode))) or "all"
