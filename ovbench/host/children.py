"""Child processes that never outlive us and never report home."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_PARENT = "OVBENCH_PARENT_PID"


def start_child(
    module: str,
    arguments: Sequence[str] = (),
    *,
    stdout: int | IO[bytes],
    stderr: int | IO[bytes],
    environment: Mapping[str, str] | None = None,
    python: str | None = None,
) -> subprocess.Popen[bytes]:
    """Run a module of ours in a new interpreter. Its stdin is a pipe that closes when we die.

    It gets a process group of its own, so that Ctrl-C reaches only the parent, which decides what ends.
    """
    return subprocess.Popen(
        # -P: the launcher's neighbours must not shadow a library.
        [python or sys.executable, "-P", str(Path(__file__).with_name("launcher.py")), module, *arguments],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env={
            **os.environ,
            **NO_TELEMETRY,
            "PYTHONUTF8": "1",
            _PARENT: str(os.getpid()),
            **(environment or {}),
        },
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def end_child(child: subprocess.Popen[bytes]) -> None:
    """Kill a child with all that it started, and wait until it is gone."""
    if child.poll() is None:
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(child.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
        child.kill()
    child.wait()
    if child.stdin:
        with contextlib.suppress(OSError):
            child.stdin.close()


def exit_with_parent() -> None:
    """For a child that reads nothing from stdin: end at once when the parent dies, even by kill -9."""

    def watch() -> None:
        if sys.platform == "win32":
            # There, loading a DLL can block while another thread waits on stdin.
            with contextlib.suppress(psutil.Error):
                psutil.Process(int(os.environ[_PARENT])).wait()
        else:
            while os.read(sys.stdin.fileno(), 1024):
                pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
