"""What quality adds to a report. `PART`, at the end, lists all of it for the code that builds reports.

The sentences about scores and the passages for the page are made here, and the rest in the files beside this
one. A quality row holds the scores of one case. A `Subject` is the analysed result that a report is about.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.metrics import Metric
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import Row
from ovbench.features.quality.analysis import KEYS, accuracy_basis, copy_into_speed_rows, quality_rows
from ovbench.features.quality.findings import quality_findings
from ovbench.features.quality.metrics import CHANGE_METRICS, QUALITY_METRICS, WINDOW_METRICS
from ovbench.features.quality.overview import overview_cells
from ovbench.features.quality.reasons import recommendation_json, recommendation_statements
from ovbench.features.quality.tables import quality_sections
from ovbench.report.part import OutputSpan, Part, PromptOutputs, ShownOutput
from ovbench.report.statements import Rank, Statement, joined_names
from ovbench.report.subject import MOST_NAMED, Subject
from ovbench.schema.record import Stored

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart


_NEEDS_SCORING = "It comes from scoring: run with --quality, or add a result of `ovbench quality`."
_NEEDS_A_REFERENCE = "It comes from scoring against a reference: run with --quality and --reference."


def _with_how_to_get(metric: Metric) -> Metric:
    """Add the advice for a user who asks for this metric in a result that lacks it."""
    advice = _NEEDS_A_REFERENCE if metric in CHANGE_METRICS else _NEEDS_SCORING
    return replace(metric, how_to_get=advice)


def _analyse(analysed: Analysed, stored: Stored) -> Analysed:
    """Add the quality rows and their findings to an analysis, and copy the scores into its speed rows."""
    rows = quality_rows(stored)
    findings = quality_findings(stored.record, rows)
    findings = copy_into_speed_rows(rows, findings, analysed.rows)
    return analysed.with_more(rows, findings)


def _statements(subject: Subject) -> Iterator[Statement]:
    """Yield the sentences for the conclusion: which case to ship, and then how the cases score."""
    yield from recommendation_statements(subject)
    rows = subject.analysed.of_kind("quality")
    for sentence in (*_perplexity_sentences(rows), *_accuracy_sentences(rows)):
        yield Statement(Rank.DETAIL, sentence, question="How well does it score?")


def _perplexity_sentences(all_rows: Sequence[Row]) -> Iterator[str]:
    """Give the range of the perplexities on each text, and that of the agreement with the reference."""
    rows_by_text: dict[str, list[Row]] = defaultdict(list)
    for row in all_rows:
        if row["perplexity"]:
            rows_by_text[row["text_id"]].append(row)

    for rows in list(rows_by_text.values())[:MOST_NAMED]:
        on_text = f"on {rows[0]['text_name']}, where lower is better,"
        tokenizers = {row["tokenizer_id"] for row in rows}
        if len(tokenizers) == 1:
            yield f"Perplexity {on_text} {_range_in_words(rows, 'perplexity')}."
        else:
            yield f"Bits per byte {on_text} {_range_in_words(rows, 'bits_per_byte')}."

        compared_rows = [row for row in rows if row["top1_agreement"] is not None]
        references = {row["reference"] for row in compared_rows}
        if len(references) == 1:
            agreement = _range_in_words(compared_rows, "top1_agreement")
            yield f"The share of top tokens that agree with {references.pop()} {agreement}."


def _accuracy_sentences(all_rows: Sequence[Row]) -> Iterator[str]:
    """Give the range of the accuracies on each task, and their largest standard error."""
    rows_by_task: dict[object, list[Row]] = defaultdict(list)
    for row in all_rows:
        if row["acc"] is not None:
            rows_by_task[accuracy_basis(row)].append(row)

    for rows in list(rows_by_task.values())[:MOST_NAMED]:
        sentence = f"Accuracy on {rows[0]['acc_task']} {_range_in_words(rows, 'acc')}"
        largest_error = max(row["acc_stderr"] or 0 for row in rows)
        if largest_error:
            sentence += f", with a standard error of up to {100 * largest_error:.1f} points"
        yield f"{sentence}."


def _range_in_words(rows: Sequence[Row], key: str) -> str:
    """Word a metric's range to follow its name, such as "ranges from 9.10 for fp16 to 9.80 for int4"."""
    name_of = case_namer(rows)
    show = QUALITY_METRICS[key].show
    lowest = min(rows, key=lambda row: row[key])
    highest = max(rows, key=lambda row: row[key])
    if lowest[key] == highest[key]:
        return f"is {show(lowest[key])} for {joined_names(map(name_of, rows))}"
    start = f"{show(lowest[key])} for {name_of(lowest)}"
    end = f"{show(highest[key])} for {name_of(highest)}"
    return f"ranges from {start} to {end}"


def _charts(subject: Subject) -> Iterator[tuple[str, "Chart | None"]]:
    # Matplotlib is imported only when a chart is drawn.
    from ovbench.features.quality.charts import quality_charts

    return quality_charts(subject)


def _differing_passages(analysed: Analysed) -> list[PromptOutputs]:
    """List, for the page, the passages that some case continues differently from the reference.

    Each passage has the reference's greedy continuation first, and then those that differ from it.
    """
    rows = analysed.of_kind("quality")
    name_of = case_namer(rows)
    passages: dict[tuple[str, str, str], PromptOutputs] = {}
    for row in rows:
        for output in row["greedy_outputs"] or ():
            if not output["parts_at"]:
                continue
            key = (row["reference"], output["opening"], output["reference_text"])
            if key not in passages:
                title = f"Passage {len(passages) + 1}"
                by_reference = _continuation(row["reference"], "the reference", output["reference_text"])
                passages[key] = PromptOutputs(title, output["opening"], [by_reference], beside_reference=True)
            remark = f"parts from the reference at token {output['parts_at']:,}"
            passages[key].outputs.append(_continuation(name_of(row), remark, output["text"]))
    return list(passages.values())


def _continuation(model_name: str, remark: str, text: str) -> ShownOutput:
    return ShownOutput(model_name, [remark], [OutputSpan(text, marks=())])


PART = Part(
    metrics=[_with_how_to_get(metric) for metric in (*QUALITY_METRICS.values(), *WINDOW_METRICS)],
    keys=KEYS,
    analyse=_analyse,
    statements=_statements,
    overview=overview_cells,
    sections=quality_sections,
    charts=_charts,
    outputs=_differing_passages,
    json=recommendation_json,
)
