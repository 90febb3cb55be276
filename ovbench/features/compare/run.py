"""Compare stored results, or measure models side by side first."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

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

_MODEL_FILES = (".gguf", ".xml", ".bin", ".safetensors")
_USAGE = "Give two models, two results, or the folder of one sweep."


def compare_sides(
    sides: Sequence[str],
    values: Mapping[str, object],
    criteria: Criteria,
    out: Path | None = None,
    command: Sequence[str] | None = None,
    progress: Progress | None = None,
    runtime: str = GENAI_RUNTIME,
) -> tuple[Compared, Path | None]:
    """The comparison, and its result folder if it has just one. `values` are fields of a Plan."""
    if not 1 <= len(sides) <= 2:
        raise InputError(f"compare takes one or two things, not {len(sides)}.", _USAGE)
    parts = [
        (label, str(named_folder(Path(place))) if place == LATEST else place)
        for label, place in map(split_label, sides)
    ]
    stored = [_is_stored(place) for _, place in parts]
    if all(stored):
        values = dict(values)
        encoding = str(values.pop("encoding", "")) or None
        if values or out:
            option = option_name(next(iter(values), "out"))
            raise InputError(
                f"{option} is for measuring, and these results are stored already.", "Leave it out."
            )
        return _compare_stored(parts, criteria, encoding)
    if any(stored):
        raise InputError(
            f"{sides[stored.index(True)]} is a stored result, but {sides[stored.index(False)]} is not.",
            _USAGE,
        )
    if criteria.baseline:
        raise InputError("--baseline chooses a case of a stored sweep.", "Put the baseline first instead.")
    labels = [label or display_name(model) for label, model in parts]
    labels = labels if len(set(labels)) == len(labels) else ["A", "B"]
    plan = parse_plan(
        {**values, "models": [f"{label}={model}" for label, (_, model) in zip(labels, parts, strict=True)]}
    )
    request = RunRequest(plan, out, command=command, progress=progress or Progress(), runtime=runtime)
    # With two models and a list, each of B's cases meets the like case of A.
    criteria = criteria.model_copy(update={"baseline": labels[0] if len(labels) > 1 else None})
    results = measure_in_pairs(request, lambda stored: verdicts_stand(stored, criteria))
    results.write_report()
    compared = _compare_within(results, criteria)
    with disk_errors(results.folder):
        (files := ReportFiles(results.folder)).write(COMPARISON, comparison_markdown(compared))
    if files.held:
        request.progress.note(f"{COMPARISON} is open in another program, and keeps its earlier figures.")
    return compared, results.folder


def _is_stored(place: str) -> bool:
    """A result folder, or another tool's report."""
    is_report = os.path.isfile(place) and Path(place).suffix.lower() not in _MODEL_FILES  # noqa: PTH113
    return is_report or os.path.isfile(Path(place, RUN_FILE))  # noqa: PTH113


def _compare_stored(
    parts: Sequence[tuple[str | None, str]], criteria: Criteria, encoding: str | None
) -> tuple[Compared, Path | None]:
    results = [read_results(place, encoding=encoding) for _, place in parts]
    for result, (_, place) in zip(results, parts, strict=True):
        analysed = analysis_of(result)
        if not analysed.rows and analysed.other_rows:
            held = "scores" if analysed.of_kind("quality") else "a load test"
            raise InputError(
                f"{place} holds {held}, but no speeds to compare.",
                "Give the result of `ovbench run`, or see these side by side with `ovbench report`.",
            )
    if len(results) == 1:
        return _compare_within(results[0], criteria), results[0].folder
    if criteria.baseline:
        raise InputError(
            "--baseline chooses a case within one result.", "Of two results, the first is the baseline."
        )
    a, b = map(analysis_of, results)
    a_name, b_name = (label or place for label, place in parts)
    return compare([a, b], matches_between(a, b, (a_name, b_name)), criteria), None


def _compare_within(results: Results, criteria: Criteria) -> Compared:
    run = analysis_of(results)
    return compare([run], matches_within(run, criteria.baseline), criteria)
