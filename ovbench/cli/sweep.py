"""ovbench sweep"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ovbench.cli.fleet import FleetOptions, sweep_on_fleet
from ovbench.cli.options import (
    MeasureOptions,
    OutputOptions,
    PlanningOptions,
    QualityBesideSpeed,
    plan_values,
)
from ovbench.schema.errors import InputError


def sweep(
    plan: Annotated[Path, Parameter(name="PLAN.toml")],
    /,
    *,
    measure: MeasureOptions | None = None,
    scoring: QualityBesideSpeed | None = None,
    planning: PlanningOptions | None = None,
    fleet: FleetOptions | None = None,
    output: OutputOptions | None = None,
) -> int:
    """Run the cases of a plan file.

    Parameters
    ----------
    plan
        A TOML file whose keys are the options of `ovbench run`. An option given here wins over it.
    """
    from ovbench.cli.execute import execute_and_show
    from ovbench.suites.plan_file import read_plan

    if plan.is_dir() or plan.suffix == ".gguf":
        raise InputError(
            f"{plan} is no plan file.", "sweep takes a TOML file. Give a model to `ovbench run`."
        )
    planned = read_plan(plan, plan_values(measure, scoring))
    if fleet and plan_values(fleet):
        return sweep_on_fleet(planned, fleet, planning or PlanningOptions(), output or OutputOptions())
    return execute_and_show(planned, planning, output)
