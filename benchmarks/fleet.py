"""Does a fleet change timings, and does its coordinator keep up? All hosts are processes on loopback.

Fifty hosts take about 10 GB of memory, and disk for as many copies of the model.
"""

import contextlib
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from unittest import mock

import cyclopts
import psutil

from benchmarks.common import OVBENCH, PROMPT, SMOL, exported, holds_one, judged, paired_ratio, shown
from ovbench.features.fleet.endpoint import Endpoint, parse_endpoint
from ovbench.features.fleet.recorder import FleetRecorder
from ovbench.features.fleet.run import FleetPlan, execute_on_fleet
from ovbench.report.results import Results
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.plan import parse_plan
from ovbench.schema.trial import Trial

FLEET = [*OVBENCH, "fleet"]
# A scripted trial of 128 tokens takes this long, as on a host that decodes 256 tokens a second.
TRIAL_S = 0.5
PATIENCE_S = 600


@dataclass(frozen=True)
class Cluster:
    endpoint: Endpoint
    scheduler: psutil.Process
    hosts: list[psutil.Process]


@contextlib.contextmanager
def cluster(folder: Path, hosts: int) -> Iterator[Cluster]:
    with contextlib.ExitStack() as stack:

        def start(*words: str, cache: str) -> subprocess.Popen[str]:
            own = {"OVBENCH_CACHE": str(folder / cache), "PYTHONPATH": str(Path(__file__).parents[1])}
            command = [*FLEET, *words]
            process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | own)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def first_line(process: subprocess.Popen[str]) -> str:
            assert process.stderr
            return str(process.stderr.readline())

        scheduler = start("scheduler", "127.0.0.1:0", cache="scheduler")
        address, joined = first_line(scheduler).split()[-1], []
        for first in range(0, hosts, 4):
            names = [f"host{number:02}" for number in range(first, min(first + 4, hosts))]
            for process in [start("join", address, "--name", name, cache=name) for name in names]:
                assert "has joined" in (line := first_line(process)), line
                joined.append(psutil.Process(process.pid))
        yield Cluster(parse_endpoint(address), psutil.Process(scheduler.pid), joined)


@dataclass(frozen=True)
class Arrival:
    trial: Trial
    stored_at: float
    cpu_s: list[float]
    """Of each watched process so far."""

    @property
    def lag_s(self) -> float:
        assert self.trial.contention
        return (
            self.stored_at
            - datetime.fromisoformat(self.trial.started_at).timestamp()
            - self.trial.contention.wall_s
        )


@contextlib.contextmanager
def arrivals(*watched: psutil.Process) -> Iterator[list[Arrival]]:
    seen, take_trial = list[Arrival](), FleetRecorder.take_trial

    def noting(ledger: FleetRecorder, trial: Trial) -> None:
        take_trial(ledger, trial)
        seen.append(Arrival(trial, time.time(), [sum(each.cpu_times()[:2]) for each in watched]))

    with mock.patch.object(FleetRecorder, "take_trial", noting):
        yield seen


def cores_used(seen: list[Arrival], process: int) -> float:
    return (seen[-1].cpu_s[process] - seen[0].cpu_s[process]) / (seen[-1].stored_at - seen[0].stored_at)


def fidelity(model: Path, folder: Path, pairs: int, trials: int) -> bool:
    values = {"models": [model], "prompt": PROMPT, "mode": "fixed", "max_new_tokens": 32}
    plan, rng = parse_plan({**values, "rounds": 1, "repeats": trials}), random.Random(0)
    results: dict[str, list[Results]] = {"local": [], "fleet": []}
    dask_cores = []
    with cluster(folder, 1) as lab:
        for pair in range(pairs):
            for side in rng.sample(list(results), 2):
                out = folder / f"{side}{pair}"
                if side == "fleet":
                    with arrivals(*lab.hosts) as seen:
                        results[side].append(
                            execute_on_fleet(RunRequest(plan, out=out), lab.endpoint, FleetPlan())
                        )
                    dask_cores.append(cores_used(seen, 0))
                    continue
                # Or the idle cluster would weigh on both sides alike.
                with contextlib.ExitStack() as stack:
                    for process in (lab.scheduler, *lab.hosts):
                        process.suspend()
                        stack.callback(process.resume)
                    results[side].append(execute(RunRequest(plan, out=out)))
    met = []
    for key in ("ttft_ms", "tpot_ms"):
        ratio = paired_ratio(*([each.rows[0][key] for each in own] for own in results.values()))
        met.append(judged(f"{key}, fleet over local", shown(ratio), holds_one(ratio)))
    used = statistics.fmean(dask_cores)
    return judged("Dask on a measuring host", f"{used:.1%} of one core", used < 0.02) and all(met)


def keeping_up(model: Path, folder: Path, hosts: int, repeats: int) -> bool:
    values = {"models": [model], "prompt": PROMPT, "mode": "fixed", "set": {"PAUSE_S": TRIAL_S}}
    plan, spread = (
        parse_plan({**values, "rounds": 1, "repeats": repeats}),
        FleetPlan(hosts=hosts, wait=PATIENCE_S),
    )
    with cluster(folder, hosts) as lab, arrivals(psutil.Process(), lab.scheduler) as seen:
        rows = execute_on_fleet(
            RunRequest(plan, out=folder / "many", runtime="tests.scripted"), lab.endpoint, spread
        ).rows
    counts = [row["trials"] for row in rows]
    whole = judged("trials stored", f"{sum(counts):,} from {len(rows)} hosts", counts == [repeats] * hosts)
    # From when the last host began to when the first one ended.
    by_host = [
        [each for each in seen if each.trial.host_id == key] for key in {one.trial.host_id for one in seen}
    ]
    began, ended = max(own[0].stored_at for own in by_host), min(own[-1].stored_at for own in by_host)
    together = [each for each in seen if began <= each.stored_at <= ended]
    if len(together) < 2 * hosts:
        return judged("all hosts at once", "they hardly overlapped; raise --repeats", False)
    lags = sorted(each.lag_s for each in together)
    print(
        f"        all at once for {ended - began:.0f} s: {len(together) / (ended - began):.0f} trials/s; "
        f"of a core, coordinator {cores_used(together, 0):.0%} and scheduler {cores_used(together, 1):.0%}"
    )
    figure = f"median {1000 * statistics.median(lags):.0f} ms, longest {1000 * lags[-1]:.0f} ms"
    return judged("from a trial's end to the disk", figure, lags[-1] < 1) and whole


def main(
    model: str = SMOL,
    small_model: str | None = None,
    pairs: int = 8,
    trials: int = 8,
    hosts: int = 50,
    repeats: int = 120,
) -> int:
    """With 0 pairs or 0 hosts, that part is left out. Each of the many hosts is sent `small_model`."""
    with tempfile.TemporaryDirectory() as temporary:
        met = not pairs or fidelity(exported(model).path, Path(temporary), pairs, trials)
        met &= not hosts or keeping_up(exported(small_model or model).path, Path(temporary), hosts, repeats)
    return 0 if met else 1


if __name__ == "__main__":
    cyclopts.run(main)
