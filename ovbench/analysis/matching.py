"""Which case is compared with which, and which of their rows did the same work."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.metrics import headlines
from ovbench.analysis.names import case_namer
from ovbench.analysis.rows import SpeedRow, group_rows, varies
from ovbench.schema.axes import RECIPE_KEYS, Traits, case_traits
from ovbench.schema.case import Media, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.model import require_alike
from ovbench.schema.text import excerpt, listed

Pair = tuple[SpeedRow, SpeedRow]
Alike = TypeVar("Alike", bound=Sequence[SpeedRow])
_LISTED_CASES = 12


def is_imported(row: SpeedRow) -> bool:
    return bool(row["source"] != "ovbench")


class Work(NamedTuple):
    """What a row asked of its case, by which it is found again in another case or result."""

    content: str
    twin: int
    """Tells apart the rows of one case that have the same content under different names."""
    turn: int


def without_names(workload: Workload) -> Workload:
    """Leave only what the model is sent. A file's name, a prompt's id and a transcript change no work."""

    def unnamed(media: Media) -> Media:
        return media.model_copy(update={"path": ""})

    images = tuple(map(unnamed, workload.prompt.images))
    return workload.model_copy(
        update={
            "prompt": workload.prompt.model_copy(update={"id": "", "images": images}),
            "audio": unnamed(workload.audio) if workload.audio else None,
            "json_schema": None,
            "transcript": None,
        }
    )


def rows_by_work(case_rows: Sequence[SpeedRow]) -> dict[Work, SpeedRow]:
    """Key the rows of one case by their work, and keep their order."""
    works: dict[int, Work] = {}
    seen: Counter[tuple[str, int]] = Counter()
    # Twins are numbered by name, so that the order in which they were given does not matter.
    for row in sorted(case_rows, key=lambda row: (row.workload.prompt.id, row.work)):
        content, turn = without_names(row.workload).id, row["turn"]
        works[id(row)] = Work(content, seen[content, turn], turn)
        seen[content, turn] += 1
    return {works[id(row)]: row for row in case_rows}


def same_work(a_rows: Sequence[SpeedRow], b_rows: Sequence[SpeedRow]) -> list[Pair]:
    """Pair the rows of two cases that did the same work and have figures, in the order of B."""
    a_finished = [row for row in a_rows if row.readings]
    b_finished = [row for row in b_rows if row.readings]
    if any(map(is_imported, (*a_finished, *b_finished))):
        return _by_lengths(a_finished, b_finished)
    # Rows that also have the same name go together first.
    named_alike = {row.work: row for row in a_rows}
    partners = {id(row): named_alike[row.work] for row in b_rows if row.work in named_alike}
    taken = set(map(id, partners.values()))
    left_in_a = rows_by_work([row for row in a_rows if id(row) not in taken])
    left_in_b = rows_by_work([row for row in b_rows if id(row) not in partners])
    for work in left_in_a.keys() & left_in_b.keys():
        partners[id(left_in_b[work])] = left_in_a[work]
    pairs = [(partners[id(row)], row) for row in b_finished if id(row) in partners]
    return [(a, b) for a, b in pairs if a.readings]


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


def lengths(row: SpeedRow) -> str:
    sizes = [f"{row['input_tokens']:.0f} in", f"{row['output_tokens']:.0f} out"]
    return " ".join([*sizes, *(f"{key} {row[key]}" for key in ("batch", "beams", "turn") if row[key] > 1)])


def _by_lengths(a_rows: Sequence[SpeedRow], b_rows: Sequence[SpeedRow]) -> list[Pair]:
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


def _shared_keys(a: SpeedRow, b: SpeedRow) -> list[str]:
    return [key for key in headlines() if a[key] and b[key]]


def _same_size(a: SpeedRow, b: SpeedRow) -> bool:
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


@dataclass(frozen=True)
class Side:
    """The rows of one case on one host."""

    name: str
    source: Analysed
    rows: list[SpeedRow]

    @property
    def imported(self) -> bool:
        return is_imported(self.rows[0])

    @cached_property
    def traits(self) -> Traits:
        return {"label": self.rows[0].case.label, **case_traits(self.rows[0].case)}

    @property
    def place(self) -> tuple[str, str | None]:
        """The names of its host and, where several were merged, of its result."""
        return self.rows[0]["host"], self.rows[0].values.get("result")


@dataclass(frozen=True)
class Match:
    a: Side
    b: Side

    @property
    def paired(self) -> bool:
        """Only the rounds of one of our runs on one host were interleaved."""
        one_run = self.a.source is self.b.source and not self.imported
        one_host = self.a.rows[0].host == self.b.rows[0].host
        return one_run and one_host and self.a.source.record.schedule.interleaved

    @property
    def imported(self) -> bool:
        return self.a.imported or self.b.imported

    @property
    def alternated(self) -> bool:
        return self.paired and self.a.source.record.schedule.alternated

    @cached_property
    def row_pairs(self) -> list[Pair]:
        """The same work on both sides, where both finished it."""
        return same_work(self.a.rows, self.b.rows)


def matches_within(run: Analysed, baseline: str | None) -> list[Match]:
    """Every other case against the baseline case that is most like it."""
    sides = sides_of(run)
    if len(sides) < 2:
        raise InputError(
            "this result has only one case, so there is nothing to compare it with.",
            "Give a second result: ovbench compare A B",
        )
    chosen = (baseline is None and _fleet_baselines(run, sides)) or _baselines(sides, baseline)
    return [
        Match(_most_alike(side, chosen), side) for side in sides if not any(side is one for one in chosen)
    ]


def matches_between(a: Analysed, b: Analysed, names: tuple[str, str]) -> list[Match]:
    require_alike({names[0]: a.record.kind, names[1]: b.record.kind})
    of_a, of_b = sides_of(a), sides_of(b)
    found = [(alike, side) for side in of_b if of_a and _is_twin(alike := _most_alike(side, of_a), side)]
    if not found and 1 in (len(of_a), len(of_b)):
        found = list(itertools.product(of_a, of_b))
    if not found and of_a and any(side.imported for side in (*of_a, *of_b)):
        found = [(alike, side) for side in of_b for alike in _least_in_conflict(side, of_a)]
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


def sides_of(run: Analysed) -> list[Side]:
    name = case_namer(row.values for row in run.rows)
    return [
        Side(name(rows[0].values), run.result_of(rows[0].values), rows)
        for rows in group_rows(run.rows, "host", "case")
    ]


def _fleet_baselines(run: Analysed, sides: Sequence[Side]) -> list[Side]:
    """Hosts are set against the first host. Where they shared the cases, each share has its own baseline."""
    fleet = run.record.fleet
    if fleet is None:
        return []
    if fleet.shared_by:
        share_of = {(each.host_id, key): each for each in fleet.assignments for key in each.case_ids}
        firsts: dict[tuple[str, str], Side] = {}
        for side in sides:
            assignment = share_of[side.rows[0].host.id, side.rows[0].case_id]
            firsts.setdefault((assignment.host_id, assignment.share), side)
        chosen = list(firsts.values())
    else:
        chosen = [side for side in sides if side.place == sides[0].place]
    return chosen if len(chosen) < len(sides) else []


def _baselines(sides: Sequence[Side], wanted: str | None) -> list[Side]:
    """By full name, label, host or result, else by words of the name such as "int8" or "1 thread"."""
    if wanted is None:
        return [sides[0]]
    for chosen in (
        [side for side in sides if wanted in (side.name, side.rows[0]["case"])],
        [side for side in sides if side.rows[0].case.label == wanted],
        [side for side in sides if wanted in side.place],
        [side for side in sides if f" {wanted.lower()} " in f" {side.rows[0]['case'].lower()} "],
    ):
        if chosen:
            # Where every case has that label, its first case is meant.
            return chosen if len(chosen) < len(sides) else chosen[:1]
    raise InputError(f'no case is called "{excerpt(wanted)}".', f"Give --baseline one of: {_listing(sides)}.")


def _unlike(one: Side, other: Side) -> set[str]:
    first, second = one.traits, other.traits
    return {key for key in first | second if first.get(key) != second.get(key)}


def _most_alike(side: Side, candidates: Sequence[Side]) -> Side:
    def distance(candidate: Side) -> int:
        elsewhere = sum(own != its for own, its in zip(side.place, candidate.place, strict=True))
        return len(_unlike(side, candidate)) + elsewhere

    return min(candidates, key=distance)


def _least_in_conflict(side: Side, candidates: Sequence[Side]) -> list[Side]:
    """Another tool states few settings, and only those that both sides state can disagree."""
    conflicts = [
        sum(None not in (side.traits.get(key), each.traits.get(key)) for key in _unlike(side, each))
        for each in candidates
    ]
    return [each for each, count in zip(candidates, conflicts, strict=True) if count == min(conflicts)]


def _is_twin(one: Side, other: Side) -> bool:
    return not _unlike(one, other) - {"python", *RECIPE_KEYS}


def _listing(sides: Sequence[Side]) -> str:
    return listed((f'"{side.name}"' for side in sides), _LISTED_CASES) or "no finished trial"
