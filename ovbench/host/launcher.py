"""Run a module of ovbench in any interpreter: `python launcher.py MODULE ARGUMENT...`.

The launcher makes this copy of ovbench importable, but none of the packages that are installed beside it. So
a child in another Python environment uses that environment's OpenVINO, but always our version of the code.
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
