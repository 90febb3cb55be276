"""How often `history` places a step rightly or raises a false alarm, and what 1,000 results cost."""

import os
import random
import shutil
import subprocess
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import cyclopts

from benchmarks.common import OVBENCH, judged
from ovbench.store.reader import RUN_FILE, read_record
from tests.features.nights import FIRST_NIGHT, noisy_history

app = cyclopts.App()
EXAMPLE = Path(__file__).parents[1] / "results" / "example"


@app.command
def steps(histories: int = 300) -> None:
    for workloads, shared in ((1, False), (6, False), (6, True)):
        placed = alarms = 0
        for seed in range(histories):
            night = random.Random(seed).randrange(5, 16)
            changes = noisy_history(seed, workloads, 20, night, shared).trends.changes  # type: ignore[no-untyped-call]
            for change in changes:
                is_first = (change.series.workload, change.series.metric.key) == ("p0", "decode_tok_s")
                placed += is_first and change.index == night
            alarms += noisy_history(seed, workloads, 20, None, shared).raises_an_alarm  # type: ignore[no-untyped-call]
        what = f"{2 * workloads} series with {'the same' if shared else 'their own'} noise"
        judged(f"{what}, placed rightly", f"{placed / histories:.1%}", placed >= 0.9 * histories)
        judged(f"{what}, false alarms", f"{alarms / histories:.1%}", alarms < 0.05 * histories)


@app.command
def cost(results: int = 1000) -> None:
    """With copies of results/example, each on a night of its own."""
    record = read_record(EXAMPLE / RUN_FILE)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(results):
            night = Path(folder, str(number))
            night.mkdir()
            shutil.copy(EXAMPLE / "trials.jsonl", night)
            dated = record.model_copy(update={"started_at": (FIRST_NIGHT + timedelta(number)).isoformat()})
            (night / RUN_FILE).write_text(dated.model_dump_json(), encoding="utf-8")
        began = time.perf_counter()
        command = subprocess.Popen([*OVBENCH, "history", folder], stderr=subprocess.DEVNULL)
        peak_mb = getattr(os, "wait4")(command.pid, 0)[2].ru_maxrss / 1024  # noqa: B009
        took_s = time.perf_counter() - began
    judged(
        f"{results:,} results",
        f"{took_s:.1f} s, {peak_mb:.0f} MiB",
        took_s < 0.03 * results and peak_mb < 500,
    )


if __name__ == "__main__":
    app()
