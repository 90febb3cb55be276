"""What the models wrote, by prompt, in pieces that the page can highlight."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ovbench.analysis.conditions import case_namer
from ovbench.analysis.quality import QualityRow
from ovbench.analysis.repetition import loop_in_text
from ovbench.analysis.rows import Row, group_rows
from ovbench.schema.text import counted

MOST_OUTPUTS = 1000
_LONGEST_PROMPT = 1500
_MOST_WRITERS = 6


@dataclass(frozen=True)
class Piece:
    text: str
    marks: tuple[str, ...]
    """Of end, tail and loop."""


@dataclass(frozen=True)
class Written:
    writers: str
    remarks: list[str]
    pieces: list[Piece]


@dataclass(frozen=True)
class Asked:
    name: str
    prompt: str
    outputs: list[Written]


def outputs_by_prompt(rows: Sequence[Row]) -> tuple[list[Asked], int]:
    """Equal outputs are shown once. The number says how many were left out for lack of room."""
    rows = [row for row in rows if row.samples]
    name = case_namer(row.values for row in rows)
    asked, room, left_out = [], MOST_OUTPUTS, 0
    for own in group_rows(rows, "workload"):
        alike: dict[tuple[object, ...], list[Row]] = defaultdict(list)
        for row in own:
            output = row.shown.outputs[0]
            alike[row["mode"], output.answer, output.tail, output.end_token_at].append(row)
        shown = list(alike.values())[:room]
        room, left_out = room - len(shown), left_out + len(alike) - len(shown)
        if shown:
            outputs = [
                Written(_writers([name(row.values) for row in same]), _remarks(same[0]), pieces_of(same[0]))
                for same in shown
            ]
            asked.append(Asked(own[0]["workload"], _prompt(own[0]), outputs))
    return asked, left_out


def partings(quality: Sequence[QualityRow]) -> list[Asked]:
    """Greedy continuations beside the reference's, where they differ."""
    name = case_namer(quality)
    asked: dict[tuple[str, str, str], Asked] = {}
    differing = [(row, one) for row in quality for one in row["greedy_outputs"] or () if one["parts_at"]]
    for row, one in differing[:MOST_OUTPUTS]:
        key = row["reference"], one["opening"], one["reference_text"]
        if key not in asked:
            reference = Written(row["reference"], ["the reference"], [Piece(one["reference_text"], ())])
            asked[key] = Asked(f"Passage {len(asked) + 1}", one["opening"], [reference])
        remark = f"parts from the reference at token {one['parts_at']:,}"
        asked[key].outputs.append(Written(name(row), [remark], [Piece(one["text"], ())]))
    return list(asked.values())


def pieces_of(row: Row) -> list[Piece]:
    output = row.shown.outputs[0]
    answer, tail = output.answer, output.tail or ""
    # The text of an end token is not in the answer, but that of a stop string may be.
    end = (output.end_token or "[end]") if output.end_token_at else ""
    text = answer + end + tail
    spans = {"end": (len(answer), len(answer + end)), "tail": (len(answer + end), len(text))}
    loops = []
    if row["answer_loop_period"] and (loop := loop_in_text(answer)):
        loops.append((loop.start, len(answer)))
    if row["loop_period"] and (loop := loop_in_text(text)):
        loops.append((loop.start, len(text)))
    marked = [*spans.items(), *(("loop", span) for span in loops)]
    cuts = sorted({0, len(text), *(edge for _, span in marked for edge in span)})
    return [
        Piece(
            text[start:stop],
            tuple(dict.fromkeys(mark for mark, (a, b) in marked if a <= start and stop <= b)),
        )
        for start, stop in pairwise(cuts)
    ]


def _writers(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_WRITERS:,} more" if len(names) > _MOST_WRITERS else ""
    return "; ".join(names[:_MOST_WRITERS]) + more


def _remarks(row: Row) -> list[str]:
    output = row.shown.outputs[0]
    remarks = [f"{row['mode']} mode", counted(output.token_count, "token")]
    if output.end_token_at:
        remarks.append(f"answer ends at token {output.end_token_at:,}")
    if period := row["answer_loop_period"] or row["loop_period"]:
        where = "the answer" if row["answer_loop_period"] else "the tail" if output.tail else "the output"
        remarks.append(f"{where} loops every {counted(period, row.repetition_unit)}")
    return remarks


def _prompt(row: Row) -> str:
    workload = row.workload
    turns = workload.prompt.turns
    text = turns[min(row["turn"], len(turns)) - 1]
    if len(text) > _LONGEST_PROMPT:
        half = _LONGEST_PROMPT // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} more characters]\n{text[-half:]}"
    if workload.input_tokens:
        return f"[Prose, cut or repeated to {counted(workload.input_tokens, 'token')}]"
    return (f"[After {counted(workload.depth, 'token')} of filler]\n" if workload.depth else "") + text
