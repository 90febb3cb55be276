"""Rows and findings for a result that was imported from a report of llm_bench or llama-bench.

The payload of such a trial is an `Imported`: finished figures in place of token ids and step times. A row
holds the figures of one case on one workload, and its "source" names the tool that measured them.
"""

import statistics
from collections.abc import Iterator, Sequence

from ovbench.analysis.catalogue import speed_metrics
from ovbench.analysis.metrics import Figures
from ovbench.analysis.part import AnalysisPart
from ovbench.analysis.row_names import rows_in_words
from ovbench.analysis.rows import SpeedRow, Values, group_rows
from ovbench.schema.finding import Code, Finding
from ovbench.schema.trial import Imported, Trial

_NOT_REPORTED_BY_TOOL = {
    "llm_bench": ("the machine", "versions", "load settings", "prompts", "output text", "per-token times"),
    "llama-bench": ("the machine's name", "output text", "per-token times", "load time", "memory"),
}
_METHOD_BY_TOOL = {
    "llm_bench": "By default it applies no chat template and overwrites a token of the prompt, and its "
    "memory figures include PyTorch.",
    "llama-bench": "It feeds random token ids and leaves out sampling, so it is a little quicker than real "
    "generation. A pp test gives TTFT, a tg test decode speed, and a pp+tg test only the whole call.",
}

IMPORTED_RESULT = Code(
    "imported-result",
    severity="info",
    symptom="imported",
    cause="The figures were converted from another tool's report, so neither the model's output nor the "
    "machine's noise was checked.",
    cure="For figures that were checked, measure again with `ovbench run`.",
)
IMPORTED_FIGURE_CORRECTED = Code(
    "imported-figure-corrected",
    severity="info",
    symptom="imported",
    cause="llm_bench's own throughput is wrong here, because it counts a batch twice, or takes a step of "
    "prompt lookup for one token.",
    cure="Quote ovbench's figure, and not the one in the imported file.",
)
IMPORTED_PROMPT_CACHED = Code(
    "imported-prompt-cached",
    severity="warning",
    symptom="imported",
    cause="In the imported run, the prompt seems to have come from the prefix cache, so TTFT is too low.",
    cure="Measure again with `ovbench llm-bench` and the same flags.",
)


def imported_findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Yield what a reader has to know about the rows that another tool measured."""
    imported_rows = [row for row in rows if _imported_payloads(row)]
    for tool_rows in group_rows(imported_rows, "source"):
        yield _source_finding(tool_rows)
    yield from _corrected_throughput_findings(imported_rows)
    yield from _cached_prompt_findings(imported_rows)


def _imported_payloads(row: SpeedRow) -> list[Imported]:
    """Return the payloads of the row's trials. The list is empty for a row that ovbench measured itself."""
    payloads = [reading.trial.payload for reading in row.readings]
    return [payload for payload in payloads if isinstance(payload, Imported)]


def _source_finding(rows: Sequence[SpeedRow]) -> Finding:
    """Say which tool these rows come from, how it measures, and what its report leaves out."""
    tool = rows[0]["source"]
    not_reported = _NOT_REPORTED_BY_TOOL[tool]
    *others, last = not_reported
    message = (
        f"These figures come from a report of {tool}, converted to our definitions. It does not hold "
        f"{', '.join(others)} or {last}, so neither the output nor the machine's noise was checked. "
        f"{_METHOD_BY_TOOL[tool]}"
    )
    return IMPORTED_RESULT.about(rows, message, source=tool, lacks=list(not_reported))


def _claimed_throughput(row: SpeedRow) -> float | None:
    """Return the median tokens/s that llm_bench wrongly stated for a row.

    Return None if ovbench did not have to correct that figure, or has no throughput to set against it.
    """
    rates = [payload.claimed_tok_s for payload in _imported_payloads(row) if payload.claimed_tok_s]
    if not rates or not row["total_tok_s"]:
        return None
    return statistics.median(rates)


def _corrected_throughput_findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    corrected_rows = [row for row in rows if _claimed_throughput(row)]
    if not corrected_rows:
        return

    def describe(row: SpeedRow) -> str:
        return f"it says {_claimed_throughput(row):,.0f} tokens/s for {row['total_tok_s']:,.0f}"

    yield IMPORTED_FIGURE_CORRECTED.about(
        corrected_rows,
        "llm_bench's second-token latency and throughput are wrong where it counts a batch twice, or "
        f"takes a step of prompt lookup for one token: {rows_in_words(corrected_rows, describe)}. "
        "The figures here agree with its own generation time.",
        claimed_tok_s=[_claimed_throughput(row) for row in corrected_rows],
    )


def _cached_prompt_findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    cached_rows = []
    for row in rows:
        # The later turns of a chat are meant to come from the cache.
        if row["turn"] == 1 and any(payload.maybe_cached for payload in _imported_payloads(row)):
            cached_rows.append(row)
    if cached_rows:
        yield IMPORTED_PROMPT_CACHED.about(
            cached_rows,
            f"The prompt of {rows_in_words(cached_rows)} may have come from the prefix cache, as with "
            "llm_bench's --disable_prompt_permutation: the output never changed, and the first token took "
            "less than half as long as in the warm-up. Then TTFT and prefill speed are far too good. "
            "Decode speed holds.",
        )


def _trial_figures(trial: Trial) -> Figures:
    if isinstance(trial.payload, Imported):
        return dict(trial.payload.figures)
    return {}


def _row_values(row: SpeedRow) -> Values:
    """Return the values that an imported row takes from its file, and the reason for each null figure."""
    payloads = _imported_payloads(row)
    if not payloads:
        return {}
    reason = f"{row['source']} does not report it"
    null_reasons = {key: reason for key in speed_metrics() if row[key] is None}
    return {"null_reasons": null_reasons, **payloads[0].row_values}


PART = AnalysisPart(figures=_trial_figures, row_values=_row_values, findings=imported_findings)
