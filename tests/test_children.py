"""Nothing that a child has started outlives us."""

import subprocess
import sys

import psutil

CHILD = """
import subprocess, sys
from ovbench.host.children import exit_with_parent

exit_with_parent()
installer = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(installer.pid, flush=True)
installer.wait()
"""


def test_a_child_whose_parent_has_died_ends_what_it_started():
    with subprocess.Popen(
        [sys.executable, "-c", CHILD], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        installer = psutil.Process(int(child.stdout.readline()))
        try:
            # This is all that a child sees of its parent's death.
            child.stdin.close()
            # The installer holds the pipe too, so it closes only when both have ended.
            child.stdin = None
            assert child.communicate(timeout=60)[0] == b""
        except subprocess.TimeoutExpired:
            installer.kill()
            raise
