"""ovbench history"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ovbench.schema.errors import InputError


def history(
    folder: Annotated[Path | None, Parameter(name="DIR")] = None,
    /,
    *,
    fail_slower: Annotated[str | None, Parameter(metavar="P%")] = None,
    require_decided: bool = False,
    since: Annotated[str | None, Parameter(metavar="RESULT|DATE")] = None,
    retire: Annotated[list[str] | None, Parameter(metavar="NAME")] = None,
    out: Annotated[Path | None, Parameter(metavar="DIR")] = None,
    json: bool = False,
) -> int:
    """Say when a series of results got slower, and what changed then.

    Parameters
    ----------
    folder
        Every result under it is read, at any depth (default: those that `ovbench list` shows).
    fail_slower
        Exit with 1 if the newest results are slower by more than this, failed, or give wrong output.
    require_decided
        Also exit with 1 if the data cannot rule such a slowdown out, as in a history that is too short.
    since
        Leave out earlier results, which accepts a known step.
    retire
        A case as the gate names it, or a label, model or host, that is no longer run. Repeatable.
    out
        The folder for history.html (default: DIR).
    json
        Print one JSON object, and nothing else, on stdout.
    """
    from ovbench.analysis.gate import Gate, GateOptions
    from ovbench.cli.console import print_json, progress_display
    from ovbench.features.history import report
    from ovbench.features.history.analysis import Trends
    from ovbench.features.history.gate import judge, tracks_called
    from ovbench.features.history.page import PAGE, check_place, write_page
    from ovbench.features.history.results import History, start_of
    from ovbench.features.history.series import series_of, tracks_of
    from ovbench.schema.plan import parse_settings
    from ovbench.store.listing import USUAL_PLACES, result_folders

    options = parse_settings(GateOptions, {"fail_slower": fail_slower, "require_decided": require_decided})
    if retire and not options.fail_slower:
        raise InputError("--retire is a setting of the gate.", "Add --fail-slower 5%.")
    home = folder or Path()
    page = (out or home) / PAGE
    check_place(page)
    folders = result_folders([folder], at_any_depth=True) if folder else result_folders(USUAL_PLACES)
    with progress_display() as progress:
        found = History(folders, start_of(since, home), progress)
        tracks = tracks_of(found)
        for result in found.unreadable:
            progress.note(f"passed over: {result.reason}")
        # It is no error, since the results of a retired case may have been cleared away.
        retired = {name: tracks_called(name, tracks) for name in retire or ()}
        for name, called in retired.items():
            if not called:
                progress.note(f'--retire: no case, label, model or host is called "{name}".')
    if not found.results:
        raise _no_results(folder, since)
    trends = Trends(series_of(tracks, found.workloads))
    decision = None
    if options.fail_slower:
        gate = Gate(options.fail_slower, require_decided=options.require_decided)
        decision = judge(
            gate, found, tracks, trends, {track for called in retired.values() for track in called}
        )
    write_page(page, found, trends, decision)
    if json:
        print_json(report.as_json(found, trends, decision) | {"page": str(page)})
    else:
        report.show_history(found, tracks, trends, decision, page)
    return 1 if decision and not decision.passed else 0


def _no_results(folder: Path | None, since: str | None) -> InputError:
    place = f"under {folder}" if folder else "in this folder or in results/"
    fix = "Give the folder that holds the results of `ovbench run`"
    if since:
        return InputError(f"there is no result {place} since {since}.", f"{fix}, or an earlier --since.")
    return InputError(f"there is no result {place}.", f"{fix}.")
