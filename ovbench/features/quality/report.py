"""Quality in a report: its tables, its sentences in the conclusion, and its cells beside speed."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.metrics import Metric
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import Row, Values
from ovbench.analysis.statistics import CONFIDENCE
from ovbench.features.quality.analysis import (
    KEYS,
    accuracy_items,
    put_beside_speed,
    quality_of,
    quality_rows,
)
from ovbench.features.quality.change import Change, change_from_reference, paired_change
from ovbench.features.quality.findings import quality_findings
from ovbench.features.quality.metrics import CHANGE_METRICS, QUALITY_METRICS, WINDOW_METRICS
from ovbench.features.quality.reasons import recommendation_json, recommendation_statements
from ovbench.report.part import Asked, Cell, Part, Piece, Section, Written
from ovbench.report.statements import Rank, Statement, joined_names
from ovbench.report.subject import MOST_NAMED, Subject
from ovbench.report.tables import Table
from ovbench.schema.quality import BUILT_IN_TEXT
from ovbench.schema.record import Stored
from ovbench.schema.text import counted

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart


_HOW_TO_GET = "It comes from scoring: run with --quality, or add a result of `ovbench quality`."
_NEEDS_A_REFERENCE = "It comes from scoring against a reference: run with --quality and --reference."
_HEADINGS = {
    "size_mb": "size MiB",
    "perplexity": "perplexity",
    "bits_per_byte": "bits /byte",
    "perplexity_change": "perplexity change",
    "kl_mean": "mean KL",
    "kl_p99": "p99 KL",
    "top1_agreement": "top-1 agrees",
    "acc": "accuracy",
    "value": "value",
    "items": "items",
}
_METRICS = {
    **QUALITY_METRICS,
    "value": Metric("value", "Value", digits=4),
    "items": Metric("items", "Items", digits=0),
}
_TOO_LONG_TO_SPELL_OUT = 1e6


def _analyse(analysed: Analysed, stored: Stored) -> Analysed:
    rows = quality_rows(stored)
    findings = quality_findings(stored.record, rows)
    return analysed.with_more(rows, put_beside_speed(rows, findings, analysed.rows))


def _statements(subject: Subject) -> Iterator[Statement]:
    rows = subject.analysed.of_kind("quality")
    yield from recommendation_statements(subject)
    for text in (*_perplexity(rows), *_accuracy(rows)):
        yield Statement(Rank.DETAIL, text, question="How well does it score?")


def _sections(subject: Subject) -> Iterator[Section]:
    if not (rows := subject.analysed.of_kind("quality")):
        return
    timed = {one.first.place for one in subject.summaries}
    in_overview = len(timed) > 1 and timed >= {row.place for row in rows}
    # The overview has the accuracy of one task.
    in_overview &= all(len(row["tasks"]) <= (row["acc"] is not None) for row in rows)
    yield Section("Quality", list(_tables(subject, rows)), _legend(rows), is_detail=in_overview)


def _charts(subject: Subject) -> Iterator[tuple[str, "Chart | None"]]:
    from ovbench.features.quality.charts import quality_charts

    return quality_charts(subject)


def _overview_cells(analysed: Analysed, summary: CaseSummary) -> Iterator[Cell]:
    notes = tuple(_overview_notes(analysed))
    scores = quality_of(analysed, summary, "perplexity")
    change = _overview_change(analysed, summary, scores)
    rows = [row for row in analysed.of_kind("quality") if row["perplexity"]]
    is_all_one_text = len({(row["text_id"], row["tokenizer_id"]) for row in rows}) == 1
    has_changes = _known(rows, "reference_perplexity") or (len(rows) > 1 and is_all_one_text)
    yield _score_cell("perplexity", scores, notes)._replace(is_usual=not has_changes)
    yield _change_cell(change, notes)
    yield _score_cell("acc", quality_of(analysed, summary, "acc"), notes)


def _score_cell(key: str, scores: Row | None, notes: tuple[str, ...]) -> Cell:
    value = scores[key] if scores else None
    return Cell(_HEADINGS[key], _with_error(key, value, None), {key: value}, notes)


def _change_cell(change: Change | None, notes: tuple[str, ...]) -> Cell:
    text = change.with_reach if change else "-"
    if "±" in text:
        notes += (f"±: the {CONFIDENCE:.0%} interval, paired token by token.",)
    values = {
        "perplexity_change": change and change.share,
        "perplexity_change_low": change and change.low,
        "perplexity_change_high": change and change.high,
    }
    return Cell(_HEADINGS["perplexity_change"], text, values, notes)


def _overview_change(analysed: Analysed, summary: CaseSummary, scores: Row | None) -> Change | None:
    if not scores:
        return None
    if _known(analysed.of_kind("quality"), "reference_perplexity"):
        return change_from_reference(scores)
    base = summary.baseline and quality_of(analysed, summary.baseline, "perplexity")
    return paired_change(scores, base) if base else None


def _overview_notes(analysed: Analysed) -> Iterator[str]:
    rows = analysed.of_kind("quality")
    texts = {row["text_id"] for row in rows if row["text_id"]}
    tasks = {accuracy_items(row) for row in rows if row["acc"] is not None}
    if references := dict.fromkeys(row["reference"] for row in rows if row["reference_perplexity"]):
        yield f"The change in perplexity is from the reference, {joined_names(references)}."
    if len(texts) > 1 or len(tasks) > 1:
        yield "The scores are not all of one text or task, and compare only within one."


def _differing_passages(analysed: Analysed) -> list[Asked]:
    """Greedy continuations beside the reference's, where they differ."""
    quality = analysed.of_kind("quality")
    name = case_namer(quality)
    asked: dict[tuple[str, str, str], Asked] = {}
    differing = [(row, one) for row in quality for one in row["greedy_outputs"] or () if one["parts_at"]]
    for row, one in differing:
        key = row["reference"], one["opening"], one["reference_text"]
        if key not in asked:
            reference = Written(row["reference"], ["the reference"], [Piece(one["reference_text"], ())])
            asked[key] = Asked(
                f"Passage {len(asked) + 1}", one["opening"], [reference], beside_reference=True
            )
        remark = f"parts from the reference at token {one['parts_at']:,}"
        asked[key].outputs.append(Written(name(row), [remark], [Piece(one["text"], ())]))
    return list(asked.values())


def _tables(subject: Subject, rows: Sequence[Row]) -> Iterator[Table]:
    if _known(rows, "perplexity") or not _known(rows, "tasks"):
        yield _table([row.values for row in rows], _text_cells(subject, rows))
    if compared := [row for row in rows if row["reference"]]:
        cells = []
        for row in compared:
            distances = _cells(row.values, ("kl_mean", "kl_p99", "top1_agreement"))
            change = _change_cells(change_from_reference(row))
            cells.append(change | distances | {"greedy outputs": _greedy(row)})
        yield _table([row.values for row in compared], cells)
    if lines := list(_task_lines(rows)):
        yield _table(lines, [_cells(line, ("value", "items", "size_mb")) for line in lines], "task", "metric")


def _text_cells(subject: Subject, rows: Sequence[Row]) -> list[dict[str, str]]:
    """A perplexity's own error is mostly the text's, so where there is a paired change it is left out."""
    baselines = {summary.first.place for summary in subject.summaries if summary.is_baseline}
    base = next((row for row in rows if row.place in baselines), rows[0])
    changes = [None if row is base else paired_change(row, base) for row in rows]
    has_reference = _known(rows, "reference_perplexity")
    lines = []
    for row, change in zip(rows, changes, strict=True):
        values = row.values
        if has_reference or any(changes):
            values = values | {"perplexity_stderr": None, "bits_per_byte_stderr": None}
        cells = _cells(values, ("size_mb", "perplexity", "bits_per_byte"))
        if any(changes) and not has_reference:
            cells |= _change_cells(change)
            if row is base:
                cells[_HEADINGS["perplexity_change"]] = "baseline"
        lines.append(cells | {"scored by": row["scoring_path"] or "-"})
    return lines


def _change_cells(change: Change | None) -> dict[str, str]:
    return {
        _HEADINGS["perplexity_change"]: change.signed if change else "-",
        f"{CONFIDENCE:.0%} interval": change.interval if change else "-",
    }


def _legend(rows: Sequence[Row]) -> str:
    texts = {row["text_id"]: row for row in rows if row["text_id"]}.values()
    references = {row["reference"]: row for row in rows if row["reference_perplexity"]}.values()
    parts = [
        "A change is paired token by token. Any ± in these tables is one standard error.",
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


def _known(rows: Sequence[Row], key: str) -> bool:
    return any(row[key] for row in rows)


def _cells(row: Values, keys: Iterable[str]) -> dict[str, str]:
    return {_HEADINGS[key]: _with_error(key, row[key], row.get(f"{key}_stderr")) for key in keys}


def _with_error(key: str, value: float | None, error: float | None) -> str:
    if value is None:
        return "-"
    shown = []
    for figure in (value, error):
        if figure is not None:
            shown.append(_METRICS[key].show(figure) if value < _TOO_LONG_TO_SPELL_OUT else f"{figure:.3g}")
    return " ±".join(shown)


def _greedy(row: Row) -> str:
    if not (outputs := row["greedy_outputs"]):
        return "-"
    same = f"{sum(output['parts_at'] is None for output in outputs)} of {len(outputs)} same"
    return same + (f", part at {row['greedy_first_difference']}" if row["greedy_first_difference"] else "")


def _table(rows: Sequence[Values], figures: Sequence[dict[str, str]], *more_words: str) -> Table:
    """`figures` has the cells of each row, by heading."""
    words = ["case", "weights", *more_words]
    if len({row["host"] for row in rows}) > 1:
        words.insert(0, "host")
    return Table(
        [*words, *figures[0]],
        [False] * len(words) + [True] * len(figures[0]),
        [
            [*(row[key] or "-" for key in words), *own.values()]
            for row, own in zip(rows, figures, strict=True)
        ],
    )


def _task_lines(rows: Sequence[Row]) -> Iterator[Values]:
    """One for each task, case and metric. lm-eval names a filtered metric "metric,filter"."""
    tasks = dict.fromkeys(task for row in rows for task in row["tasks"])
    for task, row in itertools.product(tasks, rows):
        own = row["tasks"].get(task, {})
        for metric, value in own.items():
            if metric != "items" and "_stderr" not in metric:
                name, comma, kept_by = metric.partition(",")
                figures = {"value": value, "value_stderr": own.get(f"{name}_stderr{comma}{kept_by}")}
                yield row.values | figures | {"task": task, "metric": metric, "items": own.get("items")}


def _range(rows: Sequence[Row], key: str) -> str:
    name, show = case_namer(rows), _METRICS[key].show
    low, high = (pick(rows, key=lambda row: row[key]) for pick in (min, max))
    if low[key] == high[key]:
        return f"is {show(low[key])} for {joined_names(map(name, rows))}"
    return f"ranges from {show(low[key])} for {name(low)} to {show(high[key])} for {name(high)}"


def _perplexity(quality: Sequence[Row]) -> Iterator[str]:
    by_text: dict[str, list[Row]] = defaultdict(list)
    for row in quality:
        if row["perplexity"]:
            by_text[row["text_id"]].append(row)
    for rows in list(by_text.values())[:MOST_NAMED]:
        on_text = f"on {rows[0]['text_name']}, where lower is better,"
        if len({row["tokenizer_id"] for row in rows}) == 1:
            yield f"Perplexity {on_text} {_range(rows, 'perplexity')}."
        else:
            yield f"Bits per byte {on_text} {_range(rows, 'bits_per_byte')}."
        agreeing = [row for row in rows if row["top1_agreement"] is not None]
        if len({row["reference"] for row in agreeing}) == 1:
            share = _range(agreeing, "top1_agreement")
            yield f"The share of top tokens that agree with {agreeing[0]['reference']} {share}."


def _accuracy(quality: Sequence[Row]) -> Iterator[str]:
    by_items: dict[object, list[Row]] = defaultdict(list)
    for row in quality:
        if row["acc"] is not None:
            by_items[accuracy_items(row)].append(row)
    for rows in list(by_items.values())[:MOST_NAMED]:
        error = max(row["acc_stderr"] or 0 for row in rows)
        doubt = f", with a standard error of up to {100 * error:.1f} points" if error else ""
        yield f"Accuracy on {rows[0]['acc_task']} {_range(rows, 'acc')}{doubt}."


PART = Part(
    metrics=[
        replace(metric, how_to_get=_NEEDS_A_REFERENCE if metric in CHANGE_METRICS else _HOW_TO_GET)
        for metric in (*QUALITY_METRICS.values(), *WINDOW_METRICS)
    ],
    keys=KEYS,
    analyse=_analyse,
    statements=_statements,
    overview=_overview_cells,
    sections=_sections,
    charts=_charts,
    outputs=_differing_passages,
    json=recommendation_json,
)
