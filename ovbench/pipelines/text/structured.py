"""Judge structured output: the share of answers that follow their JSON Schema, and why others do not.

A row sums up the trials of one workload on one case, and its `samples` are those that ovbench generated
itself. `runs_in_worker` is false for a server. "model-server" is OpenVINO Model Server, which runs on GenAI.
"""

from collections.abc import Iterator, Sequence

from ovbench.analysis.row_names import rows_in_words
from ovbench.analysis.rows import SpeedRow
from ovbench.pipelines.text.grammar import may_be_misread
from ovbench.pipelines.text.json_schema import CUT, REPEATED, fault_of
from ovbench.schema.finding import Code, Finding

INVALID_JSON = Code(
    "invalid-json",
    severity="warning",
    symptom="empty",
    cause="An answer does not follow its [JSON Schema](structured-output.md). It was cut off, or the "
    "runtime or server does not enforce all of the schema.",
    cure="Raise `--max-new-tokens`, or simplify the schema and bound its texts and lists.",
    bends_timings=False,
)


def valid_share(row: SpeedRow) -> float | None:
    """Return the share of the row's answers that follow their schema, or None if none are judged."""
    faults = _faults(row)
    return faults.count(None) / len(faults) if faults else None


def invalid_json(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Yield a finding for the rows with a cut-off answer, and one for each remedy of the other faults."""
    first_fault_by_id: dict[str, str] = {}
    cut_rows = []
    rows_by_remedy: dict[str, list[SpeedRow]] = {}
    for row in rows:
        faults = [fault for fault in _faults(row) if fault]
        if not faults:
            continue
        first_fault_by_id[row["id"]] = faults[0]
        if faults[0] == CUT:
            cut_rows.append(row)
        else:
            rows_by_remedy.setdefault(_remedy(row, faults[0]), []).append(row)
    if cut_rows:
        message = f"The answer to {rows_in_words(cut_rows)} was cut off before its JSON was complete."
        yield INVALID_JSON.about(cut_rows, message)
    for remedy, invalid_rows in rows_by_remedy.items():
        names = rows_in_words(invalid_rows, lambda row: first_fault_by_id[row["id"]])
        yield INVALID_JSON.about(invalid_rows, f"An answer does not follow its schema: {names}.", remedy)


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
    """List what is wrong with each of the row's answers, with None for a valid one.

    The list is empty without a schema, and for random weights, whose text is not judged.
    """
    schema = row.workload.prompt.json_schema
    if not schema or row.case.model.has_random_weights:
        return []
    faults = []
    for sample in row.samples:
        faults += [fault_of(schema, output) for output in sample.generation.outputs]
    return faults
