"""The command `ovbench history`. Its heavy imports are inside the functions, to keep --help quick.

A track is one case on one machine over time, and a series is one figure of a track. The gate is the pass or
fail of --fail-slower.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ovbench.schema.errors import InputError

if TYPE_CHECKING:
    from ovbench.features.history.series import Track
    from ovbench.schema.progress import Progress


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
    from ovbench.features.history.gate import judge
    from ovbench.features.history.page import PAGE, check_overwrites_nothing, write_page
    from ovbench.features.history.results import History, parse_since
    from ovbench.features.history.series import series_of, tracks_of
    from ovbench.schema.plan import parse_settings
    from ovbench.store.listing import USUAL_PLACES, result_folders

    options = parse_settings(GateOptions, {"fail_slower": fail_slower, "require_decided": require_decided})
    if retire and not options.fail_slower:
        raise InputError("--retire is a setting of the gate.", "Add --fail-slower 5%.")
    base_folder = folder or Path()
    page = (out or base_folder) / PAGE
    check_overwrites_nothing(page)
    folders = result_folders([folder], at_any_depth=True) if folder else result_folders(USUAL_PLACES)

    with progress_display() as progress:
        past = History(folders, parse_since(since, base_folder), progress)
        tracks = tracks_of(past)
        for result in past.unreadable:
            progress.note(f"passed over: {result.reason}")
        retired_tracks = _retired_tracks(retire or (), tracks, progress)
    if not past.results:
        raise _no_results_error(folder, since)

    trends = Trends(series_of(tracks, past.workloads))
    decision = None
    if options.fail_slower:
        gate = Gate(options.fail_slower, require_decided=options.require_decided)
        decision = judge(gate, past, tracks, trends, retired_tracks)

    write_page(page, past, trends, decision)
    if json:
        print_json(report.as_json(past, trends, decision) | {"page": str(page)})
    else:
        report.show_history(past, tracks, trends, decision, page)
    return 1 if decision and not decision.passed else 0


def _retired_tracks(names: Sequence[str], tracks: "Sequence[Track]", progress: "Progress") -> "set[Track]":
    """Return the tracks that the values of --retire name, and note each value that names none."""
    from ovbench.features.history.gate import tracks_called

    retired_tracks: set[Track] = set()
    for name in dict.fromkeys(names):
        named_tracks = tracks_called(name, tracks)
        if not named_tracks:
            # It is no error, since the results of a retired case may have been cleared away.
            progress.note(f'--retire: no case, label, model or host is called "{name}".')
        retired_tracks.update(named_tracks)
    return retired_tracks


def _no_results_error(folder: Path | None, since: str | None) -> InputError:
    place = f"under {folder}" if folder else "in this folder or in results/"
    fix = "Give the folder that holds the results of `ovbench run`"
    if since:
        return InputError(f"there is no result {place} since {since}.", f"{fix}, or an earlier --since.")
    return InputError(f"there is no result {place}.", f"{fix}.")
