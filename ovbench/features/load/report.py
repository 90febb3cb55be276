"""The tables, legend and conclusion of a load test, the same on the terminal, in Markdown and on the page.

A level is one amount of load, and has one row. A curve is the levels of one case, from light to heavy.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.row_names import condition_marks, with_marks
from ovbench.analysis.rows import any_has
from ovbench.features.load.analysis import (
    KEYS,
    LoadRow,
    build_load_rows,
    curve_and_case_name,
    curve_name,
    curves,
    load_rows,
    slo_text,
)
from ovbench.features.load.figures import LOAD_METRICS
from ovbench.features.load.findings import load_findings
from ovbench.report.conditions import caption
from ovbench.report.part import Part, Section
from ovbench.report.statements import Rank, Statement, joined_names
from ovbench.report.subject import MOST_NAMED, Subject
from ovbench.report.tables import Column, Table, make_table
from ovbench.schema.record import Stored
from ovbench.schema.text import counted

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart

_LATENCY_HEADINGS = {"ttft": "TTFT ms", "tpot": "TPOT ms", "itl": "gap ms", "e2e": "whole ms"}


def load_tables(analysed: Analysed) -> list[Table]:
    """Make a table of what was served, and one of the latencies. A single one would not fit a terminal."""
    rows = []
    for curve in curves(load_rows(analysed)):
        rows += curve
    name_columns: list[Column[LoadRow]] = []
    if analysed.merged or any(curve_name(row, rows) for row in rows):
        name_columns.append(Column("case", lambda row: curve_name(row, rows) or row["case"], numeric=False))
    name_columns.append(Column("load", lambda row: row["level"], numeric=False))

    tables = [make_table(name_columns + _throughput_columns(rows), rows)]
    if any(row["completed"] for row in rows):
        tables.append(make_table(name_columns + _latency_columns(rows), rows))
    return tables


def _throughput_columns(rows: Sequence[LoadRow]) -> list[Column[LoadRow]]:
    columns = [
        Column("done", _completed_cell),
        _figure_column("failed", "failed"),
        _figure_column("dropped", "dropped"),
        _figure_column("in", "input_tokens"),
        _figure_column("out", "output_tokens"),
    ]
    if any_has(rows, "thinking_tokens"):
        columns.append(_figure_column("thought", "thinking_tokens"))
    columns.append(_figure_column("req/s", "completed_rps"))
    columns.append(_figure_column("total tok/s", "total_tok_s"))
    if any(row["kv_cache_peak_share"] is not None for row in rows):
        columns.append(_figure_column("KV peak", "kv_cache_peak_share"))
    # A smaller share of a larger cache is no saving, so the sizes are shown where they differ.
    cache_sizes = {row["kv_cache_tokens"] for row in rows} - {None}
    if len(cache_sizes) > 1:
        columns.append(_figure_column("of tokens", "kv_cache_tokens"))
    if any(row["goodput_rps"] is not None for row in rows):
        columns.append(_figure_column("good req/s", "goodput_rps"))
    if any(row["slo"] for row in rows):
        columns.append(Column("within SLO", _slo_cell))
    if any(row["warnings"] for row in rows):
        columns.append(Column("!", _warning_cell, numeric=False))
    return columns


def _latency_columns(rows: Sequence[LoadRow]) -> list[Column[LoadRow]]:
    headings = _LATENCY_HEADINGS
    if any_has(rows, "thinking_tokens"):
        headings = {"first_answer": "answer ms"} | headings
    columns = []
    for latency, heading in headings.items():
        for percent in (50, 99):
            columns.append(_figure_column(f"{heading} p{percent}", f"{latency}_p{percent}_ms"))
    return columns


def _figure_column(heading: str, key: str) -> Column[LoadRow]:
    return Column(heading, lambda row: _figure_cell(row, key))


def _figure_cell(row: LoadRow, key: str) -> str:
    """Show one of a row's figures, with the marks that `load_legend` explains."""
    if row[key] is None or not row["trials"]:
        return "-"
    text = metric_of(key).show(row[key])
    if _is_estimated(row, key):
        text = f"~{text}"
    if key == "ttft_p50_ms" and row["cache"] == "warm":
        text = f"warm {text}"
    if key in row["too_few_samples"]:
        text += "*"
    return text


def _is_estimated(row: LoadRow, key: str) -> bool:
    """Tell whether a figure rests on token counts that a server did not give exactly."""
    if key in ("output_tokens", "total_tok_s"):
        return bool(row["counts_estimated"])
    if key == "thinking_tokens":
        return bool(row["thinking_estimated"] or (row["counts_estimated"] and row[key]))
    if key.startswith("tpot"):
        return bool(row["counts_estimated"] or row["steps_estimated"])
    return False


def _completed_cell(row: LoadRow) -> str:
    """Show how many requests were completed, or FAILED if no round of the level ran to its end."""
    return f"{row['completed']:,}" if row["trials"] else "FAILED"


def _warning_cell(row: LoadRow) -> str:
    return "!" if row["warnings"] else ""


def _slo_cell(row: LoadRow) -> str:
    if row["meets_slo"] is None:
        return "-"
    if row["overloaded"]:
        return "overloaded"
    # Rounded down, so that a level that just missed does not show the share that it needed.
    percent = int(100 * row["slo_attainment"] + 1e-9)
    verdict = "met" if row["meets_slo"] else "missed"
    return f"{verdict} ({percent}%)"


def load_legend(analysed: Analysed) -> str:
    """Explain the columns, and those kinds of load and marks that the tables have."""
    rows = load_rows(analysed)
    sentences = []
    if any_has(rows, "concurrency"):
        sentences.append("Users: each asks again as soon as it has its answer.")
    if any_has(rows, "rate"):
        sentences.append("Requests/s: Poisson arrivals, timed from when they were due, so waiting counts.")
    if any_has(rows, "speed"):
        sentences.append("Speed: of the trace's arrivals, timed from when they were due, so waiting counts.")
    sentences.append(
        "In, out: mean tokens of a request. Total tok/s: output tokens of completed requests over the whole "
        "level, prefill included. Gap: between one request's tokens. Whole: from start to end, or E2E."
    )
    if any_has(rows, "thinking_tokens"):
        sentences.append(
            "Thought: the part of out that came before the answer. Answer: the wait for its first token, "
            "among the requests that came to one."
        )
    sentences += _server_notes(rows)
    distinct_slos = dict.fromkeys(slo_text(row["slo"]) for row in rows if row["slo"])
    if distinct_slos:
        sentences.append(f"SLO: {'; '.join(distinct_slos)}. Good: completed within it.")
    if any_has(rows, "too_few_samples"):
        sentences.append("*: too few samples for this percentile.")
    if any(any_has(rows, key) for key in ("counts_estimated", "steps_estimated", "thinking_estimated")):
        sentences.append("~: estimated, since the server sent no counts or several tokens in a chunk.")
    if any_has(rows, "warnings"):
        sentences.append("!: a warning or error concerns this row.")
    return " ".join(sentences)


def _server_notes(rows: Sequence[LoadRow]) -> Iterator[str]:
    if any(row["clock"] == "client" for row in rows):
        yield "A server is timed by the client's clock, so HTTP is in its times."
    if any(_hides_thought(row) for row in rows):
        yield "TTFT is unknown where the server hides the thought."


def _statements(subject: Subject) -> Iterator[Statement]:
    """Yield the conclusion: a sentence on each of the first curves, and one on those that served nothing."""
    rows = load_rows(subject.analysed)
    served_curves = curves(row for row in rows if row["total_tok_s"])
    for curve in served_curves[:MOST_NAMED]:
        yield Statement(Rank.DETAIL, _curve_in_words(curve, rows), question="How much load can it serve?")

    unserved_names = []
    for curve in curves(rows):
        if not any(row["completed"] for row in curve):
            unserved_names.append(curve_and_case_name(curve[0], rows))
    if unserved_names:
        names = joined_names(unserved_names)
        yield Statement(Rank.DETAIL, f"Under load, {names} completed no request.", is_caveat=True)

    if len(served_curves) > MOST_NAMED:
        more_curves = counted(len(served_curves) - MOST_NAMED, "more load curve")
        yield Statement(Rank.DETAIL, f"The tables have {more_curves}.")


def _curve_in_words(curve: Sequence[LoadRow], all_rows: Sequence[LoadRow]) -> str:
    """Write a sentence on a curve's peak throughput, and on the highest load that met the SLO."""
    name = with_marks(curve_and_case_name(curve[0], all_rows), condition_marks(curve[0]))
    peak = max(curve, key=lambda row: row["total_tok_s"])
    throughput = metric_of("total_tok_s").show(peak["total_tok_s"])
    sentence = f"Under load, {name} "
    if any_has(curve, "thinking_tokens"):
        sentence += f"{_wait_for_answer_in_words(curve)}. It "
    sentence += f"reached {throughput} tokens/s in all, at {peak['level']}"
    if peak["rate"] and not peak["overloaded"] and peak["completed"] == peak["requests"]:
        sentence += ", which is all that was asked of it"
    if peak["speed"]:
        round_s = peak["wall_s"] / peak["trials"]
        sentence += f", and took {round_s:,.1f} s over requests that arrived within {peak['trace_s']:,.1f} s"
    within_slo = [row for row in curve if row["meets_slo"]]
    if within_slo:
        sentence += f"; the highest load that met the SLO was {within_slo[-1]['level']}"
    elif any(row["meets_slo"] is False for row in curve):
        sentence += "; no load met the SLO"
    elif peak["slo"]:
        sentence += "; the SLO cannot be judged, since the server does not show TTFT"
    return f"{sentence}."


def _wait_for_answer_in_words(curve: Sequence[LoadRow]) -> str:
    """Say how long the answer took to start, at the lightest and the heaviest level that came to one."""
    key = "first_answer_p50_ms"
    answered = [row for row in curve if row[key] is not None]
    if not answered:
        return "only thought, and never came to an answer"
    waits = []
    for row in dict.fromkeys((answered[0], answered[-1])):
        waits.append(f"{metric_of(key).show(row[key])} ms at {row['level']}")
    words = f"thought first, and began its answer after a median of {' and '.join(waits)}"
    if any(row.unanswered for row in curve):
        words += ", where it came to one"
    return words


def _hides_thought(row: LoadRow) -> bool:
    completed = row.requests("completed")
    return any(request.hidden_tokens and request.first_token_time == "unseen" for request in completed)


def _analyse(analysed: Analysed, stored: Stored) -> Analysed:
    """Add the load rows and their findings to an analysis."""
    rows = build_load_rows(stored)
    return analysed.with_more(rows, load_findings(rows))


def _sections(subject: Subject) -> Iterator[Section]:
    if load_rows(subject.analysed):
        yield Section("Under load", load_tables(subject.analysed), load_legend(subject.analysed))


def _charts(subject: Subject) -> Iterator[tuple[str, "Chart | None"]]:
    """Yield the file name and the chart, or None where there is nothing to draw, for both charts."""
    from ovbench.features.load.charts import load_chart, load_timeline

    rows = load_rows(subject.analysed)
    yield "load", load_chart(rows, caption(subject.analysed, rows))
    named_tests = []
    for row in rows:
        name = row["level"]
        if curve := curve_name(row, rows):
            name = f"{curve}, {name}"
        named_tests += [(name, test) for test in row.tests]
    yield "timeline", load_timeline(named_tests, caption(subject.analysed, rows))


PART = Part(
    metrics=LOAD_METRICS,
    analyse=_analyse,
    keys=KEYS,
    statements=_statements,
    sections=_sections,
    charts=_charts,
)
