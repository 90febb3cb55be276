"""ovbench quality"""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Group, Parameter

from ovbench.cli.options import (
    MODEL_HELP,
    FileOptions,
    ModelOptions,
    OutputOptions,
    QualityOptions,
    plan_values,
)
from ovbench.schema.errors import InputError


@Parameter(name="*", group=Group("Running", sort_key=8))
@dataclass(frozen=True, kw_only=True)
class RunningOptions:
    timeout: Annotated[str | None, Parameter(metavar="SECONDS")] = None
    "For one window or batch of items (default 600)."
    python: Annotated[str | None, Parameter(metavar="PATH|current,...")] = None
    "The Python environment that the worker runs in, to compare OpenVINO releases."


def quality(
    *models: Annotated[str, Parameter(name="MODEL", help=MODEL_HELP)],
    scoring: QualityOptions | None = None,
    model: ModelOptions | None = None,
    running: RunningOptions | None = None,
    resume: Annotated[bool, Parameter(help="Finish the run in --out: score only what it lacks.")] = False,
    files: FileOptions | None = None,
    output: OutputOptions | None = None,
) -> int:
    """Score models: perplexity, distance from a reference, and accuracy.

    With no data of yours, it gives the perplexity of a small built-in text.
    """
    from ovbench.cli.execute import run_and_show
    from ovbench.pipelines.text.workloads import STAND_IN_WORKLOAD
    from ovbench.runner.run import execute
    from ovbench.schema.plan import parse_plan

    if not models:
        raise InputError("there is no MODEL to score.", "Give one or more.")
    plan = parse_plan(
        {"models": models, "quality": True, "speed": False, **plan_values(scoring, model, running, files)}
    )
    return run_and_show(lambda request: execute(request, [STAND_IN_WORKLOAD]), plan, output, resume=resume)
