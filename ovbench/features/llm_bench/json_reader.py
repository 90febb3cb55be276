"""Read the JSON report that llm_bench writes with -rj.

Each of its "results" becomes one line (`formats.Iteration`), and a `Run` is the lines of one process.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovbench.features.llm_bench.checks import AS_WRITTEN, check_count, check_times, validated_generation
from ovbench.features.llm_bench.formats import IMPORTED_FIELDS, LOAD_FIELDS, MISSING_NUMBER, Run
from ovbench.features.llm_bench.joined_reports import split_into_runs
from ovbench.schema.errors import InputError

_MISSING_VALUES = (None, "", MISSING_NUMBER)


def json_runs(report: Mapping[str, Any], path: Path) -> list[Run]:
    """Return the lines of one parsed report, in a list for each process of llm_bench.

    There is one process, unless the user added the results of other processes to the report.
    """
    match report:
        case {"metadata": dict(metadata), "perfdata": {"results": list(results), **perfdata}}:
            load_figures = {field: perfdata.get(field) for field in LOAD_FIELDS}
        case _:
            raise InputError(f"{path} lacks the metadata or the results of an llm_bench report.", AS_WRITTEN)
    check_count(len(results), path)
    lines = []
    for number, result in enumerate(results, start=1):
        place = f"{path}, result {number}"
        if not isinstance(result, dict):
            raise InputError(f"{place} is no object.", AS_WRITTEN)
        values = metadata | result
        # The load figures belong to the first result. A duplicate of that result gets them too, so that the
        # two stay equal and the duplicate is dropped later.
        if result == results[0]:
            values |= load_figures
        stated = {key: values[key] for key in IMPORTED_FIELDS if values.get(key) not in _MISSING_VALUES}
        line = validated_generation(stated, place)
        check_times(line, place, AS_WRITTEN)
        lines.append(line)
    return split_into_runs(lines, path)
