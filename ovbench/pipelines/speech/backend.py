"""WhisperPipeline."""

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


class Transcriber(CallBackend):
    def open_pipeline(self, settings: dict[str, Any]) -> Any:
        return genai.WhisperPipeline(self.path, self.case.device, **settings)

    def language_token(self, language: str) -> str | None:
        """None for a model that knows only English, and takes no token for it."""
        known = self.settings_in("generation_config.json").get("lang_to_id") or {}
        if (token := f"<|{language}|>") not in (known or ["<|en|>"]):
            codes = (
                listed((one.strip("<|>") for one in sorted(known, key=known.__getitem__)), 12) or "only en"
            )
            raise InputError(
                f'{self.case.model.name} has no language "{excerpt(language)}".', f"It takes {codes}."
            )
        return token if known else None

    def generation_config(self, sample_count: int, language: str | None) -> Any:
        config = self.pipeline.get_generation_config()
        stated = self.settings_in("generation_config.json")
        task = "transcribe"
        # transformers follows these two settings, and GenAI does not read them.
        if not language and stated.get("lang_to_id") and isinstance(stated.get("language"), str):
            language = language_code(stated["language"])
            task = stated.get("task") or task
        if language and (token := self.language_token(language)):
            config.language, config.task = token, task
        # Beyond one window the model writes timestamps anyway, so asking for them changes no token.
        config.return_timestamps = sample_count // _SAMPLES_PER_FRAME > _FRAMES_PER_WINDOW
        return config

    def transcription(self, result: Any, samples: "array[float]", call_ms: float) -> Transcription:
        return Transcription(
            calls_ms=(round(call_ms, 4),),
            audio_s=len(samples) / SAMPLES_PER_S,
            text=result.texts[0].strip(),
            step_times_ms=step_times_ms(result.perf_metrics),
            # A release under --python may be too old to tell it.
            language=getattr(result, "language", None) or None,
            segments=_segments(result, samples),
            device_memory_mb=self.device_memory_mb(),
        )


def _segments(result: Any, samples: "array[float]") -> tuple[Segment, ...]:
    """Split the text by its timestamps. Without any, all of it is one segment."""
    sound = np.frombuffer(samples, np.float32)
    spans = [(0.0, len(samples) / SAMPLES_PER_S, result.texts[0])]
    if result.chunks:
        spans = [(chunk.start_ts, chunk.end_ts, chunk.text) for chunk in result.chunks]
    return tuple(_segment(sound, *span) for span in spans)


def _segment(sound: Samples, start_s: float, end_s: float, text: str) -> Segment:
    # A segment that ran out of tokens has no end.
    if end_s < start_s:
        end_s = start_s + WINDOW_S
    start, end = round(start_s * SAMPLES_PER_S), round(end_s * SAMPLES_PER_S)
    return Segment(
        start_s=round(start_s, 2),
        end_s=round(end_s, 2),
        text=text,
        loudness_range_db=loudness_range_db(sound[start:end]),
        sound_repeats=is_repeated_clip(sound[start : start + WINDOW_S * SAMPLES_PER_S]),
    )


def open_backend(case: Case, location: str) -> Transcriber:
    return Transcriber(case, location)
