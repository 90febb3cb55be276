"""Does anything get lost, pass for whole or stay behind when things go wrong? Nothing here is a timing."""

import shutil
import traceback
from pathlib import Path

import cyclopts

from benchmarks.common import exported, judged
from benchmarks.faults import harms
from benchmarks.faults.ordeal import Ordeals, Survived
from benchmarks.faults.scenes import EXPORT, REAL_EXPORT, REAL_RUN, SWEEP, props_from
from ovbench.models.disk import cache_root
from tests.tiny_models import cached_tiny_llama

_LARGEST_SMALL_DISK_BYTES = 2**30
COUNTS = {
    harms.KILL_WORKER: {SWEEP: 27, REAL_RUN: 8},
    harms.KILL_EXPORTER: {SWEEP: 9, EXPORT: 13, REAL_EXPORT: 3},
    harms.KILL_PARENT: {SWEEP: 22, EXPORT: 11, REAL_RUN: 5, REAL_EXPORT: 2},
    harms.INTERRUPT: {SWEEP: 6, EXPORT: 4},
    harms.FILL_DISK: {SWEEP: 10, EXPORT: 7, REAL_RUN: 2, REAL_EXPORT: 1},
    harms.CUT_DOWNLOAD: {SWEEP: 2, EXPORT: 3},
    harms.SECOND_EXPORT: {EXPORT: 8},
    harms.CLEAR_CACHE: {EXPORT: 7},
}


def main(*, seed: int = 0, small_disk: Path | None = None, only: str = "") -> int:
    """Do each fault at many moments.

    Parameters
    ----------
    small_disk
        An empty file system of 200 MB to 1 GB, which is filled for real. Without it the error is injected.
    only
        Leave out each fault whose printed name lacks this text.
    """
    if small_disk and shutil.disk_usage(small_disk).total > _LARGEST_SMALL_DISK_BYTES:
        raise SystemExit(f"{small_disk} would be filled up, and is not a small file system of its own.")
    source, met = cached_tiny_llama(cache_root()), []
    with props_from(source, exported(str(source)).path, small_disk) as props:
        ordeals = Ordeals(props)
        for harm, counts in COUNTS.items():
            chosen = {
                name: (scene, f"{seed} {number}")
                for scene, count in counts.items()
                for number in range(1, count + 1)
                if only in (name := f"{harm.name}, {scene.name} {number:02}")
            }
            survived = []
            for name, (scene, own_seed) in chosen.items():
                try:
                    survived.append(ordeals.undergo(scene, harm, own_seed))
                    print(f"        {name}: {survived[-1].moment}, exit {survived[-1].exit_code}", flush=True)
                except AssertionError as broken:
                    print(f"BROKEN  {name}:", *traceback.format_exception_only(broken), flush=True)
            if chosen:
                met.append(judged(harm.name, _summary(survived, len(chosen)), len(survived) == len(chosen)))
    return 0 if all(met) else 1


def _summary(survived: list[Survived], count: int) -> str:
    failed = sum(each.failed_trials for each in survived)
    lingered_s = max((each.lingered_s for each in survived), default=0)
    return f"{len(survived)} of {count}; {failed} trials stored as failed; none left after {lingered_s:.1f} s"


if __name__ == "__main__":
    cyclopts.run(main)
