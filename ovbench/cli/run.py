"""The commands `ovbench run` and `ovbench sweep`, which make a Plan from options or a file, and run it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ovbench import registry
from ovbench.cli.option_group import plan_values
from ovbench.cli.options import (
    MODEL_HELP,
    DecodingOptions,
    DurationOptions,
    FileOptions,
    FleetOptions,
    LengthOptions,
    MeasureOptions,
    MediaOptions,
    ModelOptions,
    OutputOptions,
    PlanningOptions,
    PromptOptions,
    QualityBesideSpeed,
    RuntimeOptions,
    TableOptions,
    TemplateOptions,
)
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt

# A word such as 4, int8, gpu.1 or off, which is an item of some option's list and not a model.
_OPTION_VALUE = re.compile(
    r"\d+,?|(int|fp|bf|u|f)\d+(-npu)?,?|([cgn]pu(\.\d)?|auto|pa|sdpa|on|off),?", re.IGNORECASE
)
# A word is cut to this length before it is tried as a path, since too long a name raises OSError.
_LONGEST_FILE_NAME = 200


def run(
    *models: Annotated[str, Parameter(name="MODEL", help=MODEL_HELP)],
    prompts: PromptOptions | None = None,
    media: MediaOptions | None = None,
    template: TemplateOptions | None = None,
    decoding: DecodingOptions | None = None,
    length: LengthOptions | None = None,
    model: ModelOptions | None = None,
    runtime: RuntimeOptions | None = None,
    measure: MeasureOptions | None = None,
    duration: DurationOptions | None = None,
    scoring: QualityBesideSpeed | None = None,
    planning: PlanningOptions | None = None,
    files: FileOptions | None = None,
    table: TableOptions | None = None,
    output: OutputOptions | None = None,
) -> int:
    """Benchmark models: first-token latency, tokens/s and repetition for each prompt.

    A comma list in an option, or several models, makes a sweep.
    """
    from ovbench.worker.launch import launched_ahead

    if not models:
        raise InputError(
            "there is no MODEL to run.", "Give one. To resume, repeat the whole command with --resume."
        )
    _refuse_stray_words(models)
    values = plan_values(
        prompts, media, template, decoding, length, model, runtime, measure, duration, scoring, files
    )
    is_dry_run = planning is not None and planning.dry_run
    models_to_run = () if is_dry_run else models
    # The worker process that will check the prompts starts up while this one is busy with the imports below.
    with launched_ahead(models_to_run):
        from ovbench.cli.execute import execute_and_show
        from ovbench.schema.plan import parse_plan

        plan = parse_plan({"models": models, **values})
        return execute_and_show(plan, planning, output, table)


def _refuse_stray_words(models: Sequence[str]) -> None:
    """Refuse a plan file, a prompt or a list item given as a model, before the Hub is asked for it."""
    if models[0].lower().endswith(".toml"):
        raise InputError(f"{models[0]} is a plan, not a model.", "Give it to `ovbench sweep`.")
    for word in models[1:]:
        has_path_or_label = "/" in word or "\\" in word or "=" in word
        if has_path_or_label or Path(word[:_LONGEST_FILE_NAME]).exists():
            continue
        if " " in word:
            raise InputError(f'"{excerpt(word)}" is no model.', "To give a prompt, put -p before it.")
        if _OPTION_VALUE.fullmatch(word):
            raise InputError(f'"{word}" is no model.', "A list takes commas and no spaces: --threads 1,2.")


def sweep(
    plan: Annotated[Path, Parameter(name="PLAN.toml")],
    /,
    *,
    measure: MeasureOptions | None = None,
    duration: DurationOptions | None = None,
    scoring: QualityBesideSpeed | None = None,
    planning: PlanningOptions | None = None,
    fleet: FleetOptions | None = None,
    files: FileOptions | None = None,
    table: TableOptions | None = None,
    output: OutputOptions | None = None,
) -> int:
    """Run the cases of a plan file.

    Parameters
    ----------
    plan
        A TOML file whose keys are the options of `ovbench run`. The options below win over it.
    """
    from ovbench.cli.execute import execute_and_show
    from ovbench.inputs.plan_file import read_plan

    if plan.is_dir() or plan.suffix == ".gguf":
        raise InputError(
            f"{plan} is no plan file.", "sweep takes a TOML file. Give a model to `ovbench run`."
        )
    overrides = plan_values(measure, duration, scoring, files)
    parsed_plan = read_plan(plan, overrides)
    if fleet and plan_values(fleet):
        # A fleet is several machines that run the plan together.
        sweep_on_fleet = registry.offered("fleets")
        return int(sweep_on_fleet(parsed_plan, fleet, planning or PlanningOptions(), output, table))
    return execute_and_show(parsed_plan, planning, output, table)
