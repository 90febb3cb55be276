"""Energy of the processor packages, from the RAPL counters that Linux exposes."""

from pathlib import Path

POWERCAP = Path("/sys/class/powercap")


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
