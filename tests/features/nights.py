"""Made-up nightly results, and series of them that need no files."""

import math
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

from ovbench.features.history.series import Measurement, Point, Series
from ovbench.schema.record import Stored
from tests.builders import HOST, case, save, stored, timed, workload

FIRST_NIGHT = datetime(2026, 3, 1, tzinfo=UTC)


def save_night(folder, number, tok_s=100.0, one=None, name=None, entries=None, **more):
    result = stored(entries or timed(one or case(), workload(), tok_s, rounds=2, repeats=1, noise=0), **more)
    started_at = (FIRST_NIGHT + timedelta(number)).isoformat(timespec="milliseconds")
    record = result.record.model_copy(update={"started_at": started_at})
    trials = tuple(trial.model_copy(update={"started_at": started_at}) for trial in result.trials)
    return save(Stored(record, trials), folder / (name or f"night-{number:02}"))


def noisy_series(seed, workloads=3, nights=20, step_at=None, shared=False):
    """3% noise between nights, which `shared` makes the same in all series. From `step_at`, 10% slower."""
    chance = random.Random(seed)
    every = [
        Measurement(Path(str(number)), FIRST_NIGHT + timedelta(number), HOST, case(), "", {})
        for number in range(nights)
    ]
    common = [chance.gauss(0, 0.03) for _ in every]
    series = []
    for prompt in range(workloads):
        for metric in ("decode_tok_s", "ttft_ms"):
            points = []
            for number, night in enumerate(every):
                value = math.exp(common[number] if shared else chance.gauss(0, 0.03))
                is_slower = metric == "decode_tok_s" and step_at is not None and number >= step_at
                points.append(Point(night, value * (0.9 if is_slower else 1)))
            series.append(Series("h", "m", f"p{prompt}", "fixed", metric, points))
    return series
