"""What a reader of quality figures has to know."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ovbench.analysis.findings import ATTENTION_FALLBACK, CASE_FAILED
from ovbench.analysis.names import Values
from ovbench.features.quality.analysis import row_id, scores_by_case
from ovbench.schema.finding import Code, Finding
from ovbench.schema.quality import Score, Unavailable
from ovbench.schema.record import Stored
from ovbench.schema.text import counted, excerpt, listed
from ovbench.schema.trial import Failure

# Measured on SmolLM2-135M with the built-in text: int8 stays far below both, and int4 is far above.
NOTICEABLE_CHANGE = 0.05
NOTICEABLE_KL = 0.05
LOSS_KEYS = ("perplexity_change", "kl_mean", "top1_agreement")
_FEW_TOKENS, _FEW_ITEMS = 200, 100
_WHAT = {"text": "perplexity", "divergence": "KL divergence", "greedy": "greedy comparison"}

QUANTIZATION_DAMAGE = Code(
    "quantization-damage",
    "warning",
    "worse",
    "Perplexity is more than 5% and two standard errors above the reference's, or mean KL divergence is "
    "above 0.05. Without a reference: weights of under 8 bits, and poor perplexity.",
    "`--weights int8`, or a lower `--ratio`.",
    bends_timings=False,
    check="quantization",
)
NOT_SCORED = Code(
    "not-scored",
    "warning",
    "quality",
    "This device, server or tokenizer cannot give that figure, so it is null.",
    "See the message. The other figures hold.",
    bends_timings=False,
)
UNLIKE_TOKENIZERS = Code(
    "unlike-tokenizers",
    "warning",
    "quality",
    "The models have different tokens, so their perplexities cannot be compared.",
    "Compare bits per byte.",
    bends_timings=False,
)
REFERENCE_WORSE = Code(
    "reference-worse",
    "warning",
    "quality",
    "The model's perplexity is more than 5% and two standard errors below the reference's, so its distance "
    "from it is no loss.",
    "Give the model's source as `--reference`.",
    bends_timings=False,
)
FEW_ITEMS = Code(
    "few-items",
    "warning",
    "quality",
    "Accuracy rests on fewer than 100 items.",
    "Score more of them.",
    bends_timings=False,
)
SHORT_TEXT = Code(
    "short-text",
    "info",
    "quality",
    "Fewer than 200 tokens were scored.",
    "Give `--text` a thousand words or more.",
)


def quality_findings(stored: Stored, rows: Sequence[Values]) -> list[Finding]:
    return [
        *_missing_scores(stored, rows),
        *_about_models(stored, rows),
        *_fallbacks(stored, rows),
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


def _sure_change(figures: Mapping[str, Any]) -> float:
    """In perplexity; 0 where it is small, or may be chance."""
    change, error = figures["perplexity_change"], figures["perplexity_change_stderr"]
    sure = change is not None and error is not None and abs(change) > max(NOTICEABLE_CHANGE, 2 * error)
    return float(change) if sure else 0.0


def loss_in_words(figures: Mapping[str, Any]) -> str:
    change, words = figures["perplexity_change"], []
    if change is not None:
        words.append(f"perplexity is {abs(change):.1%} {'above' if change > 0 else 'below'} the reference's")
    if figures["kl_mean"] is not None:
        words += [
            f"mean KL divergence is {figures['kl_mean']:.3f}",
            f"{figures['top1_agreement']:.0%} of the top tokens agree",
        ]
    return ", ".join(words)


def _missing_scores(stored: Stored, rows: Sequence[Values]) -> Iterator[Finding]:
    by_id = {row["id"]: row for row in rows}
    alike: dict[tuple[bool, str], list[tuple[str, str]]] = defaultdict(list)
    for (host_id, case_id), trials in scores_by_case(stored).items():
        for trial in trials:
            evaluation, payload = stored.record.exams[trial.workload_id], trial.payload
            hit = (
                row_id(stored.record, host_id, case_id),
                _WHAT.get(evaluation.kind, f"score on {evaluation.name}"),
            )
            if isinstance(payload, Failure):
                alike[True, payload.message].append(hit)
            elif isinstance(payload, Score) and isinstance(payload.result, Unavailable):
                alike[False, payload.result.reason].append(hit)
    for (failed, reason), hits in alike.items():
        ids, what = (tuple(dict.fromkeys(column)) for column in zip(*hits, strict=True))
        message = f"There is no {' or '.join(what)} for {listed(by_id[key]['case'] for key in ids)}: {reason}"
        if failed:
            yield CASE_FAILED.about(ids, message, stage="score")
        else:
            remedy = "Those figures are null. The others hold."
            yield NOT_SCORED.about(ids, message, remedy)


def _about_models(stored: Stored, rows: Sequence[Values]) -> Iterator[Finding]:
    """Where there are speed rows, these findings point at those."""
    record = stored.record
    for each in record.model_findings if record.exams and not record.workloads else ():
        ids = {row_id(record, host_id, case_id) for host_id in record.hosts for case_id in each.case_ids}
        if hit := [row for row in rows if row["id"] in ids]:
            message = f"{listed(row['case'] for row in hit)}: {each.finding.message}"
            yield each.finding.model_copy(
                update={"message": message, "rows": tuple(row["id"] for row in hit)}
            )


def _fallbacks(stored: Stored, rows: Sequence[Values]) -> Iterator[Finding]:
    names = {row["id"]: row["case"] for row in rows}
    for (host_id, case_id), trials in scores_by_case(stored).items():
        reasons = (trial.payload.fallback_reason for trial in trials if isinstance(trial.payload, Score))
        if reason := next(filter(None, reasons), None):
            key = row_id(stored.record, host_id, case_id)
            yield ATTENTION_FALLBACK.about(
                (key,),
                f"PagedAttention did not load, so {names[key]} was scored with SDPA: {excerpt(reason, 300)}",
                "Compare only with other SDPA rows. To ask for it: --attention SDPA.",
                reason=reason,
            )


def _damage(rows: Sequence[Values]) -> Iterator[Finding]:
    for row in rows:
        evidence = {key: row[key] for key in LOSS_KEYS}
        if beats_reference(row):
            yield REFERENCE_WORSE.about(
                [row],
                f"{row['case']} is the better model: {loss_in_words(row)}. Its distance from the "
                "reference is no measure of loss.",
                "Give --reference the model that it was made from, with more bits than it has.",
                **evidence,
            )
        elif has_lost_quality(row):
            yield QUANTIZATION_DAMAGE.about(
                [row],
                f"{row['case']}: {loss_in_words(row)}. Its text may read well and still be worse.",
                "If the reference is this model's source, give the weights or the KV cache more bits.",
                **evidence,
            )


def _unlike_tokenizers(rows: Sequence[Values]) -> Iterator[Finding]:
    scored = [row for row in rows if row["tokenizer_id"]]
    if len({row["tokenizer_id"] for row in scored}) > 1:
        yield UNLIKE_TOKENIZERS.about(
            scored,
            "These models have different tokens, so their perplexities cannot be compared.",
            "Compare bits per byte, on the whole text.",
            **{row["case"]: row["scored_tokens"] for row in scored},
        )


def _short_text(rows: Sequence[Values]) -> Iterator[Finding]:
    if short := [row for row in rows if row["scored_tokens"] and row["scored_tokens"] < _FEW_TOKENS]:
        yield SHORT_TEXT.about(
            short,
            f"Only {short[0]['scored_tokens']} tokens were scored, so even the errors are rough.",
            "Give --text a thousand words or more.",
        )


def _few_items(rows: Sequence[Values]) -> Iterator[Finding]:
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
            "Score some hundreds of items.",
            items=items,
        )
