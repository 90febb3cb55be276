"""Start and end child processes that never outlive us and send no telemetry, and talk to them in JSON lines.

The functions from `take_stdin` on are for the child's side. `send` is used by both sides.
"""

import contextlib
import json
import math
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
KILLED = -9
"""The return code after SIGKILL, which is how Linux and macOS end a process when memory runs out."""
# Windows does not deliver Ctrl-C to a thread that is waiting, so no wait is longer than this.
_WAKE_INTERVAL_S = 0.5
_LONGEST_EXIT_S = 60
_POLL_INTERVAL_S = 0.1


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

    The child gets a process group of its own, so that Ctrl-C reaches only us, and we decide what ends. It has
    to watch its stdin to end with us, as `exit_with_parent` does.
    """
    launcher = Path(__file__).with_name("launcher.py")
    # -P keeps the launcher's folder off sys.path, where our modules could shadow a library.
    command = [python or sys.executable, "-P", str(launcher), module, *arguments]
    variables = {**os.environ, **NO_TELEMETRY, "PYTHONUTF8": "1"}
    if environment:
        variables.update(environment)
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env=variables,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def run_child(module: str, arguments: Sequence[str], log: IO[bytes]) -> int:
    """Run a module of ours to its end, with all its output going to `log`. Return its exit status."""
    child = start_child(module, arguments, stdout=log, stderr=log)
    try:
        # Not `wait`, during which Windows does not deliver Ctrl-C.
        while child.poll() is None:
            time.sleep(_POLL_INTERVAL_S)
    finally:
        end_child(child)
    return child.returncode


def end_child(child: subprocess.Popen[bytes]) -> None:
    """Kill a child with all that it started, and wait until it is gone."""
    descendants = []
    if child.poll() is None:
        descendants = _kill_descendants(child.pid)
        child.kill()
    child.wait()
    if sys.platform == "win32":
        # A virtual environment's python.exe only launches the real interpreter. That descendant holds the
        # files and the memory, so wait for it too.
        psutil.wait_procs(descendants, timeout=_LONGEST_EXIT_S)
    if child.stdin:
        with contextlib.suppress(OSError):
            child.stdin.close()


def _kill_descendants(pid: int) -> list[psutil.Process]:
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(pid).children(recursive=True)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    return descendants


class Messages:
    """The JSON lines that a child writes to its stdout.

    A thread reads them, because on Windows Ctrl-C does not interrupt a read.
    """

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(child.stdout,), daemon=True).start()

    def next(self, deadline: float = math.inf) -> bytes | None:
        """Wait for the next line. Return None once the child has ended.

        Raise TimeoutError at `deadline`, which is a value of `time.monotonic`.
        """
        while True:
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                raise TimeoutError
            try:
                line = self._lines.get(timeout=min(left_s, _WAKE_INTERVAL_S))
            except queue.Empty:
                continue
            if line is None:
                # Later calls have to see the end too.
                self._lines.put(None)
            return line

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                if is_message(line):
                    self._lines.put(line)
        self._lines.put(None)


def is_message(line: bytes) -> bool:
    """Tell whether a line of a child's stdout is a whole message.

    A kill may cut a line off, and a sitecustomize module may print before the child calls `take_stdout`.
    """
    return line.startswith(b'{"') and line.endswith(b"\n")


def take_stdin() -> IO[bytes]:
    """Return a copy of stdin to read from, and point the real one at the null device.

    On Windows, a DLL can block while it loads if a thread is waiting on the real stdin.
    """
    pipe = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    return pipe


def take_stdout() -> IO[bytes]:
    """Return a copy of stdout for our messages, and send what libraries print there to stderr."""
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return pipe


def exit_with_parent() -> None:
    """Make this process, and all that it has started, end at once when its parent dies, even by kill -9.

    This takes over stdin, so it is for a child that has nothing more to read from there.
    """
    pipe = take_stdin()

    def watch() -> None:
        while os.read(pipe.fileno(), 1024):
            pass
        _kill_descendants(os.getpid())
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def send(pipe: IO[bytes], **message: Any) -> None:
    """Write the keyword arguments to the pipe as one line of JSON."""
    # Imported here, since a command starts its first workers before it imports pydantic.
    from pydantic_core import to_jsonable_python

    pipe.write(json.dumps(message, default=to_jsonable_python).encode() + b"\n")
    pipe.flush()
