"""Does `profile` name a planted fault first, also beside other work? And how long does it take?

Each fault is a model with random weights that differs from a small base in one part, or a longer context.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cyclopts

from benchmarks.common import OVBENCH, SMOL, exported, judged
from ovbench.host.children import NO_TELEMETRY
from ovbench.models.disk import cache_root

DENSE = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 49152,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
EXPERTS = DENSE | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
}
CONFIGS = {
    "dense": DENSE,
    "wider-mlp": DENSE | {"intermediate_size": 2048},
    "larger-vocabulary": DENSE | {"vocab_size": 65536},
    "more-kv-heads": DENSE | {"num_key_value_heads": 8},
    "experts": EXPERTS,
    "more-experts-a-token": EXPERTS | {"num_experts_per_tok": 3},
}


class Fault(NamedTuple):
    models: tuple[str, ...]
    group: str
    phase: str
    input_tokens: str = "128"


FAULTS = {
    "an MLP a third wider": Fault(("dense", "wider-mlp"), "mlp", "decode"),
    "a vocabulary a third larger": Fault(("dense", "larger-vocabulary"), "output head", "decode"),
    # In decode, these also make attention itself slower.
    "8 KV heads for 2": Fault(("dense", "more-kv-heads"), "projections", "prefill"),
    "3 experts a token for 2": Fault(("experts", "more-experts-a-token"), "experts", "decode"),
    "1,024 tokens for 128": Fault(("dense",), "attention", "decode", "128,1024"),
}


def made(name: str) -> str:
    """Export a config with SmolLM2's tokenizer, and return the IR folder."""
    from transformers import AutoTokenizer

    folder = cache_root() / "benchmarks" / f"profile-{name}"
    if not (folder / "config.json").exists():
        AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(CONFIGS[name]), encoding="utf-8")
    command = [*OVBENCH, "export", str(folder), "--random-weights"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def profiled(*words: str) -> tuple[dict[str, Any], float]:
    """Return what the command prints, and its seconds."""
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        command = [*OVBENCH, "profile", *words, "--json", "--out", str(Path(scratch, "out"))]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return json.loads(done.stdout), time.perf_counter() - started


@contextlib.contextmanager
def other_work(seed: int) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-m", "benchmarks.other_work", str(seed)]) as process:
        try:
            yield
        finally:
            process.kill()


def is_found(name: str, folders: dict[str, str]) -> bool:
    fault = FAULTS[name]
    models = [f"{model}={folders[model]}" for model in fault.models]
    printed, seconds = profiled(*models, "--input-tokens", fault.input_tokens)
    changes = [change for change in printed["changes"] if change["phase"] == fault.phase]
    first, second, *_ = sorted(changes, key=lambda change: -abs(change["change_ms"]))
    warnings = [finding["code"] for finding in printed["findings"] if finding["severity"] != "info"]
    print(
        f"        {name}: {first['group']} {first['change_ms']:+.2f} ms, "
        f"{'clear' if first['clear'] else 'not clear'}; then {second['group']} {second['change_ms']:+.2f}; "
        f"{seconds:.0f} s {' '.join(warnings)}",
        flush=True,
    )
    return bool(first["group"] == fault.group and first["change_ms"] > 0)


def planted(times: int = 2, *, only_export: bool = False) -> int:
    """Profile each fault so many times on a quiet machine, and as often beside other work."""
    folders = {name: made(name) for name in CONFIGS}
    if only_export:
        return 0
    all_met = True
    for where in ("on a quiet machine", "beside other work"):
        found = []
        for seed, name in enumerate([*FAULTS] * times):
            with other_work(seed) if where == "beside other work" else contextlib.nullcontext():
                found.append(is_found(name, folders))
        figure = f"{sum(found)} of {len(found)}"
        all_met &= judged(f"the planted group is first, {where}", figure, sum(found) >= 0.9 * len(found))
    return int(not all_met)


def smollm2() -> int:
    """Time the command, and hold its steps against the real pipeline's."""
    all_met = True
    for weights in ("int8", "int4"):
        exported(SMOL, weights)
    for weights_list in ("int8", "int8,int4"):
        printed, seconds = profiled(SMOL, "--weights", weights_list)
        all_met &= judged(f"SmolLM2 in {weights_list} takes under 30 s", f"{seconds:.1f} s", seconds < 30)
        for row in printed["rows"]:
            for phase, key in (("prefill", "ttft_ms"), ("decode", "tpot_ms")):
                groups = [
                    one for one in printed["operators"] if (one["row"], one["phase"]) == (row["id"], phase)
                ]
                ratio = sum(group["ms"] for group in groups) / row[key]
                print(f"        {row['weights']} {phase} step over the pipeline's: {ratio:.3f}")
    return int(not all_met)


if __name__ == "__main__":
    os.environ.update(NO_TELEMETRY)
    app = cyclopts.App()
    app.command(planted)
    app.command(smollm2)
    sys.exit(app())
