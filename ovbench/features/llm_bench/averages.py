"""Average the lines of llm_bench's reports in the way that llm_bench does.

A `Line` is one generation, or one turn of a chat. Every line that is passed in counts, so the caller leaves
out the warm-ups. A `field` is the name of any numeric field of `formats.Iteration`, such as "first_latency".
"""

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
    """Return the mean decode throughput of the whole batch in tokens/s, or None if no line has one.

    llm_bench averages the times per token and inverts that mean, which is the harmonic mean of the rates.
    """
    # A rate of 0 has no time per token, so it is left out like a missing one.
    rates = [line.total_tok_s for line in lines if line.total_tok_s]
    return statistics.harmonic_mean(rates) if rates else None
