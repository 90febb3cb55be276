"""How two sides are compared, and what comes of it."""

from typing import Literal, Self

from pydantic import model_validator

from ovbench.schema.base import Frozen
from ovbench.schema.quantities import Share

Verdict = Literal["faster", "slower", "same", "inconclusive"]


class Criteria(Frozen):
    baseline: str | None = None
    margin: Share = 0.05
    """A difference that is surely smaller than this is `same`."""
    fail_slower: Share | None = None
    require_decided: bool = False

    @model_validator(mode="after")
    def _need_a_limit(self) -> Self:
        if self.require_decided and not self.fail_slower:
            raise ValueError("--require-decided is a setting of the gate.\nAdd --fail-slower 5%.")
        return self


class Comparison(Frozen):
    a: str
    b: str
    a_rows: tuple[str, ...]
    b_rows: tuple[str, ...]
    metric: str
    prompt_id: str | None = None
    """None where it is pooled over the prompts."""
    workload: str | None = None
    mode: str | None = None
    a_value: float
    b_value: float
    ratio: float
    """B over A."""
    low: float | None
    high: float | None
    confidence: float
    verdict: Verdict
    paired: bool
    a_rounds: int
    b_rounds: int


class Gate(Frozen):
    fail_slower: float
    passed: bool
    decided: bool
    """False where nothing speaks against B, but the data cannot rule a slowdown out."""
    trials_failed: bool = False
    output_broke: bool = False
    """B gave broken output for a prompt where A did not."""
    reasons: tuple[str, ...] = ()
    """Why it did not pass, a sentence each."""
