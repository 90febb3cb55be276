"""The calls of a worker that holds Whisper."""

import array
import base64
import time
from typing import TYPE_CHECKING, cast

from ovbench.schema.trial import Transcription
from ovbench.worker.calls import Watched, WorkerState

if TYPE_CHECKING:
    from ovbench.pipelines.speech.backend import Transcriber


class Transcribed(Watched):
    payload: Transcription


def language_token(state: WorkerState, language: str) -> str | None:
    return cast("Transcriber", state.backend).language_token(language)


def begin_recording(state: WorkerState) -> None:
    # A list would take eight times the memory, and the runtime reads a NumPy array more slowly.
    state.kept["samples"] = array.array("f")


def add_samples(state: WorkerState, block: str) -> None:
    """Append float32 samples, given in Base64. Small blocks keep the transfer out of the peak memory."""
    state.kept["samples"].frombytes(base64.b64decode(block))


def transcribe(state: WorkerState, language: str | None) -> Transcribed:
    """Time one call on the samples that were added."""
    backend = cast("Transcriber", state.backend)
    samples = state.kept.pop("samples")
    config = backend.generation_config(len(samples), language)

    def call() -> tuple[object, float]:
        started = time.perf_counter()
        return backend.pipeline.generate(samples, config), 1000 * (time.perf_counter() - started)

    (result, call_ms), watched = state.watch(call)
    return Transcribed(payload=backend.transcription(result, samples, call_ms), **watched)
