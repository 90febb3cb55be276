"""Can `ovbench compare` be believed? It is run again and again on cases whose truth is known."""

import contextlib
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cyclopts
from scipy import stats

from benchmarks.common import OVBENCH, PROMPT, SMOL, exported, judged
from ovbench.models.disk import cache_root

app = cyclopts.App()
METRICS = ("decode_tok_s", "ttft_ms")
# Bursts of work and rest of uneven length, as another user of the machine would make.
BACKGROUND_LOAD = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0.2, 3)
    while time.monotonic() < end:
        pass
    time.sleep(random.uniform(0.2, 3))
"""


def compare(a: Path, b: Path, options: Sequence[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [*OVBENCH, "compare", f"a={a}", f"b={b}", *options, "--fail-slower", "5%", "--out", folder]
        started = time.perf_counter()
        printed = json.loads(subprocess.run([*command, "--json"], check=False, capture_output=True).stdout)
    result = {one["metric"]: one for one in printed["comparisons"] if one["prompt_id"] is None}
    result["noisy"] = any(finding["code"] == "noisy-machine" for finding in printed["findings"])
    result["gate"] = printed["gate"]
    result["wall_s"] = time.perf_counter() - started
    figures = (f"{key} {result[key]['ratio']:.3f} {result[key]['verdict']:12}" for key in METRICS)
    print(
        *figures,
        f"{result[METRICS[0]]['a_rounds']} rounds, {result['wall_s']:.0f} s",
        "noisy" * result["noisy"],
        *result["gate"]["reasons"],
        flush=True,
    )
    return result


def brief(budget: str) -> list[str]:
    return ["-p", PROMPT, "--mode", "fixed", "--max-new-tokens", "16", "--budget", budget]


@contextlib.contextmanager
def background_load() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BACKGROUND_LOAD]) as load:
        try:
            yield
        finally:
            load.kill()


@app.command
def identical(model: str = SMOL, tries: int = 40, budget: str = "32s") -> int:
    """A model against itself; every fourth time beside a background load."""
    path = exported(model).path
    results: list[dict[str, Any]] = []
    for number in range(tries):
        loaded = number % 4 == 3
        with background_load() if loaded else contextlib.nullcontext():
            results.append(compare(path, path, brief(budget)) | {"loaded": loaded})
    met = []
    for key in METRICS:
        # Only a comparison with an interval could have raised a false alarm.
        tested = [result[key] for result in results if result[key]["low"] is not None]
        called = sum(one["verdict"] in ("faster", "slower") for one in tested)
        missing_one = sum(not one["low"] <= 1 <= one["high"] for one in tested)
        p_value = stats.binomtest(missing_one, len(tested), 0.05, alternative="greater").pvalue
        figure = (
            f"{called} of {len(tested)}; {missing_one} intervals miss 1 (p = {p_value:.2f} against 1 in 20)"
        )
        met.append(judged(f"{key} called different", figure, p_value > 0.05))
    for loaded in (True, False):
        own = [result["noisy"] for result in results if result["loaded"] == loaded]
        print(f"        noisy-machine {'with' if loaded else 'without'} the load: {sum(own)} of {len(own)}")
    return 0 if all(met) else 1


@app.command
def gate(model: str = SMOL, tries: int = 10, budget: str | None = None) -> int:
    """How often a model passes --fail-slower 5% against itself: by default, or on brief work for --budget."""
    path = exported(model).path
    gates = [compare(path, path, brief(budget) if budget else [])["gate"] for _ in range(tries)]
    passed = [one for one in gates if one["passed"]]
    figure = f"{len(passed)} of {tries}, {sum(one['decided'] for one in passed)} of them decided"
    return 0 if judged("identical models pass", figure, len(passed) >= 0.9 * tries) else 1


@app.command
def slower(tries: int = 10, budget: str = "80s", extra_layers: int = 4) -> int:
    """SmolLM2 against itself with idle layers added: the same text for about a tenth more work."""
    a, b = exported(SMOL).path, exported(str(with_idle_layers(extra_layers))).path
    results = [compare(a, b, brief(budget)) for _ in range(tries)]
    decode = [result["decode_tok_s"] for result in results]
    found = sum(one["verdict"] == "slower" for one in decode)
    truth = 1 / statistics.geometric_mean(one["ratio"] for one in decode) - 1
    longest_s = max(result["wall_s"] for result in results)
    figure = f"{found} of {tries}, in at most {longest_s:.0f} s each"
    return (
        0
        if judged(
            f"{truth:.1%} more time a token is found",
            figure,
            found >= math.ceil(0.8 * tries) and longest_s < 180,
        )
        else 1
    )


def with_idle_layers(count: int) -> Path:
    """Copies of the last layer, whose outputs are too small to matter."""
    folder = cache_root() / "benchmarks" / f"smol-plus-{count}"
    if (folder / "tokenizer.json").exists():
        return folder
    import copy

    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOL)
    for number in range(1, count + 1):
        layer = copy.deepcopy(model.model.layers[-1])
        for name, weight in layer.named_parameters():
            # Tiny and all different, not zero or equal: the exporter would store equal weights once.
            weight.data = weight.data.roll(number, -1) * (
                1e-6 if "o_proj" in name or "down_proj" in name else 1
            )
        model.model.layers.append(layer)
    model.config.num_hidden_layers += count
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    app()
