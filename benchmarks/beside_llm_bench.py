"""ovbench beside llm_bench and a bare script: time, memory and figures, in interleaved rounds."""

import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal, TypeVar

import cyclopts

from benchmarks import fidelity
from benchmarks.common import (
    OVBENCH,
    PROMPT,
    SMOL,
    exported,
    holds_one,
    judged,
    paired_ratio,
    peak_mb,
    shown,
)
from ovbench.features.quality.inputs import built_in_text
from ovbench.host.children import NO_TELEMETRY
from ovbench.report.results import read_results
from ovbench.schema.model import Weights

T = TypeVar("T")
Part = Literal["one", "sweep", "help", "fidelity"]

TOKENS, REPEATS = 64, 3
FORMATS: tuple[Weights, ...] = ("fp16", "int8", "int4")
THREADS, LENGTHS = (1, 2), (32, 256)
BARE_LOOP = [sys.executable, str(Path(__file__).with_name("bare_loop.py"))]
RUN_FLAGS = ["--mode", "fixed", "--max-new-tokens", str(TOKENS), "--repeats", str(REPEATS), "--out", "out"]
LLM_BENCH_FLAGS = ["-ic", str(TOKENS), "-n", str(REPEATS), "-r", "r.csv", "-rj", "r.json"]
_SAME_IN_BOTH = ("iteration", "prompt_idx", "input_size", "output_size", "result_md5")


@dataclass(frozen=True)
class Done:
    wall_s: float
    folder: Path


@dataclass(frozen=True)
class Bench:
    llm_bench: list[str]
    model: str
    scratch: Path

    def timed(self, command: Sequence[str]) -> Done:
        folder, started = Path(tempfile.mkdtemp(dir=self.scratch)), time.perf_counter()
        # An installed program has its bytecode, and a checkout gets it in the untimed round.
        own = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        subprocess.run(
            command, cwd=folder, env=own, check=True, capture_output=True, stdin=subprocess.DEVNULL
        )
        return Done(time.perf_counter() - started, folder)

    def in_turns(self, commands: Mapping[str, list[str]], rounds: int) -> dict[str, list[Done]]:
        """An untimed round comes first, so that every side finds its files in memory."""
        done = _interleaved(list(commands), 1 + rounds, lambda side: self.timed(commands[side]))
        return {side: own[1:] for side, own in done.items()}


def one_prompt(bench: Bench, rounds: int) -> Iterator[bool]:
    path = str(exported(bench.model, "int8").path)
    # The prompt is shorter than a block of the cache, so llm_bench reads it each time even when unaltered.
    theirs = ["-m", path, "-p", PROMPT, "--disable_prompt_permutation", *LLM_BENCH_FLAGS]
    commands = {
        "llm_bench": [*bench.llm_bench, *theirs],
        "run": [*OVBENCH, "run", path, "-p", PROMPT, "--raw", *RUN_FLAGS],
        "llm-bench": [*OVBENCH, "llm-bench", *theirs],
        "bare": [*BARE_LOOP, path, PROMPT, str(TOKENS), str(1 + REPEATS)],
    }
    done = bench.in_turns(commands, rounds)
    seconds = {side: [one.wall_s for one in own] for side, own in done.items()}
    yield _at_most("one prompt, seconds", seconds, 0.42)
    ratio = paired_ratio(seconds["bare"], seconds["run"])
    yield judged(
        "one prompt, seconds, run over a bare script, at most 1.05", shown(ratio), ratio.ratio <= 1.05
    )

    # Apart from the timings, since watching costs time.
    peaks = _interleaved(
        list(commands), 2, lambda side: peak_mb(commands[side], tempfile.mkdtemp(dir=bench.scratch))
    )
    yield _at_most("one prompt, peak MiB of all processes", peaks, 1 / 2)

    reports = [[_read_reports(one.folder) for one in done[side]] for side in ("llm_bench", "llm-bench")]
    same = all(layout == reports[0][0][0] for own in reports for layout, _ in own)
    yield judged("llm-bench's columns, keys, rows, token counts and hashes", "as llm_bench's", same)
    for key in ("first_latency", "second_avg_latency"):
        ratio = paired_ratio(
            *([statistics.median(one[key] for one in results[1:]) for _, results in own] for own in reports)
        )
        yield judged(f"{key}, llm-bench over llm_bench", shown(ratio), holds_one(ratio))


def sweep(bench: Bench, rounds: int) -> Iterator[bool]:
    paths = {weights: str(exported(bench.model, weights).path) for weights in FORMATS}
    axes = ["--threads", _listed(THREADS), "--input-tokens", _listed(LENGTHS), "--rounds", "1"]
    models = [f"{weights}={path}" for weights, path in paths.items()]
    text = " ".join(built_in_text().split()[: max(LENGTHS)])
    launches = {
        "run": [[*OVBENCH, "run", *models, "--raw", *axes, *RUN_FLAGS]],
        "llm_bench": [
            [
                *(*bench.llm_bench, "-m", path, "-p", text, "-np", str(length), *LLM_BENCH_FLAGS),
                *("-lc", json.dumps({"INFERENCE_NUM_THREADS": threads})),
            ]
            for path, threads, length in product(paths.values(), THREADS, LENGTHS)
        ],
    }
    done = _interleaved(list(launches), rounds, lambda side: list(map(bench.timed, launches[side])))
    seconds = {side: [sum(one.wall_s for one in each) for each in own] for side, own in done.items()}
    ours = [
        read_results(one.folder / "out").trial_frame().query("phase == 'measured'") for (one,) in done["run"]
    ]
    seconds["its measured trials alone"] = [trials["e2e_ms"].sum() / 1000 for trials in ours]
    theirs = [result for one in done["llm_bench"][0] for result in _read_reports(one.folder)[1][1:]]
    same = sorted((one["input_size"], one["output_size"]) for one in theirs) == sorted(
        zip(ours[0]["input_tokens"], ours[0]["output_tokens"], strict=True)
    )
    yield judged("the sweep's trials", f"{len(theirs)} with the same token counts on both sides", same)
    yield _at_most("the sweep, seconds", seconds, 0.33)


def help_text(bench: Bench, rounds: int) -> Iterator[bool]:
    done = bench.in_turns({"llm_bench": [*bench.llm_bench, "--help"], "ours": [*OVBENCH, "--help"]}, rounds)
    theirs, ours = (statistics.median(one.wall_s for one in own) for own in done.values())
    yield judged("--help under 0.3 s", f"{ours:.3f} s, llm_bench {theirs:.1f} s", ours < 0.3)


def main(
    checkout: Path,
    *,
    python: str = sys.executable,
    model: str = SMOL,
    parts: tuple[Part, ...] = ("one", "sweep", "help", "fidelity"),
    rounds: int = 6,
    sweep_rounds: int = 3,
    fidelity_minutes: float = 10,
) -> int:
    """CHECKOUT is openvino.genai, or its tools/llm_bench. --python has llm_bench's requirements."""
    script = next(
        (path for each in (".", "tools/llm_bench") if (path := checkout / each / "benchmark.py").exists()),
        None,
    )
    if not script:
        sys.exit(f"error: {checkout} holds no benchmark.py. Give a checkout of openvino.genai.")
    os.environ.update(NO_TELEMETRY)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench([python, str(script.resolve())], model, Path(scratch))
        verdicts = {
            "one": one_prompt(bench, rounds),
            "sweep": sweep(bench, sweep_rounds),
            "help": help_text(bench, rounds),
            "fidelity": fidelity.against_a_bare_loop(model, fidelity_minutes),
        }
        met = [each for part in parts for each in verdicts[part]]
    return 0 if all(met) else 1


def _interleaved(sides: Sequence[str], rounds: int, measure: Callable[[str], T]) -> dict[str, list[T]]:
    found: dict[str, list[T]] = {side: [] for side in sides}
    shuffled = random.Random(0).sample(sides, len(sides))
    for number in range(rounds):
        first = number % len(sides)
        for side in (*shuffled[first:], *shuffled[:first]):
            found[side].append(measure(side))
    return found


def _at_most(what: str, figures: Mapping[str, Sequence[float]], share: float) -> bool:
    """`run` is judged. The other sides are for scale."""
    ratios = {
        side: paired_ratio(figures["llm_bench"], own) for side, own in figures.items() if side != "llm_bench"
    }
    ours = ratios.pop("run")
    met = judged(f"{what}, run over llm_bench, at most {share:.2f}", shown(ours), ours.ratio <= share)
    for side, ratio in ratios.items():
        print(f"        {side}: {shown(ratio)}", flush=True)
    return met


def _read_reports(folder: Path) -> tuple[list[Any], list[dict[str, Any]]]:
    """What must not differ between the two tools, and the results."""
    table = csv.DictReader((folder / "r.csv").read_text(encoding="utf-8").splitlines())
    perfdata = json.loads((folder / "r.json").read_text(encoding="utf-8"))["perfdata"]
    rows, results = (
        [[row[key] for key in _SAME_IN_BOTH] for row in table if row["model"]],
        perfdata["results"],
    )
    return [table.fieldnames, rows, list(perfdata), list(map(list, results))], results


def _listed(values: Sequence[int]) -> str:
    return ",".join(map(str, values))


if __name__ == "__main__":
    cyclopts.run(main)
