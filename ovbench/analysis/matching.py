"""Which case is compared with which, and which of their rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.rows import Row, group_rows
from ovbench.analysis.traits import case_traits
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt

_LISTED_CASES = 12


@dataclass(frozen=True)
class Side:
    """The rows of one case on one host."""

    name: str
    source: Analysed
    rows: list[Row]


@dataclass(frozen=True)
class Match:
    a: Side
    b: Side

    @property
    def paired(self) -> bool:
        """Only the rounds of one run on one host were interleaved."""
        return self.a.source is self.b.source and self.a.rows[0].host == self.b.rows[0].host

    @property
    def alternated(self) -> bool:
        return self.paired and self.a.source.record.schedule.alternated

    @property
    def row_pairs(self) -> list[tuple[Row, Row]]:
        """The same work on both sides, where both finished it."""
        of_a = {_work(row): row for row in self.a.rows if row.samples}
        return [(of_a[_work(row)], row) for row in self.b.rows if row.samples and _work(row) in of_a]


def matches_within(run: Analysed, baseline: str | None) -> list[Match]:
    """Every other case against the baseline case that is most like it."""
    sides = _sides(run)
    if len(sides) < 2:
        raise InputError(
            "this result has only one case, so there is nothing to compare it with.",
            "Give a second result folder: ovbench compare A B",
        )
    chosen = _baselines(sides, baseline)
    return [
        Match(_most_alike(side, chosen), side) for side in sides if not any(side is one for one in chosen)
    ]


def matches_between(a: Analysed, b: Analysed, names: tuple[str, str]) -> list[Match]:
    of_a, of_b = _sides(a), _sides(b)
    found = [(alike, side) for side in of_b if of_a and _is_twin(alike := _most_alike(side, of_a), side)]
    if not found and 1 in (len(of_a), len(of_b)):
        found = list(itertools.product(of_a, of_b))
    if not found:
        raise InputError(
            f"{names[0]} and {names[1]} have no case in common: {_listing(of_a)} against {_listing(of_b)}.",
            "Run the same plan for both, with the same labels.",
        )
    single = len(of_a) == len(of_b) == 1
    return [
        Match(
            *(
                Side(name if single else f"{name}: {side.name}", side.source, side.rows)
                for name, side in zip(names, pair, strict=True)
            )
        )
        for pair in found
    ]


def _sides(run: Analysed) -> list[Side]:
    return [Side(rows[0]["case"], run, rows) for rows in group_rows(run.rows, "host", "case")]


def _work(row: Row) -> tuple[str, int]:
    # The content, not the stored key: two chats call their first conversation the same.
    return row.workload.id, row["turn"]


def _baselines(sides: Sequence[Side], wanted: str | None) -> list[Side]:
    """By full name, else by label, else by words of the name such as "int8" or "1 thread"."""
    if wanted is None:
        return [sides[0]]
    for chosen in (
        [side for side in sides if side.name == wanted],
        [side for side in sides if side.rows[0].case.label == wanted],
        [side for side in sides if f" {wanted.lower()} " in f" {side.name.lower()} "],
    ):
        if chosen:
            # Where every case has that label, its first case is meant.
            return chosen if len(chosen) < len(sides) else chosen[:1]
    raise InputError(f'no case is called "{excerpt(wanted)}".', f"Give --baseline one of: {_listing(sides)}.")


def _unlike(one: Side, other: Side) -> set[str]:
    first, second = (
        {"label": side.rows[0].case.label, **case_traits(side.rows[0].case)} for side in (one, other)
    )
    return {key for key in first | second if first.get(key) != second.get(key)}


def _most_alike(side: Side, candidates: Sequence[Side]) -> Side:
    return min(candidates, key=lambda candidate: len(_unlike(side, candidate)))


def _is_twin(one: Side, other: Side) -> bool:
    return not _unlike(one, other) - {"python"}


def _listing(sides: Sequence[Side]) -> str:
    names = ", ".join(f'"{side.name}"' for side in sides[:_LISTED_CASES]) or "no finished trial"
    return names + (", ..." if len(sides) > _LISTED_CASES else "")
