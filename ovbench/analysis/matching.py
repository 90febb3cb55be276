"""Which case is compared with which."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.comparison import Pair
from ovbench.analysis.identity import identities
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.analysis.same_work import same_work
from ovbench.schema.axes import RECIPE_KEYS, Traits, case_traits
from ovbench.schema.errors import InputError
from ovbench.schema.model import require_alike
from ovbench.schema.text import excerpt, listed

_LISTED_CASES = 12
# Two results are often made to compare these, so they do not keep a case from its partner.
_MAY_DIFFER_BETWEEN_RESULTS = {"python", *RECIPE_KEYS}


@dataclass(frozen=True)
class Side:
    """The rows of one case on one host."""

    name: str
    rows: list[SpeedRow]

    @property
    def first(self) -> SpeedRow:
        return self.rows[0]

    @cached_property
    def traits(self) -> Traits:
        return {"label": self.first.case.label, **case_traits(self.first.case)}

    @property
    def origin(self) -> tuple[str, str | None]:
        """The names of its host and, where several were merged, of its result."""
        return self.first["host"], self.first["result"]


@dataclass(frozen=True)
class Match:
    a: Side
    b: Side

    @property
    def imported(self) -> bool:
        return self.a.first.is_imported or self.b.first.is_imported

    @property
    def is_of_our_processes(self) -> bool:
        """Whether we loaded both models ourselves, anew for each round."""
        return not self.imported and self.a.first.runs_in_worker and self.b.first.runs_in_worker

    @cached_property
    def row_pairs(self) -> list[Pair]:
        """The same work on both sides, where both finished it."""
        return same_work(self.a.rows, self.b.rows)


def matches_within(run: Analysed, baseline: str | None) -> list[Match]:
    """Set every other case against the baseline case that is most like it."""
    sides = sides_of(run)
    if len(sides) < 2:
        raise InputError(
            "this result has only one case, so there is nothing to compare it with.",
            "Give a second result: ovbench compare A B",
        )
    baselines = _usual_baselines(run, sides) if baseline is None else _named_baselines(sides, baseline)
    chosen = set(map(id, baselines))
    return [Match(_most_alike(side, baselines), side) for side in sides if id(side) not in chosen]


def matches_between(a: Analysed, b: Analysed, names: tuple[str, str]) -> list[Match]:
    """Set each case of B against the same case in A."""
    a_name, b_name = names
    require_alike({a_name: a.record.kind, b_name: b.record.kind})
    a_sides, b_sides = sides_of(a), sides_of(b)
    pairs = _same_cases(a, b, a_sides, b_sides)
    if not pairs and 1 in (len(a_sides), len(b_sides)):
        pairs = list(itertools.product(a_sides, b_sides))
    if not pairs and a_sides and any(side.first.is_imported for side in (*a_sides, *b_sides)):
        pairs = [(alike, side) for side in b_sides for alike in _least_in_conflict(side, a_sides)]
    if not pairs:
        raise InputError(
            f"{a_name} and {b_name} have no case in common: {_listing(a_sides)} against {_listing(b_sides)}.",
            "Run the same plan for both, with the same labels.",
        )
    if len(a_sides) == len(b_sides) == 1:
        return [Match(Side(a_name, a_sides[0].rows), Side(b_name, b_sides[0].rows))]
    return [
        Match(Side(f"{a_name}: {a_side.name}", a_side.rows), Side(f"{b_name}: {b_side.name}", b_side.rows))
        for a_side, b_side in pairs
    ]


def sides_of(run: Analysed) -> list[Side]:
    name = case_namer(run.rows)
    return [Side(name(rows[0]), rows) for rows in group_rows(run.rows, "host", "case")]


def _same_cases(
    a: Analysed, b: Analysed, a_sides: Sequence[Side], b_sides: Sequence[Side]
) -> list[tuple[Side, Side]]:
    """Pair cases by their identity, and failing that by their label and their main settings."""
    in_a, in_b = identities(a.record), identities(b.record)
    pairs = []
    for b_side in b_sides:
        wanted = in_b[b_side.first.case_id]
        partners = [side for side in a_sides if in_a[side.first.case_id] == wanted]
        if not partners:
            partners = [side for side in a_sides if _unlike(side, b_side) <= _MAY_DIFFER_BETWEEN_RESULTS]
        if partners:
            pairs.append((_most_alike(b_side, partners), b_side))
    return pairs


def _usual_baselines(run: Analysed, sides: Sequence[Side]) -> list[Side]:
    chosen = []
    for side in sides:
        if (side.first.trials[0].host_id, side.first.case_id) in run.usual_baselines:
            chosen.append(side)
    return chosen if 0 < len(chosen) < len(sides) else [sides[0]]


def _named_baselines(sides: Sequence[Side], wanted: str) -> list[Side]:
    """Find cases by full name, label, host or result, else by words of the name such as "1 thread"."""
    for chosen in (
        [side for side in sides if wanted in (side.name, side.first["case"])],
        [side for side in sides if side.first.case.label == wanted],
        [side for side in sides if wanted in side.origin],
        [side for side in sides if f" {wanted.lower()} " in f" {side.first['case'].lower()} "],
    ):
        if chosen:
            # Where every case has that label, its first case is meant.
            return chosen if len(chosen) < len(sides) else chosen[:1]
    raise InputError(f'no case is called "{excerpt(wanted)}".', f"Give --baseline one of: {_listing(sides)}.")


def _unlike(side: Side, other: Side) -> set[str]:
    first, second = side.traits, other.traits
    return {key for key in first | second if first.get(key) != second.get(key)}


def _most_alike(side: Side, candidates: Sequence[Side]) -> Side:
    def distance(candidate: Side) -> int:
        elsewhere = sum(ours != theirs for ours, theirs in zip(side.origin, candidate.origin, strict=True))
        other_processor = side.first.host.cpu != candidate.first.host.cpu
        return len(_unlike(side, candidate)) + elsewhere + other_processor

    return min(candidates, key=distance)


def _least_in_conflict(side: Side, candidates: Sequence[Side]) -> list[Side]:
    """Choose by the settings that both sides state, since another tool states few."""

    def conflicts(candidate: Side) -> int:
        unlike = _unlike(side, candidate)
        return sum(None not in (side.traits.get(key), candidate.traits.get(key)) for key in unlike)

    fewest = min(map(conflicts, candidates))
    return [candidate for candidate in candidates if conflicts(candidate) == fewest]


def _listing(sides: Sequence[Side]) -> str:
    return listed((f'"{side.name}"' for side in sides), _LISTED_CASES) or "no finished trial"
