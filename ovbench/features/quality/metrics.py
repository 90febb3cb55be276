"""The metrics of quality, and the pure functions that compute them from a trial's raw scores.

`Figures` maps a metric's key to its value. Log-probabilities are in nats.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

from ovbench.analysis.metrics import SIZE, Figures, Metric, percentile
from ovbench.schema.quality import ChoiceScore, Continuations, Divergence, GreedyOutputs, TextScore

# A standard error treats each block of consecutive tokens as one sample. A short text gets shorter blocks.
_BLOCK_TOKENS = 64
_FEWEST_BLOCKS = 10
# Beyond this, exp() overflows.
MOST_NATS = 700.0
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
    """Compute perplexity and bits per byte, and the change from the reference if its scores are there."""
    token_count = len(score.log_probs)
    mean = statistics.fmean(score.log_probs)
    stderr = block_stderr(score.log_probs)
    perplexity = capped_exp(-mean)
    # The factor from nats per token to bits per byte.
    to_bits_per_byte = token_count / math.log(2) / score.scored_bytes
    figures = {
        "perplexity": perplexity,
        "perplexity_stderr": _scaled(stderr, perplexity),
        "bits_per_byte": -mean * to_bits_per_byte,
        "bits_per_byte_stderr": _scaled(stderr, to_bits_per_byte),
        "mean_log_likelihood": mean,
        "scored_tokens": token_count,
    }
    if score.reference_log_probs is None:
        return figures
    return figures | _change_figures(score.log_probs, score.reference_log_probs)


def _change_figures(log_probs: Sequence[float], reference_log_probs: Sequence[float]) -> Figures:
    # Token by token: most of a text's difficulty is the same for both, and cancels.
    pairs = zip(log_probs, reference_log_probs, strict=True)
    lost_nats = [reference - model for model, reference in pairs]
    perplexity_ratio = capped_exp(statistics.fmean(lost_nats))
    return {
        "reference_perplexity": capped_exp(-statistics.fmean(reference_log_probs)),
        "perplexity_change": perplexity_ratio - 1,
        "perplexity_change_stderr": _scaled(block_stderr(lost_nats), perplexity_ratio),
    }


def divergence_figures(score: Divergence) -> Figures:
    """Sum up the KL divergence from the reference, and the agreement with its top token, over a text."""
    return {
        "kl_mean": statistics.fmean(score.kl),
        "kl_mean_stderr": block_stderr(score.kl),
        "kl_p99": percentile(score.kl, 99),
        "kl_max": max(score.kl),
        "top1_agreement": statistics.fmean(score.same_top),
        "top1_agreement_stderr": block_stderr(score.same_top),
    }


def greedy_figures(score: GreedyOutputs) -> Figures:
    """Compute how many greedy continuations equal the reference's, and where they typically differ."""
    # A continuation that never differs counts as differing infinitely late.
    positions = [first_differing_token(output) or math.inf for output in score.outputs]
    median = statistics.median_low(positions)
    return {
        "greedy_identical": positions.count(math.inf) / len(positions),
        "greedy_first_difference": None if median == math.inf else median,
    }


def first_differing_token(output: Continuations) -> int | None:
    """Return the position, counted from 1, at which a continuation first differs from the reference's.

    Return None if it never does. An output that only stops earlier does not differ.
    """
    pairs = zip(output.token_ids, output.reference_token_ids, strict=False)
    for position, (token, reference_token) in enumerate(pairs, start=1):
        if token != reference_token:
            return position
    return None


def choice_figures(score: ChoiceScore) -> Figures:
    """Compute the accuracy on multiple-choice items, both plain and normalized by the choices' lengths."""
    is_right = []
    is_right_normalized = []
    for item in score.items:
        pairs = zip(item.log_likelihoods, item.characters, strict=True)
        per_character = [log_likelihood / length for log_likelihood, length in pairs]
        is_right.append(_argmax(item.log_likelihoods) == item.answer)
        is_right_normalized.append(_argmax(per_character) == item.answer)
    return {
        "acc": statistics.fmean(is_right),
        "acc_stderr": _stderr(is_right),
        "acc_norm": statistics.fmean(is_right_normalized),
        "acc_norm_stderr": _stderr(is_right_normalized),
        "items": len(is_right),
    }


def block_stderr(values: Sequence[float]) -> float | None:
    """Return the standard error of the mean of a text's per-token values, or None for a single value.

    Neighbouring tokens are easy or hard together, so the samples are the means of consecutive blocks.
    """
    blocks = block_count(len(values))
    edges = [len(values) * number // blocks for number in range(blocks + 1)]
    block_means = [statistics.fmean(values[start:end]) for start, end in itertools.pairwise(edges)]
    return _stderr(block_means)


def block_count(token_count: int) -> int:
    """Return how many blocks a text is cut into for its standard error. No block is empty."""
    wanted = max(_FEWEST_BLOCKS, token_count // _BLOCK_TOKENS)
    return min(token_count, wanted)


def _stderr(values: Sequence[float]) -> float | None:
    if len(values) < 2:
        return None
    return statistics.stdev(map(float, values)) / math.sqrt(len(values))


def _scaled(stderr: float | None, factor: float) -> float | None:
    """Carry a standard error through a function whose slope is `factor`. The slope of exp(x) is exp(x)."""
    return None if stderr is None else stderr * factor


def _argmax(values: Sequence[float]) -> int:
    return values.index(max(values))


def capped_exp(nats: float) -> float:
    """Return exp(nats), or a huge finite number where a ruined model's scores would overflow it."""
    return math.exp(min(nats, MOST_NATS))
