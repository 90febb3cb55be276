"""What `tune` is asked for, and what it stores beside its trials."""

from typing import Literal

from ovbench.schema.base import Frozen
from ovbench.schema.quantities import Share

Goal = Literal["decode", "ttft", "throughput"]
GOAL_KEYS: dict[Goal, str] = {"decode": "decode_tok_s", "ttft": "ttft_ms", "throughput": "total_tok_s"}


class Aim(Frozen):
    goal: Goal = "decode"
    max_quality_loss: Share = 0.02
    """Of perplexity, over the defaults'."""

    @property
    def key(self) -> str:
        return GOAL_KEYS[self.goal]


class Final(Frozen):
    """The search's choice and the defaults, each once more under a label of its own.

    Their trials therefore share no row with those of the search.
    """

    chosen_id: str
    defaults_id: str
    tuned_id: str
    location: str
    """Of the model that the choice runs."""


class Tuning(Frozen):
    aim: Aim
    space_id: str
    """The same for the same candidates."""
    candidates: int
    defaults_id: str
    defaults_location: str
    spent_s: float = 0.0
    settled: bool = False
    """The search ended with nothing left that was worth trying, not for lack of time."""
    final: Final | None = None
