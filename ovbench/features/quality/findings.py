"""Findings about quality: damage by quantization, and scores that are missing or mean little."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ovbench.analysis.findings import ATTENTION_FALLBACK, CASE_FAILED
from ovbench.analysis.rows import Row
from ovbench.models.recipe import BEST_FOR_ITS_TIME
from ovbench.schema.finding import Code, Finding
from ovbench.schema.quality import Evaluation, Score, Unavailable
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted, excerpt, listed
from ovbench.schema.trial import Failure

# Measured on SmolLM2-135M with the built-in text: int8 stays far below both, and int4 is far above.
NOTICEABLE_CHANGE = 0.05
NOTICEABLE_KL = 0.05
LOSS_KEYS = ("perplexity_change", "kl_mean", "top1_agreement")
_FEW_TOKENS, _FEW_ITEMS = 200, 100
_SCORE_NAMES = {"text": "perplexity", "divergence": "KL divergence", "greedy": "greedy comparison"}

FITTING_HINT = f"At the same size, --compression {BEST_FOR_ITS_TIME} or gptq wins back part of the loss."
QUANTIZATION_DAMAGE = Code(
    "quantization-damage",
    "warning",
    "worse",
    "The model predicts text worse than its reference: its perplexity is higher by more than 5% and two "
    "standard errors, or its mean KL divergence is above 0.05. Without a reference, `doctor` reports this "
    "where the weights have fewer than 8 bits and the perplexity is poor.",
    "Use `--weights int8`, or keep more layers in 8 bits with a lower `--ratio`. `--compression awq+scale` "
    "or `gptq` [wins back some](models.md#better-int4) at the same size.",
    bends_timings=False,
    check="quantization",
)
NOT_SCORED = Code(
    "not-scored",
    "warning",
    "quality",
    "This device, server or tokenizer cannot give one of the scores, so that score is null.",
    "Read the reason in the message. The other scores are still valid.",
    bends_timings=False,
)
UNLIKE_TOKENIZERS = Code(
    "unlike-tokenizers",
    "warning",
    "quality",
    "The models split the text into different tokens, so their perplexities cannot be compared.",
    "Compare their bits per byte instead, on the whole text.",
    bends_timings=False,
)
REFERENCE_WORSE = Code(
    "reference-worse",
    "warning",
    "quality",
    "The model predicts text better than its reference, by more than 5% of perplexity and two standard "
    "errors. Its distance from that reference therefore does not measure a loss.",
    "Give `--reference` the original that the model was made from, with more bits than the model has.",
    bends_timings=False,
)
FEW_ITEMS = Code(
    "few-items",
    "warning",
    "quality",
    "Accuracy was measured on fewer than 100 items, so chance alone can move it by many points.",
    "Score some hundreds of items.",
    bends_timings=False,
)
SHORT_TEXT = Code(
    "short-text",
    "info",
    "quality",
    "Fewer than 200 tokens were scored, so the scores and their errors are rough.",
    "Give `--text` a thousand words or more.",
)


def quality_findings(record: RunRecord, rows: Sequence[Row]) -> list[Finding]:
    return [
        *_missing_scores(record, rows),
        *_about_models(record, rows),
        *_fallbacks(rows),
        *_damage(rows),
        *_unlike_tokenizers(rows),
        *_short_text(rows),
        *_few_items(rows),
    ]


def has_lost_quality(figures: Mapping[str, Any]) -> bool:
    return _sure_change(figures) > 0 or (figures["kl_mean"] or 0) > NOTICEABLE_KL


def beats_reference(figures: Mapping[str, Any]) -> bool:
    """Then it is the reference that is damaged or quantized, and how far the two diverge proves nothing."""
    return _sure_change(figures) < 0


def loss_in_words(figures: Mapping[str, Any]) -> str:
    change, words = figures["perplexity_change"], []
    if change is not None:
        words.append(f"perplexity is {abs(change):.1%} {'above' if change > 0 else 'below'} the reference's")
    if figures["kl_mean"] is not None:
        words += [
            f"mean KL divergence is {figures['kl_mean']:.4f}",
            f"{figures['top1_agreement']:.1%} of the top tokens agree",
        ]
    return ", ".join(words)


def _sure_change(figures: Mapping[str, Any]) -> float:
    """In perplexity; 0 where it is small, or may be chance."""
    change, error = figures["perplexity_change"], figures["perplexity_change_stderr"]
    sure = change is not None and error is not None and abs(change) > max(NOTICEABLE_CHANGE, 2 * error)
    return float(change) if sure else 0.0


def _missing_scores(record: RunRecord, rows: Sequence[Row]) -> Iterator[Finding]:
    """One finding for each reason."""
    alike: dict[tuple[bool, str], list[tuple[Row, Evaluation]]] = defaultdict(list)
    for row in rows:
        for trial in row.trials:
            match trial.payload:
                case Failure(message=reason) | Score(result=Unavailable(reason=reason)):
                    failed = isinstance(trial.payload, Failure)
                    alike[failed, reason].append((row, record.exams[trial.workload_id]))
    for (failed, reason), hits in alike.items():
        cases = {row["id"]: row["case"] for row, _ in hits}
        what = dict.fromkeys(_SCORE_NAMES.get(one.kind, f"score on {one.name}") for _, one in hits)
        message = f"There is no {' or '.join(what)} for {listed(cases.values())}: {reason}"
        if failed:
            yield CASE_FAILED.about(cases, message, "", stage="score")
        else:
            yield NOT_SCORED.about(cases, message)


def _about_models(record: RunRecord, rows: Sequence[Row]) -> Iterator[Finding]:
    """Only for a run that timed nothing. Otherwise the rows of speed have these findings."""
    for each in () if record.workloads else record.model_findings:
        if cases := {row["id"]: row["case"] for row in rows if row.case_id in each.case_ids}:
            message = f"{listed(cases.values())}: {each.finding.message}"
            yield each.finding.model_copy(update={"message": message, "rows": tuple(cases)})


def _fallbacks(rows: Sequence[Row]) -> Iterator[Finding]:
    for row in rows:
        reasons = (trial.payload.fallback_reason for trial in row.trials if isinstance(trial.payload, Score))
        if reason := next(filter(None, reasons), None):
            yield ATTENTION_FALLBACK.about(
                [row],
                f"PagedAttention did not load, so {row['case']} was scored with SDPA: {excerpt(reason, 300)}",
                reason=reason,
            )


def _damage(rows: Sequence[Row]) -> Iterator[Finding]:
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
            yield QUANTIZATION_DAMAGE.about(
                [row],
                f"{row['case']}: {loss_in_words(row.values)}. Its text may read well and still be worse.",
                "If the reference is this model's source, give the weights or the KV cache more bits."
                + (f" {FITTING_HINT}" if row["compression"] in ("plain", "awq") else ""),
                **evidence,
            )


def _unlike_tokenizers(rows: Sequence[Row]) -> Iterator[Finding]:
    scored = [row for row in rows if row["tokenizer_id"]]
    if len({row["tokenizer_id"] for row in scored}) > 1:
        yield UNLIKE_TOKENIZERS.about(
            scored,
            "These models have different tokens, so their perplexities cannot be compared.",
            **{row["case"]: row["scored_tokens"] for row in scored},
        )


def _short_text(rows: Sequence[Row]) -> Iterator[Finding]:
    if short := [row for row in rows if row["scored_tokens"] and row["scored_tokens"] < _FEW_TOKENS]:
        yield SHORT_TEXT.about(
            short,
            f"Only {short[0]['scored_tokens']} tokens were scored, so even the errors are rough.",
        )


def _few_items(rows: Sequence[Row]) -> Iterator[Finding]:
    counts = {
        row["id"]: (int(items), row["acc_task"])
        for row in rows
        if row["acc_task"] and 0 < (items := row["tasks"][row["acc_task"]].get("items") or 0) < _FEW_ITEMS
    }
    if counts:
        items, task = min(counts.values())
        yield FEW_ITEMS.about(
            counts,
            f"Accuracy on {task} rests on {counted(items, 'item')}. By chance alone it may be "
            f"up to {100 / items**0.5:.0f} points off, whatever its standard error says.",
            items=items,
        )
