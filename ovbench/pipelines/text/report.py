"""What generated text adds to a report: its sentences, its sections and its outputs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import TYPE_CHECKING

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import SpeedRow, group_rows, varies
from ovbench.pipelines.text.analysis import KEYS, loops_in_words, row_values, speed_in_words
from ovbench.pipelines.text.findings import made_up_prompt, text_findings
from ovbench.pipelines.text.glance import glance
from ovbench.pipelines.text.metrics import METRICS, trial_figures, trial_timing
from ovbench.pipelines.text.prompting import abridged
from ovbench.pipelines.text.repetition import loop_in_text
from ovbench.pipelines.text.tables import case_table, legend, timing_table
from ovbench.report.overview import figure_cell
from ovbench.report.part import Asked, Cell, Part, Piece, Section, Written
from ovbench.report.ranking import speed_statements
from ovbench.report.statements import Rank, Statement
from ovbench.report.subject import Subject
from ovbench.schema.axes import WORKLOAD_AXES
from ovbench.schema.text import counted

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart


_MOST_WRITERS = 6
_CASE_LEGEND = "First request: TTFT right after loading, before any warm-up."


def outputs_by_prompt(analysed: Analysed) -> Iterator[Asked]:
    """Equal outputs are shown once."""
    rows = [row for row in analysed.rows if row.samples]
    name = case_namer(rows)
    # Two tokenizers or templates make two prompts of one length.
    by_prompt: dict[tuple[str, str], list[SpeedRow]] = defaultdict(list)
    for row in (row for own in group_rows(rows, "workload") for row in own):
        by_prompt[row["workload"], _prompt(row)].append(row)
    for (workload, prompt), own in by_prompt.items():
        alike: dict[tuple[object, ...], list[SpeedRow]] = defaultdict(list)
        for row in own:
            output = row.shown.outputs[0]
            alike[row["mode"], output.answer, output.tail, output.end_token_at].append(row)
        outputs = [
            Written(_writers([name(row) for row in same]), _remarks(same[0]), pieces_of(same[0]))
            for same in alike.values()
        ]
        yield Asked(workload, prompt, outputs)


def pieces_of(row: SpeedRow) -> list[Piece]:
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


def _remarks(row: SpeedRow) -> list[str]:
    output = row.shown.outputs[0]
    remarks = [f"{row['mode']} mode", counted(output.token_count, "token")]
    if output.end_token_at:
        remarks.append(f"answer ends at token {output.end_token_at:,}")
    if period := row["answer_loop_period"] or row["loop_period"]:
        where = "the answer" if row["answer_loop_period"] else "the tail" if output.tail else "the output"
        remarks.append(f"{where} loops every {counted(period, row.repetition_unit)}")
    return remarks


def _prompt(row: SpeedRow) -> str:
    workload = row.workload
    if workload.input_tokens:
        return made_up_prompt(row) or f"[Prose, cut or repeated to {counted(workload.input_tokens, 'token')}]"
    turns = workload.prompt.turns
    text = abridged(turns[min(row["turn"], len(turns)) - 1])
    pictures = [PurePath(one.path).name for one in workload.prompt.images]
    pictures += [f"a made-up picture of {workload.image_size} pixels"] * bool(workload.image_size)
    text = f"[With {', '.join(pictures)}]\n" * bool(pictures and row["turn"] == 1) + text
    return (f"[After {counted(workload.depth, 'token')} of filler]\n" if workload.depth else "") + text


def _statements(subject: Subject) -> Iterator[Statement]:
    yield from speed_statements(subject, speed_in_words)
    for text in loops_in_words(subject.analysed):
        yield Statement(Rank.OUTPUT, text)


def _sections(subject: Subject) -> Iterator[Section]:
    if rows := subject.analysed.rows:
        only_prompts_vary = not any(varies(rows, key) for key in ("turn", *(a.key for a in WORKLOAD_AXES)))
        all_ran = all(row.readings for row in rows)
        has_schema = any(row["json_schema"] for row in rows)
        in_overview = len(subject.summaries) > 1 and only_prompts_vary and all_ran and not has_schema
        yield Section("Cases", [case_table(rows)], _CASE_LEGEND, is_detail=bool(subject.summaries))
        yield Section("Speed", [timing_table(rows)], legend(rows), is_detail=in_overview)


def _overview_cells(analysed: Analysed, summary: CaseSummary) -> Iterator[Cell]:
    rows = analysed.rows_of_case(summary.first)
    own = [row for row in rows if row["loop_period"] or row["answer_loop_period"]]
    where = "answer" if any(row["answer_loop_period"] for row in own) else "tail" if own else None
    yield Cell("loops in", where or "", {"loops_in": where})
    with_schema = [row for row in rows if row["valid_share"] is not None]
    least_valid = min(with_schema, key=lambda row: row["valid_share"], default=None)
    yield figure_cell(least_valid, "valid_share")._replace(heading="valid JSON")


def _charts(subject: Subject) -> Iterator[tuple[str, "Chart | None"]]:
    from ovbench.pipelines.text.charts import text_charts

    return text_charts(subject)


PART = Part(
    metrics=METRICS,
    keys=KEYS,
    timing=trial_timing,
    figures=trial_figures,
    row_values=row_values,
    findings=text_findings,
    statements=_statements,
    overview=_overview_cells,
    glance=glance,
    sections=_sections,
    charts=_charts,
    outputs=outputs_by_prompt,
)
