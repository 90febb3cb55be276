"""The figures of a transcription, and whether its text can be right."""

import re
import statistics
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import PurePath

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.metrics import Figures, Metric
from ovbench.analysis.names import Values, case_namer
from ovbench.analysis.rows import Row, group_rows, naming
from ovbench.analysis.standings import Standing
from ovbench.part import Part
from ovbench.pipelines.calls.report import DEVICE_MEMORY, LATENCY, NO_GENERATION, charts, span, speed_section
from ovbench.pipelines.text.repetition import find_loop
from ovbench.report.contents import Asked, Piece, Report, Section, Written
from ovbench.report.overview import Cell
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import excerpt
from ovbench.schema.trial import Transcription, Trial

_HIGH_WER = 0.3
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"

WRONG_TRANSCRIPT = Code(
    "wrong-transcript",
    "warning",
    "worse",
    "A speech model's text loops, or is empty, or over 30% of its words differ from the transcript. A loop "
    "also makes the call longer.",
    "Give `--language`, and check that the recording holds speech. Then try a larger model or weights.",
    bends_timings=False,
)
_WER = Metric(
    "wer",
    "Word error rate",
    "share",
    "lower",
    meaning="Wrong, missing and added words, over the words of `--transcript`. Letter case and punctuation "
    'do not count, but "7" for "seven" does. A Chinese or Japanese character is a word.',
)


def _tpot_ms(heard: Transcription) -> float | None:
    return statistics.median([later - one for one, later in pairwise(heard.step_times_ms)] or [0]) or None


_METRICS = (
    LATENCY,
    Metric(
        "real_time_factor",
        "Real-time factor",
        better="lower",
        digits=3,
        meaning="The latency over the length of the recording. Under 1 is faster than it is spoken.",
        formula=lambda heard: heard.e2e_ms / 1000 / heard.audio_s,
    ),
    Metric(
        "audio_s",
        "Length of the recording",
        "s",
        meaning="As it was sent.",
        formula=lambda heard: heard.audio_s,
    ),
    Metric(
        "ttft_ms",
        "Time to first token",
        "ms",
        "lower",
        meaning="As the runtime reports it.",
        formula=lambda heard: next(iter(heard.step_times_ms), None),
        has_interval=True,
    ),
    Metric(
        "tpot_ms",
        "Time per output token",
        "ms",
        "lower",
        digits=2,
        meaning="The median time between two tokens, which leaves out encoding each further 30 s.",
        formula=_tpot_ms,
    ),
    _WER,
    DEVICE_MEMORY,
)


def words_of(text: str) -> list[str]:
    folded = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())
    spaced = "".join(" " if unicodedata.category(char)[0] in "PS" else char for char in folded)
    return re.findall(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+", spaced)


def _figures(trial: Trial) -> Figures:
    is_ours = isinstance(trial.payload, Transcription)
    return {metric.key: metric.formula(trial.payload) for metric in _METRICS if is_ours}


def _texts(row: Row) -> list[str]:
    return [one.trial.payload.text for one in row.readings if isinstance(one.trial.payload, Transcription)]


def _row_values(row: Row) -> Values:
    texts, workload = _texts(row), row.workload
    text = statistics.mode(texts) if texts else None
    values = NO_GENERATION | {
        "pipeline": "WhisperPipeline",
        "language": workload.language,
        "text": text,
        "answer": text,
    }
    if text is None:
        return values | {"loop_period": None}
    if workload.transcript:
        import jiwer

        values["wer"] = float(jiwer.wer(" ".join(words_of(workload.transcript)), " ".join(words_of(text))))
    return values | {
        "real_time_factor": row["latency_ms"] / 1000 / row["audio_s"],
        "loop_period": loop.period if (loop := find_loop(words_of(text))) else None,
    }


def _fault(row: Row) -> str:
    if row["loop_period"]:
        return f'it loops on "{excerpt(" ".join(words_of(row["text"])[-row["loop_period"] :]), 30)}"'
    if not words_of(row["text"]):
        return "it is empty"
    return f"word error rate {row['wer']:.0%}" if (row["wer"] or 0) > _HIGH_WER else ""


def _findings(rows: Sequence[Row]) -> Iterator[Finding]:
    for own in group_rows(rows, "host", "case"):
        if wrong := list(filter(_fault, own)):
            message = f"The text cannot be right for {naming(wrong, _fault)}."
            yield WRONG_TRANSCRIPT.about(
                wrong, message, "Read it in the report. Give --language, or try larger weights."
            )


def _speed_in_words(analysed: Analysed, standing: Standing) -> Iterator[str]:
    rows = analysed.rows_of_case(standing.first)
    audio, latency, factor, wer = (
        span(key, rows) for key in ("audio_s", "latency_ms", "real_time_factor", "wer")
    )
    errors = f", with a word error rate of {wer.removesuffix(' share')}" * any(
        row["wer"] is not None for row in rows
    )
    yield f"{standing.name} transcribes {audio} in {latency}, a real-time factor of {factor.strip()}{errors}."


def _worst_wer(analysed: Analysed, standing: Standing) -> Iterator[Cell]:
    worst = max(
        (row["wer"] for row in analysed.rows_of_case(standing.first) if row["wer"] is not None), default=None
    )
    yield Cell("word errors", _WER.show(worst), {"wer": worst})


def _sections(report: Report) -> Iterator[Section]:
    headings = {"audio_s": "audio s", "real_time_factor": "real-time factor", "ttft_ms": "TTFT ms"}
    headings |= {"tpot_ms": "TPOT ms", "wer": "word errors", "load_s": "load s"}
    legend = "Real-time factor: latency over the length of the recording."
    return speed_section(report, headings, legend)


def _transcripts(analysed: Analysed) -> Iterator[Asked]:
    name = case_namer(row.values for row in analysed.rows)
    for own in group_rows([row for row in analysed.rows if row.readings], "workload"):
        workload = own[0].workload
        heard = f"[{PurePath(workload.audio.path).name if workload.audio else 'The built-in recording'}]"
        outputs = [Written(name(row.values), [], [Piece(row["text"], ())]) for row in own]
        yield Asked(own[0]["workload"], f"{heard}\n{workload.transcript or ''}".strip(), outputs)


PART = Part(
    metrics=_METRICS,
    overview_keys=("real_time_factor", "tpot_ms", "latency_ms"),
    figures=_figures,
    row_values=_row_values,
    findings=_findings,
    speed_in_words=_speed_in_words,
    overview=_worst_wer,
    sections=_sections,
    charts=charts,
    outputs=_transcripts,
)
