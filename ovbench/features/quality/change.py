"""The change in perplexity from one scored case to another, with its confidence interval.

`scores` and `base` are quality rows: each holds the scores of one case, which is a model with its settings.
Standard errors come from blocks of consecutive tokens, since neighbouring tokens are not independent.
"""

import math
from dataclasses import dataclass

from ovbench.analysis.rows import Row
from ovbench.analysis.statistics import CONFIDENCE, student_half_width
from ovbench.features.quality.metrics import MOST_NATS, block_count, capped_exp, text_figures
from ovbench.schema.quality import Score, TextScore

# A change of +900%. From here on a percentage is hard to read, so a factor is shown.
_LEAST_SHARE_AS_FACTOR = 9


@dataclass(frozen=True)
class Change:
    """A relative change in perplexity. A `share` of 0.05 means 5% more perplexity, which is worse."""

    share: float
    low: float | None = None
    """The lower end of the confidence interval, or None if there is no interval."""
    high: float | None = None

    @property
    def signed(self) -> str:
        """The change as text, such as "+2.5%" or "12x"."""
        return _signed(self.share)

    @property
    def interval(self) -> str:
        """The interval as text, such as "+2.1% to +2.9%", or "-" if there is none."""
        if self.low is None or self.high is None:
            return "-"
        return f"{_signed(self.low)} to {_signed(self.high)}"

    @property
    def with_margin(self) -> str:
        """The change with half the width of its interval, such as "+2.5% ±0.4%".

        The margin is left out if there is no interval, or if its upper end would be shown as a factor.
        """
        if self.low is None or self.high is None or self.high >= _LEAST_SHARE_AS_FACTOR:
            return self.signed
        margin = (self.high - self.low) / 2
        return f"{self.signed} ±{margin:.1%}"

    def in_words(self, than: str = "") -> str:
        """Word the change for a sentence, such as "2.5% more perplexity than fp16", with its interval.

        `than` names what the change is measured from, and may be left out.
        """
        if self.share >= _LEAST_SHARE_AS_FACTOR:
            words = f"{_factor(self.share)} times the perplexity"
            link = "of"
        elif round(self.share, 3) == 0:
            words = "the same perplexity"
            link = "as"
        else:
            direction = "less" if self.share < 0 else "more"
            words = f"{abs(self.share):.1%} {direction} perplexity"
            link = "than"
        if than:
            words += f" {link} {than}"
        if self.low is None:
            return words
        return f"{words} ({CONFIDENCE:.0%} interval {self.interval})"


def _signed(share: float) -> str:
    if share >= _LEAST_SHARE_AS_FACTOR:
        return f"{_factor(share)}x"
    return f"{share:+z.1%}"


def _factor(share: float) -> str:
    """Write the ratio of two perplexities to three significant digits: "12.3", "12,300" or "1.23e+08"."""
    text = f"{1 + share:.3g}"
    rounded = float(text)
    if 1000 <= rounded < 1_000_000:
        return f"{rounded:,.0f}"
    return text


def change_from_reference(scores: Row) -> Change | None:
    """Return the change from the --reference, or None if this case was not compared with one."""
    share = scores["perplexity_change"]
    if share is None:
        return None
    return _with_interval(share, scores["perplexity_change_stderr"], scores["scored_tokens"])


def paired_change(scores: Row, base: Row) -> Change | None:
    """Compare two cases token by token. Return None unless both have the same tokens and windows."""
    text_score = _text_score(scores)
    base_text_score = _text_score(base)
    if not text_score or not base_text_score:
        return None
    if scores["text_id"] != base["text_id"] or scores["tokenizer_id"] != base["tokenizer_id"]:
        return None
    against_base = text_score.model_copy(update={"reference_log_probs": base_text_score.log_probs})
    figures = text_figures(against_base)
    share = figures["perplexity_change"]
    # Scores with `reference_log_probs` always give a change.
    assert share is not None
    return _with_interval(share, figures["perplexity_change_stderr"], len(text_score.log_probs))


def change_from(scores: Row, base: Row) -> Change:
    """Compare two cases that were scored on one text.

    Where `paired_change` gives None, their bits per byte are compared: that is where their tokens or their
    windows differ, or a row lacks its raw scores. The result is then put as a change in perplexity over the
    tokens of `base`, and has no interval.
    """
    if paired := paired_change(scores, base):
        return paired
    extra_bits_share = scores["bits_per_byte"] / base["bits_per_byte"] - 1
    # On one text, the logarithm of perplexity is proportional to the bits per byte.
    extra_nats_per_token = math.log(base["perplexity"]) * extra_bits_share
    return Change(capped_exp(extra_nats_per_token) - 1)


def change_from_reference_through(scores: Row, intermediate: Row) -> Change:
    """Estimate the change from a reference that has other tokens than this case.

    It chains two changes: from the reference to `intermediate`, a case that was compared with it, and from
    there to `scores`.
    """
    ratio_to_intermediate = 1 + change_from(scores, intermediate).share
    intermediate_ratio = 1 + intermediate["perplexity_change"]
    return Change(ratio_to_intermediate * intermediate_ratio - 1)


def _text_score(scores: Row) -> TextScore | None:
    """Return the raw log-probabilities behind a row's perplexity, or None if it has no perplexity."""
    for trial in scores.trials:
        match trial.payload:
            case Score(result=TextScore() as score):
                return score
    return None


def _with_interval(share: float, stderr: float | None, token_count: int) -> Change:
    """Give a change its Student's t interval, which is symmetric in the logarithm of the ratio.

    There is no interval without a standard error, which takes two blocks, or for a ratio so extreme that
    floats cannot hold the interval.
    """
    ratio = 1 + share
    # Against a ruined base, the share rounds to exactly -1.
    if stderr is None or ratio == 0:
        return Change(share)
    degrees_of_freedom = block_count(token_count) - 1
    # The standard error of a logarithm is the relative standard error of its argument.
    log_stderr = stderr / ratio
    log_margin = student_half_width(log_stderr, degrees_of_freedom, CONFIDENCE)
    if abs(math.log(ratio)) + log_margin > MOST_NATS:
        return Change(share)
    low = ratio * math.exp(-log_margin) - 1
    high = ratio * math.exp(log_margin) - 1
    return Change(share, low, high)
