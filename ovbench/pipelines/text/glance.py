"""Show one case at a glance: a table with a line for each prompt, and its two modes side by side.

In "fixed" mode the model is forced to write a set number of tokens. In "eos" mode, which the table calls
"natural", it is free to stop. A row sums up one prompt in one mode, so a line of the table can join two.
"""

from collections.abc import Iterator, Sequence

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.noise import set_aside_in_words
from ovbench.analysis.row_names import prompt_in_words
from ovbench.analysis.rows import SpeedRow, any_has, group_rows, varies, workloads_vary
from ovbench.pipelines.text.tables import OCCASIONAL_COLUMNS, method_notes, repetition_cell
from ovbench.report.part import Section
from ovbench.report.subject import Subject
from ovbench.report.tables import Column, Table, interval_column, metric_column
from ovbench.schema.axes import WORKLOAD_AXES


def glance(subject: Subject) -> Section | None:
    """Build the section, or return None where such a table would leave something out.

    That is so for several cases, for rows that `_is_plain` refuses, and where a mode lacks some prompts.
    """
    rows = subject.analysed.rows
    if len(subject.summaries) != 1 or not _is_plain(rows):
        return None
    prompt_rows = [modes[0] for modes in group_rows(rows, "workload")]
    fixed = [row for row in rows if row["mode"] == "fixed"]
    natural = [row for row in rows if row["mode"] == "eos"]
    for mode_rows in (fixed, natural):
        if mode_rows and len(mode_rows) != len(prompt_rows):
            return None

    # Each column is paired with the rows that its cells are made of, one for each line.
    columns: list[tuple[Column[SpeedRow], list[SpeedRow]]] = [
        (Column("prompt", prompt_in_words, numeric=False), prompt_rows),
        (metric_column("tokens\nin", "input_tokens"), prompt_rows),
    ]
    answering = natural or fixed
    if any_has(answering, "thinking_tokens"):
        columns += [(column, answering) for column in _thought_columns()]
    if fixed:
        columns += [(column, fixed) for column in _fixed_columns(fixed)]
    if natural:
        columns += [(column, natural) for column in _natural_columns(natural, with_interval=not fixed)]
    lines = []
    for index in range(len(prompt_rows)):
        lines.append([column.cell(column_rows[index]) for column, column_rows in columns])
    headings = [column.heading for column, _ in columns]
    numeric = [column.numeric for column, _ in columns]
    legend = " ".join(_notes(rows, fixed, natural))
    return Section("Prompts", [Table(headings, numeric, lines)], legend)


def _is_plain(rows: Sequence[SpeedRow]) -> bool:
    """Tell whether the rows differ only in prompt and mode, and all ran without needing a further column."""
    if varies(rows, "case") or varies(rows, "turn"):
        return False
    if any(workloads_vary(rows, axis.key) for axis in WORKLOAD_AXES):
        return False
    for row in rows:
        if not row.samples or row["batch"] > 1 or row["cache"] == "warm":
            return False
        if any(row[key] is not None for key in ("cached_depth", *OCCASIONAL_COLUMNS)):
            return False
    return True


def _thought_columns() -> list[Column[SpeedRow]]:
    return [
        _wait_column("answer\nstarts", "first_answer_ms"),
        metric_column("thought\ntokens", "thinking_tokens"),
        Column("thought\nrepeats", lambda row: repetition_cell(row, "thought_")),
    ]


def _fixed_columns(rows: Sequence[SpeedRow]) -> list[Column[SpeedRow]]:
    return [
        _wait_column("fixed\nfirst token", "ttft_ms"),
        metric_column("fixed\ntokens/s", "decode_tok_s"),
        interval_column(rows, "decode_tok_s"),
        Column("fixed\nrepeats", lambda row: repetition_cell(row, "")),
    ]


def _natural_columns(rows: Sequence[SpeedRow], *, with_interval: bool) -> Iterator[Column[SpeedRow]]:
    yield Column("natural\ntokens", _length_cell)
    yield _wait_column("natural\nfirst token", "ttft_ms")
    yield metric_column("natural\ntokens/s", "decode_tok_s")
    if with_interval:
        yield interval_column(rows, "decode_tok_s")
    yield Column("natural\nrepeats", lambda row: repetition_cell(row, "answer_"))


def _wait_column(heading: str, key: str) -> Column[SpeedRow]:
    wait = metric_column("", key)

    def cell(row: SpeedRow) -> str:
        return f"{wait.cell(row)} ms" if row[key] else "-"

    return Column(heading, cell)


def _length_cell(row: SpeedRow) -> str:
    tokens = metric_of("output_tokens").show(row["output_tokens"])
    return f"{tokens} (cut)" if row["finish_reason"] in ("length", "repetition") else tokens


def _notes(rows: Sequence[SpeedRow], fixed: Sequence[SpeedRow], natural: Sequence[SpeedRow]) -> Iterator[str]:
    """Yield the sentences of the table's legend."""
    if fixed:
        yield f"Fixed: made to write {fixed[0]['max_new_tokens']:,} tokens."
    if natural:
        yield "Natural: free to stop (eos mode)."
    if any_has(natural or fixed, "thinking_tokens"):
        yield "Answer starts: after the thought, which the first token only begins."
    yield "Repeats: phrases that it had written before."
    if peak_mb := max(row["peak_rss_mb"] or 0 for row in rows):
        yield f"Peak memory: {peak_mb:,.0f} MiB."
    if all(row["templated"] is False for row in rows):
        yield "No chat template was applied."
    yield from method_notes(rows)
    if set_aside := set_aside_in_words(rows):
        yield set_aside
