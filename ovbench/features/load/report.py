"""Load rows as people read them, the same on the terminal, in Markdown and on the page."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.row_names import conditions, marked
from ovbench.features.load.analysis import KEYS, LoadRow, build_load_rows, curve_name, curves, load_rows
from ovbench.features.load.figures import LOAD_METRICS
from ovbench.features.load.findings import load_findings, slo_text
from ovbench.report.conditions import caption
from ovbench.report.part import Part, Section
from ovbench.report.statements import Rank, Statement, joined_names
from ovbench.report.subject import MOST_NAMED, Subject
from ovbench.report.tables import Table
from ovbench.schema.record import Stored
from ovbench.schema.text import counted

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart


_Column = tuple[str, bool, Callable[[LoadRow], str]]
"""A heading, whether it holds numbers, and its cell."""


def load_tables(analysed: Analysed) -> list[Table]:
    """What was served, then how long it took. One table for both would not fit a terminal."""
    rows = [row for curve in curves(load_rows(analysed)) for row in curve]
    lead: list[_Column] = [("load", False, lambda row: row["level"])]
    if analysed.merged or any(curve_name(row, rows) for row in rows):
        lead.insert(0, ("case", False, lambda row: curve_name(row, rows) or row["case"]))
    served: list[_Column] = [
        ("done", True, lambda row: f"{row['completed']:,}" if row["trials"] else "FAILED"),
        _number("failed", "failed"),
        _number("dropped", "dropped"),
        _number("in", "input_tokens"),
        _number("out", "output_tokens"),
        _number("req/s", "completed_rps"),
        _number("total tok/s", "total_tok_s"),
        *_if_known(rows, "KV peak", "kv_cache_peak_share"),
        # A share of another size is no saving.
        *[_number("of tokens", "kv_cache_tokens")]
        * (len({row["kv_cache_tokens"] for row in rows} - {None}) > 1),
        *_if_known(rows, "good req/s", "goodput_rps"),
        *([("within SLO", True, _verdict)] if any(row["slo"] for row in rows) else []),
    ]
    if any(row["warnings"] for row in rows):
        served.append(("!", False, lambda row: "!" if row["warnings"] else ""))
    waits = [
        _number(f"{title} p{percent}", f"{name}_p{percent}_ms")
        for title, name in (("TTFT ms", "ttft"), ("TPOT ms", "tpot"), ("gap ms", "itl"), ("whole ms", "e2e"))
        for percent in (50, 99)
    ]
    answered = any(row["completed"] for row in rows)
    return [_table([*lead, *served], rows), *([_table([*lead, *waits], rows)] if answered else [])]


def load_legend(analysed: Analysed) -> str:
    rows = load_rows(analysed)

    def where(key: str, text: str) -> str:
        return text if any(row[key] for row in rows) else ""

    slos = dict.fromkeys(slo_text(row["slo"]) for row in rows if row["slo"])
    parts = [
        where("concurrency", "Users: each asks again as soon as it has its answer."),
        where("rate", "Requests/s: Poisson arrivals, timed from when they were due, so waiting counts."),
        where("speed", "Speed: of the trace's arrivals, timed from when they were due, so waiting counts."),
        "In, out: mean tokens of a request. Total tok/s: output tokens of completed requests over the whole "
        "level, prefill included. Gap: between one request's tokens. Whole: from start to end, or E2E.",
        f"SLO: {'; '.join(slos)}. Good: completed within it." if slos else "",
        where("too_few_samples", "*: too few samples for this percentile."),
        "~: estimated, since the server sent no counts or several tokens in a chunk."
        if any(row["counts_estimated"] or row["steps_estimated"] for row in rows)
        else "",
        where("warnings", "!: a warning or error concerns this row."),
    ]
    return " ".join(filter(None, parts))


def _table(columns: Sequence[_Column], rows: Sequence[LoadRow]) -> Table:
    return Table(
        [heading for heading, _, _ in columns],
        [numeric for _, numeric, _ in columns],
        [[cell(row) for _, _, cell in columns] for row in rows],
    )


def _number(heading: str, key: str) -> _Column:
    def cell(row: LoadRow) -> str:
        if row[key] is None or not row["trials"]:
            return "-"
        from_counts = key in ("output_tokens", "total_tok_s") and row["counts_estimated"]
        from_steps = key.startswith("tpot") and (row["counts_estimated"] or row["steps_estimated"])
        before = "~" if from_counts or from_steps else ""
        warm = "warm " if key == "ttft_p50_ms" and row["cache"] == "warm" else ""
        after = "*" if key in row["too_few_samples"] else ""
        return f"{warm}{before}{metric_of(key).show(row[key])}{after}"

    return heading, True, cell


def _if_known(rows: Sequence[LoadRow], heading: str, key: str) -> list[_Column]:
    return [_number(heading, key)] if any(row[key] is not None for row in rows) else []


def _verdict(row: LoadRow) -> str:
    if row["meets_slo"] is None:
        return "-"
    if row["overloaded"]:
        return "overloaded"
    # Rounded down, so that a level that just missed does not show the share that it needed.
    return f"{int(100 * row['slo_attainment'] + 1e-9)}% " + ("met" if row["meets_slo"] else "missed")


def _statements(subject: Subject) -> Iterator[Statement]:
    rows = load_rows(subject.analysed)
    served = curves(row for row in rows if row["total_tok_s"])
    for curve in served[:MOST_NAMED]:
        yield Statement(Rank.DETAIL, _curve_in_words(curve, rows), question="How much load can it serve?")
    if unserved := [curve[0] for curve in curves(rows) if not any(row["completed"] for row in curve)]:
        names = joined_names(curve_name(row, rows) or row["case"] for row in unserved)
        yield Statement(Rank.DETAIL, f"Under load, {names} completed no request.", is_caveat=True)
    if len(served) > MOST_NAMED:
        yield Statement(
            Rank.DETAIL, f"The tables have {counted(len(served) - MOST_NAMED, 'more load curve')}."
        )


def _curve_in_words(curve: Sequence[LoadRow], among: Sequence[LoadRow]) -> str:
    name = marked(curve_name(curve[0], among) or curve[0]["case"], conditions(curve[0]))
    peak = max(curve, key=lambda row: row["total_tok_s"])
    throughput = metric_of("total_tok_s").show(peak["total_tok_s"])
    sentence = f"Under load, {name} reached {throughput} tokens/s in all, at {peak['level']}"
    if peak["rate"] and not peak["overloaded"] and peak["completed"] == peak["requests"]:
        sentence += ", which is all that was asked of it"
    if peak["speed"]:
        took_s = peak["wall_s"] / peak["trials"]
        sentence += f", and took {took_s:,.1f} s over requests that arrived within {peak['trace_s']:,.1f} s"
    if met := [row for row in curve if row["meets_slo"]]:
        sentence += f"; the highest load that met the SLO was {met[-1]['level']}"
    elif peak["slo"]:
        sentence += "; no load met the SLO"
    return f"{sentence}."


def _analyse(analysed: Analysed, stored: Stored) -> Analysed:
    rows = build_load_rows(stored)
    return analysed.with_more(rows, load_findings(rows))


def _sections(subject: Subject) -> Iterator[Section]:
    if load_rows(subject.analysed):
        yield Section("Under load", load_tables(subject.analysed), load_legend(subject.analysed))


def _charts(subject: Subject) -> Iterator[tuple[str, "Chart | None"]]:
    from ovbench.features.load.charts import load_chart, load_timeline

    rows = load_rows(subject.analysed)
    yield "load", load_chart(rows, caption(subject.analysed, rows))
    levels = [
        (" ".join(filter(None, [curve_name(row, rows), row["level"]])), test)
        for row in rows
        for test in row.tests
    ]
    yield "timeline", load_timeline(levels, caption(subject.analysed, rows))


PART = Part(
    metrics=LOAD_METRICS,
    analyse=_analyse,
    keys=KEYS,
    statements=_statements,
    sections=_sections,
    charts=_charts,
)
