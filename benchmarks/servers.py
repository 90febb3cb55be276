"""Is the client's clock true? `python -m benchmarks.servers [TRIALS]`, against a scripted server.

The server is never early, and its own timer is up to 1 ms late. That counts against us.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.common import judged
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.plan import parse_plan

TTFT_MS, GAP_MS = 50.0, 10.0
DIALECTS = ("llama-server", "vllm", "model-server", "plain")


def pinned(command: Sequence[object], core: int | None) -> list[str]:
    return [*([] if core is None else ["taskset", "-c", str(core)]), *map(str, command)]


@contextlib.contextmanager
def scripted_server(dialect: str, gap_ms: float, core: int | None = None) -> Iterator[str]:
    """Yields its address. In a process of its own, so that it shares no interpreter lock with us."""
    options = ["--dialect", dialect, "--ttft-ms", TTFT_MS, "--gap-ms", gap_ms, "--answer", " word" * 32]
    command = pinned([sys.executable, "-m", "tests.features.servers.scripted", *options], core)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def measured(dialect: str, trials: int) -> dict[str, float]:
    with scripted_server(dialect, GAP_MS) as url, tempfile.TemporaryDirectory() as folder:
        values = {"models": url, "prompt": "Go on.", "input_tokens": 512, "mode": "eos", "repeats": trials}
        rows = execute(RunRequest(parse_plan(values), out=Path(folder))).rows
    return {key: statistics.mean(row[key] for row in rows) for key in ("ttft_ms", "tpot_ms")}


def main(trials: int) -> int:
    met = []
    for dialect in DIALECTS:
        figures = measured(dialect, trials)
        late_ms, ratio = figures["ttft_ms"] - TTFT_MS, figures["tpot_ms"] / GAP_MS
        met.append(judged(f"{dialect}: TTFT within 2 ms", f"{late_ms:+.2f} ms", 0 <= late_ms <= 2))
        met.append(judged(f"{dialect}: TPOT within 1%", f"{ratio:.4f}", abs(ratio - 1) <= 0.01))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 15))
