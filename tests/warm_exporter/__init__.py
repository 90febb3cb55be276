"""An exporter that has its imports done already, which are most of the time that a tiny export takes.

With this folder on PYTHONPATH, sitecustomize.py makes the exporter's process hand its work to server.py.
The server forks, and the fork runs the real exporter with the pipes and the environment of that process.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
ADDRESS = "OVBENCH_TEST_EXPORTER"


@contextlib.contextmanager
def serving():
    """Within the block, this process and its children export through the server."""
    with (
        # pytest's own folders have too long a path for a socket.
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX) as listener,
        pytest.MonkeyPatch.context() as patch,
    ):
        address = str(Path(folder, "exporter"))
        listener.bind(address)
        listener.listen()
        # The server is no child of ours, since tests count those. It ends when its stdin closes.
        command = [sys.executable, "-P", FOLDER / "server.py", str(listener.fileno())]
        starter = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
        listener.close()
        starter.wait()
        patch.setenv(ADDRESS, address)
        patch.setenv("PYTHONPATH", str(FOLDER), prepend=os.pathsep)
        with starter.stdin:
            yield
