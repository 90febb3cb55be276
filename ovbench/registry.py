"""The names of the commands, pipelines and features. Each is imported only when it is needed.

A pipeline runs one kind of model, and a feature is an optional ability, such as `ovbench tune`. Either can
have a PART, which is what it adds to the analysis and the report. The core is the rest of ovbench, which
finds them through this file. A place is a string MODULE or MODULE:NAME.
"""

from collections.abc import Collection, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from ovbench.schema.errors import InputError

if TYPE_CHECKING:
    from ovbench.schema.model import Kind


class Feature(NamedTuple):
    """A folder of ovbench/features. The modules and places here are relative to that folder."""

    command: str | None = None
    """The command that users type. Its function or App has that name, in the feature's cli.py."""
    part: str | None = None
    """The module with its PART."""
    when: str | None = None
    """The kind of content, as in `Stored.contents`, that a result must hold for that part to be loaded."""
    offers: Mapping[str, str] = {}
    """The place of each thing that the core can ask this feature for, by the name that it asks with."""


COMMANDS = {
    "run": "cli.run:run",
    "sweep": "cli.run:sweep",
    "report": "cli.report:report",
    "list": "cli.listing:list_results",
    "export": "cli.models:export",
    "cache": "cli.models:cache",
    "completion": "cli.main:completion",
}
"""The place of each command of the core."""
HELP_GROUPS = {
    "Main commands": ("run", "compare", "doctor", "report"),
    "Further questions": ("sweep", "quality", "tune", "profile", "estimate", "load", "history", "chat"),
    "Models, machines and results": ("export", "cache", "devices", "fleet", "list"),
    "Other commands": ("llm-bench", "completion"),
}
"""The groups of commands in --help, in their order."""
PIPELINES: dict["Kind", str] = {
    "text": "text",
    "vision": "text",
    "embedding": "retrieval",
    "reranking": "retrieval",
    "speech": "speech",
}
"""The folder of ovbench/pipelines for each kind of model. It has a run.py, a report.py and a backend.py."""
GENAI_RUNTIME = "ovbench.pipelines.text.backend"
"""The module with which a worker process runs models by default. Tests give a scripted one instead."""
FEATURES = {
    "compare": Feature("compare", offers={"compare": "api:compare"}),
    "history": Feature("history"),
    "profile": Feature("profile", part="report", when="operators"),
    "sustained": Feature(part="report", when="duration", offers={"sustaining": "run:Sustained"}),
    "cold_start": Feature(part="report", when="workloads"),
    "tune": Feature("tune", part="report", when="tuning"),
    "estimate": Feature("estimate"),
    "doctor": Feature("doctor", offers={"doctor": "api:doctor"}),
    "chat": Feature("chat"),
    "devices": Feature("devices", part="report", when="workloads"),
    "quality": Feature(
        "quality",
        part="report",
        when="exams",  # The stored name for quality evaluations.
        offers={"scoring": "run:Scoring", "lm_eval_model": "tasks:lm_eval_model"},
    ),
    "load": Feature("load", part="report", when="loads"),
    "servers": Feature(
        part="analysis", when="servers", offers={"servers": "run:server_cases", "client": "backend"}
    ),
    "llm_bench": Feature(
        "llm-bench", part="analysis", when="imported", offers={"importing": "importer:import_report"}
    ),
    "fleet": Feature("fleet", part="analysis", when="fleet", offers={"fleets": "cli:sweep_on_fleet"}),
}


def commands() -> dict[str, str]:
    """Return the place of every command, of the core and of the features, by the name that users type."""
    places = dict(COMMANDS)
    for folder, feature in FEATURES.items():
        if feature.command:
            function = feature.command.replace("-", "_")
            places[feature.command] = f"features.{folder}.cli:{function}"
    return places


def pipeline_part(kind: "Kind") -> Any:
    """Import the PART of the pipeline that runs this kind of model."""
    return load(f"pipelines.{PIPELINES[kind]}.report:PART")


def feature_parts(contents: Collection[str] | None = None) -> list[Any]:
    """Import the parts that a result with these `Stored.contents` needs, or for None all of them."""
    parts = []
    for folder, feature in FEATURES.items():
        is_needed = contents is None or feature.when in contents
        if feature.part and is_needed:
            parts.append(load(f"features.{folder}.{feature.part}:PART"))
    return parts


def place_of(offer: str) -> str:
    """Return the place of what a feature offers under this name, without importing it."""
    for folder, feature in FEATURES.items():
        if offer in feature.offers:
            return f"features.{folder}.{feature.offers[offer]}"
    raise InputError(f"this ovbench has no feature for {offer}.", "Install the whole of it.")


def offered(offer: str) -> Any:
    """Import what a feature offers under this name."""
    return load(place_of(offer))


def load(place: str) -> Any:
    """Import a place within the package ovbench: a module, or a name in one."""
    module_name, _, name = place.partition(":")
    module = import_module(f"ovbench.{module_name}")
    return getattr(module, name) if name else module
