"""The time that ovbench itself takes. Medians of interleaved runs."""

import random
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cyclopts

from benchmarks.common import OVBENCH, SMOL, exported, judged
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case
from ovbench.schema.model import LocalModel
from ovbench.schema.trial import Generation, Output
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker


def command_s(*words: str) -> float:
    started = time.perf_counter()
    subprocess.run([*OVBENCH, *words], check=True, capture_output=True)
    return time.perf_counter() - started


def repetition_s() -> float:
    # Another output each time, since the figures of one are remembered.
    ids = tuple(random.choices(range(50_000), k=50_000)) + (7, 8) * 25_000
    output = Output(
        token_ids=ids, token_count=len(ids), finish_reason="length", end_token_at=40_000, text="", answer=""
    )
    generation = Generation(
        input_tokens=1,
        outputs=(output,),
        step_times_ms=tuple(range(1, len(ids) + 1)),
        step_tokens=(1,) * len(ids),
        e2e_ms=len(ids) + 1,
    )
    started = time.perf_counter()
    figures = generation_figures(generation)
    assert figures["repeat_4gram"], "the figures were not worked out"
    return time.perf_counter() - started


def worker_beyond_load_s(model: LocalModel) -> float:
    started = time.perf_counter()
    with Worker() as worker:
        worker.call(calls.open_model, Case(label="m", model=model.info), str(model.path))
        load_s = worker.call(calls.load_model, Demand(shapes=(Shape(input_tokens=64, new_tokens=64),))).load_s
    return time.perf_counter() - started - load_s


def planning_s(model: LocalModel) -> float:
    hundred = ",".join(map(str, range(1, 101)))
    axes = ["--threads", hundred, "--prompt-lookup", "--assistant-tokens", hundred]
    return command_s("run", str(model.path), *axes, "--dry-run")


def interruption_s(model: LocalModel) -> float:
    with tempfile.TemporaryDirectory() as folder:
        words = ["run", str(model.path), "--max-new-tokens", "4000", "--out", folder]
        with subprocess.Popen([*OVBENCH, *words], stderr=subprocess.DEVNULL) as running:
            trials = Path(folder, "trials.jsonl")
            while not (trials.exists() and trials.stat().st_size):
                time.sleep(0.2)
            time.sleep(0.5)
            started = time.perf_counter()
            running.send_signal(signal.SIGINT)
        assert running.returncode == 130
        return time.perf_counter() - started


def main(model: str = SMOL, runs: int = 3) -> int:
    local = exported(model)
    targets: dict[str, tuple[Callable[[], float], float]] = {
        "run --help": (lambda: command_s("run", "--help"), 0.4),
        "repetition figures of 100,000 tokens": (repetition_s, 1),
        "a worker, beyond the model's load": (lambda: worker_beyond_load_s(local), 1),
        "--dry-run of 10,000 cases, the whole command": (lambda: planning_s(local), 2),
        "from Ctrl-C to exit": (lambda: interruption_s(local), 2),
        "doctor": (lambda: command_s("doctor", str(local.path)), 30),
    }
    times = [{name: measure() for name, (measure, _) in targets.items()} for _ in range(runs)]
    medians = {name: statistics.median(run[name] for run in times) for name in targets}
    met = [
        judged(name, f"{medians[name]:.2f} s, target {limit} s", medians[name] < limit)
        for name, (_, limit) in targets.items()
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    cyclopts.run(main)
