"""The figures, findings and tables of speech to text.

A row sums up the trials of one case (a model with its device and settings) on one recording. A
`Transcription` is what one trial stored, and its text is what the model wrote. The transcript is what the
user says was spoken. `PART`, at the end, hands all of this to the report.
"""

import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import PurePath

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.metrics import Figures, Metric
from ovbench.analysis.row_names import case_namer, rows_in_words
from ovbench.analysis.rows import SpeedRow, Values, group_rows, varies
from ovbench.pipelines.calls.report import (
    DEVICE_MEMORY,
    LATENCY,
    NO_GENERATION,
    call_timing,
    charts,
    range_in_words,
    speed_section,
)
from ovbench.pipelines.speech.faults import find_hallucination, find_loop, has_letters
from ovbench.pipelines.speech.word_errors import error_rate
from ovbench.report.part import Cell, OutputSpan, Part, PromptOutputs, Section, ShownOutput
from ovbench.report.ranking import speed_statements
from ovbench.report.subject import Subject
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import excerpt
from ovbench.schema.trial import Transcription, Trial

_HIGH_WER = 0.3
_LONGEST_QUOTE = 30
_BY_CHARACTER = "Text in a script without spaces is scored by character."

WRONG_TRANSCRIPT = Code(
    "wrong-transcript",
    severity="warning",
    symptom="worse",
    cause="A speech model's text loops, is empty, has words where nobody speaks, or differs from the "
    "transcript in over 30% of its words. A loop also makes the call longer.",
    cure="Give `--language`, and check that the recording holds speech. Then try a larger model or weights.",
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


def _tpot_ms(transcription: Transcription) -> float | None:
    """Return the median time between two tokens, or None if there is none or it is zero."""
    gaps_ms = [later - earlier for earlier, later in pairwise(transcription.step_times_ms)]
    if not gaps_ms:
        return None
    return statistics.median(gaps_ms) or None


def _ttft_ms(transcription: Transcription) -> float | None:
    return transcription.step_times_ms[0] if transcription.step_times_ms else None


_METRICS = (
    LATENCY,
    Metric(
        "real_time_factor",
        "Real-time factor",
        better="lower",
        digits=3,
        meaning="The latency over the length of the recording. Under 1 is faster than it is spoken.",
        formula=lambda transcription: transcription.e2e_ms / 1000 / transcription.audio_s,
        span="wait",
        in_overview=True,
    ),
    Metric(
        "audio_s",
        "Length of the recording",
        "s",
        meaning="As it was sent.",
        formula=lambda transcription: transcription.audio_s,
    ),
    Metric(
        "ttft_ms",
        "Time to first token",
        "ms",
        "lower",
        meaning="As the runtime reports it.",
        formula=_ttft_ms,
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
    if not isinstance(trial.payload, Transcription):
        return {}
    return {metric.key: metric.formula(trial.payload) for metric in _METRICS}


def _usual_transcription(row: SpeedRow) -> Transcription | None:
    """Return the first transcription that has the row's most frequent text, or None if it has none at all."""
    payloads = [reading.trial.payload for reading in row.readings]
    transcriptions = [payload for payload in payloads if isinstance(payload, Transcription)]
    if not transcriptions:
        return None
    texts = [transcription.text for transcription in transcriptions]
    return transcriptions[texts.index(statistics.mode(texts))]


def _row_values(row: SpeedRow) -> Values:
    """Return a row's most frequent text, any loop in it and its error rate, and its real-time factor."""
    workload = row.workload
    values = NO_GENERATION | {"pipeline": "WhisperPipeline", "language": workload.language}
    values |= dict.fromkeys(("text", "answer", "loop_period", "wer_unit"))
    transcription = _usual_transcription(row)
    if transcription is None:
        return values
    values["text"] = transcription.text
    values["answer"] = transcription.text
    # From the row's own latency, so that the two figures agree.
    values["real_time_factor"] = row["latency_ms"] / 1000 / row["audio_s"]
    if loop := find_loop(transcription, workload.transcript):
        values["loop_period"] = len(loop.phrase)
    if workload.transcript:
        language = workload.language or transcription.language
        if rate := error_rate(workload.transcript, transcription.text, language):
            values["wer"] = rate.share
            values["wer_unit"] = rate.unit
    return values


def _fault(row: SpeedRow) -> str:
    """Say why the row's text cannot be right. The result is empty if it can."""
    transcription = _usual_transcription(row)
    # A text that equals the transcript is right, whatever the checks below would make of it.
    if transcription is None or row["wer"] == 0:
        return ""
    if loop := find_loop(transcription, row.workload.transcript):
        phrase = excerpt(" ".join(loop.phrase), _LONGEST_QUOTE)
        where = f" after {_minutes_and_seconds(loop.after_s)}" if loop.after_s else ""
        return f'it loops on "{phrase}", {loop.cycles} times{where}'
    if segment := find_hallucination(transcription):
        words = excerpt(segment.text.strip(), _LONGEST_QUOTE)
        return f'it has "{words}" at {_minutes_and_seconds(segment.start_s)}, where nobody speaks'
    if not has_letters(transcription.text):
        return "it is empty"
    if (row["wer"] or 0) > _HIGH_WER:
        return f"{row['wer_unit']} error rate {row['wer']:.0%}"
    return ""


def _minutes_and_seconds(time_s: float) -> str:
    minutes, seconds = divmod(int(time_s), 60)
    return f"{minutes}:{seconds:02}"


def _findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    for case_rows in group_rows(rows, "host", "case"):
        wrong_rows = [row for row in case_rows if _fault(row)]
        if wrong_rows:
            message = f"The text cannot be right for {rows_in_words(wrong_rows, _fault)}."
            remedy = f"Read it in the report, and cut long silences out. {WRONG_TRANSCRIPT.remedy}"
            yield WRONG_TRANSCRIPT.about(wrong_rows, message, remedy)


def _speed_in_words(analysed: Analysed, summary: CaseSummary) -> str:
    """Return the conclusion's sentence on one case, with the range of its figures over its recordings."""
    rows = analysed.rows_of_case(summary.first)
    audio = range_in_words("audio_s", rows)
    latency = range_in_words("latency_ms", rows)
    factor = range_in_words("real_time_factor", rows).strip()
    sentence = f"{summary.name} transcribes {audio} in {latency}, a real-time factor of {factor}"
    rates = []
    for unit in ("word", "character"):
        scored_rows = [row for row in rows if row["wer_unit"] == unit]
        if scored_rows:
            rate = range_in_words("wer", scored_rows).removesuffix(" share")
            rates.append(f"a {unit} error rate of {rate}")
    if rates:
        sentence += f", with {' and '.join(rates)}"
    return f"{sentence}."


def _errors_heading(rows: Sequence[SpeedRow]) -> str:
    units = {row["wer_unit"] for row in rows}
    if "character" not in units:
        return "word errors"
    return "word or character errors" if "word" in units else "character errors"


def _worst_wer(analysed: Analysed, summary: CaseSummary) -> Iterator[Cell]:
    """Yield the overview's cell for a case's highest error rate over its recordings."""
    rows = analysed.rows_of_case(summary.first)
    rates = [row["wer"] for row in rows if row["wer"] is not None]
    worst = max(rates, default=None)
    heading = _errors_heading(analysed.rows)
    if varies(analysed.rows, "workload"):
        heading = f"most {heading}"
    yield Cell(heading, _WER.show(worst), {"wer": worst})


def _sections(subject: Subject) -> Iterator[Section]:
    rows = subject.analysed.rows
    headings = {
        "audio_s": "audio s",
        "real_time_factor": "real-time factor",
        "ttft_ms": "TTFT ms",
        "tpot_ms": "TPOT ms",
        "wer": _errors_heading(rows),
        "load_s": "load s",
    }
    legend = "Real-time factor: latency over the length of the recording."
    if any(row["wer_unit"] == "character" for row in rows):
        legend += f" {_BY_CHARACTER}"
    return speed_section(subject, headings, legend)


def _texts_by_recording(analysed: Analysed) -> Iterator[PromptOutputs]:
    """Yield each recording for the page: its file name and transcript, and the text of each case."""
    case_name = case_namer(analysed.rows)
    timed_rows = [row for row in analysed.rows if row.readings]
    for recording_rows in group_rows(timed_rows, "workload"):
        first = recording_rows[0]
        audio = first.workload.audio
        file_name = PurePath(audio.path).name if audio else "The built-in recording"
        prompt = f"[{file_name}]\n{first.workload.transcript or ''}".strip()
        outputs = []
        for row in recording_rows:
            text = OutputSpan(row["text"], marks=())
            outputs.append(ShownOutput(case_name(row), remarks=[], pieces=[text]))
        yield PromptOutputs(first["workload"], prompt, outputs)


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
    outputs=_texts_by_recording,
)
