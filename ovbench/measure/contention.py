"""What else the machine did during a trial. Counters are read before and after it, never while it runs."""

import contextlib
import sys
import time
import warnings

import psutil

from ovbench.schema.trial import Contention

_BUSY_FIELDS = ("user", "nice", "system", "irq", "softirq")


class ContentionWatch:
    def __init__(self) -> None:
        self._swapped_before = _swapped_bytes()
        self._before = _clocks()

    def read(self) -> Contention:
        wall_s, own_s, busy_s, steal_s = (
            now - then for now, then in zip(_clocks(), self._before, strict=True)
        )
        swapped = _swapped_bytes()
        return Contention(
            wall_s=round(wall_s, 4),
            own_cpu_s=round(own_s, 4),
            # The system counts in ticks, so one reading can be below zero. Sums over trials are unbiased.
            other_cpu_s=round(busy_s - own_s, 4),
            steal_s=round(steal_s, 4) if sys.platform == "linux" else None,
            swapped_mb=None if swapped is None else round((swapped - (self._swapped_before or 0)) / 2**20, 2),
            cpu_mhz=_fastest_core_mhz(),
            on_battery=_on_battery(),
        )


def _clocks() -> tuple[float, float, float, float]:
    system = psutil.cpu_times()
    busy_s = sum(getattr(system, field, 0.0) for field in _BUSY_FIELDS)
    return time.perf_counter(), time.process_time(), busy_s, getattr(system, "steal", 0.0)


def _swapped_bytes() -> int | None:
    # Windows has no such counter, and that of macOS includes ordinary reading of files.
    if sys.platform != "linux":
        return None
    with warnings.catch_warnings(action="ignore"):
        swap = psutil.swap_memory()
    return swap.sin + swap.sout


def _fastest_core_mhz() -> float | None:
    with contextlib.suppress(AttributeError, OSError, NotImplementedError, RuntimeError, ValueError):
        return round(max(core.current for core in psutil.cpu_freq(percpu=True))) or None
    return None


def _on_battery() -> bool | None:
    with contextlib.suppress(AttributeError, OSError, NotImplementedError):
        if (battery := psutil.sensors_battery()) and battery.power_plugged is not None:
            return not battery.power_plugged
    return None
