"""How true `ovbench load` is: against a server with known delays, and beside guidellm on a llama-server.

    python -m benchmarks.load [--guidellm PROGRAM --gguf FILE]

guidellm 0.8 goes in an environment of its own, and llama-server has to be on PATH. Linux only.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.common import OVBENCH, PROMPT, holds_one, judged, paired_ratio, shown
from benchmarks.servers import TTFT_MS, pinned, scripted_server
from ovbench.features.servers.requests import sampling_fields
from ovbench.features.servers.server import Server
from ovbench.schema.case import Sampling
from tests.features.servers.llama import llama_server

GAP_MS = 40.0
STREAMS = 256
USERS, NEW_TOKENS = 4, 32
CLOSE_ENOUGH = 0.05
_LONGEST_S = 900
Figures = dict[str, Any]


def run(command: Sequence[object], core: int | None = None, **variables: str) -> tuple[str, float]:
    """What it printed, and the CPU seconds of all its processes."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        pinned(command, core),
        capture_output=True,
        text=True,
        timeout=_LONGEST_S,
        check=False,
        env=os.environ | variables,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def ovbench_load(url: str, users: int, requests: int, new_tokens: int, core: int | None = None) -> Figures:
    with tempfile.TemporaryDirectory() as out:
        options = ["--concurrency", users, "--requests", requests, "--max-new-tokens", new_tokens]
        command = [*OVBENCH, "load", url, "-p", PROMPT, *options, "--timeout", 300]
        printed, cpu_s = run([*command, "--out", out, "--json"], core)
    return dict(json.loads(printed)["rows"][0], cpu_s=cpu_s)


def against_the_script(new_tokens: int) -> list[bool]:
    ours, *_, theirs = sorted(os.sched_getaffinity(0))
    with scripted_server("llama-server", GAP_MS, theirs) as url:
        one = ovbench_load(url, 1, 50, 2, ours)
        many = ovbench_load(url, STREAMS, 3 * STREAMS, new_tokens, ours)
    with scripted_server("llama-server", 2, ours) as url:
        starved = ovbench_load(url, STREAMS, STREAMS, new_tokens, ours)
    errors_ms = [one[key] - TTFT_MS for key in ("ttft_p50_ms", "ttft_p90_ms")]
    held = (
        many["completed"] == 3 * STREAMS
        and many["mean_in_flight"] > 0.9 * STREAMS
        and abs(many["tpot_p50_ms"] / GAP_MS - 1) < 0.01
        and "client-behind" not in many["warnings"]
    )
    return [
        judged(
            "TTFT of one stream within 2 ms",
            "{:+.2f} ms at the median, {:+.2f} at p90".format(*errors_ms),
            all(0 <= error <= 2 for error in errors_ms),
        ),
        judged(
            f"{STREAMS} streams of {1000 / GAP_MS:g} tokens/s on one core",
            f"{many['completed']} done, {many['mean_in_flight']:.0f} in flight, "
            f"{many['total_tok_s']:,.0f} tokens/s, TPOT {many['tpot_p50_ms'] - GAP_MS:+.2f} ms, "
            f"TTFT {many['ttft_p50_ms'] - TTFT_MS:+.1f} ms "
            f"(p99 {many['ttft_p99_ms'] - TTFT_MS:+.1f}), {many['client_cpu_share']:.0%} of the core, "
            f"lag p99 {many['client_lag_p99_ms']:.1f} ms, warnings {many['warnings']}",
            held,
        ),
        judged(
            "a client that is starved says so",
            f"lag p99 {starved['client_lag_p99_ms']:.0f} ms, warnings {starved['warnings']}",
            "client-behind" in starved["warnings"],
        ),
    ]


def guidellm_load(program: str, url: str, requests: int) -> Figures:
    """With the same prompt, length, sampling and cache setting as ours."""
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "prompts.jsonl"), Path(folder, "out.json")
        line = json.dumps({"prompt": PROMPT, "output_tokens_count": NEW_TOKENS})
        data.write_text(f"{line}\n" * requests, encoding="utf-8")
        body = {"cache_prompt": False, **sampling_fields(Server(url).served, Sampling())}
        options = {
            "backend": {"kind": "openai_http", "target": url, "extras": {"body": body}},
            "profile": {"kind": "concurrent", "streams": [USERS]},
            "constraint": {"kind": "max_requests", "count": requests},
            "data": {"kind": "json_file", "path": str(data)},
            "output": {"kind": "json", "path": str(out)},
        }
        words = [word for key, value in options.items() for word in (f"--{key}", json.dumps(value))]
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": folder}
        _, cpu_s = run([program, "run", *words, "--disable-console"], None, PYTHONPATH="", **offline)
        (benchmark,) = json.loads(out.read_bytes())["benchmarks"]
    metrics = {
        key: value["successful"]
        for key, value in benchmark["metrics"].items()
        if value and "successful" in value
    }
    done = benchmark["requests"]["successful"]
    return {
        "completed": len(done),
        "input_tokens": metrics["prompt_token_count"]["mean"],
        "output_tokens": metrics["output_token_count"]["mean"],
        "ttft_mean_ms": metrics["time_to_first_token_ms"]["mean"],
        "tpot_mean_ms": metrics["inter_token_latency_ms"]["mean"],
        "total_tok_s": metrics["output_tokens_per_second"]["mean"],
        "cpu_s": cpu_s,
    }


def beside_guidellm(program: str, gguf: Path, pairs: int, requests: int) -> list[bool]:
    ours: list[Figures] = []
    theirs: list[Figures] = []
    # One core is left to the clients.
    threads = max(1, len(os.sched_getaffinity(0)) - 1)
    with llama_server(gguf, "-np", USERS, "-c", 2048, "-t", threads) as url:
        for turn in range(2 * pairs):
            # ABBA, starting with ours, whose warm-up then serves both.
            if turn % 4 in (0, 3):
                ours.append(ovbench_load(url, USERS, requests, NEW_TOKENS))
            else:
                theirs.append(guidellm_load(program, url, requests))
    work = {
        tuple(round(each[key]) for key in ("completed", "input_tokens", "output_tokens"))
        for each in ours + theirs
    }
    verdicts = [
        judged("both clients did the same work", f"requests, tokens in and out: {work}", len(work) == 1)
    ]
    for key in ("ttft_mean_ms", "tpot_mean_ms", "total_tok_s"):
        ratio = paired_ratio([each[key] for each in theirs], [each[key] for each in ours])
        agree = holds_one(ratio) or abs(ratio.ratio - 1) <= CLOSE_ENOUGH
        verdicts.append(judged(f"{key}, ours over guidellm's", shown(ratio), agree))
    ratio = paired_ratio([each["cpu_s"] for each in theirs], [each["cpu_s"] for each in ours])
    during = statistics.fmean(each["client_cpu_share"] for each in ours)
    figure = f"{shown(ratio)}; while it measures, ours uses {during:.1%} of a core"
    return [
        *verdicts,
        judged("CPU seconds of the whole command, ours over guidellm's", figure, ratio.ratio < 1),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--guidellm", metavar="PROGRAM")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--requests", type=int, default=16, help="of each run beside guidellm")
    parser.add_argument(
        "--stream-tokens", type=int, default=128, help="of each of the 256 streams; 0 skips them"
    )
    given = parser.parse_args()
    if bool(given.guidellm) != bool(given.gguf) or given.pairs < 2:
        parser.error("--guidellm and --gguf go together, and an interval takes two --pairs")
    verdicts = against_the_script(given.stream_tokens) if given.stream_tokens else []
    if given.guidellm:
        verdicts += beside_guidellm(given.guidellm, given.gguf, given.pairs, given.requests)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
