"""Benchmark LLMs on OpenVINO GenAI. The names in `__all__` are the API; all else is private."""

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

# Imported on first use, so that `--help` and the worker pay for none of it.
_HOMES = {
    "InputError": "schema.errors:InputError",
    "OvbenchError": "schema.errors:OvbenchError",
    "Plan": "schema.plan:Plan",
    "Results": "report.results:Results",
    "read_results": "report.results:read_results",
    "run": "runner.run:run",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'ovbench' has no attribute {name!r}")
    registry = import_module("ovbench.registry")
    return registry.load(_HOMES[name]) if name in _HOMES else registry.offered(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
