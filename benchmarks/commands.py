"""Every command and every call of the Python API, on a small and on a large input.

The model is the tiny one of `ovbench devices --check`, so nearly all of the time is ovbench's own.
"""

import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import cyclopts

from benchmarks.common import OVBENCH
from ovbench.features.devices.check import MODEL_ZIP
from ovbench.host.children import NO_TELEMETRY

_PROMPTS = 300
_RESULTS = 200
_TURNS = 100
_ONCE = "--max-new-tokens 8 --rounds 1 --repeats 1"
_PLAN = "models=['model'], max_new_tokens=8, rounds=1, repeats=1"


class Job(NamedTuple):
    """Two commands, as the words after `ovbench`, or as Python that starts with "ovbench."."""

    small: str
    large: str | None = None


# Some read what the first one stores.
JOBS = {
    "run": Job(f"run model -p Hi {_ONCE} --out small", f"run model --prompts many.jsonl {_ONCE} --out large"),
    "ovbench.run": Job(
        f"ovbench.run(ovbench.Plan({_PLAN}, prompt=['Hi']))",
        f"ovbench.run(ovbench.Plan({_PLAN}, prompts=['many.jsonl']))",
    ),
    "llm-bench": Job("llm-bench -m model -p Hi -ic 8 -n 1", "llm-bench -m model -pf many.jsonl -ic 8 -n 1"),
    "sweep": Job("sweep two.toml", "sweep grid.toml"),
    "report": Job("report small", "report large"),
    "ovbench.read_results": Job(
        "ovbench.read_results('small').write_report()", "ovbench.read_results('large').write_report()"
    ),
    "compare": Job("compare small small", "compare large large"),
    "ovbench.compare": Job("ovbench.compare('small', 'small')", "ovbench.compare('large', 'large')"),
    "history": Job("history few", "history nights"),
    "list": Job("list few", "list nights"),
    "chat": Job("chat model --max-new-tokens 4 < one.txt", "chat model --max-new-tokens 4 < turns.txt"),
    "load": Job(
        "load model --concurrency 2 --requests 4 --max-new-tokens 8",
        "load model --concurrency 1,8,64 --requests 1000 --max-new-tokens 8",
    ),
    "quality": Job("quality model --limit 1 --window 64", "quality model --window 64"),
    "profile": Job("profile model", "profile model --threads 1,2"),
    "doctor": Job("doctor model"),
    "ovbench.doctor": Job("ovbench.doctor('model')"),
    "export": Job("export model"),
    "cache": Job("cache"),
    "devices": Job("devices"),
}


def write_inputs(folder: Path) -> None:
    shutil.unpack_archive(MODEL_ZIP, folder / "model")
    prompts = [json.dumps({"prompt": f"What follows {number}?"}) for number in range(_PROMPTS)]
    plan = (
        "models = ['model']\nprompt = ['Hi']\nmax_new_tokens = 8\nrounds = 1\nrepeats = 1\nthreads = [1, 2]\n"
    )
    texts = {
        "many.jsonl": "\n".join(prompts),
        "one.txt": "Hi\n",
        "turns.txt": "Hi\n" * _TURNS,
        "two.toml": plan,
        "grid.toml": plan + "attention = ['PA', 'SDPA']\nkv_precision = ['f32', 'f16', 'u8']\n",
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")


def copy_as_nights(result: Path, folder: Path, count: int) -> None:
    record = json.loads((result / "run.json").read_bytes())
    for number in range(count):
        night = folder / str(number)
        night.mkdir(parents=True)
        shutil.copy(result / "trials.jsonl", night)
        record["started_at"] = f"{2000 + number}{record['started_at'][4:]}"
        (night / "run.json").write_text(json.dumps(record), encoding="utf-8")


def seconds(command: str, folder: Path) -> float:
    line, _, typed = command.partition(" < ")
    words = [*OVBENCH, *shlex.split(line)]
    if line.startswith("ovbench."):
        words = [sys.executable, "-c", f"import ovbench; {line}"]
    stdin = (folder / typed).read_bytes() if typed else b""
    started = time.perf_counter()
    done = subprocess.run(words, cwd=folder, input=stdin, capture_output=True, check=False)
    elapsed_s = time.perf_counter() - started
    # doctor rightly finds that the model's weights are random.
    expected_code = 1 if line.startswith("doctor") else 0
    if done.returncode != expected_code:
        sys.exit(f"error: `{command}` failed:\n{done.stderr.decode()}")
    return elapsed_s


def one_pass() -> dict[str, float]:
    times = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(folder)
        for name, job in JOBS.items():
            for command in filter(None, job):
                times[command] = seconds(command, folder)
            if name == "run":
                copy_as_nights(folder / "small", folder / "few", 3)
                copy_as_nights(folder / "small", folder / "nights", _RESULTS)
    return times


def main(passes: int = 3) -> None:
    os.environ.update(NO_TELEMETRY)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    times = [one_pass() for _ in range(passes)]
    for name, job in JOBS.items():
        medians = [statistics.median(each[command] for each in times) for command in filter(None, job)]
        print(f"{name:22}", *(f"{median:6.1f} s" for median in medians))


if __name__ == "__main__":
    cyclopts.run(main)
