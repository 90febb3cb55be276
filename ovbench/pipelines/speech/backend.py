"""Run Whisper with GenAI's WhisperPipeline, in the worker process.

Whisper reads a recording in windows of 30 s. A segment is the text between two of its timestamps.
"""

from array import array
from typing import Any

import numpy as np
import openvino_genai as genai

from ovbench.pipelines.calls.backend import CallBackend
from ovbench.pipelines.genai.timing import step_times_ms
from ovbench.pipelines.speech.hearing import SAMPLES_PER_S, WINDOW_S
from ovbench.pipelines.speech.languages import language_code
from ovbench.pipelines.speech.loudness import Samples, is_repeated_clip, loudness_range_db
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt, listed
from ovbench.schema.trial import Segment, Transcription

# The runtime counts a recording in whole frames of 10 ms.
_SAMPLES_PER_FRAME = 160
_FRAMES_PER_WINDOW = WINDOW_S * SAMPLES_PER_S // _SAMPLES_PER_FRAME
_MOST_LANGUAGES_NAMED = 12


class Transcriber(CallBackend):
    def open_pipeline(self, settings: dict[str, Any]) -> Any:
        return genai.WhisperPipeline(self.path, self.case.device, **settings)

    def language_token(self, language: str) -> str | None:
        """Return the token for a language code, such as <|de|>, and refuse a language that the model lacks.

        Return None for a model that knows only English, and takes no token for it.
        """
        id_by_token = self.settings_in("generation_config.json").get("lang_to_id") or {}
        token = f"<|{language}|>"
        if token in id_by_token:
            return token
        if not id_by_token and language == "en":
            return None
        known_tokens = sorted(id_by_token, key=id_by_token.__getitem__)
        codes = [known_token.strip("<|>") for known_token in known_tokens]
        choices = listed(codes, _MOST_LANGUAGES_NAMED) or "only en"
        raise InputError(
            f'{self.case.model.name} has no language "{excerpt(language)}".', f"It takes {choices}."
        )

    def generation_config(self, sample_count: int, language: str | None) -> Any:
        """Return the settings for one recording.

        Without a `language`, the one in generation_config.json is used, or else the model detects it.
        """
        config = self.pipeline.get_generation_config()
        stated = self.settings_in("generation_config.json")
        task = "transcribe"
        # transformers follows "language" and "task" in that file, and GenAI does not read them.
        if not language and stated.get("lang_to_id") and isinstance(stated.get("language"), str):
            language = language_code(stated["language"])
            task = stated.get("task") or task
        token = self.language_token(language) if language else None
        if token:
            config.language = token
            config.task = task
        # Beyond one window the model writes timestamps anyway, so asking for them changes no token.
        frame_count = sample_count // _SAMPLES_PER_FRAME
        config.return_timestamps = frame_count > _FRAMES_PER_WINDOW
        return config

    def transcription(self, result: Any, samples: "array[float]", call_ms: float) -> Transcription:
        """Turn the runtime's result for these samples into what a trial stores."""
        return Transcription(
            calls_ms=(round(call_ms, 4),),
            audio_s=len(samples) / SAMPLES_PER_S,
            text=result.texts[0].strip(),
            step_times_ms=step_times_ms(result.perf_metrics),
            # The GenAI release in the environment of --python may be too old to report the language.
            language=getattr(result, "language", None) or None,
            segments=_segments(result, samples),
            device_memory_mb=self.device_memory_mb(),
        )


def _segments(result: Any, samples: "array[float]") -> tuple[Segment, ...]:
    """Split the text by its timestamps. Without any, all of it is one segment."""
    sound = np.frombuffer(samples, np.float32)
    if not result.chunks:
        return (_segment(sound, 0.0, len(samples) / SAMPLES_PER_S, result.texts[0]),)
    return tuple(_segment(sound, chunk.start_ts, chunk.end_ts, chunk.text) for chunk in result.chunks)


def _segment(sound: Samples, start_s: float, end_s: float, text: str) -> Segment:
    """Make a segment, with the facts about its part of the recording by which its text is judged later."""
    # A segment that ran out of tokens has no end.
    if end_s < start_s:
        end_s = start_s + WINDOW_S
    start = round(start_s * SAMPLES_PER_S)
    end = round(end_s * SAMPLES_PER_S)
    window_end = start + WINDOW_S * SAMPLES_PER_S
    return Segment(
        start_s=round(start_s, 2),
        end_s=round(end_s, 2),
        text=text,
        loudness_range_db=loudness_range_db(sound[start:end]),
        sound_repeats=is_repeated_clip(sound[start:window_end]),
    )


def open_backend(case: Case, location: str) -> Transcriber:
    return Transcriber(case, location)
