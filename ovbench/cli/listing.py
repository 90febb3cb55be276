"""The command `ovbench list`, which finds result folders and shows what each holds.

A record is a folder's run.json. A case is a model with its device and settings, under the model's label.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

if TYPE_CHECKING:
    from ovbench.schema.record import RunRecord

_MOST_NAMED = 4


def list_results(
    *folders: Annotated[Path, Parameter(name="DIR")],
    match: Annotated[list[str] | None, Parameter(metavar="TEXT")] = None,
    json: bool = False,
) -> int:
    """Show the stored results, the newest last.

    Parameters
    ----------
    folders
        Where to look (default: this folder and results/).
    match
        Show only the results that have this text in their folder, date, status, models or cases. Repeatable.
    json
        Print one JSON object, and nothing else, on stdout.
    """
    from ovbench.cli.console import print_json, print_table, print_text
    from ovbench.schema.errors import InputError
    from ovbench.store.listing import USUAL_PLACES, find_results

    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder} is no folder.", "Give the folder that holds your results.")
    all_records, errors = find_results(folders or USUAL_PLACES)
    for error in errors:
        print_text(f"note: {error.cause}", stderr=True)
    wanted = match or []
    records = {folder: record for folder, record in all_records.items() if _matches(folder, record, wanted)}

    if json:
        results = []
        for folder, record in records.items():
            facts = record.model_dump(include={"started_at", "status"})
            results.append({"folder": str(folder), "cases": _case_names(record), **facts})
        print_json({"results": results})
    elif records:
        lines = []
        for folder, record in records.items():
            lines.append([str(folder), _start_time(record), record.status, _contents(record)])
        print_table(["folder", "started (UTC)", "status", "holds"], lines, whole=["folder"])
    elif all_records:
        print_text(f"No result matches {' and '.join(wanted)}.")
    else:
        searched = " or ".join(map(str, folders)) or "this folder or results/"
        print_text(f"There are no results in {searched}.")
    return 0


def _case_names(record: "RunRecord") -> list[str]:
    from ovbench.analysis.names import case_names

    return list(case_names(record.cases).values())


def _start_time(record: "RunRecord") -> str:
    to_the_minute = record.started_at[: len("YYYY-MM-DDTHH:MM")]
    return to_the_minute.replace("T", " ")


def _matches(folder: Path, record: "RunRecord", wanted: list[str]) -> bool:
    """Tell whether every wanted text occurs in the result's facts, in upper or lower case."""
    if not wanted:
        return True
    facts = [str(folder), _start_time(record), record.status, *_case_names(record)]
    for case in record.cases.values():
        facts += [case.model.source, case.model.weights or "", case.device]
    text = "\n".join(facts).casefold()
    return all(word.casefold() in text for word in wanted)


def _contents(record: "RunRecord") -> str:
    """Describe a result by its labels, the weight formats that those do not name, and its number of cases."""
    from ovbench.schema.text import counted, listed

    cases = record.cases.values()
    labels = listed(dict.fromkeys(case.label for case in cases), _MOST_NAMED)
    formats = dict.fromkeys(case.model.weights or "" for case in cases)
    # `labels` is one text, so this looks for a substring, and also drops an unknown format ("").
    unnamed = [weights for weights in formats if weights not in labels]
    text = f"a profile of {labels}" if record.is_profile else labels
    if unnamed:
        text += f" in {listed(unnamed, _MOST_NAMED)}"
    if len(cases) > 1:
        text += f" ({counted(len(cases), 'case')})"
    return text
