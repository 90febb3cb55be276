"""Every figure of quality, declared once, as a pure function of raw scores."""

import math
import statistics
from collections.abc import Sequence

from ovbench.analysis.metrics import Figures, Metric, percentile
from ovbench.schema.quality import ChoiceScore, Continuations, Divergence, GreedyOutputs, TextScore

_BLOCK_TOKENS, _FEWEST_BLOCKS = 64, 10
# Beyond this, exp() overflows.
_MOST_NATS = 700.0
TEXT_METRICS = (
    Metric("perplexity", "Perplexity", "", "lower", digits=3),
    Metric("perplexity_stderr", "Standard error of perplexity", digits=3),
    Metric("bits_per_byte", "Bits per byte", "", "lower", digits=4),
    Metric("bits_per_byte_stderr", "Standard error of bits per byte", digits=4),
    Metric("mean_log_likelihood", "Mean log-likelihood of a token", "nats", "higher", digits=4),
    Metric("scored_tokens", "Scored text", "tokens", digits=0),
)
CHANGE_METRICS = (
    Metric("reference_perplexity", "Perplexity of the reference", digits=3),
    Metric("perplexity_change", "Perplexity over the reference's", "share", "lower"),
    Metric("perplexity_change_stderr", "Standard error of the change in perplexity", "share"),
)
DIVERGENCE_METRICS = (
    Metric("kl_mean", "Mean KL divergence", "nats", "lower", digits=5),
    Metric("kl_mean_stderr", "Standard error of mean KL divergence", "nats", digits=5),
    Metric("kl_p99", "99th percentile of KL divergence", "nats", "lower", digits=4),
    Metric("kl_max", "Largest KL divergence", "nats", "lower", digits=4),
    Metric("top1_agreement", "Top tokens that agree with the reference", "share", "higher"),
    Metric("top1_agreement_stderr", "Standard error of top-token agreement", "share"),
)
GREEDY_METRICS = (
    Metric("greedy_identical", "Greedy outputs that equal the reference's", "share", "higher"),
    Metric("greedy_first_difference", "First differing token of greedy output", "tokens", "higher", digits=0),
)
ACCURACY_METRICS = (
    Metric("acc", "Accuracy", "share", "higher"),
    Metric("acc_stderr", "Standard error of accuracy", "share"),
    Metric("acc_norm", "Length-normalized accuracy", "share", "higher"),
    Metric("acc_norm_stderr", "Standard error of length-normalized accuracy", "share"),
)
QUALITY_METRICS = {
    metric.key: metric
    for metric in (
        *TEXT_METRICS,
        *CHANGE_METRICS,
        *DIVERGENCE_METRICS,
        *GREEDY_METRICS,
        *ACCURACY_METRICS,
        Metric("size_mb", "Size on disk", "MiB", "lower", digits=0),
    )
}


def text_figures(score: TextScore) -> Figures:
    count = len(score.log_probs)
    mean, error = statistics.fmean(score.log_probs), running_stderr(score.log_probs)
    perplexity, to_bits_per_byte = _exp(-mean), count / math.log(2) / score.scored_bytes
    figures = {
        "perplexity": perplexity,
        "perplexity_stderr": error and error * perplexity,
        "bits_per_byte": -mean * to_bits_per_byte,
        "bits_per_byte_stderr": error and error * to_bits_per_byte,
        "mean_log_likelihood": mean,
        "scored_tokens": count,
    }
    if score.reference_log_probs is None:
        return figures
    # Token by token: most of a text's difficulty is the same for both, and cancels.
    lost = [theirs - ours for ours, theirs in zip(score.log_probs, score.reference_log_probs, strict=True)]
    ratio, error = _exp(statistics.fmean(lost)), running_stderr(lost)
    return figures | {
        "reference_perplexity": _exp(-statistics.fmean(score.reference_log_probs)),
        "perplexity_change": ratio - 1,
        "perplexity_change_stderr": error and error * ratio,
    }


def divergence_figures(score: Divergence) -> Figures:
    return {
        "kl_mean": statistics.fmean(score.kl),
        "kl_mean_stderr": running_stderr(score.kl),
        "kl_p99": percentile(score.kl, 99),
        "kl_max": max(score.kl),
        "top1_agreement": statistics.fmean(score.same_top),
        "top1_agreement_stderr": running_stderr(score.same_top),
    }


def greedy_figures(score: GreedyOutputs) -> Figures:
    partings = [parting(output) for output in score.outputs]
    middle = statistics.median_low(math.inf if at is None else at for at in partings)
    return {
        "greedy_identical": partings.count(None) / len(partings),
        "greedy_first_difference": None if middle == math.inf else middle,
    }


def parting(output: Continuations) -> int | None:
    """The first token that differs, counted from 1. To stop earlier is not to part."""
    pairs = zip(output.token_ids, output.reference_token_ids, strict=False)
    return next((number for number, (ours, theirs) in enumerate(pairs, start=1) if ours != theirs), None)


def choice_figures(score: ChoiceScore) -> Figures:
    plain = [_best(item.log_likelihoods) == item.answer for item in score.items]
    normalized = [
        _best([value / length for value, length in zip(item.log_likelihoods, item.characters, strict=True)])
        == item.answer
        for item in score.items
    ]
    return {
        "acc": statistics.fmean(plain),
        "acc_stderr": _stderr(plain),
        "acc_norm": statistics.fmean(normalized),
        "acc_norm_stderr": _stderr(normalized),
        "items": len(plain),
    }


def running_stderr(values: Sequence[float]) -> float | None:
    """Of the mean over a text. Neighbouring tokens are easy or hard together, so blocks are the samples."""
    blocks = min(len(values), max(_FEWEST_BLOCKS, len(values) // _BLOCK_TOKENS))
    cut = [len(values) * number // blocks for number in range(blocks + 1)]
    return _stderr([statistics.fmean(values[cut[number] : cut[number + 1]]) for number in range(blocks)])


def _stderr(values: Sequence[float]) -> float | None:
    return statistics.stdev(map(float, values)) / math.sqrt(len(values)) if len(values) > 1 else None


def _best(values: Sequence[float]) -> int:
    return values.index(max(values))


def _exp(nats: float) -> float:
    return math.exp(min(nats, _MOST_NATS))
