"""Is the client's clock true? `python -m benchmarks.servers [TRIALS]`, against a scripted server."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import judged
from ovbench.schema.plan import parse_plan
from ovbench.workflows.run import execute

TTFT_MS, GAP_MS = 50.0, 10.0
DIALECTS = ("llama-server", "vllm", "model-server", "plain")


def measured(dialect: str, trials: int) -> dict[str, float]:
    command = [sys.executable, "-m", "tests.servers.scripted", "--dialect", dialect]
    command += ["--ttft-ms", str(TTFT_MS), "--gap-ms", str(GAP_MS), "--answer", " word" * 32]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            values = {"models": server.stdout.readline().strip(), "prompt": "Go on.", "input_tokens": 512}
            plan = parse_plan({**values, "mode": "eos", "repeats": trials})
            with tempfile.TemporaryDirectory() as folder:
                rows = execute(plan, out=Path(folder)).rows
        finally:
            server.kill()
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
