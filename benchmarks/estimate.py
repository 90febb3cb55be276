"""How close `ovbench estimate` comes to the real models, and what it costs for a large one."""

import json
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import cyclopts

from benchmarks.common import OVBENCH, exported, judged, peak_mb
from benchmarks.exports import ovbench
from ovbench.features.estimate.export_needs import export_memory
from ovbench.features.estimate.probes import choose_depths, probe_sources, with_folder
from ovbench.host.memory import last_level_cache_bytes
from ovbench.models.resolve import fetch, locate, materialize
from ovbench.schema.model import Recipe, Weights
from ovbench.schema.progress import Progress
from tests.features.estimate.configs import LLAMA_8B

MODELS = (
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
)
FORMATS: tuple[Weights, ...] = ("int8", "int4")
WORK = ("--input-tokens", "128", "--max-new-tokens", "32")
# SmolLM3's chat template is longer than that prompt.
REAL_RUN = ("--raw", "--mode", "fixed")
KEYS = ("decode_tok_s", "ttft_ms", "peak_rss_mb", "size_mb")
MOST_ERROR = 0.15
MOST_SECONDS = 300
MOST_BYTES = 8e9
# The shape of Llama 3.1 8B. SmolLM3's tokenizer has a vocabulary of this size.
EIGHT_BILLION = LLAMA_8B | {"eos_token_id": 128012}

app = cyclopts.App()
Formats = Annotated[tuple[Weights, ...], cyclopts.Parameter(consume_multiple=True)]


@app.command
def prepare(*models: str, weights: Formats = FORMATS) -> None:
    """Export the real models and their probes, unless they are cached. Nothing is timed."""
    for model in models or MODELS:
        source = locate(model, random_weights=True)
        probes = probe_sources(source, choose_depths(source, last_level_cache_bytes()))
        for weight_format in weights:
            exported(model, weight_format)
            recipe = Recipe(weights=weight_format, random_weights=True)
            for probe in probes:
                with tempfile.TemporaryDirectory() as scratch:
                    materialize(with_folder(probe, Path(scratch, "probe"), Progress()), recipe, Progress())


@app.command
def accuracy(*models: str, weights: Formats = FORMATS, turns: int = 1) -> int:
    """Set estimates beside runs of the real models. On a machine whose speed drifts, give more turns."""
    prepare(*models, weights=weights)
    met = []
    for model in models or MODELS:
        for weight_format in weights:
            met += compare_with_real(model, weight_format, turns)
    return int(not all(met))


def compare_with_real(model: str, weights: Weights, turns: int) -> list[bool]:
    case = (model, "--weights", weights, *WORK)
    estimates = []
    measurements = []
    for _ in range(turns):
        estimates += ovbench("estimate", *case)["rows"]
        measurements += ovbench("run", *case, *REAL_RUN)["rows"]

    met = []
    for key in KEYS:
        estimated = mean_of(estimates, key)
        real = mean_of(measurements, key)
        error = estimated / real - 1
        figure = f"{estimated:,.1f} for {real:,.1f} ({error:+.1%})"
        if estimates[0].get(f"{key}_low"):
            low = mean_of(estimates, f"{key}_low")
            high = mean_of(estimates, f"{key}_high")
            figure += f", {'inside' if low <= real <= high else 'OUTSIDE'} {low:,.1f} to {high:,.1f}"
            real_low = mean_of(measurements, f"{key}_low")
            real_high = mean_of(measurements, f"{key}_high")
            figure += f"; the real one's own interval is {real_low:,.1f} to {real_high:,.1f}"
        met.append(judged(f"{Path(model).name} {weights}, {key}", figure, abs(error) <= MOST_ERROR))
    return met


def mean_of(rows: list[dict[str, Any]], key: str) -> float:
    return statistics.geometric_mean(row[key] or math.nan for row in rows)


@app.command
def large() -> int:
    """Estimate an 8B config in int4 with an empty cache, so that the exports count."""
    tokenizer = locate(MODELS[-1], random_weights=True)
    names = ("tokenizer.json", "tokenizer_config.json")
    tokenizer_folder = fetch(tokenizer, names)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "llama-8b")
        folder.mkdir()
        for name in names:
            (folder / name).write_bytes((tokenizer_folder / name).read_bytes())
        (folder / "config.json").write_text(json.dumps(EIGHT_BILLION), encoding="utf-8")
        os.environ["OVBENCH_CACHE"] = str(Path(scratch, "cache"))
        started = time.monotonic()
        peak_bytes = 2**20 * peak_mb(
            [*OVBENCH, "estimate", "llama-8b", "--weights", "int4", "--out", "."], scratch
        )
        took_s = time.monotonic() - started
        answer = json.loads(Path(scratch, "summary.json").read_text(encoding="utf-8"))
    print(*answer["conclusion"])
    met = [
        judged(
            "has a speed", f"{answer['rows'][0]['decode_tok_s']}", bool(answer["rows"][0]["decode_tok_s"])
        ),
        judged("time", f"{took_s:.0f} s", took_s < MOST_SECONDS),
        judged("memory of all processes", f"{peak_bytes / 1e9:.1f} GB", peak_bytes < MOST_BYTES),
    ]
    return int(not all(met))


@app.command
def export(*models: str, weights: Formats = FORMATS) -> int:
    """Set the memory that an export is said to need beside what it takes. Nothing is timed."""
    met = []
    for model in models or MODELS:
        for weight_format in weights:
            estimated_mb = export_memory(locate(model), Recipe(weights=weight_format)).peak_bytes / 2**20
            with tempfile.TemporaryDirectory() as cache:
                os.environ["OVBENCH_CACHE"] = cache
                real_mb = peak_mb([*OVBENCH, "export", model, "--weights", weight_format])
            error = estimated_mb / real_mb - 1
            figure = f"{estimated_mb:,.0f} MiB for {real_mb:,.0f} ({error:+.1%})"
            met.append(judged(f"{Path(model).name} {weight_format}", figure, abs(error) <= MOST_ERROR))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(app())
