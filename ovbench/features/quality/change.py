"""How much one score's perplexity lies over another's, and how sure that is."""

import math
from dataclasses import dataclass

from ovbench.analysis.rows import Row
from ovbench.analysis.statistics import CONFIDENCE, student_reach
from ovbench.features.quality.metrics import block_count, text_figures
from ovbench.schema.quality import Score, TextScore


@dataclass(frozen=True)
class Change:
    share: float
    low: float | None = None
    high: float | None = None

    @property
    def signed(self) -> str:
        return f"{self.share:+z.1%}"

    @property
    def interval(self) -> str:
        return "-" if self.low is None else f"{self.low:+z.1%} to {self.high:+z.1%}"

    def in_words(self, than: str = "") -> str:
        words = f"{abs(self.share):.1%} {'less' if self.share < 0 else 'more'} perplexity"
        if than:
            words += f" than {than}"
        if self.low is None:
            return words
        return f"{words} ({CONFIDENCE:.0%} interval {self.interval})"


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


def _text_score(scores: Row) -> TextScore | None:
    for trial in scores.trials:
        match trial.payload:
            case Score(result=TextScore() as score):
                return score
    return None


def _with_interval(share: float, stderr: float | None, tokens: int) -> Change:
    if stderr is None:
        return Change(share)
    ratio = 1 + share
    reach = student_reach(stderr / ratio, block_count(tokens) - 1, CONFIDENCE)
    return Change(share, ratio * math.exp(-reach) - 1, ratio * math.exp(reach) - 1)
