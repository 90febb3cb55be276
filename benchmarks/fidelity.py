"""Does measuring change what is measured? Our worker and a bare loop take turns, in fresh pairs."""

import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import cyclopts
import psutil

from benchmarks.common import PROMPT, SMOL, exported, judged, paired_ratio, shown
from ovbench.host.children import NO_TELEMETRY
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Message, Prompt, Workload
from ovbench.schema.model import LocalModel
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

# Short trials lie close together, so that the machine's moods fall on both sides alike.
NEW_TOKENS, TRIALS = 12, 20
Figures = dict[str, float]
Trial = Callable[[], Figures]


def one_pair(model: LocalModel, rng: random.Random) -> dict[str, Figures]:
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
            worker.call(calls.open_model, Case(label="m", model=model.info), str(model.path))
            prepared = worker.backend.prepare(workload, [Message(role="user", content=PROMPT)])
            worker.call(
                calls.load_model,
                Demand(shapes=(Shape(input_tokens=len(prepared.token_ids), new_tokens=NEW_TOKENS),)),
            )

            def trial() -> Figures:
                measured = worker.call(calls.generate, workload, prepared)
                figures = generation_figures(measured.payload)
                return {key: figures[key] or 0.0 for key in ("ttft_ms", "tpot_ms")} | {
                    "rss_mb": measured.memory.rss_after_mb
                }

            return trial

        # One after the other and in either order, so that neither always gets the better memory.
        sides, seen = {}, defaultdict(list)
        for side, start in rng.sample([("bare", start_bare), ("ours", start_ours)], 2):
            sides[side] = start()
            sides[side]()
        for _ in range(TRIALS):
            for side in rng.sample(list(sides), 2):
                seen[side].append(sides[side]())
    bare = {key: statistics.median(one[key] for one in seen["bare"]) for key in seen["bare"][0]}
    neighbours = list(zip(seen["bare"], seen["ours"], strict=True))
    ratios = {key: statistics.median(ours[key] / theirs[key] for theirs, ours in neighbours) for key in bare}
    return {"bare": bare, "ours": {key: bare[key] * ratios[key] for key in bare}}


def against_a_bare_loop(model: str, minutes: float) -> Iterator[bool]:
    """Only the clock decides how many pairs there are."""
    local, rng, deadline = exported(model), random.Random(0), time.monotonic() + 60 * minutes
    pairs: list[dict[str, Figures]] = []
    while len(pairs) < 2 or time.monotonic() < deadline:
        pairs.append(one_pair(local, rng))
    print(f"        {len(pairs)} pairs of processes, {TRIALS} trials of {NEW_TOKENS} tokens in each")
    for key in ("ttft_ms", "tpot_ms", "rss_mb"):
        ratio = paired_ratio(*([pair[side][key] for pair in pairs] for side in ("bare", "ours")))
        met = abs(ratio.ratio - 1) <= (0.1 if key == "rss_mb" else 0.02)
        yield judged(f"{key}, ours over bare", shown(ratio), met)


def main(model: str = SMOL, minutes: float = 10) -> int:
    met = list(against_a_bare_loop(model, minutes))
    return 0 if all(met) else 1


if __name__ == "__main__":
    cyclopts.run(main)
