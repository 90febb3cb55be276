"""The columns that quality adds to the overview, which is the table with one line for each timed case.

A `CaseSummary` is one such case: a model with its settings. `scores` is the quality row that stands for it,
or None if there is none. Its baseline is the case that its speed is compared with.
"""

from collections.abc import Iterator, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.rows import Row, any_has
from ovbench.analysis.statistics import CONFIDENCE
from ovbench.features.quality.analysis import accuracy_basis, quality_of
from ovbench.features.quality.change import Change, change_from_reference, paired_change
from ovbench.features.quality.tables import HEADINGS, format_figure
from ovbench.report.part import Cell
from ovbench.report.statements import joined_names


def overview_cells(analysed: Analysed, summary: CaseSummary) -> Iterator[Cell]:
    """Yield a case's cells of perplexity, change in perplexity and accuracy."""
    rows = analysed.of_kind("quality")
    notes = tuple(_legend_notes(rows))
    scores = quality_of(analysed, summary, "perplexity")

    # Where changes can be shown, the perplexity itself appears only if --columns asks for it.
    perplexity_cell = _score_cell("perplexity", scores, notes)
    yield perplexity_cell._replace(is_usual=not _can_show_changes(rows))
    yield _change_cell(_perplexity_change(analysed, summary, scores), notes)
    yield _score_cell("acc", quality_of(analysed, summary, "acc"), notes)


def _can_show_changes(rows: Sequence[Row]) -> bool:
    """Tell whether there is a reference, or several cases were scored and all on the same tokens."""
    scored_rows = [row for row in rows if row["perplexity"]]
    if any_has(scored_rows, "reference_perplexity"):
        return True
    tokenized_texts = {(row["text_id"], row["tokenizer_id"]) for row in scored_rows}
    return len(scored_rows) > 1 and len(tokenized_texts) == 1


def _perplexity_change(analysed: Analysed, summary: CaseSummary, scores: Row | None) -> Change | None:
    """Return a case's change from the reference if the result has one, or else from the case's baseline."""
    if not scores:
        return None
    if any_has(analysed.of_kind("quality"), "reference_perplexity"):
        return change_from_reference(scores)
    if not summary.baseline:
        return None
    baseline_scores = quality_of(analysed, summary.baseline, "perplexity")
    if not baseline_scores:
        return None
    return paired_change(scores, baseline_scores)


def _score_cell(key: str, scores: Row | None, notes: tuple[str, ...]) -> Cell:
    value = scores[key] if scores else None
    return Cell(HEADINGS[key], format_figure(key, value), {key: value}, notes)


def _change_cell(change: Change | None, notes: tuple[str, ...]) -> Cell:
    text = change.with_margin if change else "-"
    if "±" in text:
        notes += (f"±: the {CONFIDENCE:.0%} interval, paired token by token.",)
    csv_values = {
        "perplexity_change": change.share if change else None,
        "perplexity_change_low": change.low if change else None,
        "perplexity_change_high": change.high if change else None,
    }
    return Cell(HEADINGS["perplexity_change"], text, csv_values, notes)


def _legend_notes(rows: Sequence[Row]) -> Iterator[str]:
    """Yield what the overview's legend has to say about these columns."""
    references = dict.fromkeys(row["reference"] for row in rows if row["reference_perplexity"])
    if references:
        yield f"The change in perplexity is from the reference, {joined_names(references)}."
    texts = {row["text_id"] for row in rows if row["text_id"]}
    tasks = {accuracy_basis(row) for row in rows if row["acc"] is not None}
    if len(texts) > 1 or len(tasks) > 1:
        yield "The scores are not all of one text or task, and compare only within one."
