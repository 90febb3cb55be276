"""Which rows of two sides did the same work."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

from ovbench.analysis.rows import Row, varies

COMPARED_KEYS = ("decode_tok_s", "ttft_ms")

Pair = tuple[Row, Row]
Alike = TypeVar("Alike", bound=Sequence[Row])


def is_imported(row: Row) -> bool:
    return bool(row["source"] != "ovbench")


def same_work(a_rows: Sequence[Row], b_rows: Sequence[Row]) -> list[Pair]:
    """Of rows that have figures, in the order of B."""
    a_rows, b_rows = ([row for row in rows if row.readings] for rows in (a_rows, b_rows))
    if any(map(is_imported, (*a_rows, *b_rows))):
        return _by_lengths(a_rows, b_rows)
    of_a = {row.work: row for row in a_rows}
    return [(twin, row) for row in b_rows if (twin := of_a.get(row.work))]


def without_uneven_answers(alike: Sequence[Alike]) -> list[Alike]:
    """Each item holds the rows of one workload. Speed depends on how long the answer is, so where the
    cases stopped at different tokens, fixed mode alone stands for that prompt."""
    forced = {rows[0]["workload"] for rows in alike if rows[0]["mode"] == "fixed"}
    return [
        rows
        for rows in alike
        if rows[0]["mode"] == "fixed"
        or rows[0]["workload"] not in forced
        or not varies(rows, "output_tokens")
    ]


def lengths(row: Row) -> str:
    sizes = [f"{row['input_tokens']:.0f} in", f"{row['output_tokens']:.0f} out"]
    return " ".join([*sizes, *(f"{key} {row[key]}" for key in ("batch", "beams", "turn") if row[key] > 1)])


def _by_lengths(a_rows: Sequence[Row], b_rows: Sequence[Row]) -> list[Pair]:
    """Another tool's prompts are unknown. Each figure of a row is used once, with the row most like it."""
    candidates = [pair for pair in itertools.product(a_rows, b_rows) if _same_size(*pair)]
    used: set[tuple[int, str]] = set()
    pairs = []
    for pair in sorted(candidates, key=_distance):
        figures = {(id(row), key) for row in pair for key in _shared_keys(*pair)}
        if figures and used.isdisjoint(figures):
            used |= figures
            pairs.append(pair)
    order = {id(row): index for index, row in enumerate(b_rows)}
    return sorted(pairs, key=lambda pair: order[id(pair[1])])


def _shared_keys(a: Row, b: Row) -> list[str]:
    return [key for key in COMPARED_KEYS if a[key] and b[key]]


def _same_size(a: Row, b: Row) -> bool:
    if any(a[key] != b[key] for key in ("batch", "beams", "turn")):
        return False
    same_input, same_output = (a[key] == b[key] for key in ("input_tokens", "output_tokens"))
    # llama-bench times reading and writing in tests of their own.
    if 0 in (a["output_tokens"], b["output_tokens"]):
        return bool(same_input and (a["cache"] == "warm") == (b["cache"] == "warm"))
    if (a["ttft_ms"] is None) != (b["ttft_ms"] is None):
        return bool(same_output)
    return bool(same_input and same_output)


def _distance(pair: Pair) -> tuple[float, ...]:
    a, b = pair
    return (
        abs(a["input_tokens"] - b["input_tokens"]),
        *(a[key] != b[key] for key in ("mode", "prompt_id", "depth")),
    )
