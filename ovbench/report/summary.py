"""The summary that people read, the same on the terminal, in Markdown and on the page."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ovbench.analysis.conditions import case_namer, method
from ovbench.analysis.intervals import relative_reach
from ovbench.analysis.metrics import METRICS, hides_its_end
from ovbench.analysis.names import trait_word
from ovbench.analysis.rows import Row, group_rows, varies
from ovbench.analysis.traits import RECIPE_KEYS


@dataclass(frozen=True)
class Column:
    heading: str
    cell: Callable[[Row], str]
    numeric: bool = True


@dataclass(frozen=True)
class Table:
    headings: list[str]
    numeric: list[bool]
    cells: list[list[str]]


def make_table(columns: Sequence[Column], rows: Sequence[Row]) -> Table:
    return Table(
        [column.heading for column in columns],
        [column.numeric for column in columns],
        [[column.cell(row) for column in columns] for row in rows],
    )


def text_column(heading: str, key: str) -> Column:
    return Column(heading, lambda row: str(row[key] or "-"), numeric=False)


def metric_column(heading: str, key: str) -> Column:
    return Column(heading, lambda row: _figure(row, key))


def case_column(rows: Sequence[Row]) -> Column:
    """Without a label that several cases share. The host has a column of its own."""
    name = case_namer((row.values | {"host": ""} for row in rows), short=varies(rows, "case"))
    return Column("case", lambda row: name(row.values), numeric=False)


def timing_table(rows: Sequence[Row]) -> Table:
    several_cases = varies(rows, "case")
    columns = [
        *([text_column("host", "host")] if varies(rows, "host") else []),
        *([case_column(rows)] if several_cases else []),
        *_method_column(rows),
        text_column("prompt", "workload"),
        text_column("mode", "mode"),
        metric_column("in", "input_tokens"),
        metric_column("out", "output_tokens"),
        Column("answer ends", _ending),
        Column("TTFT ms", _ttft),
        *_reach_column(rows, "ttft_ms"),
        *([] if several_cases else [metric_column("TPOT ms", "tpot_ms")]),
        metric_column("tok/s", "decode_tok_s"),
        *_reach_column(rows, "decode_tok_s"),
        *_column_if_known(rows, "guesses taken", "acceptance_rate"),
        *_column_if_known(rows, "joules /token", "joules_per_token"),
        *([metric_column("batch tok/s", "total_tok_s")] if any(row["batch"] > 1 for row in rows) else []),
        Column("answer repeats", lambda row: _repetition(row, "answer_")),
    ]
    if any(row["tail_longest_run"] for row in rows):
        columns.append(Column("tail repeats", lambda row: _repetition(row, "tail_")))
    if any(row["warnings"] for row in rows):
        columns.append(Column("!", lambda row: "!" if row["warnings"] else "", numeric=False))
    # The cases of one prompt and mode stand together, since those are what a reader compares.
    return make_table(columns, [row for alike in group_rows(rows, "workload", "mode") for row in alike])


def case_table(rows: Sequence[Row]) -> Table:
    firsts = [next((row for row in own if row.readings), own[0]) for own in group_rows(rows, "host", "case")]
    columns = [
        *([text_column("host", "host")] if varies(rows, "host") else []),
        case_column(rows),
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


def legend(rows: Sequence[Row]) -> str:
    fewest, most = (pick(row["trials"] for row in rows) for pick in (min, max))
    trials = f"{fewest} to {most}" if fewest < most else most
    bases = {row["interval_basis"] for row in rows}
    parts = [
        f"Medians of {trials} trials." if most > 1 else "",
        "No chat template was applied." if all(row["templated"] is False for row in rows) else "",
        "±: the wider side of the 95% interval over processes." if "processes" in bases else "",
        "±*: the 95% interval within a single process, which is too narrow; --rounds 3 gives a true one."
        if "single-process" in bases
        else "",
        "TTFT: time to the first token.",
        "" if varies(rows, "case") else "TPOT: time for each later one.",
        "Answer ends: at which token the model stopped; what fixed mode forces after it is the tail.",
        "Repeats: share of token 4-grams seen before.",
        "First request: TTFT right after loading, before any warm-up.",
        "!: a warning or error concerns this row." if any(row["warnings"] for row in rows) else "",
        "Warm: part of the prompt was cached." if any(row["cache"] == "warm" for row in rows) else "",
        *method_notes(rows),
    ]
    return " ".join(filter(None, parts))


def _weights_column(rows: Sequence[Row]) -> Column:
    """With what differs among the exports of one format, unless the case's name says it."""

    def cell(row: Row) -> str:
        alike = [other.values for other in rows if other["weights"] == row["weights"]]
        differing = [key for key in RECIPE_KEYS if len({values.get(key) for values in alike}) > 1]
        words = [trait_word(key, row.values.get(key)) for key in differing]
        return " ".join([row["weights"] or "-", *(word for word in words if word not in row["case"])])

    return Column("weights", cell, numeric=False)


def _method_column(rows: Sequence[Row]) -> list[Column]:
    def cell(row: Row) -> str:
        return (", ".join(method(row.values)) or "runtime").removeprefix("from ").removesuffix(" clock")

    # Every turn of a chat is streamed, and its table has no room to say so in each row.
    alike = {cell(row) for row in rows} in ({"runtime"}, {"streamed"})
    return [] if alike else [Column("timed by", cell, numeric=False)]


def method_notes(rows: Sequence[Row]) -> Iterator[str]:
    methods = {mark for row in rows for mark in method(row.values)}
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
    forced = {row["length_forced_by"] for row in rows if row.is_served}
    if "masked_eos" in forced:
        yield "A server held the fixed length by forbidding end tokens, which changes its text."
    if "none" in forced:
        yield "A server could not be held to the fixed length."
    if any(row.samples and hides_its_end(row.samples[0].generation) for row in rows):
        yield "Not told: a server that runs on does not say where the answer ended."


def _figure(row: Row, key: str) -> str:
    estimated = row[key] is not None and key in row["estimates"]
    return ("~" if estimated else "") + METRICS[key].show(row[key])


def _column_if_known(rows: Sequence[Row], heading: str, key: str) -> list[Column]:
    return [metric_column(heading, key)] if any(row[key] is not None for row in rows) else []


def _reach_column(rows: Sequence[Row], key: str) -> list[Column]:
    def cell(row: Row) -> str:
        reach = relative_reach(row, key)
        mark = "*" if row["interval_basis"] == "single-process" else ""
        return "-" if reach is None else (f"{reach:.0%}" if reach < 1 else ">99%") + mark

    return [Column("±", cell)] if any(row["interval_basis"] for row in rows) else []


def _device(row: Row) -> str:
    ran_on = row["execution_device"]
    return str(row["device"] or "-") + (f" ({ran_on})" if ran_on and ran_on != row["device"] else "")


def _ending(row: Row) -> str:
    if not row.samples:
        return "-" if row.readings else "FAILED"
    if row["finish_reason"] == "cancelled":
        return "stopped"
    if row["end_token_at"]:
        return f"at {row['end_token_at']:,}"
    return "not told" if hides_its_end(row.samples[0].generation) else "not yet"


def _ttft(row: Row) -> str:
    return ("warm " if row["cache"] == "warm" else "") + _figure(row, "ttft_ms")


def _repetition(row: Row, part: str) -> str:
    share = METRICS["repeat_4gram"].show(row[f"{part}repeat_4gram"])
    share += "t" if share != "-" and row["repetition_basis"] == "text" else ""
    return f"loop {share}" if row[f"{part}loop_period"] else share
