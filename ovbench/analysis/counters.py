"""Read the system's counters for signs that something else disturbed a measurement.

The worker stores a `Contention` with each trial: the CPU time that it and other processes used, the time that
the hypervisor took (steal time), and how much memory was swapped. The kinds of disturbance are the keys of
`_WORDING`. noise.py adds "disturbed_share", the share of time that was too slow to count for the figures.
"""

import math
from collections.abc import Mapping, Sequence

from ovbench.schema.case import Case
from ovbench.schema.trial import Contention, Trial

# The least that counts as a disturbance of each kind.
OTHER_CORES = 0.2
STEAL_SHARE = 0.05
SWAPPED_MB = 1.0
# CPU time is counted in ticks of 10 ms, so less than this proves nothing.
LEAST_CPU_S = 0.08
# Other work does harm if it takes this share of the machine, or if the machine is this busy in all.
_HARMFUL_SHARE = 0.05
_BUSY_SHARE = 0.9
# A listening process that used less than this is a container's port or a proxy, and not the server itself.
_PROXY_CORES = 0.04
_WORDING = {
    "other_cores": "other processes kept {:.1f} cores busy",
    "steal_share": "the hypervisor took {:.0%} of the CPU time",
    "swapped_mb": "{:.0f} MiB were swapped",
    "on_battery": "the machine ran on battery",
    "disturbed_share": "the machine was hardly ever calm, and {:.0%} of the time was set aside",
}


def disturbances_in_words(worst: Mapping[str, float]) -> str:
    """Describe disturbances in words for a finding. `worst` has the amount of each, by its kind."""
    clauses = [wording.format(worst[kind]) for kind, wording in _WORDING.items() if kind in worst]
    return "; ".join(clauses)


def disturbances(readings: Sequence[Contention], cores: int) -> dict[str, float]:
    """Add up these counters, and return the amount of each kind of disturbance that is past its limit."""
    # Without any wall time, infinity keeps other work under its limit and avoids a division by 0.
    wall_s = sum(reading.wall_s for reading in readings) or math.inf
    own_s = sum(reading.own_cpu_s for reading in readings)
    other_s = sum(reading.other_cpu_s for reading in readings)
    steal_s = sum(reading.steal_s or 0 for reading in readings)
    swapped_mb = sum(reading.swapped_mb or 0 for reading in readings)
    # On a large machine with cores to spare, a little other work does no harm.
    is_much_work = other_s >= _HARMFUL_SHARE * cores * wall_s
    is_machine_busy = own_s + other_s >= _BUSY_SHARE * cores * wall_s

    amounts: dict[str, float] = {}
    if (is_much_work or is_machine_busy) and other_s >= max(LEAST_CPU_S, OTHER_CORES * wall_s):
        amounts["other_cores"] = other_s / wall_s
    if steal_s >= max(LEAST_CPU_S, STEAL_SHARE * own_s):
        amounts["steal_share"] = steal_s / (own_s + steal_s)
    if swapped_mb >= SWAPPED_MB:
        amounts["swapped_mb"] = swapped_mb
    if any(reading.on_battery for reading in readings):
        amounts["on_battery"] = True
    return amounts


def with_server_as_own(reading: Contention, server_cpu_s: float | None) -> Contention:
    """Return the counters with a local server's CPU time counted as our own, not as other work.

    Where the server's time is unknown, or too small to be that of the real server, all other work is taken
    to be the server's.
    """
    if server_cpu_s is None or server_cpu_s < _PROXY_CORES * reading.wall_s:
        server_cpu_s = max(reading.other_cpu_s, 0)
    return reading.model_copy(
        update={
            "own_cpu_s": reading.own_cpu_s + server_cpu_s,
            "other_cpu_s": reading.other_cpu_s - server_cpu_s,
        }
    )


def counters_of(case: Case, trial: Trial) -> Contention | None:
    """Return a trial's counters, or None if it has none or its model ran on another machine."""
    if not trial.contention or not case.model.is_on_this_machine:
        return None
    # Only the answer of a server has an exchange.
    if exchange := getattr(trial.payload, "exchange", None):
        return with_server_as_own(trial.contention, exchange.server_cpu_s)
    return trial.contention
