"""Every figure of quality, declared once, as a pure function of raw scores."""

import math
import statistics
from collections.abc import Sequence

from ovbench.analysis.metrics import SIZE, Figures, Metric, percentile
from ovbench.schema.quality import ChoiceScore, Continuations, Divergence, GreedyOutputs, TextScore

_BLOCK_TOKENS, _FEWEST_BLOCKS = 64, 10
# Beyond this, exp() overflows.
_MOST_NATS = 700.0
TEXT_METRICS = (
    Metric(
        "perplexity",
        "Perplexity",
        "",
        "lower",
        2,
        "How hard the model finds the text to predict: exp(-`mean_log_likelihood`). It compares only models "
        "that have the same tokenizer.",
    ),
    Metric("perplexity_stderr", "Standard error of perplexity", digits=2),
    Metric(
        "bits_per_byte",
        "Bits per byte",
        "",
        "lower",
        3,
        "The bits that the model needs to predict the scored text, divided by the text's size in UTF-8 "
        "bytes. It compares any two models.",
    ),
    Metric("bits_per_byte_stderr", "Standard error of bits per byte", digits=3),
    Metric(
        "mean_log_likelihood",
        "Mean log-likelihood of a token",
        "nats",
        "higher",
        4,
        "The mean log-probability that the model gave to the scored tokens.",
    ),
    Metric(
        "scored_tokens",
        "Scored text",
        "tokens",
        digits=0,
        meaning="How many tokens were scored. Every token but the first is scored once.",
    ),
)
CHANGE_METRICS = (
    Metric(
        "reference_perplexity",
        "Perplexity of the reference",
        digits=2,
        meaning="The perplexity of the reference on the same tokens.",
    ),
    Metric(
        "perplexity_change",
        "Perplexity change",
        "share",
        "lower",
        meaning="`perplexity` divided by `reference_perplexity`, less 1. The two are paired token by token, "
        "so this has a far smaller error than either.",
        percent_digits=1,
    ),
    Metric(
        "perplexity_change_stderr", "Standard error of the change in perplexity", "share", percent_digits=1
    ),
)
DIVERGENCE_METRICS = (
    Metric(
        "kl_mean",
        "Mean KL divergence",
        "nats",
        "lower",
        4,
        "The KL divergence from the reference's next-token distribution to the model's, averaged over the "
        "scored tokens. It is 0 where the two agree exactly.",
    ),
    Metric("kl_mean_stderr", "Standard error of mean KL divergence", "nats", digits=4),
    Metric(
        "kl_p99",
        "99th percentile of KL divergence",
        "nats",
        "lower",
        3,
        "The KL divergence that only one scored token in a hundred exceeds.",
    ),
    Metric(
        "kl_max",
        "Largest KL divergence",
        "nats",
        "lower",
        3,
        "The largest KL divergence at any scored token.",
    ),
    Metric(
        "top1_agreement",
        "Top tokens that agree with the reference",
        "share",
        "higher",
        meaning="The share of positions at which the model and the reference find the same token the most "
        "likely.",
        percent_digits=1,
    ),
    Metric("top1_agreement_stderr", "Standard error of top-token agreement", "share", percent_digits=1),
)
GREEDY_METRICS = (
    Metric(
        "greedy_identical",
        "Greedy outputs that equal the reference's",
        "share",
        "higher",
        meaning="The share of up to 8 passages of the text that the model and the reference continue with "
        "the same 32 tokens.",
    ),
    Metric(
        "greedy_first_difference",
        "First differing token of greedy output",
        "tokens",
        "higher",
        0,
        "The median position of the first token at which those continuations differ. It is null where most "
        "are equal. `greedy_outputs` has the texts.",
    ),
)
ACCURACY_METRICS = (
    Metric(
        "acc",
        "Accuracy",
        "share",
        "higher",
        meaning="The share of items whose right choice has the largest summed log-probability. For an "
        "lm-eval task it is the task's own `acc`. `acc_task` names the task or file.",
        percent_digits=1,
    ),
    Metric("acc_stderr", "Standard error of accuracy", "share", percent_digits=1),
    Metric(
        "acc_norm",
        "Length-normalized accuracy",
        "share",
        "higher",
        meaning="Like `acc`, but each choice's log-probability is first divided by its length in characters.",
        percent_digits=1,
    ),
    Metric("acc_norm_stderr", "Standard error of length-normalized accuracy", "share", percent_digits=1),
)
QUALITY_METRICS = {
    metric.key: metric
    for metric in (
        *TEXT_METRICS,
        *CHANGE_METRICS,
        *DIVERGENCE_METRICS,
        *GREEDY_METRICS,
        *ACCURACY_METRICS,
        SIZE,
    )
}
WINDOW_METRICS = (
    Metric("window", "Scoring window", "tokens", digits=0, meaning="How many tokens the model read at once."),
    Metric("stride", "Scoring stride", "tokens", digits=0, meaning="How far the window moved each time."),
)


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
    differences = [first_differing_token(output) for output in score.outputs]
    middle = statistics.median_low(math.inf if at is None else at for at in differences)
    return {
        "greedy_identical": differences.count(None) / len(differences),
        "greedy_first_difference": None if middle == math.inf else middle,
    }


def first_differing_token(output: Continuations) -> int | None:
    """Counted from 1. An output that only stops earlier does not differ."""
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
    blocks = block_count(len(values))
    cut = [len(values) * number // blocks for number in range(blocks + 1)]
    return _stderr([statistics.fmean(values[cut[number] : cut[number + 1]]) for number in range(blocks)])


def block_count(tokens: int) -> int:
    return min(tokens, max(_FEWEST_BLOCKS, tokens // _BLOCK_TOKENS))


def _stderr(values: Sequence[float]) -> float | None:
    return statistics.stdev(map(float, values)) / math.sqrt(len(values)) if len(values) > 1 else None


def _best(values: Sequence[float]) -> int:
    return values.index(max(values))


def _exp(nats: float) -> float:
    return math.exp(min(nats, _MOST_NATS))
