"""Read the system's counters around a trial: memory, energy, and what else the machine does meanwhile."""

import contextlib
import re
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from ovbench.schema.trial import Contention, Memory

_MB = 2**20
# A reading takes some tens of microseconds, so this costs under a thousandth of one core.
_SAMPLE_INTERVAL_S = 0.1
POWERCAP = Path("/sys/class/powercap")
POWER_SUPPLIES = Path("/sys/class/power_supply")
_CPU_SENSORS = ("coretemp", "k10temp", "cpu_thermal")
_BUSY_FIELDS = ("user", "nice", "system", "irq", "softirq")


class MemoryWatch:
    """A context manager that records this process's resident memory (RSS) before, during and after a block.

    The block's peak is sampled by a thread. If the block sets a new peak for the whole process, the figure is
    exact, since the system records that one.
    """

    reading: Memory
    """The result, which is there once the block has ended."""

    def __enter__(self) -> Self:
        self._process = psutil.Process()
        self._before_mb = self._rss_mb()
        self._highest_mb = self._before_mb
        self._process_peak_before_mb = _peak_rss_mb()
        self._finished = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._sampler.join()
        after_mb = self._rss_mb()
        process_peak_mb = _peak_rss_mb()
        peak_mb = max(self._highest_mb, after_mb)
        if process_peak_mb > self._process_peak_before_mb:
            peak_mb = max(peak_mb, process_peak_mb)
        self.reading = Memory(
            rss_before_mb=self._before_mb,
            rss_after_mb=after_mb,
            peak_rss_mb=peak_mb,
            process_peak_rss_mb=process_peak_mb or None,
        )

    def _sample(self) -> None:
        while not self._finished.wait(_SAMPLE_INTERVAL_S):
            self._highest_mb = max(self._highest_mb, self._rss_mb())

    def _rss_mb(self) -> float:
        return round(self._process.memory_info().rss / _MB, 1)


def _peak_rss_mb() -> float:
    """Return the most memory that this process has held since it started, or 0 if that is unknown."""
    if sys.platform == "win32":
        peak_bytes = psutil.Process().memory_info().peak_wset
    elif sys.platform == "linux":
        # Not getrusage: on Linux its peak includes what the parent held when it started us.
        status = Path("/proc/self/status").read_bytes()
        match = re.search(rb"VmHWM:\s*(\d+) kB", status)
        peak_bytes = int(match[1]) * 1024 if match else 0
    else:
        import resource

        # macOS gives this in bytes.
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak_bytes / _MB, 1)


class EnergyMeter:
    """The energy that the CPU packages use, from the RAPL counters of Linux."""

    def __init__(self, root: Path = POWERCAP) -> None:
        self.unavailable: str | None = None
        """Why energy cannot be measured here, or None if it can."""
        self._ranges_uj: dict[Path, int] = {}
        """For each counter's file, the number of microjoules at which it starts again from zero."""
        try:
            self._find_counters(root)
            if not self._read():
                self.unavailable = "this machine has no RAPL energy counter"
        except PermissionError:
            self.unavailable = f"the RAPL counters under {root} are readable only by root"
        except (OSError, ValueError) as error:
            self.unavailable = f"the RAPL counters cannot be read: {error}"

    def start(self) -> list[int]:
        """Read the counters, for a later call of `joules_since`."""
        if self.unavailable:
            return []
        return self._read()

    def joules_since(self, start: list[int]) -> float | None:
        """Return the energy used since `start` was read, or None if it cannot be measured."""
        if self.unavailable:
            return None
        used_uj = 0
        for before, after, range_uj in zip(start, self._read(), self._ranges_uj.values(), strict=True):
            # The modulo allows for a counter that has wrapped around.
            used_uj += (after - before) % range_uj
        if used_uj == 0:
            # A real counter never stands still.
            return None
        return used_uj / 1e6

    def _find_counters(self, root: Path) -> None:
        # Packages only: core, uncore and psys zones, and the mmio twins, count the same energy again.
        for zone in sorted(root.glob("intel-rapl:*")):
            name = (zone / "name").read_text(encoding="ascii")
            if name.startswith("package"):
                range_uj = int((zone / "max_energy_range_uj").read_bytes())
                self._ranges_uj[zone / "energy_uj"] = range_uj

    def _read(self) -> list[int]:
        return [int(counter.read_bytes()) for counter in self._ranges_uj]


class ContentionWatch:
    """What else the machine does between making this object and calling `read`.

    The counters are read only at those two moments, never while a trial runs.
    """

    def __init__(self) -> None:
        self._swapped_before = _swapped_bytes()
        self._before = _read_clocks()

    def read(self) -> Contention:
        now = _read_clocks()
        swapped = _swapped_bytes()
        cpu_c, cpu_limit_c = _hottest_core_c()

        own_cpu_s = now.own_cpu_s - self._before.own_cpu_s
        busy_cpu_s = now.busy_cpu_s - self._before.busy_cpu_s
        steal_s = None
        if sys.platform == "linux":
            steal_s = round(now.steal_s - self._before.steal_s, 4)
        swapped_mb = None
        if swapped is not None and self._swapped_before is not None:
            swapped_mb = round((swapped - self._swapped_before) / _MB, 2)

        return Contention(
            wall_s=round(now.wall_s - self._before.wall_s, 4),
            own_cpu_s=round(own_cpu_s, 4),
            # The system counts in ticks, so this difference can be negative. Sums over trials are unbiased.
            other_cpu_s=round(busy_cpu_s - own_cpu_s, 4),
            steal_s=steal_s,
            swapped_mb=swapped_mb,
            cpu_mhz=_fastest_core_mhz(),
            cpu_c=cpu_c,
            cpu_limit_c=cpu_limit_c,
            on_battery=_on_battery(),
        )


class _Clocks(NamedTuple):
    wall_s: float
    own_cpu_s: float
    busy_cpu_s: float
    """The CPU time of the whole machine, with ours in it."""
    steal_s: float
    """The CPU time that a hypervisor gave to other virtual machines."""


def _read_clocks() -> _Clocks:
    system = psutil.cpu_times()
    busy_cpu_s = sum(getattr(system, field, 0.0) for field in _BUSY_FIELDS)
    return _Clocks(
        wall_s=time.perf_counter(),
        own_cpu_s=time.process_time(),
        busy_cpu_s=busy_cpu_s,
        steal_s=getattr(system, "steal", 0.0),
    )


def _swapped_bytes() -> int | None:
    """Return the bytes that were swapped in or out since the machine started, or None except on Linux."""
    # Windows has no such counter, and that of macOS includes ordinary reading of files.
    if sys.platform != "linux":
        return None
    with warnings.catch_warnings(action="ignore"):
        swap = psutil.swap_memory()
    return swap.sin + swap.sout


def _fastest_core_mhz() -> float | None:
    with contextlib.suppress(AttributeError, OSError, NotImplementedError, RuntimeError, ValueError):
        fastest_mhz = max(core.current for core in psutil.cpu_freq(percpu=True))
        return round(fastest_mhz) or None
    return None


def _hottest_core_c() -> tuple[float | None, float | None]:
    """Return the temperature of the hottest CPU sensor, and its critical limit. Only Linux reports them."""
    if sys.platform == "linux":
        sensors = psutil.sensors_temperatures()
        cores = []
        for name in _CPU_SENSORS:
            cores += sensors.get(name, [])
        # Where AMD gives both, Tctl is the die's temperature plus an offset for the fans.
        if any(sensor.label == "Tdie" for sensor in cores):
            cores = [sensor for sensor in cores if sensor.label != "Tctl"]
        if cores:
            hottest = max(cores, key=lambda sensor: sensor.current)
            return hottest.current, hottest.critical
    return None, None


def _on_battery() -> bool | None:
    """Tell whether a battery powers the machine. None means that it has none, or does not say."""
    if sys.platform == "linux":
        return on_battery_in_sysfs(POWER_SUPPLIES)
    with contextlib.suppress(AttributeError, OSError, NotImplementedError):
        battery = psutil.sensors_battery()
        if battery and battery.power_plugged is not None:
            return not battery.power_plugged
    return None


def on_battery_in_sysfs(root: Path) -> bool | None:
    """Tell whether a battery powers the machine, or None if it has none.

    psutil is not used, since it mistakes any battery for the machine's, even that of a mouse. Those have the
    scope "Device".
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
    """Read one attribute of a power supply, or return "" if it cannot be read."""
    try:
        return (supply / name).read_text(encoding="ascii", errors="replace").strip()
    except OSError:
        return ""
