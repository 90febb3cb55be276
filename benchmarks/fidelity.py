"""Does measuring change what is measured? Our worker and a bare loop take turns, in fresh pairs."""

import json
import os
import random
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import cyclopts
import psutil

from benchmarks.common import PROMPT, SMOL, exported, holds_one, judged, paired_ratio, shown
from ovbench.analysis.metrics import generation_figures
from ovbench.host.children import NO_TELEMETRY
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Workload
from ovbench.schema.model import LocalModel
from ovbench.schema.prompt import Message, Prompt
from ovbench.worker.supervisor import Worker

NEW_TOKENS = 32
Figures = dict[str, float]


def one_pair(model: LocalModel, trials: int, rng: random.Random) -> dict[str, Figures]:
    workload = Workload(prompt=Prompt(id="p", turns=(PROMPT,)), mode="fixed", max_new_tokens=NEW_TOKENS)
    command = [
        sys.executable,
        str(Path(__file__).with_name("bare_loop.py")),
        str(model.path),
        PROMPT,
        str(NEW_TOKENS),
    ]
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | NO_TELEMETRY) as bare,
        Worker() as worker,
    ):
        worker.open(Case(label="m", model=model.info), str(model.path))
        prepared = worker.prepare(workload, [Message(role="user", content=PROMPT)])
        worker.load(Demand(shapes=(Shape(input_tokens=len(prepared.token_ids), new_tokens=NEW_TOKENS),)))

        def bare_trial() -> Figures:
            assert bare.stdout
            print(file=bare.stdin, flush=True)
            return dict(json.loads(bare.stdout.readline()))

        def our_trial() -> Figures:
            figures = generation_figures(worker.generate(workload, prepared, 600).generation)
            return {key: figures[key] or 0.0 for key in ("ttft_ms", "tpot_ms")}

        sides, seen = {"bare": bare_trial, "ours": our_trial}, defaultdict(list)
        for _ in range(1 + trials):
            for side in rng.sample(list(sides), 2):
                seen[side].append(sides[side]())
        rss = {
            "bare" if child.pid == bare.pid else "ours": child.memory_info().rss
            for child in psutil.Process().children()
        }
    return {
        side: {key: statistics.median(one[key] for one in own[1:]) for key in own[0]}
        | {"rss_mb": rss[side] / 2**20}
        for side, own in seen.items()
    }


def main(model: str = SMOL, pairs: int = 10, trials: int = 10) -> int:
    local, rng = exported(model), random.Random(0)
    results = [one_pair(local, trials, rng) for _ in range(pairs)]
    met = []
    for key in ("ttft_ms", "tpot_ms", "rss_mb"):
        ratio = paired_ratio(*([pair[side][key] for pair in results] for side in ("bare", "ours")))
        met.append(
            judged(
                f"{key}, ours over bare",
                shown(ratio),
                ratio.value <= 1.1 if key == "rss_mb" else holds_one(ratio),
            )
        )
    return 0 if all(met) else 1


if __name__ == "__main__":
    cyclopts.run(main)
