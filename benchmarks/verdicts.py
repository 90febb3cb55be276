"""Does ovbench decide, and can it be believed? Default commands run again and again where the truth is known.

With --bursts, each try has other work beside it, seeded by its number.
"""

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cyclopts

from benchmarks.common import OVBENCH, PROMPT, SMOL, exported, judged, paired_ratio, shown
from ovbench.analysis.comparison import compare_rows
from ovbench.analysis.rows import group_rows
from ovbench.analysis.statistics import widened_confidence
from ovbench.host.children import NO_TELEMETRY
from ovbench.models.disk import cache_root
from ovbench.report.results import analysis_of, read_results

app = cyclopts.App()
METRICS = ("decode_tok_s", "ttft_ms")


@contextlib.contextmanager
def _other_work(seed: int) -> Iterator[None]:
    script = Path(__file__).with_name("other_work.py")
    with subprocess.Popen([sys.executable, script, str(seed)]) as load:
        try:
            yield
        finally:
            load.kill()


def _tries(words: Sequence[str], tries: int, bursts: bool) -> Iterator[tuple[dict[str, Any], float]]:
    """Give what each try printed, and how long it took. Its folder is there until the next one begins."""
    for seed in range(tries):
        with tempfile.TemporaryDirectory() as folder:
            with _other_work(seed) if bursts else contextlib.nullcontext():
                started = time.perf_counter()
                command = [*OVBENCH, *words, "--out", folder, "--json"]
                printed = subprocess.run(command, check=False, capture_output=True).stdout
                wall_s = time.perf_counter() - started
            yield json.loads(printed), wall_s


def _say(printed: dict[str, Any], wall_s: float, *figures: str) -> None:
    set_aside = statistics.fmean(row["disturbed_share"] for row in printed["rows"])
    codes = {finding["code"] for finding in printed["findings"]} & {"noisy-machine", "unstable-timing"}
    print(f"        {wall_s:.0f} s, {set_aside:.0%} set aside", *figures, *codes, sep="; ", flush=True)


def _nine_in_ten(what: str, events: Sequence[bool]) -> bool:
    return judged(what, f"{sum(events)} of {len(events)}", sum(events) >= 0.9 * len(events))


@app.command
def single(tries: int = 10, bursts: bool = False) -> int:
    """A default run of one model."""
    path = exported(SMOL).path
    are_precise = []
    for printed, wall_s in _tries(["run", str(path)], tries, bursts):
        rows = [row for row in printed["rows"] if row["mode"] == "fixed"]
        reach = max((row["decode_tok_s_high"] or math.inf) / row["decode_tok_s"] - 1 for row in rows)
        speeds = ", ".join(f"{row['decode_tok_s']:.1f}" for row in rows)
        _say(printed, wall_s, f"{speeds} tokens/s within {reach:.1%}")
        are_precise.append(reach <= 0.05 and wall_s <= 60)
    return int(not _nine_in_ten("each prompt's decode speed within 5% in a minute", are_precise))


@app.command
def sweep(tries: int = 10, bursts: bool = False) -> int:
    """Three formats at two lengths. Each speed-up over fp16 counts, at the confidence of the overview."""
    for weights in ("fp16", "int8", "int4"):
        exported(SMOL, weights)
    words = ["run", SMOL, "--weights", "fp16,int8,int4", "--input-tokens", "32,256"]
    reaches: dict[str, list[float]] = {key: [] for key in METRICS}
    times_s = []
    for printed, wall_s in _tries(words, tries, bursts):
        rows = [row for row in analysis_of(read_results(printed["results"])).rows if row["mode"] == "fixed"]
        pairs = [(base, row) for base, *others in group_rows(rows, "workload") for row in others]
        figures = []
        for key in METRICS:
            gains = [compare_rows([pair], key, widened_confidence(2)) for pair in pairs]
            widths = [math.expm1(gain.half_width or math.inf) for gain in gains]
            reaches[key].append(max(widths))
            speed_ups = (
                f"{gain.speed_up:.3f} ± {width:.1%}" for gain, width in zip(gains, widths, strict=True)
            )
            figures.append(f"{key} {', '.join(speed_ups)}")
        _say(printed, wall_s, f"{rows[0]['processes']} rounds", *figures)
        times_s.append(wall_s)
    met = [
        _nine_in_ten("decode speed-ups within 5%", [reach <= 0.05 for reach in reaches["decode_tok_s"]]),
        _nine_in_ten("TTFT speed-ups within 8%", [reach <= 0.08 for reach in reaches["ttft_ms"]]),
        _nine_in_ten("in 3 minutes", [wall_s <= 180 for wall_s in times_s]),
    ]
    return int(not all(met))


@app.command
def bare(tries: int = 5) -> int:
    """A default run against the plain mean of a bare loop, in turns. This needs a quiet machine."""
    path = str(exported(SMOL).path)
    loop = [sys.executable, str(Path(__file__).with_name("bare_loop.py")), path, PROMPT, "128", "4"]
    ours: list[dict[str, float]] = []
    theirs: list[dict[str, float]] = []
    for printed, _ in _tries(["run", path, "-p", PROMPT, "--mode", "fixed"], tries, bursts=False):
        ours.append(printed["rows"][0])
        lines = subprocess.run(loop, check=True, capture_output=True, env=os.environ | NO_TELEMETRY).stdout
        _, *warm = map(json.loads, lines.splitlines())
        theirs.append({key: statistics.fmean(figures[key] for figures in warm) for key in warm[0]})
    met = []
    for key in ("ttft_ms", "tpot_ms"):
        ratio = paired_ratio([figures[key] for figures in theirs], [row[key] for row in ours])
        met.append(judged(f"{key} within 2% of the bare loop", shown(ratio), abs(ratio.ratio - 1) <= 0.02))
    return int(not all(met))


def _comparisons(words: Sequence[str], tries: int, bursts: bool) -> list[dict[str, Any]]:
    results = []
    for printed, wall_s in _tries(["compare", *words], tries, bursts):
        pooled = {one["metric"]: one for one in printed["comparisons"] if one["prompt_id"] is None}
        figures = [
            f"{key} {one['ratio']:.3f} ({one['low'] or 0:.3f} to {one['high'] or 0:.3f}) {one['verdict']}"
            for key, one in pooled.items()
        ]
        _say(printed, wall_s, f"{pooled[METRICS[0]]['a_rounds']} rounds", *figures)
        results.append(pooled | {"gate": printed["gate"], "wall_s": wall_s})
    return results


@app.command
def identical(tries: int = 20, bursts: bool = False) -> int:
    """A model against itself, with a gate of 5%."""
    path = exported(SMOL).path
    results = _comparisons([f"a={path}", f"b={path}", "--fail-slower", "5%"], tries, bursts)
    verdicts = [{result[key]["verdict"] for key in METRICS} for result in results]
    median_s = statistics.median(result["wall_s"] for result in results)
    different = sum(bool(both & {"faster", "slower"}) for both in verdicts)
    failed = sum(not result["gate"]["passed"] for result in results)
    met = [
        _nine_in_ten("called the same", [both == {"same"} for both in verdicts]),
        judged("in 60 s at the median", f"{median_s:.0f} s", median_s <= 60),
        judged("called different under 1 time in 20", f"{different} of {tries}", different < tries / 20),
        judged("fail the gate under 1 time in 20", f"{failed} of {tries}", failed < tries / 20),
    ]
    return int(not all(met))


@app.command
def slower(tries: int = 10, bursts: bool = False, extra_layers: int = 2) -> int:
    """SmolLM2 against itself with idle layers added: the same text for about a twentieth more work."""
    a, b = exported(SMOL).path, exported(str(with_idle_layers(extra_layers))).path
    results = _comparisons([f"a={a}", f"b={b}"], tries, bursts)
    truth = 1 / statistics.geometric_mean(result["decode_tok_s"]["ratio"] for result in results) - 1
    found = [result["decode_tok_s"]["verdict"] == "slower" and result["wall_s"] <= 120 for result in results]
    return int(not _nine_in_ten(f"{truth:.1%} more time a token is found in 2 minutes", found))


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
