"""The figures of embedding and reranking, and what they show of the output."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Figures, Metric
from ovbench.analysis.row_names import case_namer, naming
from ovbench.analysis.rows import SpeedRow, Values, group_rows
from ovbench.pipelines.calls.report import (
    DEVICE_MEMORY,
    LATENCY,
    NO_GENERATION,
    call_timing,
    charts,
    span,
    speed_section,
)
from ovbench.pipelines.text.findings import BROKEN_OUTPUT
from ovbench.report.part import Asked, Cell, Part, Piece, Section, Written
from ovbench.report.ranking import speed_statements
from ovbench.report.subject import Subject
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import excerpt
from ovbench.schema.trial import Retrieval, Trial

_LEAST = {"cosine_min": 0.98, "rank_agreement": 0.9}
_DOCUMENTS_SHOWN = 10

DIFFERS_FROM_REFERENCE = Code(
    "differs-from-reference",
    "warning",
    "quality",
    "An embedding's cosine with that of `--reference` is under 0.98. Or a reranker puts another document "
    "first, or orders under 90% of the pairs alike.",
    "Use larger weights, such as `--weights int8`. Check `--pooling`.",
    bends_timings=False,
)
POOLING_UNKNOWN = Code(
    "pooling-unknown",
    "warning",
    "quality",
    "An embedding model's files do not say how it pools, so the pooling was guessed. The timings hold, but "
    "the vectors may be wrong.",
    "Give `--pooling`, or the original Hugging Face model.",
    bends_timings=False,
)
MAX_SEQ_LENGTH = Code(
    "max-seq-length",
    "warning",
    "figures",
    "A text is longer than an embedding model's `max_seq_length`. It was cut there, as sentence-transformers "
    "does, unless `--input-tokens` asked for more.",
    "Split the text into shorter ones, or lower `--input-tokens`.",
    bends_timings=False,
)


def _per_second(count: int, calls: Retrieval) -> float:
    return 1000 * count / statistics.median(calls.calls_ms)


def _rank_agreement(calls: Retrieval) -> float | None:
    if not (calls.ranking and calls.reference_ranking and len(calls.ranking) > 1):
        return None
    place = {document: at for at, document in enumerate(calls.reference_ranking)}
    return statistics.fmean(
        place[one] < place[later] for one, later in itertools.combinations(calls.ranking, 2)
    )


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
    is_ours = isinstance(trial.payload, Retrieval)
    return {metric.key: metric.formula(trial.payload) for metric in _METRICS if is_ours}


def _payloads(row: SpeedRow) -> list[Retrieval]:
    return [one.trial.payload for one in row.readings if isinstance(one.trial.payload, Retrieval)]


def _row_values(row: SpeedRow) -> Values:
    if row.model_kind == "embedding":
        pooling = row.description and row.description.pooling
        return NO_GENERATION | {"pipeline": "TextEmbeddingPipeline", "pooling": pooling}
    ranking = next((list(one.ranking or ()) for one in _payloads(row)), None)
    best = ranking and f"{ranking[0]}: {row.workload.documents[ranking[0]]}"
    return NO_GENERATION | {"pipeline": "TextRerankPipeline", "ranking": ranking, "answer": best}


def _difference(row: SpeedRow) -> str:
    if any(
        one.ranking and one.reference_ranking and one.ranking[0] != one.reference_ranking[0]
        for one in _payloads(row)
    ):
        return "another document comes first"
    if row["cosine_min"] is not None and row["cosine_min"] < _LEAST["cosine_min"]:
        return f"cosine {row['cosine_min']:.3f}"
    is_low = row["rank_agreement"] is not None and row["rank_agreement"] < _LEAST["rank_agreement"]
    return f"{row['rank_agreement']:.0%} of the pairs agree" if is_low else ""


def _cut(row: SpeedRow) -> str:
    """Say from which length to which the row's text was cut. Empty if it was read whole."""
    for calls in _payloads(row):
        if calls.uncut_tokens:
            return f"{calls.uncut_tokens:,} to {calls.item_tokens[0]:,} tokens"
    return ""


def _length_findings(case_rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    description = case_rows[0].description
    if not (description and description.max_seq_length):
        return
    limit = description.max_seq_length
    rule = f"sentence-transformers reads only {limit:,} tokens of a text with this model"
    if cut := [row for row in case_rows if _cut(row)]:
        message = f"{rule}, so these were cut: {naming(cut, _cut)}."
        yield MAX_SEQ_LENGTH.about(cut, message, "To embed all of a text, split it.")
    if longer := [row for row in case_rows if (row["input_tokens"] or 0) > limit]:
        message = f"{rule}, but --input-tokens raised that for {naming(longer)}."
        yield MAX_SEQ_LENGTH.about(
            longer, message, f"To measure what it would send, ask for {limit} at most."
        )


def _findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    for own in group_rows(rows, "host", "case"):
        if broken := [row for row in own if any(one.is_degenerate for one in _payloads(row))]:
            message = f"The output for {naming(broken)} is not a number, or is the same throughout."
            yield BROKEN_OUTPUT.about(
                broken, message, "Try larger weights, and --set INFERENCE_PRECISION_HINT=f32."
            )
        if differing := list(filter(_difference, own)):
            message = f"The output differs from the reference's: {naming(differing, _difference)}."
            yield DIFFERS_FROM_REFERENCE.about(differing, message)
        yield from _length_findings(own)
        if own[0].description and own[0].description.pooling_is_guessed:
            pooling = own[0].description.pooling
            message = (
                f"The model's files do not say how it pools, so {pooling} was taken, which may be wrong."
            )
            yield POOLING_UNKNOWN.about(
                own, message, f"{POOLING_UNKNOWN.remedy} Its card names the pooling: mean, cls or last_token."
            )


def _speed_in_words(analysed: Analysed, summary: CaseSummary) -> str:
    rows = analysed.rows_of_case(summary.first)
    items = "embeds {} texts" if summary.kind == "embedding" else "ranks {} documents"
    rate = items.format(span("items_per_s", rows).removesuffix(" items/s"))
    return f"{summary.name} takes {span('latency_ms', rows)} for a call, and {rate} a second."


def _agreement(analysed: Analysed, summary: CaseSummary) -> Iterator[Cell]:
    metric = metric_of("cosine_min" if summary.kind == "embedding" else "rank_agreement")
    least = min(
        (row[metric.key] for row in analysed.rows_of_case(summary.first) if row[metric.key] is not None),
        default=None,
    )
    yield Cell(_HEADINGS[metric.key], metric.show(least), {metric.key: least})


_HEADINGS = {
    "input_tokens": "tokens in",
    "items_per_s": "items /s",
    "total_tok_s": "tokens /s",
    "cosine_min": "least cosine",
    "rank_agreement": "rank agreement",
    "load_s": "load s",
}


def _sections(subject: Subject) -> Iterator[Section]:
    rows = subject.analysed.rows
    poolings = " and ".join(dict.fromkeys(row["pooling"] for row in rows if row["pooling"]))
    is_checked = any(row[key] is not None for row in rows for key in _LEAST)
    notes = ["A trial is half a second of equal calls, and gives their median."]
    if poolings:
        notes.append(f"Pooling: {poolings}.")
    instructions = [row.description.instruction for row in rows if row.description]
    for instruction in dict.fromkeys(filter(None, instructions)):
        notes.append(f'The input includes the model\'s own instruction, "{excerpt(instruction, 80)}".')
    if not is_checked:
        notes.append("--reference MODEL checks the output.")
    return speed_section(subject, _HEADINGS, " ".join(notes))


def _rankings(analysed: Analysed) -> Iterator[Asked]:
    name = case_namer(analysed.rows)

    def written(row: SpeedRow) -> Written:
        lines = (
            f"{at}: {excerpt(row.workload.documents[at], 120)}" for at in row["ranking"][:_DOCUMENTS_SHOWN]
        )
        return Written(name(row), ["its ranking, best first"], [Piece("\n".join(lines), ())])

    for own in group_rows([row for row in analysed.rows if row["ranking"]], "workload"):
        yield Asked(own[0]["workload"], own[0].workload.prompt.turns[0], list(map(written, own)))


PART = Part(
    metrics=_METRICS,
    keys=("ranking",),
    timing=call_timing,
    figures=_figures,
    row_values=_row_values,
    findings=_findings,
    statements=lambda subject: speed_statements(subject, _speed_in_words),
    overview=_agreement,
    sections=_sections,
    charts=charts,
    outputs=_rankings,
)
