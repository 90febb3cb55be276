"""A trial that another tool measured."""

from typing import Literal

from ovbench.schema.base import Frozen
from ovbench.schema.case import Scalar

UNKNOWN = "unknown"
"""Stands where a name or a time is required, and the other tool's file has none."""

Source = Literal["llm_bench", "llama-bench"]


class Imported(Frozen):
    kind: Literal["imported"] = "imported"
    source: Source
    figures: dict[str, int | float]
    """By the keys and definitions of our metrics. What the tool does not report is absent."""
    row_values: dict[str, Scalar | None] = {}
    """What the file says, or leaves unknown, where a row would otherwise show one of our defaults."""
    claimed_tok_s: float | None = None
    """The tool's own throughput, where that is not what its times give."""
    maybe_cached: bool = False
    """The file has the signs of a prompt that came from the prefix cache."""
