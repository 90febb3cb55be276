"""ovbench history"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ovbench.schema.errors import InputError

_MOST_SHOWN = 10


def history(
    folder: Annotated[Path, Parameter(name="DIR")],
    /,
    *,
    fail_slower: Annotated[str | None, Parameter(metavar="P%")] = None,
    since: Annotated[str | None, Parameter(metavar="RESULT|DATE")] = None,
    out: Annotated[Path | None, Parameter(metavar="DIR")] = None,
    json: bool = False,
) -> int:
    """Say when a series of results got slower, and what changed then.

    Parameters
    ----------
    folder
        Every result under it is read, at any depth.
    fail_slower
        Exit with 1 if the newest results are slower than earlier ones by more than this.
    since
        Leave out earlier results, which accepts a known step.
    out
        The folder for history.html (default: DIR).
    json
        Print one JSON object, and nothing else, on stdout.
    """
    from ovbench.cli.console import print_json, print_text, progress_display
    from ovbench.cli.show import show_paragraph, show_table
    from ovbench.features.history import report
    from ovbench.features.history.analysis import Gate, Trends
    from ovbench.features.history.series import SPEEDS, History
    from ovbench.schema.plan import parse_settings

    limit, page = (
        parse_settings(Gate, {"fail_slower": fail_slower}).fail_slower,
        (out or folder) / report.PAGE,
    )
    report.check_place(page)
    with progress_display() as progress:
        found = History(folder, since, progress)
        for reason in found.passed_over.values():
            progress.note(f"passed over: {reason}")
    if not found.results:
        raise InputError(
            f"there is no result under {folder}{f' since {since}' if since else ''}.",
            "Give the folder that holds the results of `ovbench run`"
            + (", or an earlier --since." if since else "."),
        )
    trends = Trends(found.series())
    slowdowns = list(trends.slowdowns(limit)) if limit else None
    failures = list(map(report.slowdown_in_words, slowdowns or ()))
    report.write_page(page, found, trends, failures)
    if json:
        print_json(report.as_json(found, trends, slowdowns) | {"page": str(page)})
        return int(bool(failures))
    show_paragraph(report.summary(found, trends), style="bold")
    events = list(report.events(trends))
    if len(events) > _MOST_SHOWN:
        print_text("The newest are below, and the page has all.")
    for heading, differences, table in events[-_MOST_SHOWN:]:
        print_text(f"\n{heading}", style="bold")
        show_paragraph(differences)
        show_table(table, stack_headings=False)
    if limit and not slowdowns:
        judged = sum(
            len(one.points) >= report.FEWEST_RESULTS for one in trends.series if one.metric in SPEEDS
        )
        print_text(
            f"\nGate passed. {judged:,} series of speed had enough results to be judged.", style="bold"
        )
    if slowdowns:
        print_text(f"\nSlower by more than {fail_slower}:", style="bold red")
        for failure in failures[:_MOST_SHOWN]:
            show_paragraph(failure, indent=2)
        print_text(f"To accept that: {report.accepting(slowdowns)}")
    print_text(f"\nPage: {page}")
    return int(bool(failures))
