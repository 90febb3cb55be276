"""Quality as tables, the same on the terminal, in Markdown and on the page."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.metrics import Metric
from ovbench.analysis.names import Values, case_namer
from ovbench.analysis.standings import Standing
from ovbench.features.quality.analysis import accuracy_exam, put_beside_speed, quality_of, quality_rows
from ovbench.features.quality.findings import quality_findings
from ovbench.features.quality.metrics import QUALITY_METRICS
from ovbench.part import Part
from ovbench.report.conclusion import MOST_NAMED, contenders_of, joined_names, ranked_by
from ovbench.report.contents import Asked, Piece, Report, Section, Written
from ovbench.report.tables import Table
from ovbench.schema.quality import BUILT_IN_TEXT
from ovbench.schema.record import Stored
from ovbench.schema.text import counted

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart


_Column = tuple[str, Callable[[Values], str]]
_SCORES = {
    "size MiB": ("size_mb", ",.0f"),
    "perplexity": ("perplexity", ",.2f"),
    "perplexity change": ("perplexity_change", "+z.1%"),
    "mean KL": ("kl_mean", ".4f"),
    "top-1 agrees": ("top1_agreement", ".1%"),
    "accuracy": ("acc", ".1%"),
}
# Those by which two cases are told apart.
_WITH_ERROR = ("perplexity_change", "acc")


def quality_tables(analysed: Analysed) -> list[Table]:
    rows = analysed.of_kind("quality")
    size = _figure("size MiB", "size_mb", ",.0f")
    on_text = [
        size,
        _figure("perplexity", "perplexity", ",.2f"),
        _figure("bits /byte", "bits_per_byte", ".3f"),
        ("scored by", lambda row: row["scoring_path"] or "-"),
    ]
    against_reference = [
        _figure("perplexity change", "perplexity_change", "+z.1%"),
        _figure("mean KL", "kl_mean", ".4f"),
        _figure("p99 KL", "kl_p99", ".3f"),
        _figure("top-1 agrees", "top1_agreement", ".1%"),
        ("greedy outputs", _greedy),
    ]
    tables = (
        [_table(rows, on_text)] if rows and (_known(rows, "perplexity") or not _known(rows, "tasks")) else []
    )
    if _known(rows, "reference"):
        tables.append(_table([row for row in rows if row["reference"]], against_reference))
    return tables + ([_task_table(rows)] if _known(rows, "tasks") else [])


def quality_legend(analysed: Analysed) -> str:
    rows = analysed.of_kind("quality")
    texts = {row["text_id"]: row for row in rows if row["text_id"]}.values()
    references = {row["reference"]: row for row in rows if row["reference_perplexity"]}.values()
    parts = [
        "± in quality tables: one standard error." if rows else "",
        *(
            f"Perplexity: of {row['text_name']}, {counted(row['scored_tokens'], 'token')}, in windows of "
            f"{row['window']:,} with a stride of {row['stride']:,}."
            for row in texts
        ),
        "That text is small: it suits comparisons between variants, not with published figures."
        if any(row["text_name"] == BUILT_IN_TEXT for row in texts)
        else "",
        *(
            f"Reference: {row['reference']} in float32 arithmetic, with perplexity "
            f"{row['reference_perplexity']:,.2f}."
            for row in references
        ),
        "KL is in nats, from plain inference with SDPA on the same device and settings."
        if _known(rows, "divergence_path")
        else "",
        "Greedy outputs: how many continuations of passages equal the reference's, and the median token at "
        "which they part."
        if _known(rows, "greedy_outputs")
        else "",
    ]
    return " ".join(filter(None, parts))


def _known(rows: Sequence[Values], key: str) -> bool:
    return any(row[key] for row in rows)


def _figure(heading: str, key: str, form: str) -> _Column:
    return heading, lambda row: with_error(row[key], row.get(f"{key}_stderr"), form)


def with_error(value: float | None, error: float | None, form: str) -> str:
    if value is None:
        return "-"
    form = form if abs(value) < 1e6 else ".3g"
    return f"{value:{form}}" + ("" if error is None else f" ±{error:{form.removeprefix('+')}}")


def _greedy(row: Values) -> str:
    if not (outputs := row["greedy_outputs"]):
        return "-"
    same = f"{sum(output['parts_at'] is None for output in outputs)} of {len(outputs)} same"
    return same + (f", part at {row['greedy_first_difference']}" if row["greedy_first_difference"] else "")


def _identity(rows: Sequence[Values]) -> list[_Column]:
    several_hosts = len({row["host"] for row in rows}) > 1
    return [
        *([("host", lambda row: str(row["host"]))] if several_hosts else []),
        ("case", lambda row: str(row["case"])),
        ("weights", lambda row: row["weights"] or "-"),
    ]


def _table(rows: Sequence[Values], figures: Sequence[_Column], words: Sequence[_Column] = ()) -> Table:
    columns = [*_identity(rows), *words, *figures]
    return Table(
        [heading for heading, _ in columns],
        [column in figures for column in columns],
        [[cell(row) for _, cell in columns] for row in rows],
    )


def _task_table(rows: Sequence[Values]) -> Table:
    lines = [
        row
        | {"task": task, "metric": metric, "items": own.get("items"), "value": value, "value_stderr": error}
        for task in dict.fromkeys(task for row in rows for task in row["tasks"])
        for row in rows
        for own in [row["tasks"].get(task, {})]
        for metric, value in own.items()
        if metric != "items" and "_stderr" not in metric
        for name, comma, kept_by in [metric.partition(",")]
        for error in [own.get(f"{name}_stderr{comma}{kept_by}")]
    ]
    words: list[_Column] = [
        ("task", lambda line: str(line["task"])),
        ("metric", lambda line: str(line["metric"])),
    ]
    figures = [
        _figure("value", "value", ".4f"),
        _figure("items", "items", ",.0f"),
        _figure("size MiB", "size_mb", ",.0f"),
    ]
    return _table(lines, figures, words)


def partings(analysed: Analysed) -> list[Asked]:
    """Greedy continuations beside the reference's, where they differ."""
    quality = analysed.of_kind("quality")
    name = case_namer(quality)
    asked: dict[tuple[str, str, str], Asked] = {}
    differing = [(row, one) for row in quality for one in row["greedy_outputs"] or () if one["parts_at"]]
    for row, one in differing:
        key = row["reference"], one["opening"], one["reference_text"]
        if key not in asked:
            reference = Written(row["reference"], ["the reference"], [Piece(one["reference_text"], ())])
            asked[key] = Asked(f"Passage {len(asked) + 1}", one["opening"], [reference])
        remark = f"parts from the reference at token {one['parts_at']:,}"
        asked[key].outputs.append(Written(name(row), [remark], [Piece(one["text"], ())]))
    return list(asked.values())


def _scores(rows: Sequence[Values], key: str, style: str) -> str:
    name = case_namer(rows)
    low, high = (pick(rows, key=lambda row: row[key]) for pick in (min, max))
    if low[key] == high[key]:
        return f"is {low[key]:{style}} for {joined_names(map(name, rows))}"
    return f"ranges from {low[key]:{style}} for {name(low)} to {high[key]:{style}} for {name(high)}"


def _perplexity(quality: Sequence[Values]) -> Iterator[str]:
    by_text: dict[str, list[Values]] = defaultdict(list)
    for row in quality:
        if row["perplexity"]:
            by_text[row["text_id"]].append(row)
    for rows in list(by_text.values())[:MOST_NAMED]:
        on_text = f"on {rows[0]['text_name']}, where lower is better,"
        if len({row["tokenizer_id"] for row in rows}) == 1:
            yield f"Perplexity {on_text} {_scores(rows, 'perplexity', ',.2f')}."
        else:
            yield f"Bits per byte {on_text} {_scores(rows, 'bits_per_byte', '.3f')}."
        agreeing = [row for row in rows if row["top1_agreement"] is not None]
        if len({row["reference"] for row in agreeing}) == 1:
            share = _scores(agreeing, "top1_agreement", ".1%")
            yield f"The share of top tokens that agree with {agreeing[0]['reference']} {share}."


def _price_of_the_fastest(analysed: Analysed, contenders: Sequence[Standing]) -> Iterator[str]:
    for fastest in ranked_by(contenders, "decode_tok_s")[:1] if len(contenders) > 1 else ():
        row = quality_of(analysed, fastest, "perplexity_change")
        if row and (change := row["perplexity_change"]):
            yield (
                f"{fastest.name} has a perplexity {abs(change):.1%} {'above' if change > 0 else 'below'} "
                f"that of the reference, {row['reference']}."
            )


def _accuracy(quality: Sequence[Values]) -> Iterator[str]:
    by_exam: dict[object, list[Values]] = defaultdict(list)
    for row in quality:
        if row["acc"] is not None:
            by_exam[accuracy_exam(row)].append(row)
    for rows in list(by_exam.values())[:MOST_NAMED]:
        error = max(row["acc_stderr"] or 0 for row in rows)
        doubt = f", with a standard error of up to {100 * error:.1f} points" if error else ""
        yield f"Accuracy on {rows[0]['acc_task']} {_scores(rows, 'acc', '.1%')}{doubt}."


def _score_cells(analysed: Analysed, standing: Standing) -> dict[str, str]:
    def cell(key: str, style: str) -> str:
        row = quality_of(analysed, standing, key) or {}
        error = row.get(f"{key}_stderr") if key in _WITH_ERROR else None
        return with_error(row.get(key), error, style)

    cells = {heading: cell(key, style) for heading, (key, style) in _SCORES.items()}
    return {} if set(cells.values()) == {"-"} else cells


def _score_notes(analysed: Analysed) -> Iterator[str]:
    rows = analysed.of_kind("quality")
    texts = {row["text_id"] for row in rows if row["text_id"]}
    tasks = {accuracy_exam(row) for row in rows if row["acc"] is not None}
    if any(row[key] is not None for row in rows for key in _WITH_ERROR):
        yield "± of a score: one standard error."
    if len(texts) > 1 or len(tasks) > 1:
        yield "The scores are not all of one text or task, and compare only within one."


def _analyse(analysed: Analysed, stored: Stored) -> Analysed:
    rows = quality_rows(stored)
    return analysed.with_more(rows, put_beside_speed(rows, quality_findings(stored, rows), analysed.rows))


def _sentences(report: Report) -> Iterator[str]:
    yield from _price_of_the_fastest(report.analysed, contenders_of(report))
    yield from _perplexity(report.analysed.of_kind("quality"))
    yield from _accuracy(report.analysed.of_kind("quality"))


def _sections(report: Report) -> Iterator[Section]:
    if not (rows := report.analysed.of_kind("quality")):
        return
    tables, brief = quality_tables(report.analysed), None
    compared = {(one.first["host"], one.first["case"]) for one in report.standings}
    # Scores that the comparison of the cases holds are not shown twice on the terminal.
    if len(compared) > 1 and compared >= {(row["host"], row["case"]) for row in rows}:
        brief = [
            Section("Quality", [one], "±: one standard error.") for one in tables if "task" in one.headings
        ]
    yield Section("Quality", tables, quality_legend(report.analysed), brief=brief)


def _charts(report: Report) -> Iterator[tuple[str, "Chart | None"]]:
    from ovbench.features.quality.charts import quality_charts

    return quality_charts(report)


PART = Part(
    metrics=(
        *QUALITY_METRICS.values(),
        Metric("window", "Scoring window", "tokens", digits=0),
        Metric("stride", "Scoring stride", "tokens", digits=0),
    ),
    how_to_get="It comes from scoring: run with --quality, or add a result of `ovbench quality`.",
    analyse=_analyse,
    sentences=_sentences,
    sections=_sections,
    scores=_score_cells,
    score_notes=_score_notes,
    charts=_charts,
    passages=partings,
)
