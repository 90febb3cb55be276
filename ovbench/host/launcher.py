"""Run a module of ovbench in any interpreter: `python launcher.py MODULE ARGUMENT...`.

This makes this very copy of ovbench importable, and nothing else from where it is installed. So a worker in
another Python environment brings its own OpenVINO, but always speaks our version of the messages.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    package_file = Path(__file__).parents[1] / "__init__.py"
    spec = importlib.util.spec_from_file_location("ovbench", package_file)
    assert spec
    assert spec.loader
    package = importlib.util.module_from_spec(spec)
    sys.modules["ovbench"] = package
    spec.loader.exec_module(package)

    # The module sees its arguments as if it had been run with `python -m`.
    del sys.argv[0]
    module_name = sys.argv[0]
    runpy.run_module(module_name, run_name="__main__", alter_sys=True)
