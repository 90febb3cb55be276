"""Add to frozen/ what a release promises: python -m tests.release.freeze IR_FOLDER

Nothing that is there is changed or taken away. Any exported chat model will do, and a tiny one is quickest.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import ovbench
from ovbench.schema.record import FORMAT_VERSION
from tests.commands import ovbench as command
from tests.release.surface import FROZEN, SURFACE, declared, printed

FIGURES = (
    *("input_tokens", "output_tokens", "trials", "ttft_ms", "tpot_ms", "decode_tok_s", "total_tok_s"),
    *("repeat_4gram", "perplexity", "kl_mean", "acc", "completed", "ttft_p50_ms", "goodput_rps"),
    *("latency_ms", "items_per_s", "real_time_factor", "wer", "valid_share", "shared_input_share"),
)
_PLAN = """\
threads = [1, 2]
prompt = ["Name a river."]
mode = "fixed"
max_new_tokens = 8
repeats = 1
rounds = 2
timeout = "10m"

reference = "model"
choices = "choices.jsonl"
window = 32
limit = 1

[models]
small = "model"

[set]
DYNAMIC_QUANTIZATION_GROUP_SIZE = [0, 32]

[[exclude]]
DYNAMIC_QUANTIZATION_GROUP_SIZE = 0
threads = 1
"""
_CHOICES = '{"context": "Ice is", "choices": ["frozen water", "hot sand"], "answer": 0}\n'
_TURNS = [("user", "Name a river."), ("assistant", "The Elbe."), ("user", "And another?")]
_TALK = {"messages": [{"role": role, "content": text} for role, text in _TURNS], "replay": True}
_FILES = {
    "plan.toml": _PLAN,
    "choices.jsonl": _CHOICES,
    "schema.json": '{"enum": [1, 2]}\n',
    "talk.jsonl": json.dumps(_TALK) + "\n",
    "trace.jsonl": '{"timestamp": 0, "input_length": 24, "output_length": 3, "hash_ids": [7]}\n' * 2,
}
_ONCE = ["--rounds", "1", "--repeats", "1"]
_BRIEF = ["-p", "Name a river.", "--max-new-tokens", "4"]
COMMANDS = {
    "run": ["sweep", "plan.toml"],
    "failed": ["run", "model", *_BRIEF, "--mode", "fixed", "--repeats", "1", "--timeout", "0.0001"],
    "quality": ["quality", "model", "--window", "32", "--limit", "1"],
    "load": ["load", "model", *_BRIEF, "--concurrency", "2", "--requests", "4", "--slo", "ttft=10s"],
    "trace": ["load", "model", "--trace", "trace.jsonl"],
    "schema": ["run", "model", *_BRIEF, "--json-schema", "none,schema.json", *_ONCE],
    "replay": ["run", "model", "--prompts", "talk.jsonl", "--max-new-tokens", "4", *_ONCE],
    "profile": ["profile", "model", "--input-tokens", "16", "--threads", "1,2", "--rounds", "2"],
    "embedding": ["run", "sentence-transformers/all-MiniLM-L6-v2", "-p", "Name a river.", *_ONCE],
    "reranking": ["run", "cross-encoder/ms-marco-MiniLM-L6-v2", *_ONCE],
    "speech": ["run", "openai/whisper-tiny", *_ONCE],
    "tune": [
        *("tune", "model", *_BRIEF, "--budget", "60s", "--limit", "1", "--text", "choices.jsonl"),
        *("--threads", "1,2", "--pinning", "off", "--attention", "PA", "--kv-precision", "u8"),
        *("--set", "DYNAMIC_QUANTIZATION_GROUP_SIZE=32", "--prompt-lookup", "off"),
    ],
}


def figures(folder):
    rows = ovbench.read_results(folder).rows
    return {row["id"]: {key: row[key] for key in FIGURES if row.get(key) is not None} for row in rows}


def _freeze_results(home, target):
    target.mkdir(parents=True, exist_ok=True)
    for name, content in _FILES.items():
        if not (target / name).exists():
            (target / name).write_text(content, encoding="utf-8", newline="\n")
        shutil.copyfile(target / name, home / name)
    # Results store the home directory as ~, so no path of this machine gets into them.
    environment = os.environ | {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "OVBENCH_CACHE": str(home / "cache"),
    }
    for name, words in COMMANDS.items():
        if (target / name).exists():
            continue
        done = command(*words, "--out", name, cwd=home, env=environment)
        assert done.returncode == (name == "failed"), done.stderr
        (target / name).mkdir()
        for file in ("run.json", "trials.jsonl"):
            shutil.copyfile(home / name / file, target / name / file)
        _write(target / name / "figures.json", figures(target / name))


def _write(path, data):
    path.write_text(json.dumps(data, indent=1, sort_keys=True) + "\n", encoding="utf-8", newline="\n")


def main(model):
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        shutil.copytree(model, home / "model", ignore=shutil.ignore_patterns("ovbench_export.json"))
        _freeze_results(home, FROZEN / str(FORMAT_VERSION))
        earlier = json.loads(SURFACE.read_bytes()) if SURFACE.exists() else {}
        now = declared() | printed(model, home / "reports")
    _write(
        SURFACE, {place: sorted({*earlier.get(place, ()), *now.get(place, ())}) for place in {*earlier, *now}}
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
