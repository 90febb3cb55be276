"""The functions of `ovbench devices` that run in a worker process, which alone may import OpenVINO.

The parent calls them with `worker.call`, and the worker passes its own `state` as the first argument.
"""

from collections.abc import Sequence
from typing import cast

from ovbench.pipelines.text.protocols import ScoringBackend, Span
from ovbench.schema.base import Frozen
from ovbench.schema.machine import Limits
from ovbench.schema.trial import Contention
from ovbench.worker.calls import WorkerState
from ovbench.worker.watch import ContentionWatch


class Probed(Frozen):
    """The outcome of probing one device."""

    limits: Limits
    contention: Contention
    """What else the machine was doing meanwhile."""


def probe(state: WorkerState, device: str, threads: int | None) -> Probed:
    """Measure a device's memory bandwidth and arithmetic throughput, and watch for other work meanwhile."""
    # Only here, since the parent imports this module, and never OpenVINO.
    from ovbench.features.devices.probe import measure_limits

    watch = ContentionWatch()
    limits = measure_limits(device, threads)
    return Probed(limits=limits, contention=watch.read())


def shortfalls(state: WorkerState, prompt: Sequence[int], generated: Sequence[int]) -> list[float]:
    """Score tokens that another device generated from a prompt, with the model that this worker has open.

    Return for each token how far its log-probability lies below that of the model's own choice, in nats.
    """
    from ovbench.pipelines.text.logits import distributions

    if "logit_source" not in state.kept:
        state.kept["logit_source"] = cast(ScoringBackend, state.backend).logit_source()
    span = Span(ids=(*prompt, *generated), scored=len(generated))
    logits = state.kept["logit_source"].logits(span)
    token_shortfalls = []
    # The logits come in chunks, with a row for each generated token and a column for each of the vocabulary.
    for all_log_probs, generated_log_probs in distributions(logits, span):
        gaps = all_log_probs.max(axis=1) - generated_log_probs
        token_shortfalls += [round(float(gap), 3) for gap in gaps]
    return token_shortfalls
