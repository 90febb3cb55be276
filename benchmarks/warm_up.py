"""Is the short warm-up enough? In fresh processes, the first measured trial against the ones after it."""

import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import cyclopts

from benchmarks.common import SMOL, holds_one, judged, paired_ratio, shown
from ovbench.report.results import analysis_of
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.plan import parse_plan


def main(model: str = SMOL, processes: int = 12) -> int:
    values = {
        "models": model,
        "attention": ["PA", "SDPA"],
        "input_tokens": 64,
        "mode": "fixed",
        "max_new_tokens": 64,
    }
    with tempfile.TemporaryDirectory() as folder:
        results = execute(
            RunRequest(parse_plan({**values, "repeats": 4, "rounds": processes}), out=Path(folder))
        )
    met = []
    for row in analysis_of(results).rows:
        for key in ("ttft_ms", "tpot_ms"):
            by_process = defaultdict(list)
            for sample in row.samples:
                by_process[sample.trial.process_id].append(sample.figures[key] or 0.0)
            later = [statistics.geometric_mean(own[1:]) for own in by_process.values()]
            ratio = paired_ratio(later, [own[0] for own in by_process.values()])
            met.append(judged(f"{row['attention']} {key}, first over later", shown(ratio), holds_one(ratio)))
        cold = row["first_request_ttft_ms"] / row["ttft_ms"]
        print(f"        with no warm-up, TTFT is {cold:.2f} times the row's")
    return 0 if all(met) else 1


if __name__ == "__main__":
    cyclopts.run(main)
