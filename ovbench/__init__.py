"""Benchmark LLMs on OpenVINO GenAI. The names in `__all__` are the API; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING

from ovbench.schema.version import __version__ as __version__

if TYPE_CHECKING:
    from ovbench.report.results import Results, read_results
    from ovbench.schema.errors import InputError, OvbenchError
    from ovbench.schema.plan import Plan
    from ovbench.workflows.quality.standalone import lm_eval_model
    from ovbench.workflows.run import run

__all__ = ["InputError", "OvbenchError", "Plan", "Results", "lm_eval_model", "read_results", "run"]

# Imported on first use, so that `--help` and the worker pay for none of it.
_HOMES = {
    "InputError": "schema.errors",
    "OvbenchError": "schema.errors",
    "Plan": "schema.plan",
    "Results": "report.results",
    "lm_eval_model": "workflows.quality.standalone",
    "read_results": "report.results",
    "run": "workflows.run",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ovbench' has no attribute {name!r}")
    return getattr(import_module(f"ovbench.{_HOMES[name]}"), name)
