"""The worker's side of a probe."""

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
    from ovbench.features.limits.probe import measure_limits

    contention = ContentionWatch()
    return Probed(limits=measure_limits(device, threads), contention=contention.read())
