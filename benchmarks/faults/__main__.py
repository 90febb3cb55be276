"""Does anything get lost, pass for whole or stay behind when things go wrong? Nothing here is a timing."""

import shutil
import traceback
from collections import Counter
from pathlib import Path

import cyclopts

from benchmarks.common import exported, judged
from benchmarks.faults import harms
from benchmarks.faults.harms import Harm
from benchmarks.faults.ordeal import Ordeals, Survived
from benchmarks.faults.scenes import EXPORT, REAL_EXPORT, REAL_RUN, RUN, SWEEP, props_from
from ovbench.models.disk import cache_root
from tests.tiny_models import cached_tiny_llama

_LARGEST_SMALL_DISK_BYTES = 2**30
COUNTS = {
    harms.KILL_WORKER: {RUN: 22, SWEEP: 5, REAL_RUN: 8},
    harms.KILL_EXPORTER: {SWEEP: 6, EXPORT: 17, REAL_EXPORT: 2},
    harms.KILL_PARENT: {RUN: 15, SWEEP: 6, EXPORT: 14, REAL_RUN: 4, REAL_EXPORT: 1},
    harms.INTERRUPT: {RUN: 4, EXPORT: 4},
    harms.FILL_DISK: {RUN: 6, SWEEP: 2, EXPORT: 7, REAL_RUN: 1},
    harms.CUT_DOWNLOAD: {SWEEP: 1, EXPORT: 3},
    harms.SECOND_EXPORT: {EXPORT: 6},
    harms.CLEAR_CACHE: {EXPORT: 6},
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
    # Each kind's first comes before any kind's second, so that what is broken shows early.
    wanted = [
        (name, harm, scene, number)
        for number in range(1, 1 + max(max(counts.values()) for counts in COUNTS.values()))
        for harm, counts in COUNTS.items()
        for scene, count in counts.items()
        if number <= count and only in (name := f"{harm.name}, {scene.name} {number:02}")
    ]
    tried = Counter(harm for _, harm, *_ in wanted)
    survived: dict[Harm, list[Survived]] = {harm: [] for harm in tried}
    source = cached_tiny_llama(cache_root())
    with props_from(source, exported(str(source)).path, small_disk) as props:
        ordeals = Ordeals(props)
        for name, harm, scene, number in wanted:
            try:
                survived[harm].append(last := ordeals.undergo(scene, harm, f"{seed} {number}"))
                print(f"        {name}: {last.moment}, exit {last.exit_code}", flush=True)
            except AssertionError as broken:
                print(f"BROKEN  {name}:", *traceback.format_exception_only(broken), flush=True)
    met = [
        judged(harm.name, _summary(own, tried[harm]), len(own) == tried[harm])
        for harm, own in survived.items()
    ]
    return 0 if met and all(met) else 1


def _summary(survived: list[Survived], count: int) -> str:
    failed = sum(each.failed_trials for each in survived)
    lingered_s = max((each.lingered_s for each in survived), default=0)
    return f"{len(survived)} of {count}; {failed} trials stored as failed; none left after {lingered_s:.1f} s"


if __name__ == "__main__":
    cyclopts.run(main)
