"""The `ovbench quality` command, which is a run that scores its cases and times nothing."""

from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter

from ovbench.cli.option_group import option_group, plan_values
from ovbench.cli.options import (
    MODEL_HELP,
    FileOptions,
    ModelOptions,
    OutputOptions,
    QualityOptions,
)
from ovbench.schema.errors import InputError
from ovbench.schema.options import OPTIONS

_RUNNING = (
    replace(OPTIONS["timeout"], help="For one window or batch of items (default 600)."),
    OPTIONS["python"],
)


@option_group("Running", 8, _RUNNING)
class RunningOptions: ...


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
    option_values = plan_values(scoring, model, running, files)
    plan = parse_plan({"models": models, "quality": True, "speed": False, **option_values})
    # Nothing is timed, but the runner prepares its cases for a workload.
    return run_and_show(lambda request: execute(request, [STAND_IN_WORKLOAD]), plan, output, resume=resume)
