"""Does measuring change what is measured? Our worker and a bare loop take turns, in fresh pairs."""

import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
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
Trial = Callable[[], Figures]


def one_pair(model: LocalModel, trials: int, rng: random.Random) -> dict[str, Figures]:
    workload = Workload(prompt=Prompt(id="p", turns=(PROMPT,)), mode="fixed", max_new_tokens=NEW_TOKENS)
    script = str(Path(__file__).with_name("bare_loop.py"))
    with contextlib.ExitStack() as stack:

        def start_bare() -> Trial:
            command = [sys.executable, script, str(model.path), PROMPT, str(NEW_TOKENS)]
            pipe, environment = subprocess.PIPE, os.environ | NO_TELEMETRY
            bare = stack.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
            )

            def trial() -> Figures:
                assert bare.stdout
                print(file=bare.stdin, flush=True)
                return dict(json.loads(bare.stdout.readline())) | {
                    "rss_mb": psutil.Process(bare.pid).memory_info().rss / 2**20
                }

            return trial

        def start_ours() -> Trial:
            worker = stack.enter_context(Worker())
            worker.open(Case(label="m", model=model.info), str(model.path))
            prepared = worker.prepare(workload, [Message(role="user", content=PROMPT)])
            worker.load(Demand(shapes=(Shape(input_tokens=len(prepared.token_ids), new_tokens=NEW_TOKENS),)))

            def trial() -> Figures:
                measured = worker.generate(workload, prepared, 600)
                figures = generation_figures(measured.generation)
                return {key: figures[key] or 0.0 for key in ("ttft_ms", "tpot_ms")} | {
                    "rss_mb": measured.memory.rss_after_mb
                }

            return trial

        # One after the other and in either order, so that neither always gets the better memory.
        sides, seen = {}, defaultdict(list)
        for side, start in rng.sample([("bare", start_bare), ("ours", start_ours)], 2):
            sides[side] = start()
            sides[side]()
        for _ in range(trials):
            for side in rng.sample(list(sides), 2):
                seen[side].append(sides[side]())
    return {
        side: {key: statistics.median(one[key] for one in own) for key in own[0]}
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
