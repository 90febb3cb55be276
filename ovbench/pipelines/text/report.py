"""The tables of speed and the outputs, the same on the terminal, in Markdown and on the page."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import TYPE_CHECKING

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.profiles import SHORT_TOKENS
from ovbench.analysis.row_names import case_namer, method, some_are_warned
from ovbench.analysis.rows import SpeedRow, group_rows, varies
from ovbench.analysis.standings import Standing
from ovbench.pipelines.text.analysis import KEYS, loops_in_words, row_values, speed_in_words
from ovbench.pipelines.text.findings import made_up_prompt, text_findings
from ovbench.pipelines.text.metrics import METRICS, hides_its_end, trial_figures, trial_timing
from ovbench.pipelines.text.prompting import abridged
from ovbench.pipelines.text.repetition import loop_in_text
from ovbench.report.part import Asked, Cell, Part, Piece, Section, Written
from ovbench.report.ranking import speed_statements
from ovbench.report.statements import Rank, Statement
from ovbench.report.subject import Subject
from ovbench.report.tables import (
    Column,
    Table,
    host_and_case_columns,
    make_table,
    metric_column,
    span_column,
    text_column,
)
from ovbench.schema.axes import RECIPE_KEYS, WORKLOAD_AXES, trait_word
from ovbench.schema.text import counted

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart


_MOST_WRITERS = 6
_CASE_LEGEND = "First request: TTFT right after loading, before any warm-up."


def timing_table(rows: Sequence[SpeedRow]) -> Table:
    ttft = metric_column("TTFT ms", "ttft_ms")
    columns = [
        *host_and_case_columns(rows),
        *_method_column(rows),
        text_column("prompt", "workload"),
        text_column("mode", "mode"),
        metric_column("in", "input_tokens"),
        metric_column("out", "output_tokens"),
        Column("answer ends", _ending),
        Column(ttft.heading, lambda row: "warm " * (row["cache"] == "warm") + ttft.cell(row)),
        *_span_column(rows, "ttft_ms"),
        *_column_if_known(rows, "vision ms", "vision_ms"),
        metric_column("TPOT ms", "tpot_ms"),
        metric_column("tok/s", "decode_tok_s"),
        *_span_column(rows, "decode_tok_s"),
        *_column_if_known(rows, "guesses taken", "acceptance_rate"),
        *_column_if_known(rows, "valid JSON", "valid_share"),
        *_column_if_known(rows, "grammar ms", "grammar_compile_ms"),
        *_column_if_known(rows, "joules /token", "joules_per_token"),
        *([metric_column("batch tok/s", "total_tok_s")] if any(row["batch"] > 1 for row in rows) else []),
        Column("answer repeats", lambda row: _repetition(row, "answer_")),
    ]
    if any(row["tail_longest_run"] for row in rows):
        columns.append(Column("tail repeats", lambda row: _repetition(row, "tail_")))
    if some_are_warned(row["warnings"] for row in rows):
        columns.append(Column("!", lambda row: "!" if row["warnings"] else "", numeric=False))
    # The cases of one prompt and mode stand together, since those are what a reader compares.
    return make_table(columns, [row for alike in group_rows(rows, "workload", "mode") for row in alike])


def case_table(rows: Sequence[SpeedRow]) -> Table:
    firsts = [next((row for row in own if row.readings), own[0]) for own in group_rows(rows, "host", "case")]
    columns = [
        *host_and_case_columns(rows, always_case=True),
        *_method_column(firsts),
        _weights_column(firsts),
        Column("device", _device, numeric=False),
        Column("threads", lambda row: str(row["threads"] or "-")),
        text_column("attention", "attention"),
        metric_column("load s", "load_s"),
        metric_column("first request ms", "first_request_ttft_ms"),
        metric_column("peak MiB", "peak_rss_mb"),
        *_column_if_known(firsts, "device MiB", "device_memory_mb"),
    ]
    return make_table(columns, firsts)


def _trials_in_words(rows: Sequence[SpeedRow]) -> str:
    """A short trial counts only where it stands in for a whole one."""
    short = [sum("steps" not in reading.lost for reading in row.short) for row in rows]
    counts = [row["trials"] + count for row, count in zip(rows, short, strict=True)]
    if max(counts) < 2:
        return ""
    trials = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else max(counts)
    if any(short):
        return f"Each row is of {trials} trials, up to {max(short)} of them only {SHORT_TOKENS} tokens long."
    return f"Each row is of {trials} trials."


def legend(rows: Sequence[SpeedRow]) -> str:
    parts = [
        _trials_in_words(rows),
        "No chat template was applied." if all(row["templated"] is False for row in rows) else "",
        "TTFT: time to the first token.",
        "TPOT: time for each later one.",
        "Answer ends: at which token the model stopped; what fixed mode forces after it is the tail.",
        "Repeats: share of token 4-grams seen before.",
        "!: a warning or error concerns this row."
        if some_are_warned(row["warnings"] for row in rows)
        else "",
        "Grammar: the first compiling of the schema, which TTFT does not include."
        * any(row["grammar_compile_ms"] is not None for row in rows),
        "Warm: part of the prompt was cached." if any(row["cache"] == "warm" for row in rows) else "",
        *method_notes(rows),
    ]
    return " ".join(filter(None, parts))


def _weights_column(rows: Sequence[SpeedRow]) -> Column:
    """With what differs among the exports of one format, unless the case's name says it."""

    def cell(row: SpeedRow) -> str:
        alike = [other.values for other in rows if other["weights"] == row["weights"]]
        differing = [key for key in RECIPE_KEYS if len({values.get(key) for values in alike}) > 1]
        words = [trait_word(key, row.values.get(key)) for key in differing]
        return " ".join([row["weights"] or "-", *(word for word in words if word not in row["case"])])

    return Column("weights", cell, numeric=False)


def _method_column(rows: Sequence[SpeedRow]) -> list[Column]:
    def cell(row: SpeedRow) -> str:
        return (", ".join(method(row)) or "runtime").removeprefix("from ").removesuffix(" clock")

    # Every turn of a chat is streamed, and its table has no room to say so in each row.
    alike = {cell(row) for row in rows} in ({"runtime"}, {"streamed"})
    return [] if alike else [Column("timed by", cell, numeric=False)]


def method_notes(rows: Sequence[SpeedRow]) -> Iterator[str]:
    methods = {mark for row in rows for mark in method(row)}
    if "client clock" in methods:
        yield "Client: timed as the stream arrived, so HTTP and the server's queue and tokenizer are in it."
    if "streamed" in methods:
        yield "Streamed: the runtime's clock, while text was being shown, which costs a little."
    if sources := dict.fromkeys(row["source"] for row in rows if row["source"] != "ovbench"):
        yield f"Rows timed by {' or '.join(sources)} are imported, and follow that tool's definitions."
    if any(row["estimates"] for row in rows):
        yield "~: an estimate."
    if any(_repetition(row, "answer_").endswith("t") for row in rows):
        yield "t: repeats were counted on the words of the text, since there are no token ids."
    forced = {row["length_forced_by"] for row in rows if not row.runs_in_worker}
    if "masked_eos" in forced:
        yield "A server held the fixed length by forbidding end tokens, which changes its text."
    if "none" in forced:
        yield "A server could not be held to the fixed length."
    if any(row.samples and hides_its_end(row.samples[0].generation) for row in rows):
        yield "Unknown: a server that runs on does not say where the answer ended."


def _column_if_known(rows: Sequence[SpeedRow], heading: str, key: str) -> list[Column]:
    return [metric_column(heading, key)] if any(row[key] is not None for row in rows) else []


def _span_column(rows: Sequence[SpeedRow], key: str) -> list[Column]:
    return [span_column(rows, key)] if any(row["interval_basis"] for row in rows) else []


def _device(row: SpeedRow) -> str:
    ran_on = row["execution_device"]
    return str(row["device"] or "-") + (f" ({ran_on})" if ran_on and ran_on != row["device"] else "")


def _ending(row: SpeedRow) -> str:
    if not row.samples:
        return "-" if row.readings else "FAILED"
    if row["finish_reason"] == "cancelled":
        return "stopped"
    if row["finish_reason"] == "repetition":
        return f"cut at {row['output_tokens']:,}"
    if row["end_token_at"]:
        return f"at {row['end_token_at']:,}"
    return "unknown" if hides_its_end(row.samples[0].generation) else f"past {row['output_tokens']:,}"


def _repetition(row: SpeedRow, part: str) -> str:
    share = metric_of("repeat_4gram").show(row[f"{part}repeat_4gram"])
    share += "t" if share != "-" and row["repetition_basis"] == "text" else ""
    return f"loop {share}" if row[f"{part}loop_period"] else share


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
        in_overview = len(subject.standings) > 1 and only_prompts_vary and all_ran and not has_schema
        yield Section("Cases", [case_table(rows)], _CASE_LEGEND, is_detail=bool(subject.standings))
        yield Section("Speed", [timing_table(rows)], legend(rows), is_detail=in_overview)


def _loop_cell(analysed: Analysed, standing: Standing) -> Iterator[Cell]:
    rows = analysed.rows_of_case(standing.first)
    own = [row for row in rows if row["loop_period"] or row["answer_loop_period"]]
    where = "answer" if any(row["answer_loop_period"] for row in own) else "tail" if own else None
    yield Cell("loops in", where or "", {"loops_in": where})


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
    overview=_loop_cell,
    sections=_sections,
    charts=_charts,
    outputs=outputs_by_prompt,
)
