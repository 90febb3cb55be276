"""The findings of an estimate: what does not fit, what has no speed, and what disturbed the probes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ovbench.analysis.rows import SpeedRow, Values
from ovbench.features.estimate.fit import Fit
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import listed

DOES_NOT_FIT = Code(
    "does-not-fit",
    severity="warning",
    symptom="fails",
    cause="`ovbench run` would refuse a row of an [estimate](estimate.md), for lack of memory or for a limit "
    "of the model or the device. The row has no speed.",
    cure="Ask for a format with fewer bits, or for fewer tokens.",
)
UNKNOWN_CACHE = Code(
    "unknown-cache",
    severity="warning",
    symptom="figures",
    cause="The config does not tell the size of the KV cache, so an [estimate](estimate.md) leaves the cache "
    "out of its memory, and has no `max_context`.",
    cure="Leave room for the cache, or measure the memory with `ovbench run --random-weights`.",
)
NOT_TIMED = Code(
    "not-timed",
    severity="error",
    symptom="fails",
    cause="A row of an [estimate](estimate.md) fits, but has no speed. Its probes could not be exported or "
    "run, or their timings were too disturbed. Its memory holds.",
    cure="Mend what the other findings name, and estimate again on a calm machine.",
)


def memory_findings(rows: Mapping[Fit, Values]) -> Iterator[Finding]:
    for fit, row in rows.items():
        if fit.refusal:
            message = f"{_name(row)}: {fit.refusal.cause}"
            yield DOES_NOT_FIT.about([row], message, fit.refusal.fix or None)
    unknown = [row for row in rows.values() if row["max_context"] is None]
    if unknown:
        message = f"The config of {unknown[0]['label']} does not tell how large its KV cache is."
        yield UNKNOWN_CACHE.about(unknown, message)


def not_timed(row: Values, obstacle: InputError) -> Finding:
    return NOT_TIMED.about([row], f"{_name(row)} has no speed: {obstacle.cause}", obstacle.fix)


def timing_findings(
    rows: Mapping[Fit, Values],
    probe_rows: Mapping[Fit, Sequence[SpeedRow]],
    probe_findings: Sequence[Finding],
) -> Iterator[Finding]:
    """Yield the probes' warnings and errors as those of the estimate's rows, and name what got no speed."""
    row_ids_by_probe_row = {}
    for fit, rows_of_probes in probe_rows.items():
        for probe_row in rows_of_probes:
            row_ids_by_probe_row[probe_row.id] = rows[fit]["id"]
    # Both probes of a case often have the same finding.
    reported_ids_by_code: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for finding in probe_findings:
        row_ids = tuple(dict.fromkeys(row_ids_by_probe_row[row_id] for row_id in finding.rows))
        if finding.severity == "info" or (row_ids and row_ids in reported_ids_by_code[finding.code]):
            continue
        reported_ids_by_code[finding.code].append(row_ids)
        yield finding.model_copy(update={"rows": row_ids})

    lacking = [rows[fit] for fit in probe_rows if _lacks_a_speed(rows[fit])]
    if lacking:
        names = listed(map(_name, lacking))
        message = f"A speed is missing for {names}: a probe gave none, or the deeper one was no slower."
        yield NOT_TIMED.about(lacking, message)


def _lacks_a_speed(row: Values) -> bool:
    has_decode_steps = row["max_new_tokens"] > 1
    return row["ttft_ms"] is None or (has_decode_steps and row["decode_tok_s"] is None)


def _name(row: Values) -> str:
    return f"{row['case']}, {row['workload']}"
