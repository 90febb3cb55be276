"""The worker's side of a probe and of a check."""

from collections.abc import Sequence
from typing import cast

from ovbench.pipelines.text.protocols import ScoringBackend, Span
from ovbench.schema.base import Frozen
from ovbench.schema.machine import Limits
from ovbench.schema.trial import Contention
from ovbench.worker.calls import WorkerState
from ovbench.worker.watch import ContentionWatch


class Probed(Frozen):
    limits: Limits
    contention: Contention


def probe(state: WorkerState, device: str, threads: int | None) -> Probed:
    # Only here, since the parent imports this module, and never OpenVINO.
    from ovbench.features.devices.probe import measure_limits

    contention = ContentionWatch()
    return Probed(limits=measure_limits(device, threads), contention=contention.read())


def shortfalls(state: WorkerState, prompt: Sequence[int], generated: Sequence[int]) -> list[float]:
    """By how much the open model's own choice beats each token, given the tokens before it."""
    from ovbench.pipelines.text.logits import distributions

    if "logit_source" not in state.kept:
        state.kept["logit_source"] = cast(ScoringBackend, state.backend).logit_source()
    span = Span(ids=(*prompt, *generated), scored=len(generated))
    chunks = distributions(state.kept["logit_source"].logits(span), span)
    return [round(float(gap), 3) for every, picked in chunks for gap in every.max(axis=1) - picked]
