"""Pair the rows of two cases that did the same work, so that their figures can be compared.

Our own rows are paired by what the model was sent. Of a row that was imported from another tool, only the
lengths of its prompt and output are known, so it is paired by those. A row without `readings` has no
successful trial. The "headline figures" are those by which cases are ranked, such as decode speed and TTFT.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ovbench.analysis.catalogue import headlines
from ovbench.analysis.comparison import Pair
from ovbench.analysis.rows import SpeedRow, varies
from ovbench.schema.case import Media, Workload

WorkloadRows = TypeVar("WorkloadRows", bound=Sequence[SpeedRow])


class Work(NamedTuple):
    """What a row asked of its case, by which it is found again in another case or result."""

    content: str
    """The id of its workload without names."""
    twin: int
    """A number that tells apart the rows of one case that have the same content under different names."""
    turn: int


def without_names(workload: Workload) -> Workload:
    """Copy a workload with only what the model is sent.

    The names of its files, its prompt and its JSON Schema change no work, and neither does a transcript.
    """
    images = tuple(_without_path(image) for image in workload.prompt.images)
    prompt = workload.prompt.model_copy(update={"id": "", "images": images})
    audio = _without_path(workload.audio) if workload.audio else None
    return workload.model_copy(
        update={"prompt": prompt, "audio": audio, "json_schema": None, "transcript": None}
    )


def _without_path(media: Media) -> Media:
    return media.model_copy(update={"path": ""})


def rows_by_work(case_rows: Sequence[SpeedRow]) -> dict[Work, SpeedRow]:
    """Return the rows of one case by their work, in the order in which they are given."""
    work_by_row: dict[SpeedRow, Work] = {}
    twin_counts: Counter[tuple[str, int]] = Counter()
    # Twins are numbered by name, so that the order in which they were given does not matter.
    for row in sorted(case_rows, key=lambda row: (row.workload.prompt.id, row.work)):
        content = without_names(row.workload).id
        turn = row["turn"]
        work_by_row[row] = Work(content, twin_counts[content, turn], turn)
        twin_counts[content, turn] += 1
    return {work_by_row[row]: row for row in case_rows}


def same_work(a_rows: Sequence[SpeedRow], b_rows: Sequence[SpeedRow]) -> list[Pair]:
    """Pair the rows of two cases that did the same work and have figures, in the order of B."""
    a_finished = [row for row in a_rows if row.readings]
    b_finished = [row for row in b_rows if row.readings]
    if any(row.is_imported for row in (*a_finished, *b_finished)):
        return _pair_by_lengths(a_finished, b_finished)
    partners = _partners_by_content(a_rows, b_rows)
    pairs = []
    for b_row in b_finished:
        a_row = partners.get(b_row)
        if a_row is not None and a_row.readings:
            pairs.append((a_row, b_row))
    return pairs


def _partners_by_content(a_rows: Sequence[SpeedRow], b_rows: Sequence[SpeedRow]) -> dict[SpeedRow, SpeedRow]:
    """Map each row of B to the row of A whose model was sent the same, if there is one."""
    # Rows that agree in their names too, which `row.work` includes, are paired first.
    a_by_named_work = {row.work: row for row in a_rows}
    partners = {}
    for b_row in b_rows:
        if b_row.work in a_by_named_work:
            partners[b_row] = a_by_named_work[b_row.work]
    taken = set(partners.values())
    left_in_a = rows_by_work([row for row in a_rows if row not in taken])
    left_in_b = rows_by_work([row for row in b_rows if row not in partners])
    for work, b_row in left_in_b.items():
        if work in left_in_a:
            partners[b_row] = left_in_a[work]
    return partners


def in_fair_modes(alike: Sequence[WorkloadRows]) -> list[WorkloadRows]:
    """Where a workload ran in both modes, drop the mode that would compare the cases unfairly, if one would.

    Each item of `alike` holds the rows of one workload in one mode, with a row for each case. Speed depends
    on how long the answer is, so eos mode is dropped where the answers differ in length. But fixed mode is
    dropped instead where it timed speculative decoding on the text that it forced after the answer.
    """
    eos_workloads = {rows[0]["workload"] for rows in alike if rows[0]["mode"] == "eos"}
    with_fair_drafting = []
    for rows in alike:
        has_eos_stand_in = rows[0]["workload"] in eos_workloads
        if not (has_eos_stand_in and any(drafts_forced_text(row) for row in rows)):
            with_fair_drafting.append(rows)

    fixed_workloads = {rows[0]["workload"] for rows in with_fair_drafting if rows[0]["mode"] == "fixed"}
    kept = []
    for rows in with_fair_drafting:
        first = rows[0]
        has_fixed_stand_in = first["mode"] != "fixed" and first["workload"] in fixed_workloads
        if has_fixed_stand_in and varies(rows, "output_tokens"):
            continue
        kept.append(rows)
    return kept


def drafts_forced_text(row: SpeedRow) -> bool:
    """Tell whether speculative decoding ran on past the end token, where text is often easy to predict."""
    if not row.case.speculation or not row.samples or not row["end_token_at"]:
        return False
    return bool(row["end_token_at"] < row["output_tokens"])


def lengths_in_words(row: SpeedRow) -> str:
    """Describe the size of a row's work, as in "512 in 128 out batch 4"."""
    words = f"{row['input_tokens']:.0f} in {row['output_tokens']:.0f} out"
    for key in ("batch", "beams", "turn"):
        if row[key] > 1:
            words += f" {key} {row[key]}"
    return words


def _pair_by_lengths(a_rows: Sequence[SpeedRow], b_rows: Sequence[SpeedRow]) -> list[Pair]:
    """Pair rows of the same size, the most alike first, and return the pairs in the order of B.

    A row can be in two pairs, as with llama-bench's separate tests for prefill and for decoding, but each of
    its headline figures is used only once.
    """
    candidates = [(a, b) for a, b in itertools.product(a_rows, b_rows) if _is_same_size(a, b)]
    used_figures: set[tuple[SpeedRow, str]] = set()
    pairs = []
    for a, b in sorted(candidates, key=_distance):
        shared_keys = [key for key in headlines() if a[key] and b[key]]
        figures = set(itertools.product((a, b), shared_keys))
        if figures and used_figures.isdisjoint(figures):
            used_figures |= figures
            pairs.append((a, b))
    position_in_b = {row: index for index, row in enumerate(b_rows)}
    return sorted(pairs, key=lambda pair: position_in_b[pair[1]])


def _is_same_size(a: SpeedRow, b: SpeedRow) -> bool:
    """Tell whether two rows have the same lengths, as far as those matter for the figures that both have."""
    if any(a[key] != b[key] for key in ("batch", "beams", "turn")):
        return False
    same_input: bool = a["input_tokens"] == b["input_tokens"]
    same_output: bool = a["output_tokens"] == b["output_tokens"]
    # llama-bench has separate tests for prefill, which has no output, and for decoding, which has no TTFT.
    if a["output_tokens"] == 0 or b["output_tokens"] == 0:
        return same_input and _what_was_cached(a) == _what_was_cached(b)
    only_one_has_ttft = (a["ttft_ms"] is None) != (b["ttft_ms"] is None)
    if only_one_has_ttft:
        return same_output
    return same_input and same_output


def _what_was_cached(row: SpeedRow) -> str:
    if row["cached_depth"]:
        return f"a context of {row['depth']} tokens"
    return "the prompt" if row["cache"] == "warm" else "nothing"


def _distance(pair: Pair) -> tuple[float, ...]:
    """Return a key that sorts the pairs of the most alike rows first."""
    a, b = pair
    return (
        abs(a["input_tokens"] - b["input_tokens"]),
        a["mode"] != b["mode"],
        a["prompt_id"] != b["prompt_id"],
        a["depth"] != b["depth"],
    )
