"""A real scheduler and real hosts, each a process with a cache of its own, all on loopback.

`python -m tests.features.fleet.lab ...` is the ovbench command, but for the scripted backend.
"""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
from collections import Counter

import psutil

from tests.commands import OVBENCH, ROOT, stored_trials, wait_until
from tests.scripted import RUNTIME

SCRIPTED = [sys.executable, "-m", __spec__.name]


class Started(subprocess.Popen):
    def __init__(self, command, log, variables):
        self.log = log
        environment = os.environ | {"PYTHONPATH": str(ROOT), **variables}
        with log.open("wb") as errors, log.with_suffix(".out").open("wb") as output:
            super().__init__(list(map(str, command)), stdout=output, stderr=errors, env=environment)

    @property
    def said(self):
        return self.log.read_text(encoding="utf-8")

    def until_it_says(self, pattern):
        wait_until(lambda: self.poll() is not None or re.search(pattern, self.said))
        found = re.search(pattern, self.said)
        assert found, self.said
        return found

    def result(self, exit_code=0):
        assert self.wait(600) == exit_code, self.said
        return json.loads(self.log.with_suffix(".out").read_bytes())

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)


class Lab(contextlib.AbstractContextManager):
    def __init__(self, folder, *trust, variables=None):
        self.folder, self.trust, self.variables = folder, trust, variables or {}
        self.hosts, self._started = {}, []
        self.scheduler = self.start([*OVBENCH, "fleet", "scheduler", "127.0.0.1:0", *trust])

    @functools.cached_property
    def address(self):
        return self.scheduler.until_it_says(r"listens at (\S+)\n")[1]

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()

    def start(self, command, **variables):
        log = self.folder / f"{len(self._started)}.log"
        self._started.append(Started(command, log, self.variables | variables))
        return self._started[-1]

    def start_host(self, name, home=None, **variables):
        home = self.folder / (home or name)
        home.mkdir(exist_ok=True)
        (home / "hung").touch()
        own = {"OVBENCH_CACHE": home / "cache", "HF_HUB_CACHE": home / "hub", "SCRIPTED_FOLDER": home}
        command = [*OVBENCH, "fleet", "join", self.address, "--name", name, *self.trust]
        return self.start(command, **{key: str(path) for key, path in own.items()}, **variables)

    def join(self, *names, **variables):
        for name in names:
            self.hosts[name] = self.start_host(name, **variables)
        for name in names:
            self.hosts[name].until_it_says("has joined")

    def kill(self, name):
        times = self.scheduler.said.count(f"{name} has left")
        self.hosts.pop(name).kill()
        wait_until(lambda: self.scheduler.said.count(f"{name} has left") > times)

    def keep_only(self, *names):
        for name in self.hosts.keys() - set(names):
            self.kill(name)
        self.join(*(name for name in names if name not in self.hosts))

    def will_hang(self, name):
        """At its next prompt with "hang-once". Returns whether it has come that far."""
        marker = self.folder / name / "hung"
        marker.unlink()
        return marker.exists

    def sweep(self, plan, out, *options, command=SCRIPTED, **variables):
        words = ["sweep", plan, "--scheduler", self.address, "--out", out, "--json", *self.trust, *options]
        return self.start([*command, *words], **variables)


def write_plan(folder, **values):
    path = folder / "plan.toml"
    path.write_text("\n".join(f"{key} = {json.dumps(value, default=str)}" for key, value in values.items()))
    return path


def measured_by_host(folder):
    """How many measured trials each host has, none of which may be there twice."""
    if not (folder / "run.json").exists():
        return {}
    trials = [trial for trial in stored_trials(folder) if trial["phase"] == "measured"]
    hosts = json.loads((folder / "run.json").read_bytes())["hosts"]
    keys = ("host_id", "case_id", "workload_id", "round", "repeat", "turn")
    assert len({tuple(trial[key] for key in keys) for trial in trials}) == len(trials)
    return Counter(hosts[trial["host_id"]]["name"] for trial in trials)


if __name__ == "__main__":
    from ovbench.cli import execute
    from ovbench.cli.main import main

    execute.RunRequest = functools.partial(execute.RunRequest, runtime=RUNTIME)
    sys.exit(main())
