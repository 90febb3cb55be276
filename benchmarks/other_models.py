"""Other kinds of model: their latency over a bare GenAI loop's, and a command's time over llm_bench's."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import cyclopts

from benchmarks.beside_llm_bench import REPEATS, TOKENS, Bench
from benchmarks.common import OVBENCH, judged, paired_ratio, shown
from ovbench.host.children import NO_TELEMETRY
from ovbench.inputs.pictures import made_up_picture
from ovbench.models.disk import cache_root
from ovbench.models.resolve import locate, materialize
from ovbench.schema.progress import Progress

app = cyclopts.App()
MODELS = {
    "embedding": "sentence-transformers/all-MiniLM-L6-v2",
    "reranking": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "speech": "openai/whisper-tiny",
}
QUERY = "Why does bread dough rise?"
DOCUMENTS = [f"Yeast turns sugar into gas, and the dough rises in {hours} hours." for hours in range(8)]


@app.command
def bare(kind: str, folder: str) -> None:
    """Prints the median latency in ms."""
    import openvino_genai as genai
    import soundfile

    calls: dict[str, Callable[[], object]] = {
        "embedding": lambda: pipeline.embed_documents([QUERY]),
        "reranking": lambda: pipeline.rerank(QUERY, DOCUMENTS),
        "speech": lambda: pipeline.generate(samples),
    }
    samples = soundfile.read(str(files("ovbench.pipelines.speech") / "built_in.ogg"))[0].tolist()
    classes = (genai.TextEmbeddingPipeline, genai.TextRerankPipeline, genai.WhisperPipeline)
    pipeline, took_ms = dict(zip(MODELS, classes, strict=True))[kind](folder, "CPU"), list[float]()
    calls[kind]()
    while sum(took_ms) < 1000:
        started = time.perf_counter()
        calls[kind]()
        took_ms.append(1000 * (time.perf_counter() - started))
    print(statistics.median(took_ms))


@app.command
def beside(script: Path, *, python: str = sys.executable, rounds: int = 6, vision: str | None = None) -> int:
    """SCRIPT is llm_bench's benchmark.py, and --python has its requirements.

    Without --vision MODEL, a tiny one with random weights runs, whose time is nearly all start-up.
    """
    from tests.families import tiny_family

    os.environ.update(NO_TELEMETRY)
    met = []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench([python, str(script.resolve())], "", Path(scratch))
        models = MODELS | {"vision": vision or str(tiny_family(cache_root(), "llava"))}
        for kind, (flags, options) in _same_work(Path(scratch)).items():
            path = str(materialize(locate(models[kind], any_kind=True), None, Progress()).path)
            theirs = ["-m", path, *flags, "-n", str(REPEATS), "-r", "r.csv", "-rj", "r.json"]
            commands = {
                "llm_bench": [*bench.llm_bench, *theirs],
                "run": [*OVBENCH, "run", path, *options, "--rounds", "1", "--repeats", str(REPEATS)],
                "llm-bench": [*OVBENCH, "llm-bench", *theirs],
            }
            done = bench.in_turns(commands, rounds)
            seconds = {side: [one.wall_s for one in own] for side, own in done.items()}
            for side in ("run", "llm-bench"):
                ratio = paired_ratio(seconds["llm_bench"], seconds[side])
                figure = shown(ratio) if rounds > 1 else f"{ratio.ratio:.3f}"
                met.append(
                    judged(
                        f"{kind}, seconds, {side} over llm_bench, at most 0.50", figure, ratio.ratio <= 0.5
                    )
                )
    return 0 if all(met) else 1


def _same_work(folder: Path) -> dict[str, tuple[list[str], list[str]]]:
    """For each kind: the flags of llm_bench, and the options of `ovbench run`."""
    from PIL import Image

    sound = str(files("ovbench.pipelines.speech") / "built_in.ogg")
    speech, documents, picture = (str(folder / name) for name in ("speech.jsonl", "texts.json", "house.png"))
    Path(speech).write_text(json.dumps({"media": sound, "timestamp": False}), encoding="utf-8")
    Path(documents).write_text(json.dumps(DOCUMENTS), encoding="utf-8")
    Image.fromarray(made_up_picture(448)).save(picture)
    query, fixed = ["-p", QUERY], ["--mode", "fixed", "--max-new-tokens", str(TOKENS)]
    return {
        "embedding": (["-t", "text_embed", *query, "--embedding_pooling", "mean"], query),
        "reranking": (
            ["-t", "text_rerank", *query, "--texts", *DOCUMENTS],
            [*query, "--documents", documents],
        ),
        "speech": (["-pf", speech], ["--audio", sound, "--language", "en"]),
        "vision": ([*query, "--media", picture, "-ic", str(TOKENS)], [*query, "--image", picture, *fixed]),
    }


@app.default
def main(rounds: int = 10) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "documents.json").write_text(json.dumps(DOCUMENTS), encoding="utf-8")
        inputs = {"embedding": ["-p", QUERY], "reranking": ["-p", QUERY, "--documents", "documents.json"]}

        def ovbench(*words: str) -> str:
            return subprocess.check_output(
                [*OVBENCH, *words, "--json"], cwd=scratch, stderr=subprocess.DEVNULL, text=True
            )

        for kind, model in MODELS.items():
            folder, ratios = json.loads(ovbench("export", model))["path"], []
            for _ in range(rounds):
                ours = ovbench("run", folder, *inputs.get(kind, ()), "--rounds", "1", "--repeats", "2")
                plain = subprocess.check_output([sys.executable, "-m", __spec__.name, "bare", kind, folder])
                ratios.append(json.loads(ours)["rows"][0]["latency_ms"] / float(plain))
            figure = f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
            judged(f"{kind}, over a bare loop", figure, min(ratios) <= 1 <= max(ratios))


if __name__ == "__main__":
    app()
