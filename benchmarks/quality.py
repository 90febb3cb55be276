"""Are quality figures true, and how quickly do they come? Each command is one question."""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cyclopts

from benchmarks.common import OVBENCH, SMOL, exported, judged, paired_ratio, peak_mb, shown
from ovbench.features.quality.inputs import built_in_text
from ovbench.schema.quality import Score
from ovbench.store.reader import read_store

GPT2 = "openai-community/gpt2"
PUBLISHED = {"acc": 0.6289, "acc_norm": 0.6251}
EXACT = ["--weights", "fp32", "--kv-precision", "f32"]
TASK = "piqa_local"

app = cyclopts.App(help=__doc__)


@app.command
def likelihood(gguf: Path) -> int:
    """SmolLM2 as fp16 IR, and as the F16 file GGUF, against transformers."""
    with tempfile.TemporaryDirectory() as folder:
        rows = _quality(Path(folder), SMOL, gguf, "--weights", "fp16", "--reference", SMOL)
    met = []
    for row in rows:
        apart = abs(math.log1p(row["perplexity_change"]))
        met.append(judged(f"{row['case']}: mean log-likelihood within 0.002", f"{apart:.5f}", apart <= 0.002))
    return 0 if all(met) else 1


@app.command
def published(piqa: Path) -> int:
    """gpt2 on all of PIQA's validation split. PIQA is the folder of valid.jsonl and valid-labels.lst."""
    with tempfile.TemporaryDirectory() as folder:
        items = _write_task(piqa, Path(folder))
        data = ["--choices", items, "--tasks", TASK, "--include-path", folder]
        (row,) = _quality(Path(folder, "out"), GPT2, *EXACT, *data)
    met = [
        judged(f"{key} by {option}", f"{found:.4f}, published {value}", abs(found - value) <= 0.002)
        for option, name in (("--choices", items.name), ("--tasks", TASK))
        for key, value in PUBLISHED.items()
        for found in [row["tasks"][name][key]]
    ]
    return 0 if all(met) else 1


@app.command
def speed(piqa: Path, items: int = 200, rounds: int = 3, batch_sizes: tuple[int, ...] = (1, 8)) -> int:
    """Beside lm-eval's hf and openvino backends, which need `accelerate`."""
    places = {"hf": GPT2, "openvino": str(exported(GPT2, "fp32").path)}
    peers = [(backend, size) for backend in places for size in batch_sizes]
    times: dict[object, list[tuple[float, float]]] = {side: [] for side in ("ours", *peers)}
    with tempfile.TemporaryDirectory() as folder:
        _write_task(piqa, Path(folder))
        for number in range(rounds):
            for side in list(times)[:: -1 if number % 2 else 1]:
                started = time.perf_counter()
                if isinstance(side, tuple):
                    words = ["peer", side[0], places[side[0]], folder, items, side[1]]
                    scoring_s = float(_output(sys.executable, "-m", __spec__.name, *words).split()[-1])
                else:
                    out, data = Path(folder, f"out{number}"), ["--tasks", TASK, "--include-path", folder]
                    _quality(out, GPT2, *EXACT, *data, "--limit", items)
                    payloads = [trial.payload for trial in read_store(out).trials]
                    scoring_s = sum(each.elapsed_s for each in payloads if isinstance(each, Score))
                times[side].append((scoring_s, time.perf_counter() - started))
    met = []
    for backend, size in peers:
        for index, what in enumerate(("loading and scoring", "the whole command")):
            ratio = paired_ratio(
                *([each[index] for each in times[side]] for side in ("ours", (backend, size)))
            )
            name = f"{backend} at batch {size} over ours, {what}, 1.5 or more"
            met.append(judged(name, shown(ratio), ratio.ratio >= 1.5))
    return 0 if all(met) else 1


@app.command(show=False)
def peer(backend: str, model: str, folder: Path, items: int, batch_size: int) -> None:
    """Prints the seconds from loading the model to the figures. As on our side, the task is loaded first."""
    import optimum.intel.openvino  # noqa: F401 - importing it is no part of loading a model
    from lm_eval import evaluator
    from lm_eval.api.registry import get_model
    from lm_eval.tasks import TaskManager

    task = TaskManager(include_path=folder, include_defaults=False).load(TASK)
    task["tasks"][TASK].set_config(key="num_fewshot", value=0)
    kind, started = get_model(backend), time.perf_counter()
    loaded = kind(pretrained=model, device="cpu", dtype="float32", batch_size=batch_size)
    evaluator.evaluate(loaded, task, limit=items, bootstrap_iters=1000, log_samples=False)
    print(time.perf_counter() - started)


@app.command
def memory(model: str = SMOL, characters: int = 3000, window: int = 256) -> int:
    """The peak of all our processes against a reference, with a text and with ten times as much."""
    text = built_in_text()[:characters]
    path, peaks = exported(model).path, []
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "text.txt").write_text(text * times, encoding="utf-8")
            words = [path, "--reference", path, "--text", Path(folder, "text.txt"), "--window", window]
            peaks.append(peak_mb([*OVBENCH, "quality", *map(str, words), "--out", str(Path(folder, "out"))]))
    figure = f"{peaks[1]:,.0f} / {peaks[0]:,.0f} MiB = {peaks[1] / peaks[0]:.3f}"
    return (
        0 if judged("memory with ten times the text, at most 1.1", figure, peaks[1] <= 1.1 * peaks[0]) else 1
    )


def _write_task(piqa: Path, folder: Path) -> Path:
    """One file serves as --choices and as the data of an lm-eval task."""
    questions = map(json.loads, (piqa / "valid.jsonl").read_text(encoding="utf-8").splitlines())
    labels = map(int, (piqa / "valid-labels.lst").read_text(encoding="utf-8").split())
    lines = [
        {
            "context": f"Question: {each['goal']}\nAnswer:",
            "choices": [each["sol1"], each["sol2"]],
            "answer": label,
        }
        for each, label in zip(questions, labels, strict=True)
    ]
    items = folder / "piqa.jsonl"
    items.write_text("\n".join(map(json.dumps, lines)), encoding="utf-8")
    task = {
        "task": TASK,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(items)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{context}}",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    (folder / "piqa.yaml").write_text(json.dumps(task), encoding="utf-8")
    return items


def _output(*words: object) -> str:
    done = subprocess.run(list(map(str, words)), capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def _quality(out: Path, *words: object) -> Any:
    return json.loads(_output(*OVBENCH, "quality", *words, "--out", out, "--json"))["rows"]


if __name__ == "__main__":
    app()
