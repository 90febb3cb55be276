"""The ovbench command, run as a user runs it."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]
OVBENCH = [sys.executable, "-m", "ovbench"]


def ovbench(*words, **options):
    command = [*OVBENCH, *map(str, words)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=900, check=False, **options)


def ovbench_json(*words, **options):
    done = ovbench(*words, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def on_a_terminal(*words):
    """Yields the screen and the process.

    Not pexpect.spawn: it runs Python between fork and exec, which dies once OpenVINO has run in this process.
    """
    import termios

    from pexpect.fdpexpect import fdspawn

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (40, 80))
    take_over = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", take_over, *OVBENCH, *map(str, words)]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with subprocess.Popen(command, stdin=theirs, env=environment) as process:
        os.close(theirs)
        try:
            yield fdspawn(ours, encoding="utf-8", timeout=120), process
        finally:
            process.kill()
            os.close(ours)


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


def program(name):
    """The path of a program that pip does not install. Without it a test is left out, but never in CI."""
    if path := shutil.which(name):
        return path
    assert not os.environ.get("OVBENCH_TEST_EVERYTHING"), f"{name} is not on PATH"
    return pytest.skip(f"{name} is not on PATH; .ci/run shows how to install it")


def our_children():
    """Without multiprocessing's tracker, and the desktop that Wine starts once FFmpeg is loaded."""
    children = psutil.Process().children(recursive=True)
    not_ours = re.compile(r"resource_tracker|^/desktop$")
    return [child for child in children if is_gone(child) or not not_ours.search(child.cmdline()[-1])]
