"""Average the lines of llm_bench's reports in the way that llm_bench does."""

import statistics
from collections.abc import Sequence

from ovbench.features.llm_bench.iterations import Line


def field_values(lines: Sequence[Line], field: str) -> list[float]:
    """Return the values of one of llm_bench's fields, from those lines that have one."""
    values = [getattr(line.figures, field) for line in lines]
    return [value for value in values if value is not None]


def field_mean(lines: Sequence[Line], field: str) -> float | None:
    """Return the mean of one of llm_bench's fields, or None if no line has it."""
    values = field_values(lines, field)
    return statistics.fmean(values) if values else None


def mean_throughput(lines: Sequence[Line]) -> float | None:
    """Return the tokens/s that go with the mean time per token, or None if no line has a throughput."""
    rates = [line.total_tok_s for line in lines if line.total_tok_s]
    return statistics.harmonic_mean(rates) if rates else None
