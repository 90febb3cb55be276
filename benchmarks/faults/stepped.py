"""The ovbench command, one step at a time: `python -m benchmarks.faults.stepped WORD...`.

A step is the start of a process, or a change to a file under the working directory. Before each, a line goes
to stdout and the answer is awaited on stdin. So a fault can be put at the same place on any machine.
"""

import errno
import os
import re
import sys
import threading
from pathlib import Path
from typing import Any

from ovbench.host.children import take_stdout

DISK_IS_FULL = b"full\n"
"""The answer after which no file or folder can be made, or opened for writing."""
_CHILDREN = {"worker": r"worker\.child", "exporter": r"exporter\.child|scripted_exporter"}
_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.symlink", "shutil.rmtree"}


def kind_of(command_line: list[str]) -> str:
    modules = " ".join(map(str, command_line[:4]))
    return next((kind for kind, mark in _CHILDREN.items() if re.search(mark, modules)), "program")


class _Stepper:
    def __init__(self) -> None:
        self._steps = take_stdout()
        self._here = str(Path.cwd())
        self._one_at_a_time = threading.Lock()
        self._full = False

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event == "subprocess.Popen":
            self._wait(f"start the {kind_of(arguments[1])}")
        elif (writes or event in _CHANGES) and str(arguments[0]).startswith(self._here):
            path = Path(arguments[0])
            self._wait(f"{'write' if writes else event.partition('.')[2]} {path.relative_to(self._here)}")
            takes_room = (writes and not path.is_dir()) or (event == "os.mkdir" and not path.exists())
            if self._full and takes_room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    def _wait(self, step: str) -> None:
        with self._one_at_a_time:
            self._steps.write(step.encode() + b"\n")
            self._steps.flush()
            self._full |= os.read(sys.stdin.fileno(), len(DISK_IS_FULL)) == DISK_IS_FULL


def _stand_ins() -> None:
    from unittest import mock

    if "SCRIPTED_IR" in os.environ:
        # First, since the runner takes it as a default when it is imported.
        mock.patch("ovbench.registry.GENAI_RUNTIME", "tests.scripted").start()
        mock.patch("ovbench.models.export.CHILD_MODULE", "tests.models.scripted_exporter").start()
    if "SKIP_REPORT" in os.environ:
        mock.patch("ovbench.cli.execute.report_and_show").start()


if __name__ == "__main__":
    _stand_ins()
    from ovbench.cli.main import main

    sys.addaudithook(_Stepper())
    sys.exit(main())
