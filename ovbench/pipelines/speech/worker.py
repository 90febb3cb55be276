"""The functions that the parent calls in a worker process that holds Whisper.

A trial is `begin_recording`, then `add_samples` for each block, and then `transcribe`.
"""

import array
import base64
import time
from typing import TYPE_CHECKING, cast

from ovbench.schema.trial import Transcription
from ovbench.worker.calls import Watched, WorkerState

if TYPE_CHECKING:
    from ovbench.pipelines.speech.backend import Transcriber


class Transcribed(Watched):
    """The text and timings of a trial, with what was watched meanwhile, such as memory."""

    payload: Transcription


def language_token(state: WorkerState, language: str) -> str | None:
    """Return the model's token for a language, or None if it needs none. Raise if it lacks the language."""
    return cast("Transcriber", state.backend).language_token(language)


def begin_recording(state: WorkerState) -> None:
    # An array of float32. A list would take eight times the memory,
    # and the runtime reads a NumPy array more slowly.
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
        result = backend.pipeline.generate(samples, config)
        elapsed_s = time.perf_counter() - started
        return result, 1000 * elapsed_s

    (result, call_ms), watched = state.watch(call)
    return Transcribed(payload=backend.transcription(result, samples, call_ms), **watched)
