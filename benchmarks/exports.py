"""What a fitted int4 wins back, and whether random weights time like real ones."""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

import cyclopts

from benchmarks.common import OVBENCH, PROMPT, SMOL, exported, judged

app = cyclopts.App()


def ovbench(*words: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([*OVBENCH, *words, "--json"], cwd=folder, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


@app.command
def compression(model: str = SMOL) -> None:
    """Exports that are cached take no time, so set OVBENCH_CACHE to an empty folder."""
    took_s = {}
    for method in ("plain", "awq", "awq+scale", "gptq"):
        started = os.times().children_user
        ovbench("export", model, "--weights", "int4", "--compression", method)
        took_s[method] = os.times().children_user - started
    options = ("--weights", "int4", "--compression", ",".join(took_s), "--reference", model)
    for row in ovbench("quality", model, *options)["rows"]:
        print(
            f"{row['compression']}: perplexity {row['perplexity_change']:+.1%} "
            f"± {row['perplexity_change_stderr']:.1%}, KL {row['kl_mean']:.3f}, "
            f"export {took_s[row['compression']]:.0f} CPU-seconds"
        )


@app.command
def random(model: str = SMOL, rounds: int = 10) -> int:
    real = os.fspath(exported(model, "int8").path)
    work = ("-p", PROMPT, "--max-new-tokens", "32", "--rounds", str(rounds), "--repeats", "4")
    compared = ovbench("compare", f"real={real}", f"random={model}", "--random-weights", *work)
    met = [
        judged(
            f"{one['metric']}, random over real",
            f"{one['ratio']:.3f} ({one['low']:.3f} to {one['high']:.3f})",
            one["low"] <= 1 <= one["high"],
        )
        for one in compared["comparisons"]
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(app())
