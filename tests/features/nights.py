"""Made-up nightly results, and series of them that need no files."""

import math
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.gate import Gate, OutputState
from ovbench.analysis.identity import Identity
from ovbench.features.history.analysis import Trends
from ovbench.features.history.gate import judge
from ovbench.features.history.results import Figure, History, Measurement
from ovbench.features.history.series import series_of, tracks_of
from ovbench.schema.progress import Progress
from ovbench.schema.record import Stored
from tests.builders import HOST, case, save, stored, timed, workload

FIRST_NIGHT = datetime(2026, 3, 1, tzinfo=UTC)


def save_night(folder, number, tok_s=100.0, one=None, name=None, entries=None, **more):
    result = stored(entries or timed(one or case(), workload(), tok_s, rounds=2, repeats=1, noise=0), **more)
    started_at = (FIRST_NIGHT + timedelta(number)).isoformat(timespec="milliseconds")
    record = result.record.model_copy(update={"started_at": started_at})
    trials = tuple(trial.model_copy(update={"started_at": started_at}) for trial in result.trials)
    return save(Stored(record, trials), folder / (name or f"night-{number:02}"))


def noisy_history(seed, workloads=3, nights=20, step_at=None, shared=False, runs=1):
    """3% noise between nights, which `shared` makes the same in all series. From `step_at`, 10% slower."""
    chance = random.Random(seed)
    common = [chance.gauss(0, 0.03) for _ in range(nights)]
    history = History([], FIRST_NIGHT, Progress())
    figures = [{} for _ in range(nights)]
    for prompt in range(workloads):
        history.workloads[f"p{prompt}"] = workload(f"p{prompt}")
        for key in ("decode_tok_s", "ttft_ms"):
            for number in range(nights):
                value = math.exp(common[number] if shared else chance.gauss(0, 0.03))
                is_slower = key == "decode_tok_s" and step_at is not None and number >= step_at
                figures[number][Figure(metric_of(key), f"p{prompt}")] = value * (0.9 if is_slower else 1)
    if runs > 1:
        # The runs of one night differ by only 1%.
        figures = [
            {figure: value * chance.lognormvariate(0, 0.01) for figure, value in of_night.items()}
            for of_night in figures
            for _ in range(runs)
        ]
    for number, of_night in enumerate(figures):
        night = Measurement(
            folder=Path(str(number)),
            time=FIRST_NIGHT + timedelta(number // runs, minutes=number % runs),
            command=None,
            host=HOST,
            case=case(),
            identity=Identity("m", frozenset()),
            work=frozenset(),
            figures=of_night,
            outputs=dict.fromkeys(of_night, OutputState(frozenset(), {})),
            facts={},
            noise=[],
            faults=[],
            setups={},
        )
        history.measurements.append(night)
        history.results[night.folder] = night.time
    tracks = tracks_of(history)
    trends = Trends(series_of(tracks, history.workloads))
    gate = judge(Gate(0.05, require_decided=False), history, tracks, trends, ())
    return SimpleNamespace(trends=trends, raises_an_alarm=bool(trends.changes or not gate.passed))
