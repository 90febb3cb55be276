"""What is watched around a trial: memory, energy, and what else the machine does."""

import contextlib
import re
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import Self

import psutil

from ovbench.schema.trial import Contention, Memory

_MB = 2**20
# A reading takes some tens of microseconds, so this costs under a thousandth of one core.
_INTERVAL_S = 0.1
POWERCAP = Path("/sys/class/powercap")
POWER_SUPPLIES = Path("/sys/class/power_supply")
_CPU_SENSORS = ("coretemp", "k10temp", "cpu_thermal")
_BUSY_FIELDS = ("user", "nice", "system", "irq", "softirq")


class MemoryWatch:
    """Around a piece of work. The peak is exact where it is the process's highest yet, and else sampled."""

    reading: Memory

    def __enter__(self) -> Self:
        self._process = psutil.Process()
        self._before_mb = self._highest_mb = self._rss_mb()
        self._process_peak_before_mb = _peak_rss_mb()
        self._finished = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._sampler.join()
        after_mb, process_peak_mb = self._rss_mb(), _peak_rss_mb()
        new_record_mb = process_peak_mb if process_peak_mb > self._process_peak_before_mb else 0
        self.reading = Memory(
            rss_before_mb=self._before_mb,
            rss_after_mb=after_mb,
            peak_rss_mb=max(self._highest_mb, after_mb, new_record_mb),
            process_peak_rss_mb=process_peak_mb or None,
        )

    def _sample(self) -> None:
        while not self._finished.wait(_INTERVAL_S):
            self._highest_mb = max(self._highest_mb, self._rss_mb())

    def _rss_mb(self) -> float:
        return round(self._process.memory_info().rss / _MB, 1)


def _peak_rss_mb() -> float:
    if sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    elif sys.platform == "linux":
        # Not getrusage: on Linux its peak includes what the parent held when it started us.
        found = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        peak = int(found[1]) * 1024 if found else 0
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak / _MB, 1)


class EnergyMeter:
    def __init__(self, root: Path = POWERCAP) -> None:
        self.unavailable: str | None = None
        self._ranges_uj: dict[Path, int] = {}
        try:
            # Packages only: core, uncore and psys zones, and the mmio twins, count the same energy again.
            for zone in sorted(root.glob("intel-rapl:*")):
                if (zone / "name").read_text(encoding="ascii").startswith("package"):
                    self._ranges_uj[zone / "energy_uj"] = int((zone / "max_energy_range_uj").read_bytes())
            if not self._read():
                self.unavailable = "this machine has no RAPL energy counter"
        except PermissionError:
            self.unavailable = f"the RAPL counters under {root} are readable only by root"
        except (OSError, ValueError) as error:
            self.unavailable = f"the RAPL counters cannot be read: {error}"

    def start(self) -> list[int]:
        return [] if self.unavailable else self._read()

    def joules_since(self, start: list[int]) -> float | None:
        if self.unavailable:
            return None
        spans = zip(start, self._read(), self._ranges_uj.values(), strict=True)
        # A counter starts again at zero when it reaches its range. One that stands still is not real.
        return sum((after - before) % range_uj for before, after, range_uj in spans) / 1e6 or None

    def _read(self) -> list[int]:
        return [int(counter.read_bytes()) for counter in self._ranges_uj]


class ContentionWatch:
    """Counters are read before and after a trial, never while it runs."""

    def __init__(self) -> None:
        self._swapped_before = _swapped_bytes()
        self._before = _clocks()

    def read(self) -> Contention:
        wall_s, own_s, busy_s, steal_s = (
            now - then for now, then in zip(_clocks(), self._before, strict=True)
        )
        swapped, (cpu_c, cpu_limit_c) = _swapped_bytes(), _hottest_core_c()
        return Contention(
            wall_s=round(wall_s, 4),
            own_cpu_s=round(own_s, 4),
            # The system counts in ticks, so one reading can be below zero. Sums over trials are unbiased.
            other_cpu_s=round(busy_s - own_s, 4),
            steal_s=round(steal_s, 4) if sys.platform == "linux" else None,
            swapped_mb=None if swapped is None else round((swapped - (self._swapped_before or 0)) / _MB, 2),
            cpu_mhz=_fastest_core_mhz(),
            cpu_c=cpu_c,
            cpu_limit_c=cpu_limit_c,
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


def _hottest_core_c() -> tuple[float | None, float | None]:
    """With its limit. Only Linux tells them."""
    if sys.platform == "linux":
        sensors = psutil.sensors_temperatures()
        cores = [sensor for name in _CPU_SENSORS for sensor in sensors.get(name, ())]
        # Where AMD gives both, Tctl is the die's temperature plus an offset for the fans.
        if any(sensor.label == "Tdie" for sensor in cores):
            cores = [sensor for sensor in cores if sensor.label != "Tctl"]
        if cores:
            hottest = max(cores, key=lambda sensor: sensor.current)
            return hottest.current, hottest.critical
    return None, None


def _on_battery() -> bool | None:
    if sys.platform == "linux":
        return on_battery_in_sysfs(POWER_SUPPLIES)
    with contextlib.suppress(AttributeError, OSError, NotImplementedError):
        if (battery := psutil.sensors_battery()) and battery.power_plugged is not None:
            return not battery.power_plugged
    return None


def on_battery_in_sysfs(root: Path) -> bool | None:
    """Tell whether a battery powers the machine, or None if it has none.

    psutil takes any battery for the machine's, also that of a mouse, which has the scope "Device".
    """
    supplies = [supply for supply in root.glob("*") if _attribute(supply, "scope") != "Device"]
    batteries = [supply for supply in supplies if _attribute(supply, "type") == "Battery"]
    if not batteries:
        return None
    chargers = [supply for supply in supplies if _attribute(supply, "type") == "Mains"]
    if any(_attribute(charger, "online") == "1" for charger in chargers):
        return False
    return any(_attribute(battery, "status") == "Discharging" for battery in batteries)


def _attribute(supply: Path, name: str) -> str:
    try:
        return (supply / name).read_text(encoding="ascii", errors="replace").strip()
    except OSError:
        return ""
