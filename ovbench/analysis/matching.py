"""Decide which case is compared with which, within one result or between two.

A `Side` is one case with its rows. A `Match` sets side B against side A, which is the baseline. A case's
"identity" is its model and the settings that were asked for, which stay the same from one result to the next.
"""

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
# Two results are often made to compare Python environments or ways to compress, so a match allows for those.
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
        """Its label and its value on each sweep axis."""
        return {"label": self.first.case.label, **case_traits(self.first.case)}

    @property
    def origin(self) -> tuple[str, str | None]:
        """The names of its host and, where several were merged, of its result."""
        return self.first["host"], self.first["result"]


@dataclass(frozen=True)
class Match:
    """Two cases to compare. `a` is the baseline."""

    a: Side
    b: Side

    @property
    def imported(self) -> bool:
        """Whether another tool measured either side."""
        return self.a.first.is_imported or self.b.first.is_imported

    @property
    def is_of_our_processes(self) -> bool:
        """Whether we loaded both models ourselves, anew for each round."""
        return not self.imported and self.a.first.runs_in_worker and self.b.first.runs_in_worker

    @cached_property
    def row_pairs(self) -> list[Pair]:
        """The pairs of rows in which both sides did the same work, and finished it."""
        return same_work(self.a.rows, self.b.rows)


def matches_within(run: Analysed, baseline: str | None) -> list[Match]:
    """Choose the baselines of a result, and match every other case with the one that is most like it.

    `baseline` is what the user gave with --baseline, which may fit several cases.
    """
    sides = sides_of(run)
    if len(sides) < 2:
        raise InputError(
            "this result has only one case, so there is nothing to compare it with.",
            "Give a second result: ovbench compare A B",
        )
    baselines = _default_baselines(run, sides) if baseline is None else _named_baselines(sides, baseline)
    baseline_ids = {id(side) for side in baselines}
    others = [side for side in sides if id(side) not in baseline_ids]
    return [Match(_most_alike(side, baselines), side) for side in others]


def matches_between(a: Analysed, b: Analysed, names: tuple[str, str]) -> list[Match]:
    """Match each case of result B with the same case in result A. `names` are those of the two results.

    If they share no case, and one has a single case, that is matched with every case of the other. Failing
    that, if another tool measured any case, each case of B is matched with those of A whose settings conflict
    least with its own. Raise an InputError if nothing matches.
    """
    a_name, b_name = names
    require_alike({a_name: a.record.kind, b_name: b.record.kind})
    a_sides = sides_of(a)
    b_sides = sides_of(b)
    matches = _same_cases(a, b, a_sides, b_sides) or _fallback_matches(a_sides, b_sides)
    if not matches:
        raise InputError(
            f"{a_name} and {b_name} have no case in common: {_listing(a_sides)} against {_listing(b_sides)}.",
            "Run the same plan for both, with the same labels.",
        )
    if len(a_sides) == len(b_sides) == 1:
        return [Match(Side(a_name, a_sides[0].rows), Side(b_name, b_sides[0].rows))]
    named = []
    for match in matches:
        a_side = Side(f"{a_name}: {match.a.name}", match.a.rows)
        b_side = Side(f"{b_name}: {match.b.name}", match.b.rows)
        named.append(Match(a_side, b_side))
    return named


def sides_of(run: Analysed) -> list[Side]:
    """Return a side for each host and case that has rows of speed."""
    name_case = case_namer(run.rows)
    return [Side(name_case(rows[0]), rows) for rows in group_rows(run.rows, "host", "case")]


def _same_cases(a: Analysed, b: Analysed, a_sides: Sequence[Side], b_sides: Sequence[Side]) -> list[Match]:
    """Match cases by identity, or else by all traits but those that may differ. B's others are left out."""
    a_identities = identities(a.record)
    b_identities = identities(b.record)
    matches = []
    for b_side in b_sides:
        wanted = b_identities[b_side.first.case_id]
        partners = [side for side in a_sides if a_identities[side.first.case_id] == wanted]
        if not partners:
            partners = [
                side for side in a_sides if _differing_keys(side, b_side) <= _MAY_DIFFER_BETWEEN_RESULTS
            ]
        if partners:
            matches.append(Match(_most_alike(b_side, partners), b_side))
    return matches


def _fallback_matches(a_sides: Sequence[Side], b_sides: Sequence[Side]) -> list[Match]:
    """Match the cases of two results that have none in common, where that makes sense."""
    if len(a_sides) == 1 or len(b_sides) == 1:
        return [Match(a_side, b_side) for a_side, b_side in itertools.product(a_sides, b_sides)]
    has_imported = any(side.first.is_imported for side in (*a_sides, *b_sides))
    if not a_sides or not has_imported:
        return []
    matches = []
    for b_side in b_sides:
        for a_side in _least_in_conflict(b_side, a_sides):
            matches.append(Match(a_side, b_side))
    return matches


def _default_baselines(run: Analysed, sides: Sequence[Side]) -> list[Side]:
    """Return the result's `usual_baselines`, or its first case if they are none or all of its cases."""
    chosen = []
    for side in sides:
        host_id = side.first.trials[0].host_id
        if (host_id, side.first.case_id) in run.usual_baselines:
            chosen.append(side)
    if 0 < len(chosen) < len(sides):
        return chosen
    return [sides[0]]


def _named_baselines(sides: Sequence[Side], wanted: str) -> list[Side]:
    """Find cases by full name, else by label, else by host or result, else by words such as "1 thread"."""
    by_name = [side for side in sides if wanted in (side.name, side.first["case"])]
    by_label = [side for side in sides if side.first.case.label == wanted]
    by_origin = [side for side in sides if wanted in side.origin]
    by_words = [side for side in sides if _has_words(side.first["case"], wanted)]
    chosen = by_name or by_label or by_origin or by_words
    if not chosen:
        raise InputError(
            f'no case is called "{excerpt(wanted)}".', f"Give --baseline one of: {_listing(sides)}."
        )
    # A name that fits every case would leave nothing to compare, so it stands for the first.
    if len(chosen) == len(sides):
        return chosen[:1]
    return chosen


def _has_words(name: str, words: str) -> bool:
    """Tell whether a name holds these whole words, in capitals or not."""
    return f" {words.lower()} " in f" {name.lower()} "


def _differing_keys(side: Side, other: Side) -> set[str]:
    """Return the keys of the traits in which two sides differ."""
    keys = side.traits.keys() | other.traits.keys()
    return {key for key in keys if side.traits.get(key) != other.traits.get(key)}


def _most_alike(side: Side, candidates: Sequence[Side]) -> Side:
    return min(candidates, key=lambda candidate: _count_differences(side, candidate))


def _count_differences(side: Side, other: Side) -> int:
    """Count the traits in which two sides differ, and one each for another host, result or processor."""
    count = len(_differing_keys(side, other))
    for own_name, other_name in zip(side.origin, other.origin, strict=True):
        if own_name != other_name:
            count += 1
    if side.first.host.cpu != other.first.host.cpu:
        count += 1
    return count


def _least_in_conflict(side: Side, candidates: Sequence[Side]) -> list[Side]:
    """Return all the candidates that have the fewest conflicts with `side`."""
    fewest = min(_count_conflicts(side, candidate) for candidate in candidates)
    return [candidate for candidate in candidates if _count_conflicts(side, candidate) == fewest]


def _count_conflicts(side: Side, other: Side) -> int:
    """Count the differences among the settings that both sides state, since another tool states few."""
    count = 0
    for key in _differing_keys(side, other):
        if side.traits.get(key) is not None and other.traits.get(key) is not None:
            count += 1
    return count


def _listing(sides: Sequence[Side]) -> str:
    """List the sides' names for an error message."""
    names = [f'"{side.name}"' for side in sides]
    return listed(names, _LISTED_CASES) or "no finished trial"
