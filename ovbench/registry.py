"""All that the core knows of pipelines and features: their names. Each is imported when it is needed."""

from collections.abc import Collection, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from ovbench.schema.errors import InputError

if TYPE_CHECKING:
    from ovbench.schema.model import Kind


class Feature(NamedTuple):
    """A folder of ovbench/features. Places within it are written as MODULE or MODULE:NAME."""

    command: str | None = None
    """What is typed. Its function or App has that name, in the feature's cli.py."""
    part: str | None = None
    """The module with its PART."""
    when: str | None = None
    """The word of `Stored.contents` for which that part is needed."""
    offers: Mapping[str, str] = {}
    """What the core asks for by name."""


COMMANDS = {
    "run": "cli.run:run",
    "sweep": "cli.run:sweep",
    "report": "cli.report:report",
    "list": "cli.listing:list_results",
    "export": "cli.models:export",
    "cache": "cli.models:cache",
    "completion": "cli.main:completion",
}
HELP_GROUPS = {
    "Main commands": ("run", "compare", "doctor", "report"),
    "Further questions": ("sweep", "quality", "tune", "load", "history", "chat"),
    "Models, machines and results": ("export", "cache", "devices", "fleet", "list"),
    "Other commands": ("llm-bench", "completion"),
}
"""The order of --help."""
PIPELINES: dict["Kind", str] = {
    "text": "text",
    "vision": "text",
    "embedding": "retrieval",
    "reranking": "retrieval",
    "speech": "speech",
}
"""By the kind of model: folders of ovbench/pipelines, each with a run.py, a report.py and a backend.py."""
GENAI_RUNTIME = "ovbench.pipelines.text.backend"
FEATURES = {
    "compare": Feature("compare", offers={"compare": "api:compare"}),
    "history": Feature("history"),
    "sustained": Feature(None, "report", "duration", {"sustaining": "run:Sustained"}),
    "cold_start": Feature(None, "report", "workloads"),
    "tune": Feature("tune", part="report", when="tuning"),
    "doctor": Feature("doctor", offers={"doctor": "api:doctor"}),
    "chat": Feature("chat"),
    "devices": Feature("devices", part="report", when="workloads"),
    "quality": Feature(
        "quality", "report", "exams", {"scoring": "run:Scoring", "lm_eval_model": "tasks:lm_eval_model"}
    ),
    "load": Feature("load", part="report", when="loads"),
    "servers": Feature(None, "analysis", "servers", {"servers": "run:server_cases", "client": "backend"}),
    "llm_bench": Feature("llm-bench", "analysis", "imported", {"importing": "importer:import_report"}),
    "fleet": Feature("fleet", "analysis", "fleet", offers={"fleets": "cli:sweep_on_fleet"}),
}


def commands() -> dict[str, str]:
    """By what is typed."""
    return COMMANDS | {
        feature.command: f"features.{name}.cli:{feature.command.replace('-', '_')}"
        for name, feature in FEATURES.items()
        if feature.command
    }


def pipeline_part(kind: "Kind") -> Any:
    return load(f"pipelines.{PIPELINES[kind]}.report:PART")


def feature_parts(contents: Collection[str] | None = None) -> list[Any]:
    """Give the parts that a result with these `Stored.contents` needs, or else all of them."""
    return [
        load(f"features.{name}.{feature.part}:PART")
        for name, feature in FEATURES.items()
        if feature.part and (contents is None or feature.when in contents)
    ]


def place_of(offer: str) -> str:
    for name, feature in FEATURES.items():
        if offer in feature.offers:
            return f"features.{name}.{feature.offers[offer]}"
    raise InputError(f"this ovbench has no feature for {offer}.", "Install the whole of it.")


def offered(offer: str) -> Any:
    return load(place_of(offer))


def load(place: str) -> Any:
    module, _, name = place.partition(":")
    found = import_module(f"ovbench.{module}")
    return getattr(found, name) if name else found
