"""Arrange the prompts and the generated texts for the report, with end tokens, tails and loops marked.

The "answer" is an output up to its end token. The "tail" is what fixed mode forces after that. A row sums
up one workload on one case. Its `samples` are its trials, and `shown` is the generation whose text is shown.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.pipelines.text.findings import made_up_prompt
from ovbench.pipelines.text.prompting import abridged
from ovbench.pipelines.text.repetition import loop_in_text
from ovbench.report.part import OutputSpan, PromptOutputs, ShownOutput
from ovbench.schema.case import Workload, turn_positions
from ovbench.schema.functions import entries_of
from ovbench.schema.text import counted, listed

_MOST_CASE_NAMES = 6


class _Mark(NamedTuple):
    """A stretch of an output's characters that is shown in a style of its own."""

    name: str
    start: int
    stop: int


def outputs_by_prompt(analysed: Analysed) -> Iterator[PromptOutputs]:
    """Yield each prompt with its outputs. Equal outputs are shown once, with the cases that wrote them."""
    rows = [row for row in analysed.rows if row.samples]
    name_case = case_namer(rows)
    for workload_rows in group_rows(rows, "workload"):
        # Two tokenizers or templates make two prompts of one length.
        rows_by_prompt: dict[str, list[SpeedRow]] = defaultdict(list)
        for row in workload_rows:
            rows_by_prompt[_prompt_text(row)].append(row)
        for prompt, prompt_rows in rows_by_prompt.items():
            outputs = []
            for equal_rows in _group_by_output(prompt_rows):
                case_names = listed(map(name_case, equal_rows), _MOST_CASE_NAMES, "; ")
                outputs.append(_shown_output(case_names, equal_rows[0]))
            yield PromptOutputs(prompt_rows[0]["workload"], prompt, outputs)


def _shown_output(case_names: str, row: SpeedRow) -> ShownOutput:
    return ShownOutput(
        writers=case_names,
        remarks=_remarks(row),
        pieces=_pieces(row),
        thought=_thought_pieces(row),
        has_only_thought=row.shown.outputs[0].is_only_thought,
    )


def _group_by_output(rows: Sequence[SpeedRow]) -> list[list[SpeedRow]]:
    groups: dict[tuple[object, ...], list[SpeedRow]] = defaultdict(list)
    for row in rows:
        output = row.shown.outputs[0]
        key = (row["mode"], output.thought, output.answer, output.tail, output.end_token_at)
        groups[key].append(row)
    return list(groups.values())


def _pieces(row: SpeedRow) -> list[OutputSpan]:
    """Cut a row's output wherever its end token, its tail or a loop starts or stops, and mark each piece."""
    output = row.shown.outputs[0]
    answer = output.answer
    # The text of an end token is not in the answer, but that of a stop string may be.
    end_token = ""
    if output.end_token_at:
        end_token = output.end_token or "[end]"
    text = answer + end_token + (output.tail or "")
    tail_start = len(answer) + len(end_token)

    marks = [_Mark("end", len(answer), tail_start), _Mark("tail", tail_start, len(text))]
    if row["answer_loop_period"] and (loop := loop_in_text(answer)):
        marks.append(_Mark("loop", loop.start, len(answer)))
    if row["loop_period"] and (loop := loop_in_text(text)):
        marks.append(_Mark("loop", loop.start, len(text)))
    return _marked(text, marks)


def _thought_pieces(row: SpeedRow) -> list[OutputSpan]:
    thought = row.shown.outputs[0].thought
    marks = []
    if row["thought_loop_period"] and (loop := loop_in_text(thought)):
        marks.append(_Mark("loop", loop.start, len(thought)))
    return _marked(thought, marks)


def _marked(text: str, marks: Sequence[_Mark]) -> list[OutputSpan]:
    cuts = {0, len(text)}
    for mark in marks:
        cuts |= {mark.start, mark.stop}
    pieces = []
    for start, stop in pairwise(sorted(cuts)):
        names = [mark.name for mark in marks if mark.start <= start and stop <= mark.stop]
        distinct_names = tuple(dict.fromkeys(names))
        pieces.append(OutputSpan(text[start:stop], distinct_names))
    return pieces


def _remarks(row: SpeedRow) -> list[str]:
    """List an output's mode and length, where its answer ends, and what loops in it."""
    output = row.shown.outputs[0]
    remarks = [f"{row['mode']} mode", counted(output.token_count, "token")]
    if output.thinking_tokens:
        remarks.append(f"{output.thinking_tokens:,} of them thought")
    if output.end_token_at:
        remarks.append(f"answer ends at token {output.end_token_at:,}")
    period = row["answer_loop_period"] or row["thought_loop_period"] or row["loop_period"]
    if period:
        if row["answer_loop_period"]:
            part = "the answer"
        elif row["thought_loop_period"]:
            part = "the thought"
        elif output.tail:
            part = "the tail"
        else:
            part = "the output"
        remarks.append(f"{part} loops every {counted(period, row.repetition_unit)}")
    return remarks


def _tool_notes(workload: Workload, turn: int) -> list[str]:
    """Say in brackets which tools a turn was sent with, and whether it is the result of one."""
    notes = []
    names = [tool["function"]["name"] for tool in entries_of(workload.formatting.tools)]
    if names:
        notes.append(f"[With {counted(len(names), 'tool')}: {listed(names)}]")
    prompt = workload.prompt
    if prompt.recorded:
        position = turn_positions(prompt.recorded)[turn - 1]
        speaker = "A tool's result" if prompt.recorded[position].role == "tool" else "The user's message"
        if earlier := len(prompt.history) + position:
            notes.append(f"[{speaker}, after {counted(earlier, 'recorded message')}]")
    return notes


def _prompt_text(row: SpeedRow) -> str:
    """Return the row's prompt as it is shown, with notes in brackets on filler and pictures before it."""
    workload = row.workload
    if workload.input_tokens:
        return made_up_prompt(row) or f"[Prose, cut or repeated to {counted(workload.input_tokens, 'token')}]"
    turns = workload.prompt.turns
    turn = min(row["turn"], len(turns))
    text = abridged(turns[turn - 1])
    text = "\n".join([*_tool_notes(workload, turn), text])
    pictures = [PurePath(image.path).name for image in workload.prompt.images]
    if workload.image_size:
        pictures.append(f"a made-up picture of {workload.image_size} pixels")
    if pictures and row["turn"] == 1:
        text = f"[With {', '.join(pictures)}]\n{text}"
    if workload.depth:
        text = f"[After {counted(workload.depth, 'token')} of filler]\n{text}"
    return text
