"""Whether `ovbench llm-bench` gives llm_bench's reports and figures, and what each command costs.

SCRIPT is llm_bench's benchmark.py, and --python an interpreter that has its requirements.
"""

import csv
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cyclopts

from benchmarks.common import OVBENCH, PROMPT, SMOL, exported, holds_one, judged, paired_ratio, shown

_SAME_IN_BOTH = ("iteration", "prompt_idx", "input_size", "output_size", "result_md5")


@dataclass(frozen=True)
class Run:
    layout: list[Any]
    figures: dict[str, float]
    wall_s: float


def run(command: list[str], model: Path, tokens: int) -> Run:
    # The prompt is shorter than a block of the cache, so llm_bench reads it each time even when unaltered.
    flags = ["-m", str(model), "-p", PROMPT, "-ic", str(tokens), "-n", "3", "--disable_prompt_permutation"]
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        subprocess.run(
            [*command, *flags, "-r", "r.csv", "-rj", "r.json"], cwd=folder, check=True, capture_output=True
        )
        wall_s = time.perf_counter() - started
        table = csv.DictReader(Path(folder, "r.csv").read_text(encoding="utf-8").splitlines())
        perfdata = json.loads(Path(folder, "r.json").read_text(encoding="utf-8"))["perfdata"]
    rows, results = (
        [[row[key] for key in _SAME_IN_BOTH] for row in table if row["model"]],
        perfdata["results"],
    )
    figures = {
        key: statistics.median(one[key] for one in results[1:])
        for key in ("first_latency", "second_avg_latency")
    }
    return Run([table.fieldnames, rows, list(perfdata), list(map(list, results))], figures, wall_s)


def main(
    script: Path, *, python: str = sys.executable, model: str = SMOL, pairs: int = 8, tokens: int = 64
) -> int:
    commands = [[python, str(script.resolve())], [*OVBENCH, "llm-bench"]]
    path = exported(model).path.resolve()
    theirs: list[Run] = []
    ours: list[Run] = []
    for number in range(pairs):
        for side in (number % 2, 1 - number % 2):
            (theirs, ours)[side].append(run(commands[side], path, tokens))
    same = all(one.layout == theirs[0].layout for one in (*theirs, *ours))
    met = [judged("columns, keys, row order, token counts and hashes", "same" if same else "differ", same)]
    for key in theirs[0].figures:
        ratio = paired_ratio(*([one.figures[key] for one in side] for side in (theirs, ours)))
        met.append(judged(f"{key}, ours over theirs", shown(ratio), holds_one(ratio)))
    wall = paired_ratio(*([one.wall_s for one in side] for side in (theirs, ours)))
    print(f"        the whole command in seconds, ours over theirs: {shown(wall)}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    cyclopts.run(main)
