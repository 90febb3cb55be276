"""The worker's own memory."""

import re
import sys
from pathlib import Path

import psutil

from ovbench.schema.trial import Memory

_MB = 2**20


class MemoryWatch:
    """Started before a piece of work, and read after it."""

    def __init__(self) -> None:
        self._before_mb = _rss_mb()

    def read(self) -> Memory:
        return Memory(
            rss_before_mb=self._before_mb, rss_after_mb=_rss_mb(), process_peak_rss_mb=_peak_rss_mb()
        )


def _rss_mb() -> float:
    return round(psutil.Process().memory_info().rss / _MB, 1)


def _peak_rss_mb() -> float | None:
    if sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    elif sys.platform == "linux":
        # Not getrusage: on Linux its peak includes what the parent held when it started us.
        found = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        peak = int(found[1]) * 1024 if found else 0
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak / _MB, 1) or None
