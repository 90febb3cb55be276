"""The calls of a worker that holds Whisper."""

import array
import base64
import time
from typing import TYPE_CHECKING, cast

from ovbench.schema.trial import Transcription
from ovbench.worker.calls import Watched, WorkerState

if TYPE_CHECKING:
    from ovbench.pipelines.speech.backend import Transcriber

SAMPLES_PER_S = 16_000
"""Any other rate gives wrong text, with no error."""


class Transcribed(Watched):
    payload: Transcription


def language_token(state: WorkerState, language: str) -> str | None:
    return cast("Transcriber", state.backend).language_token(language)


def transcribe(state: WorkerState, sound: str, language: str | None) -> Transcribed:
    """`sound` is float32 samples in Base64."""
    backend = cast("Transcriber", state.backend)
    samples, config = (
        array.array("f", base64.b64decode(sound)).tolist(),
        backend.pipeline.get_generation_config(),
    )
    if language and (token := backend.language_token(language)):
        config.language, config.task = token, "transcribe"

    def call() -> tuple[object, float]:
        started = time.perf_counter()
        return backend.pipeline.generate(samples, config), 1000 * (time.perf_counter() - started)

    (result, call_ms), watched = state.watch(call)
    text, step_times_ms = backend.text_and_steps(result)
    payload = Transcription(
        calls_ms=(round(call_ms, 4),),
        audio_s=len(samples) / SAMPLES_PER_S,
        text=text,
        step_times_ms=step_times_ms,
        device_memory_mb=backend.device_memory_mb(),
    )
    return Transcribed(payload=payload, **watched)
