"""Findings about quality: damage by quantization, and scores that are missing or mean little.

`rows` are quality rows, each with the scores of one case. `figures` are such scores by metric key. A
`Code` is a kind of finding, and its `about` makes a finding about some rows. `record.exams` are the
evaluations: the texts and tasks that every case is scored on.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ovbench.analysis.findings import ATTENTION_FALLBACK, CASE_FAILED
from ovbench.analysis.rows import Row
from ovbench.models.recipe import RECOMMENDED_COMPRESSION
from ovbench.schema.finding import Code, Finding
from ovbench.schema.quality import Evaluation, Score, Unavailable
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted, excerpt, listed
from ovbench.schema.trial import Failure

# Measured on SmolLM2-135M with the built-in text: int8 stays far below both, and int4 is far above.
NOTICEABLE_CHANGE = 0.05
NOTICEABLE_KL = 0.05
LOSS_KEYS = ("perplexity_change", "kl_mean", "top1_agreement")
"""The figures that a finding about a loss of quality gives as evidence."""
_LEAST_TOKENS = 200
_LEAST_ITEMS = 100
_SCORE_NAMES = {"text": "perplexity", "divergence": "KL divergence", "greedy": "greedy comparison"}

FITTING_HINT = (
    f"At the same size, --compression {RECOMMENDED_COMPRESSION} or gptq wins back part of the loss."
)
QUANTIZATION_DAMAGE = Code(
    "quantization-damage",
    severity="warning",
    symptom="worse",
    cause="The model predicts text worse than its reference: its perplexity is higher by more than 5% and "
    "two standard errors, or its mean KL divergence is above 0.05. Without a reference, `doctor` reports "
    "this where the weights have fewer than 8 bits and the perplexity is poor.",
    cure="Use `--weights int8`, or keep more layers in 8 bits with a lower `--ratio`. `--compression "
    "awq+scale` or `gptq` [wins back some](models.md#better-int4) at the same size.",
    bends_timings=False,
    check="quantization",
)
NOT_SCORED = Code(
    "not-scored",
    severity="warning",
    symptom="quality",
    cause="This device, server or tokenizer cannot give one of the scores, so that score is null.",
    cure="Read the reason in the message. The other scores are still valid.",
    bends_timings=False,
)
UNLIKE_TOKENIZERS = Code(
    "unlike-tokenizers",
    severity="warning",
    symptom="quality",
    cause="The models split the text into different tokens, so their perplexities cannot be compared.",
    cure="Compare their bits per byte instead, on the whole text.",
    bends_timings=False,
)
REFERENCE_WORSE = Code(
    "reference-worse",
    severity="warning",
    symptom="quality",
    cause="The model predicts text better than its reference, by more than 5% of perplexity and two standard "
    "errors. Its distance from that reference therefore does not measure a loss.",
    cure="Give `--reference` the original that the model was made from, with more bits than the model has.",
    bends_timings=False,
)
FEW_ITEMS = Code(
    "few-items",
    severity="warning",
    symptom="quality",
    cause="Accuracy was measured on fewer than 100 items, so chance alone can move it by many points.",
    cure="Score some hundreds of items.",
    bends_timings=False,
)
SHORT_TEXT = Code(
    "short-text",
    severity="info",
    symptom="quality",
    cause="Fewer than 200 tokens were scored, so the scores and their errors are rough.",
    cure="Give `--text` a thousand words or more.",
)


class _MissingScore(NamedTuple):
    row: Row
    evaluation: Evaluation


def quality_findings(record: RunRecord, rows: Sequence[Row]) -> list[Finding]:
    """Apply every rule of this file to the quality rows of a run."""
    return [
        *_missing_score_findings(record, rows),
        *_stored_model_findings(record, rows),
        *_attention_fallback_findings(rows),
        *_damage_findings(rows),
        *_unlike_tokenizer_findings(rows),
        *_short_text_findings(rows),
        *_few_item_findings(rows),
    ]


def has_lost_quality(figures: Mapping[str, Any]) -> bool:
    """Tell whether a model has clearly more perplexity than its reference, or diverges noticeably from it."""
    if _significant_change(figures) > 0:
        return True
    return (figures["kl_mean"] or 0) > NOTICEABLE_KL


def beats_reference(figures: Mapping[str, Any]) -> bool:
    """Tell whether a model has clearly less perplexity than its reference.

    Then it is the reference that is damaged or quantized, and how far the two diverge proves nothing.
    """
    return _significant_change(figures) < 0


def loss_in_words(figures: Mapping[str, Any]) -> str:
    """Word how far a model is from its reference, in clauses that are joined by commas."""
    clauses = []
    change = figures["perplexity_change"]
    if change is not None:
        side = "above" if change > 0 else "below"
        clauses.append(f"perplexity is {abs(change):.1%} {side} the reference's")
    if figures["kl_mean"] is not None:
        clauses.append(f"mean KL divergence is {figures['kl_mean']:.4f}")
        clauses.append(f"{figures['top1_agreement']:.1%} of the top tokens agree")
    return ", ".join(clauses)


def _significant_change(figures: Mapping[str, Any]) -> float:
    """Return the change in perplexity from the reference, or 0 if it is unknown, small or may be chance."""
    change = figures["perplexity_change"]
    stderr = figures["perplexity_change_stderr"]
    if change is None or stderr is None:
        return 0.0
    if abs(change) > max(NOTICEABLE_CHANGE, 2 * stderr):
        return float(change)
    return 0.0


def _missing_score_findings(record: RunRecord, rows: Sequence[Row]) -> Iterator[Finding]:
    """Report the evaluations that failed or could not be done, with one finding for each reason."""
    missing_by_cause: dict[tuple[bool, str], list[_MissingScore]] = defaultdict(list)
    for row in rows:
        for trial in row.trials:
            match trial.payload:
                case Failure(message=reason) | Score(result=Unavailable(reason=reason)):
                    failed = isinstance(trial.payload, Failure)
                    evaluation = record.exams[trial.workload_id]
                    missing_by_cause[failed, reason].append(_MissingScore(row, evaluation))

    for (failed, reason), missing in missing_by_cause.items():
        cases_by_row_id = {score.row["id"]: score.row["case"] for score in missing}
        score_names = dict.fromkeys(_score_name(score.evaluation) for score in missing)
        message = f"There is no {' or '.join(score_names)} for {listed(cases_by_row_id.values())}: {reason}"
        if failed:
            yield CASE_FAILED.about(cases_by_row_id, message, "", stage="score")
        else:
            yield NOT_SCORED.about(cases_by_row_id, message)


def _score_name(evaluation: Evaluation) -> str:
    return _SCORE_NAMES.get(evaluation.kind, f"score on {evaluation.name}")


def _stored_model_findings(record: RunRecord, rows: Sequence[Row]) -> Iterator[Finding]:
    """Attach what was found about the models before the run to their quality rows, if nothing was timed."""
    # A run with workloads was timed, and its speed rows already have these findings.
    if record.workloads:
        return
    for stored in record.model_findings:
        cases_by_row_id = {row["id"]: row["case"] for row in rows if row.case_id in stored.case_ids}
        if cases_by_row_id:
            message = f"{listed(cases_by_row_id.values())}: {stored.finding.message}"
            yield stored.finding.model_copy(update={"message": message, "rows": tuple(cases_by_row_id)})


def _attention_fallback_findings(rows: Sequence[Row]) -> Iterator[Finding]:
    for row in rows:
        if reason := _fallback_reason(row):
            yield ATTENTION_FALLBACK.about(
                [row],
                f"PagedAttention did not load, so {row['case']} was scored with SDPA: {excerpt(reason, 300)}",
                reason=reason,
            )


def _fallback_reason(row: Row) -> str | None:
    for trial in row.trials:
        if isinstance(trial.payload, Score) and trial.payload.fallback_reason:
            return trial.payload.fallback_reason
    return None


def _damage_findings(rows: Sequence[Row]) -> Iterator[Finding]:
    """Report each case that is clearly worse than its reference, or clearly better."""
    for row in rows:
        evidence = {key: row[key] for key in LOSS_KEYS}
        if beats_reference(row.values):
            yield REFERENCE_WORSE.about(
                [row],
                f"{row['case']} is the better model: {loss_in_words(row.values)}. Its distance from the "
                "reference is no measure of loss.",
                **evidence,
            )
        elif has_lost_quality(row.values):
            remedy = "If the reference is this model's source, give the weights or the KV cache more bits."
            if row["compression"] in ("plain", "awq"):
                remedy += f" {FITTING_HINT}"
            yield QUANTIZATION_DAMAGE.about(
                [row],
                f"{row['case']}: {loss_in_words(row.values)}. Its text may read well and still be worse.",
                remedy,
                **evidence,
            )


def _unlike_tokenizer_findings(rows: Sequence[Row]) -> Iterator[Finding]:
    scored_rows = [row for row in rows if row["tokenizer_id"]]
    tokenizers = {row["tokenizer_id"] for row in scored_rows}
    if len(tokenizers) > 1:
        tokens_by_case = {row["case"]: row["scored_tokens"] for row in scored_rows}
        yield UNLIKE_TOKENIZERS.about(
            scored_rows,
            "These models have different tokens, so their perplexities cannot be compared.",
            **tokens_by_case,
        )


def _short_text_findings(rows: Sequence[Row]) -> Iterator[Finding]:
    short_rows = [row for row in rows if row["scored_tokens"] and row["scored_tokens"] < _LEAST_TOKENS]
    if short_rows:
        yield SHORT_TEXT.about(
            short_rows,
            f"Only {short_rows[0]['scored_tokens']} tokens were scored, so even the errors are rough.",
        )


def _few_item_findings(rows: Sequence[Row]) -> Iterator[Finding]:
    """Report the accuracies that rest on few items, in one finding that names the task with the fewest."""
    items_and_task_by_row_id = {}
    for row in rows:
        task = row["acc_task"]
        if not task:
            continue
        items = row["tasks"][task].get("items") or 0
        if 0 < items < _LEAST_ITEMS:
            items_and_task_by_row_id[row["id"]] = (int(items), task)
    if not items_and_task_by_row_id:
        return
    items, task = min(items_and_task_by_row_id.values())
    # Two standard errors at an accuracy of one half, where they are largest.
    margin_points = 100 / items**0.5
    yield FEW_ITEMS.about(
        items_and_task_by_row_id,
        f"Accuracy on {task} rests on {counted(items, 'item')}. By chance alone it may be "
        f"up to {margin_points:.0f} points off, whatever its standard error says.",
        items=items,
    )
