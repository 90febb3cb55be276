"""What the benchmarks share."""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence

import psutil

from ovbench.analysis.comparison import Comparison
from ovbench.analysis.metrics import Metric
from ovbench.analysis.statistics import log_mean_half_width
from ovbench.models.resolve import locate, materialize
from ovbench.schema.model import LocalModel, Recipe, Weights
from ovbench.schema.progress import Progress

OVBENCH = [sys.executable, "-m", "ovbench"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "What is the capital of France?"


def exported(model: str, weights: Weights | None = None) -> LocalModel:
    return materialize(locate(model), weights and Recipe(weights=weights), Progress())


def peak_mb(command: Sequence[str], folder: str | None = None) -> float:
    """The highest sum of resident memory over a command's processes. Pages that they share count for each."""
    peak, nowhere = 0, subprocess.DEVNULL
    with psutil.Popen(command, cwd=folder, stdout=nowhere, stderr=nowhere) as running:
        while running.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = (running, *running.children(recursive=True))
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.03)
    assert running.returncode == 0
    return peak / 2**20


def paired_ratio(a_values: Sequence[float], b_values: Sequence[float]) -> Comparison:
    """Compare B with A. Each pair of values must come from fresh processes."""
    half_width = log_mean_half_width([b / a for a, b in zip(a_values, b_values, strict=True)])
    a, b = statistics.geometric_mean(a_values), statistics.geometric_mean(b_values)
    return Comparison(Metric("", "Measured", better="lower"), a, b, half_width, paired=True)


def holds_one(ratio: Comparison) -> bool:
    return ratio.low is not None and ratio.high is not None and ratio.low <= 1 <= ratio.high


def shown(ratio: Comparison) -> str:
    return f"{ratio.b:.4g} / {ratio.a:.4g} = {ratio.ratio:.3f} ({ratio.low:.3f} to {ratio.high:.3f})"


def judged(what: str, figure: str, met: bool) -> bool:
    print(f"{'met   ' if met else 'MISSED'}  {what}: {figure}", flush=True)
    return met
