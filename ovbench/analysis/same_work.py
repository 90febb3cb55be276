"""Which rows of two cases did the same work."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ovbench.analysis.catalogue import headlines
from ovbench.analysis.comparison import Pair
from ovbench.analysis.rows import SpeedRow, varies
from ovbench.schema.case import Media, Workload

Alike = TypeVar("Alike", bound=Sequence[SpeedRow])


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
    if any(row.is_imported for row in (*a_finished, *b_finished)):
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
