"""Do the work of `compare`: read stored results or measure models side by side, and then compare them.

A side is one argument of the command: a model, a result folder or another tool's report, perhaps with
LABEL= before it.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ovbench.analysis.matching import matches_between, matches_within
from ovbench.features.compare.analysis import Compared, compare
from ovbench.features.compare.decided import verdicts_stand
from ovbench.features.compare.gate import Criteria
from ovbench.features.compare.measure import measure_in_pairs
from ovbench.features.compare.report import comparison_markdown
from ovbench.models.source import display_name
from ovbench.registry import GENAI_RUNTIME
from ovbench.report.results import Results, analysis_of, read_results
from ovbench.runner.run import RunRequest
from ovbench.schema.errors import InputError
from ovbench.schema.options import option_name
from ovbench.schema.plan import parse_plan, split_label
from ovbench.schema.progress import Progress
from ovbench.store.listing import LATEST, named_folder
from ovbench.store.reader import RUN_FILE
from ovbench.store.report_files import COMPARISON, ReportFiles
from ovbench.store.writer import disk_errors

_MODEL_FILE_SUFFIXES = (".gguf", ".xml", ".bin", ".safetensors")
_USAGE = "Give two models, two results, or the folder of one sweep."


class _Side(NamedTuple):
    label: str | None
    place: str
    """The model or the stored result, without its label."""


def compare_sides(
    sides: Sequence[str],
    values: Mapping[str, object],
    criteria: Criteria,
    out: Path | None = None,
    command: Sequence[str] | None = None,
    progress: Progress | None = None,
    runtime: str = GENAI_RUNTIME,
) -> tuple[Compared, Path | None]:
    """Compare two sides, or the cases within one. `values` are the fields of a Plan that the user gave.

    Return the outcome and its result folder. The folder is None where two stored results were compared.
    """
    if not 1 <= len(sides) <= 2:
        raise InputError(f"compare takes one or two things, not {len(sides)}.", _USAGE)
    parsed_sides = [_parse_side(side) for side in sides]
    are_stored = [_is_stored(side.place) for side in parsed_sides]
    if all(are_stored):
        _refuse_measuring_options(values, out)
        encoding = str(values.get("encoding", "")) or None
        return _compare_stored(parsed_sides, criteria, encoding)
    if any(are_stored):
        stored_side = sides[are_stored.index(True)]
        other_side = sides[are_stored.index(False)]
        raise InputError(
            f"{stored_side} is a stored result, but {other_side} is not.", f"Check its path. {_USAGE}"
        )
    if criteria.baseline:
        raise InputError("--baseline chooses a case of a stored sweep.", "Put the baseline first instead.")

    labels = _distinct_labels(parsed_sides)
    models = [f"{label}={side.place}" for label, side in zip(labels, parsed_sides, strict=True)]
    plan = parse_plan({**values, "models": models})
    request = RunRequest(plan, out, command=command, progress=progress or Progress(), runtime=runtime)
    # With two models and a list in an option, each case of B is compared with A's case of the same settings.
    baseline = labels[0] if len(labels) > 1 else None
    return _measure_and_compare(request, criteria.model_copy(update={"baseline": baseline}))


def _parse_side(side: str) -> _Side:
    """Split off the label, and replace the word for the latest result by that result's folder."""
    label, place = split_label(side)
    if place == LATEST:
        place = str(named_folder(Path(place)))
    return _Side(label, place)


def _is_stored(place: str) -> bool:
    """Tell whether a place is a result folder or another tool's report, and so no model.

    Any file is taken for a report, unless it has the suffix of a model's file.
    """
    is_report = os.path.isfile(place) and Path(place).suffix.lower() not in _MODEL_FILE_SUFFIXES  # noqa: PTH113
    return is_report or os.path.isfile(Path(place, RUN_FILE))  # noqa: PTH113


def _refuse_measuring_options(values: Mapping[str, object], out: Path | None) -> None:
    """Refuse --out and every field of a Plan but the encoding, which also applies to reading a report."""
    keys = [key for key in values if key != "encoding"]
    if out:
        keys.append("out")
    if keys:
        raise InputError(
            f"{option_name(keys[0])} is for measuring, and these results are stored already.", "Leave it out."
        )


def _distinct_labels(sides: Sequence[_Side]) -> list[str]:
    """Return each model's label or else its name, or A and B if the two would be the same."""
    labels = [side.label or display_name(side.place) for side in sides]
    if len(set(labels)) < len(labels):
        return ["A", "B"]
    return labels


def _measure_and_compare(request: RunRequest, criteria: Criteria) -> tuple[Compared, Path]:
    """Measure until it is decided, and write the usual report and the comparison into the result folder."""
    results = measure_in_pairs(request, is_decided=lambda stored: verdicts_stand(stored, criteria))
    results.write_report()
    compared = _compare_within(results, criteria)
    with disk_errors(results.folder):
        report_files = ReportFiles(results.folder)
        report_files.write(COMPARISON, comparison_markdown(compared))
    if report_files.held:
        request.progress.note(f"{COMPARISON} is open in another program, and keeps its earlier figures.")
    return compared, results.folder


def _compare_stored(
    sides: Sequence[_Side], criteria: Criteria, encoding: str | None
) -> tuple[Compared, Path | None]:
    """Compare the cases within one stored result, or those of a second result with those of the first."""
    results = [read_results(side.place, encoding=encoding) for side in sides]
    for result, side in zip(results, sides, strict=True):
        _check_has_speeds(result, side.place)
    if len(results) == 1:
        return _compare_within(results[0], criteria), results[0].folder
    if criteria.baseline:
        raise InputError(
            "--baseline chooses a case within one result.", "Of two results, the first is the baseline."
        )
    a, b = [analysis_of(result) for result in results]
    a_name, b_name = [side.label or side.place for side in sides]
    matches = matches_between(a, b, (a_name, b_name))
    return compare([a, b], matches, criteria), None


def _check_has_speeds(results: Results, place: str) -> None:
    analysed = analysis_of(results)
    if not analysed.rows and analysed.other_rows:
        contents = "scores" if analysed.of_kind("quality") else "a load test"
        raise InputError(
            f"{place} holds {contents}, but no speeds to compare.",
            "Give the result of `ovbench run`, or see these side by side with `ovbench report`.",
        )


def _compare_within(results: Results, criteria: Criteria) -> Compared:
    """Compare every other case of one result with its baseline."""
    analysed = analysis_of(results)
    matches = matches_within(analysed, criteria.baseline)
    return compare([analysed], matches, criteria)
