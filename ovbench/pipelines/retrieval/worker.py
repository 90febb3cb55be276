"""The functions that the parent calls in a worker process that holds an embedding model or a reranker."""

import time
from typing import TYPE_CHECKING, cast

from ovbench.schema.case import Workload
from ovbench.schema.trial import Retrieval
from ovbench.worker.calls import Watched, WorkerState

if TYPE_CHECKING:
    from ovbench.pipelines.retrieval.retriever import Retriever

# A trial repeats its call for this long. A single call takes only milliseconds, and after a pause it is
# slower than the calls of a busy application.
_TRIAL_S = 0.5
_MOST_CALLS = 200


class Retrieved(Watched):
    """The timings of a trial, with what was watched meanwhile, such as memory."""

    payload: Retrieval


def text_and_lengths(state: WorkerState, workload: Workload) -> tuple[str, tuple[int, ...]]:
    """Return the text that will be sent, and the number of tokens of each item in the call."""
    return cast("Retriever", state.backend).text_and_lengths(workload)


def reference_values(state: WorkerState, workload: Workload) -> tuple[float, ...]:
    """Return the loaded model's vector or scores, for other models to be compared with."""
    return tuple(cast("Retriever", state.backend).reference_values(workload))


def measure(state: WorkerState, workload: Workload, expected: tuple[float, ...] | None) -> Retrieved:
    """Run one trial: repeat the same call for a while, timing each, and judge the last one's output.

    `expected` is the reference model's output, or None without a reference.
    """
    backend = cast("Retriever", state.backend)
    text, lengths = backend.text_and_lengths(workload)
    call = backend.request(text, workload)
    calls_ms: list[float] = []

    def call_for_a_while() -> object:
        while True:
            started = time.perf_counter()
            result = call()
            elapsed_s = time.perf_counter() - started
            calls_ms.append(round(1000 * elapsed_s, 4))
            if sum(calls_ms) >= 1000 * _TRIAL_S or len(calls_ms) == _MOST_CALLS:
                return result

    result, watched = state.watch(call_for_a_while)
    # The probe makes calls of its own, so it comes after the timed ones, which include the model's very
    # first call. If requests have to change, the trial is measured again.
    if backend.adapt_to_runtime():
        return measure(state, workload, expected)
    payload = Retrieval(
        calls_ms=tuple(calls_ms),
        item_tokens=lengths,
        uncut_tokens=backend.uncut_tokens(text),
        device_memory_mb=backend.device_memory_mb(),
        **backend.check_output(backend.as_array(result), expected),
    )
    return Retrieved(payload=payload, **watched)
