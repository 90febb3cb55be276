"""What a reader has to know about figures that another tool measured."""

import statistics
from collections.abc import Iterator, Sequence

from ovbench.analysis.catalogue import speed_metrics
from ovbench.analysis.part import AnalysisPart
from ovbench.analysis.row_names import naming
from ovbench.analysis.rows import SpeedRow, Values, group_rows
from ovbench.schema.finding import Code, Finding
from ovbench.schema.trial import Imported

_LACKS = {
    "llm_bench": ("the machine", "versions", "load settings", "prompts", "output text", "per-token times"),
    "llama-bench": ("the machine's name", "output text", "per-token times", "load time", "memory"),
}
_METHODS = {
    "llm_bench": "By default it applies no chat template and overwrites a token of the prompt, and its "
    "memory figures include PyTorch.",
    "llama-bench": "It feeds random token ids and leaves out sampling, so it is a little quicker than real "
    "generation. A pp test gives TTFT, a tg test decode speed, and a pp+tg test only the whole call.",
}

IMPORTED_RESULT = Code(
    "imported-result",
    "info",
    "imported",
    "The figures were converted from another tool's report, so neither the model's output nor the "
    "machine's noise was checked.",
    "For figures that were checked, measure again with `ovbench run`.",
)
IMPORTED_FIGURE_CORRECTED = Code(
    "imported-figure-corrected",
    "info",
    "imported",
    "llm_bench's own throughput is wrong here, because it counts a batch twice, or takes a step of "
    "prompt lookup for one token.",
    "Quote ovbench's figure, and not the one in the imported file.",
)
IMPORTED_PROMPT_CACHED = Code(
    "imported-prompt-cached",
    "warning",
    "imported",
    "In the imported run, the prompt seems to have come from the prefix cache, so TTFT is too low.",
    "Measure again with `ovbench llm-bench` and the same flags.",
)


def imported_findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    foreign = [row for row in rows if _payloads(row)]
    for own in group_rows(foreign, "source"):
        yield _source(own)
    yield from _false_throughput(foreign)
    yield from _maybe_cached(foreign)


def _payloads(row: SpeedRow) -> list[Imported]:
    return [each.trial.payload for each in row.readings if isinstance(each.trial.payload, Imported)]


def _source(rows: Sequence[SpeedRow]) -> Finding:
    source = rows[0]["source"]
    *most, last = lacks = _LACKS[source]
    return IMPORTED_RESULT.about(
        rows,
        f"These figures come from a report of {source}, converted to our definitions. It does not hold "
        f"{', '.join(most)} or {last}, so neither the output nor the machine's noise was checked. "
        + _METHODS[source],
        source=source,
        lacks=list(lacks),
    )


def _false_throughput(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    def claimed(row: SpeedRow) -> float | None:
        rates = [each.claimed_tok_s for each in _payloads(row) if each.claimed_tok_s]
        return statistics.median(rates) if rates and row["total_tok_s"] else None

    if wrong := [row for row in rows if claimed(row)]:
        yield IMPORTED_FIGURE_CORRECTED.about(
            wrong,
            "llm_bench's second-token latency and throughput are wrong where it counts a batch twice, or "
            "takes a step of prompt lookup for one token: "
            + naming(wrong, lambda row: f"it says {claimed(row):,.0f} tokens/s for {row['total_tok_s']:,.0f}")
            + ". The figures here agree with its own generation time.",
            claimed_tok_s=[claimed(row) for row in wrong],
        )


def _maybe_cached(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    if cached := [
        row for row in rows if row["turn"] == 1 and any(one.maybe_cached for one in _payloads(row))
    ]:
        yield IMPORTED_PROMPT_CACHED.about(
            cached,
            f"The prompt of {naming(cached)} may have come from the prefix cache, as with llm_bench's "
            "--disable_prompt_permutation: the output never changed, and the first token took less than half "
            "as long as in the warm-up. Then TTFT and prefill speed are far too good. Decode speed holds.",
        )


def _row_values(row: SpeedRow) -> Values:
    if not (payloads := _payloads(row)):
        return {}
    reasons = {key: f"{row['source']} does not report it" for key in speed_metrics() if row[key] is None}
    return {"null_reasons": reasons, **payloads[0].row_values}


PART = AnalysisPart(
    figures=lambda trial: dict(trial.payload.figures) if isinstance(trial.payload, Imported) else {},
    row_values=_row_values,
    findings=imported_findings,
)
