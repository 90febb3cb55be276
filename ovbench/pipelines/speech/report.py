"""The figures of a transcription, and whether its text can be right."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import PurePath

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.metrics import Figures, Metric
from ovbench.analysis.row_names import case_namer, naming
from ovbench.analysis.rows import SpeedRow, Values, group_rows, varies
from ovbench.pipelines.calls.report import (
    DEVICE_MEMORY,
    LATENCY,
    NO_GENERATION,
    call_timing,
    charts,
    span,
    speed_section,
)
from ovbench.pipelines.speech.faults import find_invented, find_loop, has_letters
from ovbench.pipelines.speech.word_errors import error_rate
from ovbench.report.part import Asked, Cell, Part, Piece, Section, Written
from ovbench.report.ranking import speed_statements
from ovbench.report.subject import Subject
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import excerpt
from ovbench.schema.trial import Transcription, Trial

_HIGH_WER = 0.3
_BY_CHARACTER = "Text in a script without spaces is scored by character."

WRONG_TRANSCRIPT = Code(
    "wrong-transcript",
    "warning",
    "worse",
    "A speech model's text loops, is empty, has words where nobody speaks, or differs from the transcript in "
    "over 30% of its words. A loop also makes the call longer.",
    "Give `--language`, and check that the recording holds speech. Then try a larger model or weights.",
    bends_timings=False,
    spoils_output=True,
)
_WER = Metric(
    "wer",
    "Word error rate",
    "share",
    "lower",
    meaning="Wrong, missing and added words, over the words of `--transcript`. Both texts are "
    "[normalised](other-models.md#word-error-rate) as for Whisper's published figures.",
    tolerance=0.1,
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
        span="wait",
        in_overview=True,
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
        span="wait",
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
        span="wait",
        in_overview=True,
    ),
    _WER,
    DEVICE_MEMORY,
)


def _figures(trial: Trial) -> Figures:
    is_ours = isinstance(trial.payload, Transcription)
    return {metric.key: metric.formula(trial.payload) for metric in _METRICS if is_ours}


def _usual_transcription(row: SpeedRow) -> Transcription | None:
    """Choose a trial that has the row's most frequent text."""
    payloads = [reading.trial.payload for reading in row.readings]
    transcriptions = [payload for payload in payloads if isinstance(payload, Transcription)]
    if not transcriptions:
        return None
    text = statistics.mode(heard.text for heard in transcriptions)
    return next(heard for heard in transcriptions if heard.text == text)


def _row_values(row: SpeedRow) -> Values:
    workload = row.workload
    values = NO_GENERATION | {"pipeline": "WhisperPipeline", "language": workload.language}
    values |= dict.fromkeys(("text", "answer", "loop_period", "wer_unit"))
    heard = _usual_transcription(row)
    if heard is None:
        return values
    values["text"] = values["answer"] = heard.text
    values["real_time_factor"] = row["latency_ms"] / 1000 / row["audio_s"]
    if loop := find_loop(heard, workload.transcript):
        values["loop_period"] = len(loop.phrase)
    if workload.transcript:
        rate = error_rate(workload.transcript, heard.text, workload.language or heard.language)
        if rate:
            values["wer"], values["wer_unit"] = rate
    return values


def _fault(row: SpeedRow) -> str:
    """Say why the row's text cannot be right. The result is empty if it can."""
    heard = _usual_transcription(row)
    if heard is None or row["wer"] == 0:
        return ""
    if loop := find_loop(heard, row.workload.transcript):
        phrase = excerpt(" ".join(loop.phrase), 30)
        where = f" after {_clock(loop.after_s)}" if loop.after_s else ""
        return f'it loops on "{phrase}", {loop.cycles} times{where}'
    if invented := find_invented(heard):
        words = excerpt(invented.text.strip(), 30)
        return f'it has "{words}" at {_clock(invented.start_s)}, where nobody speaks'
    if not has_letters(heard.text):
        return "it is empty"
    if (row["wer"] or 0) > _HIGH_WER:
        return f"{row['wer_unit']} error rate {row['wer']:.0%}"
    return ""


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}:{rest:02}"


def _findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    for case_rows in group_rows(rows, "host", "case"):
        if wrong := list(filter(_fault, case_rows)):
            message = f"The text cannot be right for {naming(wrong, _fault)}."
            remedy = f"Read it in the report, and cut long silences out. {WRONG_TRANSCRIPT.remedy}"
            yield WRONG_TRANSCRIPT.about(wrong, message, remedy)


def _speed_in_words(analysed: Analysed, summary: CaseSummary) -> str:
    rows = analysed.rows_of_case(summary.first)
    audio, latency, factor = (span(key, rows) for key in ("audio_s", "latency_ms", "real_time_factor"))
    rates = []
    for unit in ("word", "character"):
        if scored := [row for row in rows if row["wer_unit"] == unit]:
            rates.append(f"a {unit} error rate of {span('wer', scored).removesuffix(' share')}")
    sentence = f"{summary.name} transcribes {audio} in {latency}, a real-time factor of {factor.strip()}"
    if rates:
        sentence += f", with {' and '.join(rates)}"
    return f"{sentence}."


def _errors_heading(rows: Sequence[SpeedRow]) -> str:
    units = {row["wer_unit"] for row in rows}
    if "character" not in units:
        return "word errors"
    return "word or character errors" if "word" in units else "character errors"


def _worst_wer(analysed: Analysed, summary: CaseSummary) -> Iterator[Cell]:
    worst = max(
        (row["wer"] for row in analysed.rows_of_case(summary.first) if row["wer"] is not None), default=None
    )
    heading = _errors_heading(analysed.rows)
    if varies(analysed.rows, "workload"):
        heading = f"most {heading}"
    yield Cell(heading, _WER.show(worst), {"wer": worst})


def _sections(subject: Subject) -> Iterator[Section]:
    headings = {"audio_s": "audio s", "real_time_factor": "real-time factor", "ttft_ms": "TTFT ms"}
    headings |= {"tpot_ms": "TPOT ms", "wer": _errors_heading(subject.analysed.rows), "load_s": "load s"}
    legend = "Real-time factor: latency over the length of the recording."
    if any(row["wer_unit"] == "character" for row in subject.analysed.rows):
        legend += f" {_BY_CHARACTER}"
    return speed_section(subject, headings, legend)


def _transcripts(analysed: Analysed) -> Iterator[Asked]:
    name = case_namer(analysed.rows)
    for own in group_rows([row for row in analysed.rows if row.readings], "workload"):
        workload = own[0].workload
        heard = f"[{PurePath(workload.audio.path).name if workload.audio else 'The built-in recording'}]"
        outputs = [Written(name(row), [], [Piece(row["text"], ())]) for row in own]
        yield Asked(own[0]["workload"], f"{heard}\n{workload.transcript or ''}".strip(), outputs)


PART = Part(
    metrics=_METRICS,
    keys=("language", "wer_unit"),
    timing=call_timing,
    figures=_figures,
    row_values=_row_values,
    findings=_findings,
    statements=lambda subject: speed_statements(subject, _speed_in_words),
    overview=_worst_wer,
    sections=_sections,
    charts=charts,
    outputs=_transcripts,
)
