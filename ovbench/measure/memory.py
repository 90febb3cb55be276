"""The worker's own memory."""

import re
import sys
import threading
from pathlib import Path
from typing import Self

import psutil

from ovbench.schema.trial import Memory

_MB = 2**20
# A reading takes some tens of microseconds, so this costs under a thousandth of one core.
_INTERVAL_S = 0.1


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
