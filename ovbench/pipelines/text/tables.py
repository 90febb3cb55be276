"""Build the tables of cases and of speed, which are the same on the terminal, in Markdown and on the page.

A row sums up the trials of one workload on one case. Its `readings` are those trials, and its `samples` are
the ones that ovbench generated itself, and did not import. The "answer" is an output up to its end token, and
the "tail" is what fixed mode forces after that. `runs_in_worker` is false for a server's row.
"""

from collections.abc import Iterator, Sequence

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.profiles import SHORT_TOKENS
from ovbench.analysis.row_names import condition_marks, some_are_warned, timing_marks
from ovbench.analysis.rows import SpeedRow, any_has, group_rows
from ovbench.pipelines.text.streams import hides_its_end
from ovbench.report.tables import (
    Column,
    Table,
    host_and_case_columns,
    interval_column,
    make_table,
    metric_column,
    text_column,
)
from ovbench.schema.axes import RECIPE_KEYS, trait_word

OCCASIONAL_COLUMNS = {
    "vision_ms": "vision ms",
    "acceptance_rate": "drafts accepted",
    "valid_share": "valid JSON",
    "grammar_compile_ms": "grammar ms",
    "joules_per_token": "joules /token",
}
"""The headings of figures that only some rows have."""


def timing_table(rows: Sequence[SpeedRow]) -> Table:
    """Build the table with a line for each row. A column that would tell nothing is left out."""
    columns = [
        *host_and_case_columns(rows),
        *_method_column(rows),
        text_column("prompt", "workload"),
        text_column("mode", "mode"),
        metric_column("in", "input_tokens"),
        *_column_if_known(rows, "cached", "cached_depth"),
        metric_column("out", "output_tokens"),
        Column("answer ends", _ending_cell),
        *_thought_columns(rows),
        _ttft_column(),
        *_interval_column(rows, "ttft_ms"),
        *_prefill_columns(rows),
        metric_column("TPOT ms", "tpot_ms"),
        metric_column("tok/s", "decode_tok_s"),
        *_interval_column(rows, "decode_tok_s"),
    ]
    for key, heading in OCCASIONAL_COLUMNS.items():
        columns += _column_if_known(rows, heading, key)
    if any(row["batch"] > 1 for row in rows):
        columns.append(metric_column("batch tok/s", "total_tok_s"))
    if any_has(rows, "thinking_tokens"):
        columns.append(Column("thought repeats", lambda row: repetition_cell(row, "thought_")))
    columns.append(Column("answer repeats", lambda row: repetition_cell(row, "answer_")))
    # Every tail, and only a tail, has this figure.
    if any(row["tail_longest_run"] for row in rows):
        columns.append(Column("tail repeats", lambda row: repetition_cell(row, "tail_")))
    if some_are_warned(row["warnings"] for row in rows):
        columns.append(Column("!", lambda row: "!" if row["warnings"] else "", numeric=False))
    # The cases of one prompt and mode stand together, since those are what a reader compares.
    ordered_rows = []
    for alike in group_rows(rows, "workload", "mode"):
        ordered_rows += alike
    return make_table(columns, ordered_rows)


def case_table(rows: Sequence[SpeedRow]) -> Table:
    """Build the table with a line for each case, which shows its settings, its load time and its memory."""
    first_rows = []
    for case_rows in group_rows(rows, "host", "case"):
        measured = [row for row in case_rows if row.readings]
        first_rows.append(measured[0] if measured else case_rows[0])
    columns = [
        *host_and_case_columns(rows, always_case=True),
        *_method_column(first_rows),
        _weights_column(first_rows),
        Column("device", _device_cell, numeric=False),
        Column("threads", lambda row: str(row["threads"] or "-")),
        text_column("attention", "attention"),
        metric_column("load s", "load_s"),
        metric_column("first request ms", "first_request_ttft_ms"),
        metric_column("peak MiB", "peak_rss_mb"),
        *_column_if_known(first_rows, "device MiB", "device_memory_mb"),
    ]
    return make_table(columns, first_rows)


def legend(rows: Sequence[SpeedRow]) -> str:
    """Write the text under the table of speed, which explains its columns and marks."""
    sentences = []
    if trials := _trials_in_words(rows):
        sentences.append(trials)
    if all(row["templated"] is False for row in rows):
        sentences.append("No chat template was applied.")
    if any_has(rows, "thinking_tokens"):
        sentences.append(
            "Thought: the tokens before the answer. Answer ms: time to the answer's first token."
        )
    sentences += [
        "TTFT: time to the first token.",
        "TPOT: time for each later one.",
        "Answer ends: at which token the model stopped; what fixed mode forces after it is the tail.",
        "Repeats: share of token 4-grams seen before.",
    ]
    if some_are_warned(row["warnings"] for row in rows):
        sentences.append("!: a warning or error concerns this row.")
    if any(row["grammar_compile_ms"] is not None for row in rows):
        sentences.append("Grammar: the first compiling of the schema, which TTFT does not include.")
    if any("warm cache" in condition_marks(row) for row in rows):
        sentences.append("Warm: part of the prompt was cached.")
    if any(row["cached_depth"] is not None for row in rows):
        sentences.append("Cached: input tokens that were read beforehand. TTFT and prefill are of the rest.")
    sentences += method_notes(rows)
    return " ".join(sentences)


def _trials_in_words(rows: Sequence[SpeedRow]) -> str:
    """Say how many trials a row has, or return an empty string if none has more than one."""
    counts = []
    most_short = 0
    for row in rows:
        # A short trial times only the first tokens. It counts as a trial unless its steps gave no figures.
        short_trials = [reading for reading in row.short if "steps" not in reading.lost]
        counts.append(row["trials"] + len(short_trials))
        most_short = max(most_short, len(short_trials))
    fewest = min(counts)
    most = max(counts)
    if most < 2:
        return ""
    trials = f"{fewest} to {most}" if fewest < most else str(most)
    if most_short:
        return f"Each row is of {trials} trials, up to {most_short} of them only {SHORT_TOKENS} tokens long."
    return f"Each row is of {trials} trials."


def method_notes(rows: Sequence[SpeedRow]) -> Iterator[str]:
    """Yield a sentence on each unusual way in which some of the rows were timed or counted."""
    methods: set[str] = set()
    for row in rows:
        methods.update(timing_marks(row))
    if "client clock" in methods:
        yield "Client: timed as the stream arrived, so HTTP and the server's queue and tokenizer are in it."
    if "streamed" in methods:
        yield "Streamed: the runtime's clock, while text was being shown, which costs a little."
    other_tools = dict.fromkeys(row["source"] for row in rows if row["source"] != "ovbench")
    if other_tools:
        yield f"Rows timed by {' or '.join(other_tools)} are imported, and follow that tool's definitions."
    if any(row["estimates"] for row in rows):
        yield "~: an estimate."
    if any(repetition_cell(row, "answer_").endswith("t") for row in rows):
        yield "t: repeats were counted on the words of the text, since there are no token ids."
    server_forcings = {row["length_forced_by"] for row in rows if not row.runs_in_worker}
    if "masked_eos" in server_forcings:
        yield "A server held the fixed length by forbidding end tokens, which changes its text."
    if "none" in server_forcings:
        yield "A server could not be held to the fixed length."
    if any(row.samples and hides_its_end(row.samples[0].generation) for row in rows):
        yield "Unknown: a server that runs on does not say where the answer ended."


def _thought_columns(rows: Sequence[SpeedRow]) -> list[Column[SpeedRow]]:
    """Return the columns of the thought and the wait for the answer, or none if no model thought."""
    if not any_has(rows, "thinking_tokens"):
        return []
    return [metric_column("thought", "thinking_tokens"), metric_column("answer ms", "first_answer_ms")]


def _ttft_column() -> Column[SpeedRow]:
    """Make the column of the time to first token, in which that of a cached prompt is marked as warm."""
    ttft = metric_column("TTFT ms", "ttft_ms")

    def cell(row: SpeedRow) -> str:
        if "warm cache" in condition_marks(row):
            return f"warm {ttft.cell(row)}"
        return ttft.cell(row)

    return Column(ttft.heading, cell)


def _prefill_columns(rows: Sequence[SpeedRow]) -> list[Column[SpeedRow]]:
    """Make the column of prefill speed, if that is what the run was for."""
    if all(row["cached_depth"] is None for row in rows):
        return []
    return [metric_column("prefill tok/s", "prefill_tok_s")]


def _weights_column(rows: Sequence[SpeedRow]) -> Column[SpeedRow]:
    """Make the column of weight formats. It adds what differs among exports of one format."""

    def cell(row: SpeedRow) -> str:
        same_format = [other for other in rows if other["weights"] == row["weights"]]
        words = [row["weights"] or "-"]
        for key in RECIPE_KEYS:
            values = {other.values.get(key) for other in same_format}
            if len(values) < 2:
                continue
            word = trait_word(key, row.values.get(key))
            # The case's name may say it already.
            if word not in row["case"]:
                words.append(word)
        return " ".join(words)

    return Column("weights", cell, numeric=False)


def _method_column(rows: Sequence[SpeedRow]) -> list[Column[SpeedRow]]:
    """Return the column that says whose clock timed each row, or no column if all had the runtime's."""
    cells = {_method_cell(row) for row in rows}
    # Every turn of a chat is streamed, and its table has no room to say so in each row.
    if cells in ({"runtime"}, {"streamed"}):
        return []
    return [Column("timed by", _method_cell, numeric=False)]


def _method_cell(row: SpeedRow) -> str:
    """Shorten a row's method, so that "client clock" becomes "client", and "from TOOL" the tool's name."""
    words = ", ".join(timing_marks(row)) or "runtime"
    return words.removeprefix("from ").removesuffix(" clock")


def _column_if_known(rows: Sequence[SpeedRow], heading: str, key: str) -> list[Column[SpeedRow]]:
    """Return the column of a metric, or no column if no row has that metric."""
    if any(row[key] is not None for row in rows):
        return [metric_column(heading, key)]
    return []


def _interval_column(rows: Sequence[SpeedRow], key: str) -> list[Column[SpeedRow]]:
    """Return the column of a metric's interval, or no column if no row has intervals."""
    if any(row["interval_basis"] for row in rows):
        return [interval_column(rows, key)]
    return []


def _device_cell(row: SpeedRow) -> str:
    """Name the device that was asked for, and in brackets the one that ran, if that is another."""
    asked_for = str(row["device"] or "-")
    ran_on = row["execution_device"]
    if ran_on and ran_on != row["device"]:
        return f"{asked_for} ({ran_on})"
    return asked_for


def _ending_cell(row: SpeedRow) -> str:
    """Say at which token the row's answer ended, or why that cannot be said."""
    if not row.samples:
        return "-" if row.readings else "FAILED"
    if row["finish_reason"] == "cancelled":
        return "stopped"
    if row["finish_reason"] == "repetition":
        return f"cut at {row['output_tokens']:,}"
    if row["end_token_at"]:
        return f"at {row['end_token_at']:,}"
    if hides_its_end(row.samples[0].generation):
        return "unknown"
    return f"past {row['output_tokens']:,}"


def repetition_cell(row: SpeedRow, key_prefix: str) -> str:
    """Show the share of repeated 4-grams, with "t" if it was counted in words, and "loop" if there is one.

    `key_prefix` picks the part of the output: "thought_", "answer_", "tail_", or "" for all of it.
    """
    cell = metric_of("repeat_4gram").show(row[f"{key_prefix}repeat_4gram"])
    if cell != "-" and row["repetition_basis"] == "text":
        cell += "t"
    if row[f"{key_prefix}loop_period"]:
        return f"loop {cell}"
    return cell
