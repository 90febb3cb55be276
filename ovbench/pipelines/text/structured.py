"""The share of a row's answers that follow their schema, and why the others do not."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.row_names import naming
from ovbench.analysis.rows import SpeedRow
from ovbench.pipelines.text.grammar import may_be_misread
from ovbench.pipelines.text.json_schema import CUT, REPEATED, fault_of
from ovbench.schema.finding import Code, Finding

INVALID_JSON = Code(
    "invalid-json",
    "warning",
    "empty",
    "An answer does not follow its [JSON Schema](structured-output.md). It was cut off, or the runtime or "
    "server does not enforce all of the schema.",
    "Raise `--max-new-tokens`, or simplify the schema and bound its texts and lists.",
    bends_timings=False,
)


def valid_share(row: SpeedRow) -> float | None:
    faults = _faults(row)
    return faults.count(None) / len(faults) if faults else None


def invalid_json(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    faults = {row["id"]: fault for row in rows if (fault := next(filter(None, _faults(row)), None))}
    cut = [row for row in rows if faults.get(row["id"]) == CUT]
    if cut:
        message = f"The answer to {naming(cut)} was cut off before its JSON was complete."
        yield INVALID_JSON.about(cut, message)
    by_remedy: dict[str, list[SpeedRow]] = {}
    for row in rows:
        fault = faults.get(row["id"])
        if fault and fault != CUT:
            by_remedy.setdefault(_remedy(row, fault), []).append(row)
    for remedy, wrong in by_remedy.items():
        message = f"An answer does not follow its schema: {naming(wrong, lambda row: faults[row['id']])}."
        yield INVALID_JSON.about(wrong, message, remedy)


def _remedy(row: SpeedRow, fault: str) -> str:
    if fault == REPEATED:
        return "A schema allows white space without end, so ask for JSON in the prompt too."
    remedy = (
        "Not every keyword is enforced while generating, and a server may ignore the schema. "
        "Say it with type, properties, required, items and enum."
    )
    runs_on_genai = row.runs_in_worker or row["server"] == "model-server"
    if runs_on_genai and may_be_misread(row.workload.prompt.json_schema or "{}"):
        return (
            'If a key or a value came out altered, the schema is not at fault: GenAI misreads "ß", "é" and '
            "their like before a digit or a letter from a to f. ovbench prevents that only for a local "
            f"model on GenAI up to 2026.4. Otherwise: {remedy}"
        )
    return remedy


def _faults(row: SpeedRow) -> list[str | None]:
    if not (schema := row.workload.prompt.json_schema) or row.case.model.has_random_weights:
        return []
    return [fault_of(schema, output) for sample in row.samples for output in sample.generation.outputs]
