"""The tables of speed, the same on the terminal, in Markdown and on the page."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.profiles import SHORT_TOKENS
from ovbench.analysis.row_names import method, some_are_warned
from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.pipelines.text.metrics import hides_its_end
from ovbench.report.tables import (
    Column,
    Table,
    host_and_case_columns,
    make_table,
    metric_column,
    span_column,
    text_column,
)
from ovbench.schema.axes import RECIPE_KEYS, trait_word

OCCASIONAL_COLUMNS = {
    "vision_ms": "vision ms",
    "acceptance_rate": "guesses taken",
    "valid_share": "valid JSON",
    "grammar_compile_ms": "grammar ms",
    "joules_per_token": "joules /token",
}
"""The headings of figures that only some rows have."""


def timing_table(rows: Sequence[SpeedRow]) -> Table:
    ttft = metric_column("TTFT ms", "ttft_ms")
    occasional = [key for key in OCCASIONAL_COLUMNS if any(row[key] is not None for row in rows)]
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
        metric_column("TPOT ms", "tpot_ms"),
        metric_column("tok/s", "decode_tok_s"),
        *_span_column(rows, "decode_tok_s"),
        *(metric_column(OCCASIONAL_COLUMNS[key], key) for key in occasional),
        *([metric_column("batch tok/s", "total_tok_s")] if any(row["batch"] > 1 for row in rows) else []),
        Column("answer repeats", lambda row: repetition_cell(row, "answer_")),
    ]
    if any(row["tail_longest_run"] for row in rows):
        columns.append(Column("tail repeats", lambda row: repetition_cell(row, "tail_")))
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
    if any(repetition_cell(row, "answer_").endswith("t") for row in rows):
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


def repetition_cell(row: SpeedRow, part: str) -> str:
    share = metric_of("repeat_4gram").show(row[f"{part}repeat_4gram"])
    share += "t" if share != "-" and row["repetition_basis"] == "text" else ""
    return f"loop {share}" if row[f"{part}loop_period"] else share
