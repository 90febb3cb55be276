"""The figures, findings and tables of embedding and reranking.

A trial is a run of equal calls, stored as a `Retrieval`. A row sums up the trials of one case (a model with
its device and settings) for one workload (a text to embed, or a query with its documents). The reference is
the model of --reference. `PART`, at the end, hands all of this to the report.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Figures, Metric
from ovbench.analysis.row_names import case_namer, rows_in_words
from ovbench.analysis.rows import SpeedRow, Values, group_rows
from ovbench.pipelines.calls.report import (
    DEVICE_MEMORY,
    LATENCY,
    NO_GENERATION,
    call_timing,
    charts,
    range_in_words,
    speed_section,
)
from ovbench.pipelines.text.findings import BROKEN_OUTPUT
from ovbench.report.part import Cell, OutputSpan, Part, PromptOutputs, Section, ShownOutput
from ovbench.report.ranking import speed_statements
from ovbench.report.subject import Subject
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import excerpt
from ovbench.schema.trial import Retrieval, Trial

_LEAST_COSINE = 0.98
_LEAST_RANK_AGREEMENT = 0.9
_DOCUMENTS_SHOWN = 10
_LONGEST_DOCUMENT = 120
_LONGEST_INSTRUCTION = 80
_HEADINGS = {
    "input_tokens": "tokens in",
    "items_per_s": "items /s",
    "total_tok_s": "tokens /s",
    "cosine_min": "least cosine",
    "rank_agreement": "rank agreement",
    "load_s": "load s",
}

DIFFERS_FROM_REFERENCE = Code(
    "differs-from-reference",
    severity="warning",
    symptom="quality",
    cause="An embedding's cosine with that of `--reference` is under 0.98. Or a reranker puts another "
    "document first, or orders under 90% of the pairs alike.",
    cure="Use larger weights, such as `--weights int8`. Check `--pooling`.",
    bends_timings=False,
)
POOLING_UNKNOWN = Code(
    "pooling-unknown",
    severity="warning",
    symptom="quality",
    cause="An embedding model's files do not say how it pools, so the pooling was guessed. The timings "
    "hold, but the vectors may be wrong.",
    cure="Give `--pooling`, or the original Hugging Face model.",
    bends_timings=False,
)
MAX_SEQ_LENGTH = Code(
    "max-seq-length",
    severity="warning",
    symptom="figures",
    cause="A text is longer than an embedding model's `max_seq_length`. It was cut there, as "
    "sentence-transformers does, unless `--input-tokens` asked for more.",
    cure="Split the text into shorter ones, or lower `--input-tokens`.",
    bends_timings=False,
)


def _per_second(count: int, calls: Retrieval) -> float:
    return 1000 * count / statistics.median(calls.calls_ms)


def _rank_agreement(calls: Retrieval) -> float | None:
    """Return the share of pairs of documents that the reference orders alike.

    Return None without a reference's ranking, or with fewer than two documents.
    """
    if not (calls.ranking and calls.reference_ranking and len(calls.ranking) > 1):
        return None
    reference_rank = {document: rank for rank, document in enumerate(calls.reference_ranking)}
    pairs = list(itertools.combinations(calls.ranking, 2))
    agreeing = [(better, worse) for better, worse in pairs if reference_rank[better] < reference_rank[worse]]
    return len(agreeing) / len(pairs)


_METRICS = (
    LATENCY,
    Metric(
        "items_per_s",
        "Throughput",
        "items/s",
        "higher",
        meaning="The texts of a batch, or the documents, over the latency.",
        formula=lambda calls: _per_second(len(calls.item_tokens), calls),
        span="wait",
        has_interval=True,
        in_overview=True,
    ),
    Metric(
        "total_tok_s",
        "Throughput",
        "tokens/s",
        "higher",
        meaning="Their tokens, without padding, over the latency.",
        formula=lambda calls: _per_second(sum(calls.item_tokens), calls),
        span="wait",
    ),
    Metric(
        "input_tokens",
        "Input length",
        "tokens",
        digits=0,
        meaning="Of the longest item. A document counts with its query.",
        formula=lambda calls: max(calls.item_tokens),
        middle=max,
    ),
    Metric(
        "cosine_min",
        "Cosine with the reference",
        better="higher",
        digits=4,
        meaning="The least cosine between a vector and that of `--reference`.",
        formula=lambda calls: calls.cosine_min,
        middle=min,
        tolerance=0.02,
    ),
    Metric(
        "rank_agreement",
        "Rank agreement",
        "share",
        "higher",
        meaning="The share of all pairs of documents that `--reference` orders the same way.",
        formula=_rank_agreement,
        middle=min,
        tolerance=0.1,
    ),
    DEVICE_MEMORY,
)


def _figures(trial: Trial) -> Figures:
    if not isinstance(trial.payload, Retrieval):
        return {}
    return {metric.key: metric.formula(trial.payload) for metric in _METRICS}


def _retrievals(row: SpeedRow) -> list[Retrieval]:
    """Return what was stored of each trial that counts for a row."""
    payloads = [reading.trial.payload for reading in row.readings]
    return [payload for payload in payloads if isinstance(payload, Retrieval)]


def _row_values(row: SpeedRow) -> Values:
    """Return a row's values other than figures. A reranker's "answer" is the document that it put first."""
    if row.model_kind == "embedding":
        pooling = row.description.pooling if row.description else None
        return NO_GENERATION | {"pipeline": "TextEmbeddingPipeline", "pooling": pooling}
    retrievals = _retrievals(row)
    ranking = None
    if retrievals:
        ranking = list(retrievals[0].ranking or ())
    answer = None
    if ranking:
        best = ranking[0]
        answer = f"{best}: {row.workload.documents[best]}"
    return NO_GENERATION | {"pipeline": "TextRerankPipeline", "ranking": ranking, "answer": answer}


def _difference_from_reference(row: SpeedRow) -> str:
    """Say how a row's output differs from the reference's. The text is empty if it is close enough."""
    for calls in _retrievals(row):
        if calls.ranking and calls.reference_ranking and calls.ranking[0] != calls.reference_ranking[0]:
            return "another document comes first"
    cosine = row["cosine_min"]
    if cosine is not None and cosine < _LEAST_COSINE:
        return f"cosine {cosine:.3f}"
    agreement = row["rank_agreement"]
    if agreement is not None and agreement < _LEAST_RANK_AGREEMENT:
        return f"{agreement:.0%} of the pairs agree"
    return ""


def _truncation(row: SpeedRow) -> str:
    """Say from which length to which the row's text was cut. The text is empty if it was read whole."""
    for calls in _retrievals(row):
        if calls.uncut_tokens:
            return f"{calls.uncut_tokens:,} to {calls.item_tokens[0]:,} tokens"
    return ""


def _is_degenerate(row: SpeedRow) -> bool:
    return any(calls.is_degenerate for calls in _retrievals(row))


def _findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    for case_rows in group_rows(rows, "host", "case"):
        yield from _output_findings(case_rows)
        yield from _length_findings(case_rows)
        yield from _pooling_findings(case_rows)


def _output_findings(case_rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    broken = [row for row in case_rows if _is_degenerate(row)]
    if broken:
        message = f"The output for {rows_in_words(broken)} is not a number, or is the same throughout."
        remedy = "Try larger weights, and --set INFERENCE_PRECISION_HINT=f32."
        yield BROKEN_OUTPUT.about(broken, message, remedy)
    differing = [row for row in case_rows if _difference_from_reference(row)]
    if differing:
        differences = rows_in_words(differing, _difference_from_reference)
        message = f"The output differs from the reference's: {differences}."
        yield DIFFERS_FROM_REFERENCE.about(differing, message)


def _length_findings(case_rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Warn of texts beyond an embedder's max_seq_length: those that were cut, and those that were not."""
    description = case_rows[0].description
    if not (description and description.max_seq_length):
        return
    limit = description.max_seq_length
    rule = f"sentence-transformers reads only {limit:,} tokens of a text with this model"
    truncated = [row for row in case_rows if _truncation(row)]
    if truncated:
        message = f"{rule}, so these were cut: {rows_in_words(truncated, _truncation)}."
        yield MAX_SEQ_LENGTH.about(truncated, message, "To embed all of a text, split it.")
    longer = [row for row in case_rows if (row["input_tokens"] or 0) > limit]
    if longer:
        message = f"{rule}, but --input-tokens raised that for {rows_in_words(longer)}."
        remedy = f"To measure what it would send, ask for {limit} at most."
        yield MAX_SEQ_LENGTH.about(longer, message, remedy)


def _pooling_findings(case_rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    description = case_rows[0].description
    if description and description.pooling_is_guessed:
        pooling = description.pooling
        message = f"The model's files do not say how it pools, so {pooling} was taken, which may be wrong."
        remedy = f"{POOLING_UNKNOWN.remedy} Its card names the pooling: mean, cls or last_token."
        yield POOLING_UNKNOWN.about(case_rows, message, remedy)


def _speed_in_words(analysed: Analysed, summary: CaseSummary) -> str:
    """Return the conclusion's sentence on one case, with the range of its figures over its workloads."""
    rows = analysed.rows_of_case(summary.first)
    rate = range_in_words("items_per_s", rows).removesuffix(" items/s")
    throughput = f"embeds {rate} texts" if summary.kind == "embedding" else f"ranks {rate} documents"
    return f"{summary.name} takes {range_in_words('latency_ms', rows)} for a call, and {throughput} a second."


def _agreement_cells(analysed: Analysed, summary: CaseSummary) -> Iterator[Cell]:
    """Yield the overview's cell for a case's worst agreement with the reference."""
    key = "cosine_min" if summary.kind == "embedding" else "rank_agreement"
    rows = analysed.rows_of_case(summary.first)
    figures = [row[key] for row in rows if row[key] is not None]
    least = min(figures, default=None)
    yield Cell(_HEADINGS[key], metric_of(key).show(least), {key: least})


def _sections(subject: Subject) -> Iterator[Section]:
    rows = subject.analysed.rows
    notes = ["A trial is half a second of equal calls, and gives their median."]
    poolings = dict.fromkeys(row["pooling"] for row in rows if row["pooling"])
    if poolings:
        notes.append(f"Pooling: {' and '.join(poolings)}.")
    instructions = dict.fromkeys(row.description.instruction for row in rows if row.description)
    for instruction in instructions:
        if instruction:
            start = excerpt(instruction, _LONGEST_INSTRUCTION)
            notes.append(f'The input includes the model\'s own instruction, "{start}".')
    if all(row["cosine_min"] is None and row["rank_agreement"] is None for row in rows):
        notes.append("--reference MODEL checks the output.")
    return speed_section(subject, _HEADINGS, " ".join(notes))


def _rankings(analysed: Analysed) -> Iterator[PromptOutputs]:
    """Yield each query for the page, with the documents that each case ranked highest."""
    case_name = case_namer(analysed.rows)
    ranking_rows = [row for row in analysed.rows if row["ranking"]]
    for workload_rows in group_rows(ranking_rows, "workload"):
        outputs = []
        for row in workload_rows:
            text = OutputSpan(_best_documents(row), marks=())
            outputs.append(ShownOutput(case_name(row), ["its ranking, best first"], [text]))
        first = workload_rows[0]
        query = first.workload.prompt.turns[0]
        yield PromptOutputs(first["workload"], query, outputs)


def _best_documents(row: SpeedRow) -> str:
    lines = []
    for index in row["ranking"][:_DOCUMENTS_SHOWN]:
        document = excerpt(row.workload.documents[index], _LONGEST_DOCUMENT)
        lines.append(f"{index}: {document}")
    return "\n".join(lines)


PART = Part(
    metrics=_METRICS,
    keys=("ranking",),
    timing=call_timing,
    figures=_figures,
    row_values=_row_values,
    findings=_findings,
    statements=lambda subject: speed_statements(subject, _speed_in_words),
    overview=_agreement_cells,
    sections=_sections,
    charts=charts,
    outputs=_rankings,
)
