"""Benchmark LLMs on OpenVINO GenAI. The names in `__all__` are the API; all else is private.

To read the code, start at `cli/main.py` for the commands, or at `runner/run.py` for how a plan is measured.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ovbench.schema.version import __version__ as __version__

if TYPE_CHECKING:
    from ovbench.features.compare.api import compare
    from ovbench.features.doctor.api import doctor
    from ovbench.features.quality.tasks import lm_eval_model
    from ovbench.report.results import Results, read_results
    from ovbench.runner.run import run
    from ovbench.schema.errors import InputError, OvbenchError
    from ovbench.schema.plan import Plan

__all__ = [
    "InputError",
    "OvbenchError",
    "Plan",
    "Results",
    "compare",
    "doctor",
    "lm_eval_model",
    "read_results",
    "run",
]

# Where the names are defined, as MODULE:NAME. Those in ovbench/features are left to registry.py.
_CORE_PLACES = {
    "InputError": "schema.errors:InputError",
    "OvbenchError": "schema.errors:OvbenchError",
    "Plan": "schema.plan:Plan",
    "Results": "report.results:Results",
    "read_results": "report.results:read_results",
    "run": "runner.run:run",
}


def __getattr__(name: str) -> object:
    """Import a name of the API on first use, so that `--help` and the worker pay for none of it."""
    if name not in __all__:
        raise AttributeError(f"module 'ovbench' has no attribute {name!r}")
    registry = import_module("ovbench.registry")
    if name in _CORE_PLACES:
        return registry.load(_CORE_PLACES[name])
    return registry.offered(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
