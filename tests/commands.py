"""The ovbench command, run as a user runs it."""

import json
import subprocess
import sys
import time

import psutil

OVBENCH = [sys.executable, "-m", "ovbench"]


def ovbench(*words, **options):
    command = [*OVBENCH, *map(str, words)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=900, check=False, **options)


def ovbench_json(*words, **options):
    done = ovbench(*words, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def stored_trials(folder):
    path = folder / "trials.jsonl"
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith(b"\n")]


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
