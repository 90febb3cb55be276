"""How much one score's perplexity lies over another's, and how sure that is."""

import math
from dataclasses import dataclass

from ovbench.analysis.rows import Row
from ovbench.analysis.statistics import CONFIDENCE, student_reach
from ovbench.features.quality.metrics import block_count, text_figures
from ovbench.schema.quality import Score, TextScore

# From here on, a percentage is hard to read.
_TENFOLD = 9


@dataclass(frozen=True)
class Change:
    share: float
    low: float | None = None
    high: float | None = None

    @property
    def signed(self) -> str:
        return _signed(self.share)

    @property
    def interval(self) -> str:
        if self.low is None or self.high is None:
            return "-"
        return f"{_signed(self.low)} to {_signed(self.high)}"

    @property
    def with_reach(self) -> str:
        if self.low is None or self.high is None or self.high >= _TENFOLD:
            return self.signed
        return f"{self.signed} ±{(self.high - self.low) / 2:.1%}"

    def in_words(self, than: str = "") -> str:
        if self.share >= _TENFOLD:
            words, link = f"{_factor(self.share)} times the perplexity", "of"
        elif round(self.share, 3) == 0:
            words, link = "the same perplexity", "as"
        else:
            words, link = f"{abs(self.share):.1%} {'less' if self.share < 0 else 'more'} perplexity", "than"
        if than:
            words += f" {link} {than}"
        if self.low is None:
            return words
        return f"{words} ({CONFIDENCE:.0%} interval {self.interval})"


def _signed(share: float) -> str:
    return f"{_factor(share)}x" if share >= _TENFOLD else f"{share:+z.1%}"


def _factor(share: float) -> str:
    return f"{1 + share:.3g}"


def change_from_reference(scores: Row) -> Change | None:
    if scores["perplexity_change"] is None:
        return None
    return _with_interval(
        scores["perplexity_change"], scores["perplexity_change_stderr"], scores["scored_tokens"]
    )


def paired_change(scores: Row, base: Row) -> Change | None:
    """Compare token by token, where both were scored on the same tokens."""
    ours, theirs = _text_score(scores), _text_score(base)
    if not ours or not theirs or any(scores[key] != base[key] for key in ("text_id", "tokenizer_id")):
        return None
    figures = text_figures(ours.model_copy(update={"reference_log_probs": theirs.log_probs}))
    share = figures["perplexity_change"] or 0.0
    return _with_interval(share, figures["perplexity_change_stderr"], len(ours.log_probs))


def change_from(scores: Row, base: Row) -> Change:
    """Compare two scores of one text. Where their tokens differ, those of `base` count for both."""
    if paired := paired_change(scores, base):
        return paired
    more_bits = scores["bits_per_byte"] / base["bits_per_byte"] - 1
    return Change(base["perplexity"] ** more_bits - 1)


def change_by_way_of(scores: Row, referenced: Row) -> Change:
    """Give the change from a reference with other tokens, through a score that was held against it."""
    ratio = (1 + change_from(scores, referenced).share) * (1 + referenced["perplexity_change"])
    return Change(ratio - 1)


def _text_score(scores: Row) -> TextScore | None:
    for trial in scores.trials:
        match trial.payload:
            case Score(result=TextScore() as score):
                return score
    return None


def _with_interval(share: float, stderr: float | None, tokens: int) -> Change:
    ratio = 1 + share
    if stderr is None or ratio == 0:
        return Change(share)
    reach = student_reach(stderr / ratio, block_count(tokens) - 1, CONFIDENCE)
    return Change(share, ratio * math.exp(-reach) - 1, ratio * math.exp(reach) - 1)
