"""What the system's counters say about other work on the machine."""

import math
from collections.abc import Mapping, Sequence

from ovbench.schema.case import Case
from ovbench.schema.trial import Contention, Trial

OTHER_CORES = 0.2
# CPU time is counted in ticks of 10 ms, so less than this proves nothing.
LEAST_CPU_S = 0.08
STEAL_SHARE = 0.05
SWAPPED_MB = 1.0
_PROXY_CORES = 0.04
_WORDING = {
    "other_cores": "other processes kept {:.1f} cores busy",
    "steal_share": "the hypervisor took {:.0%} of the CPU time",
    "swapped_mb": "{:.0f} MiB were swapped",
    "on_battery": "the machine ran on battery",
    "disturbed_share": "the machine was hardly ever calm, and {:.0%} of the time was set aside",
}


def told(worst: Mapping[str, float]) -> str:
    return "; ".join(text.format(worst[kind]) for kind, text in _WORDING.items() if kind in worst)


def disturbances(readings: Sequence[Contention], cores: int) -> dict[str, float]:
    wall_s = sum(each.wall_s for each in readings) or math.inf
    own_s, other_s = sum(each.own_cpu_s for each in readings), sum(each.other_cpu_s for each in readings)
    steal_s, swapped_mb = (
        sum(getattr(each, key) or 0 for each in readings) for key in ("steal_s", "swapped_mb")
    )
    # On a large machine with cores to spare, a little other work does no harm.
    crowded = other_s >= 0.05 * cores * wall_s or own_s + other_s >= 0.9 * cores * wall_s
    measured = {
        "other_cores": other_s / wall_s
        if crowded and other_s >= max(LEAST_CPU_S, OTHER_CORES * wall_s)
        else 0,
        "steal_share": steal_s / (own_s + steal_s) if steal_s >= max(LEAST_CPU_S, STEAL_SHARE * own_s) else 0,
        "swapped_mb": swapped_mb if swapped_mb >= SWAPPED_MB else 0,
        "on_battery": any(each.on_battery for each in readings),
    }
    return {kind: value for kind, value in measured.items() if value}


def beside_a_server(reading: Contention, server_cpu_s: float | None) -> Contention:
    """A server's work counts as our own. Where it could not be seen, all other work may have been its."""
    # A listener that did next to nothing is a container's port, or a proxy.
    if server_cpu_s is None or server_cpu_s < _PROXY_CORES * reading.wall_s:
        server_cpu_s = max(reading.other_cpu_s, 0)
    return reading.model_copy(
        update={
            "own_cpu_s": reading.own_cpu_s + server_cpu_s,
            "other_cpu_s": reading.other_cpu_s - server_cpu_s,
        }
    )


def counters_of(case: Case, trial: Trial) -> Contention | None:
    """Give a trial's counters. Those of this machine say nothing of a server on another."""
    if not trial.contention or not case.model.is_on_this_machine:
        return None
    if exchange := getattr(trial.payload, "exchange", None):
        return beside_a_server(trial.contention, exchange.server_cpu_s)
    return trial.contention
