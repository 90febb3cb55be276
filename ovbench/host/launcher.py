"""Run by path, in any interpreter: `python launcher.py MODULE ARGUMENT...`.

It makes this very copy of ovbench importable, and nothing else from where it is installed. So a worker in
another Python environment brings its own OpenVINO, but always speaks our version of the messages.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("ovbench", Path(__file__).parents[1] / "__init__.py")
    assert spec
    assert spec.loader
    sys.modules["ovbench"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["ovbench"])
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
