"""Put a history into words, for the terminal and the page, and into JSON.

A track is one case on one machine over time, and a series is one figure of a track. A `Change` is a lasting
step in a series, and its `first` is the first measurement after the step. `history.results` has the start of
each result by its folder, the oldest first.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ovbench.analysis.differences import differences_in_words
from ovbench.analysis.gate import Decision
from ovbench.cli.console import print_text
from ovbench.cli.show import show_advice, show_gate, show_paragraph, show_table
from ovbench.features.history.analysis import Change, Trends
from ovbench.features.history.missing import unresolved_faults
from ovbench.features.history.results import History, Measurement
from ovbench.features.history.series import FEWEST_RESULTS, Series, Track
from ovbench.features.profile.command import Advice, advice_on
from ovbench.report.tables import Table
from ovbench.schema.text import counted, listed, shell_line

_MOST_EVENTS_SHOWN = 10
_MOST_COMMANDS_SHOWN = 3


class StepEvent(NamedTuple):
    """The steps that began in the same result of the same case, in words."""

    heading: str
    differences: str
    """A sentence on what differs from the result before."""
    table: Table
    """A line for each figure that stepped."""


def show_history(
    history: History, tracks: Sequence[Track], trends: Trends, decision: Decision | None, page: Path
) -> None:
    """Print the summary, the newest steps, the gate's decision if there is one, and where the page is."""
    show_paragraph(summary(history, trends), style="bold")
    if noise := noise_in_words(history):
        show_paragraph(noise)
    events = step_events(trends)
    if len(events) > _MOST_EVENTS_SHOWN:
        print_text("The newest are below, and the page has all.")
    for event in events[-_MOST_EVENTS_SHOWN:]:
        print_text(f"\n{event.heading}", style="bold")
        show_paragraph(event.differences)
        show_table(event.table, stack_headings=False)
    if decision:
        show_gate(decision)
        # A gate that failed only for --require-decided needs more data, and no advice.
        only_lacks_certainty = decision.judged and not decision.decided
        if not decision.passed and not only_lacks_certainty:
            print_text(_advice_after_failure(history, tracks, trends, decision))
    for advice in _advice_on_slowdowns(trends, decision)[-_MOST_COMMANDS_SHOWN:]:
        show_advice(f"\n{advice.lead}", advice.command)
    print_text(f"\nPage: {page}")


def _advice_on_slowdowns(trends: Trends, decision: Decision | None) -> list[Advice]:
    """Return a `profile` command for each result in which a case became slower, the oldest first."""
    starts = [(change.series, change.index) for change in trends.changes if change.comparison.loss > 0]
    # The gate also fails for the newest result alone, which is no step yet.
    for failure in decision.failures if decision else ():
        for series in trends.series:
            if not failure["lasting"] and series.json_identity.items() <= failure.items():
                starts.append((series, len(series.measurements) - 1))

    advice_by_start: dict[Measurement, Advice] = {}
    for series, index in starts:
        before, after = series.measurements[index - 1 : index + 1]
        if advice := advice_on(before.setups.get(series.figure), after.setups.get(series.figure)):
            advice_by_start.setdefault(after, advice)
    return list(dict.fromkeys(advice_by_start.values()))


def summary(history: History, trends: Trends) -> str:
    """Say how many results there are, from when, and how many lasting steps they have."""
    first_day = f"{min(history.results.values()):%Y-%m-%d}"
    last_day = f"{max(history.results.values()):%Y-%m-%d}"
    days = f"of {last_day}" if first_day == last_day else f"from {first_day} to {last_day}"
    span = f"{counted(len(history.results), 'result')} {days}"
    if all(len(series.measurements) < FEWEST_RESULTS for series in trends.series):
        return f"{span}. A step shows only once {FEWEST_RESULTS} of them share a machine, model and settings."
    if not trends.changes:
        return f"{span}: no lasting step."
    regressions = [change for change in trends.changes if change.comparison.loss > 0]
    return f"{span}: {counted(len(trends.changes), 'lasting step')}, {len(regressions):,} for the worse."


def noise_in_words(history: History) -> str:
    """Name the results in which the machine was noisy, the newest first. Return "" if there are none."""
    codes_by_folder = _noise_codes_by_folder(history)
    if not codes_by_folder:
        return ""
    all_codes = []
    for codes in codes_by_folder.values():
        all_codes += codes
    distinct_codes = ", ".join(dict.fromkeys(all_codes))
    results = counted(len(codes_by_folder), "result")
    folders = listed(str(folder) for folder in reversed(codes_by_folder))
    return f"The machine was noisy in {results} ({distinct_codes}): {folders}."


def _noise_codes_by_folder(history: History) -> dict[Path, list[str]]:
    """Return the sorted codes of the warnings about noise, for each result that has some."""
    codes_by_folder: dict[Path, set[str]] = defaultdict(set)
    for measurement in history.measurements:
        if measurement.noise:
            codes_by_folder[measurement.folder].update(measurement.noise)
    return {folder: sorted(codes) for folder, codes in codes_by_folder.items()}


def step_events(trends: Trends) -> list[StepEvent]:
    """Group the steps by the case and the result in which they began, the oldest first."""
    changes_by_start: dict[Measurement, list[Change]] = defaultdict(list)
    for change in trends.changes:
        changes_by_start[change.first].append(change)
    events = []
    for start, changes in changes_by_start.items():
        heading = f"{changes[0].series.track.name}, from {start.folder} ({start.time:%Y-%m-%d %H:%M} UTC)"
        differences = differences_in_words(changes[0].differences) or "nothing that is recorded differs"
        events.append(StepEvent(heading, f"Against the result before: {differences}.", _step_table(changes)))
    return events


def _step_table(changes: Sequence[Change]) -> Table:
    confidence = changes[0].comparison.confidence_in_words
    return Table(
        headings=["figure", "workload", "change", f"{confidence} interval", ""],
        numeric=[False, False, True, True, False],
        cells=[_step_cells(change) for change in changes],
    )


def _step_cells(change: Change) -> list[str]:
    comparison = change.comparison
    assert comparison.low
    assert comparison.high
    return [
        comparison.metric.title,
        work_in_words(change.series),
        f"{comparison.ratio - 1:+.1%}",
        f"{comparison.low - 1:+.1%} to {comparison.high - 1:+.1%}",
        "worse" if comparison.loss > 0 else "better",
    ]


def work_in_words(series: Series) -> str:
    """Name the workload and the mode of a series, or say "all" for a figure of the whole case."""
    parts = [part for part in (series.workload, series.mode) if part]
    return ", ".join(parts) or "all"


def _advice_after_failure(
    history: History, tracks: Sequence[Track], trends: Trends, decision: Decision
) -> str:
    """Say how to make a gate that has failed pass again."""
    folders = [str(folder) for folder in history.results]
    failed_only_for_slowdowns = decision.failures and len(decision.failures) == len(decision.reasons)
    if failed_only_for_slowdowns:
        # --since has to name the newest step or slow result, since the history is flat only from there on.
        step_folders = {failure["first_result"] for failure in decision.failures}
        step_folders.update(str(change.first.folder) for change in trends.changes)
        folders = [folder for folder in folders if folder in step_folders]
    elif history.unreadable or any(list(unresolved_faults(track)) for track in tracks):
        return "After a failed, unfinished or damaged result: run its command again, or move it away."
    elif not decision.decided:
        return "A series needs four results. A model whose path changes needs a label: nightly=builds/1042"
    return (
        f"To accept that: {shell_line(['--since', folders[-1]])}\n"
        "For a case or a host that you no longer run: --retire NAME"
    )


def as_json(history: History, trends: Trends, decision: Decision | None) -> dict[str, Any]:
    """Return what --json prints, except for the path of the page."""
    passed_over = [{"folder": str(result.folder), "reason": result.reason} for result in history.unreadable]
    codes_by_folder = _noise_codes_by_folder(history)
    return {
        "results": [str(folder) for folder in history.results],
        "passed_over": passed_over,
        "noisy": [{"folder": str(folder), "warnings": codes} for folder, codes in codes_by_folder.items()],
        "changes": [_change_json(change) for change in trends.changes],
        "profile_commands": [advice.command for advice in _advice_on_slowdowns(trends, decision)],
        "gate": decision.model_dump(mode="json") if decision else None,
    }


def _change_json(change: Change) -> dict[str, Any]:
    return {
        **change.series.json_identity,
        "ratio": change.comparison.ratio,
        "low": change.comparison.low,
        "high": change.comparison.high,
        "first_result": str(change.first.folder),
        "started_at": change.first.time.isoformat(timespec="milliseconds"),
        "differences": change.differences,
    }
