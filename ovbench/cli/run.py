"""ovbench run"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ovbench.cli.options import (
    MODEL_HELP,
    DecodingOptions,
    FeatureOptions,
    LengthOptions,
    MeasureOptions,
    ModelOptions,
    OutputOptions,
    PlanningOptions,
    PromptOptions,
    QualityBesideSpeed,
    TemplateOptions,
    plan_values,
)
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt


def run(
    *models: Annotated[str, Parameter(name="MODEL", help=MODEL_HELP)],
    prompts: PromptOptions | None = None,
    template: TemplateOptions | None = None,
    decoding: DecodingOptions | None = None,
    length: LengthOptions | None = None,
    model: ModelOptions | None = None,
    features: FeatureOptions | None = None,
    measure: MeasureOptions | None = None,
    scoring: QualityBesideSpeed | None = None,
    planning: PlanningOptions | None = None,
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
    for word in models[1:]:
        if " " in word and not {"/", "\\", "="} & set(word) and not Path(word[:200]).exists():
            raise InputError(f'"{excerpt(word)}" is no model.', "To give a prompt, put -p before it.")
    values = plan_values(prompts, template, decoding, length, model, features, measure, scoring)
    with launched_ahead(() if planning and planning.dry_run else models):
        from ovbench.cli.execute import execute_and_show
        from ovbench.schema.plan import parse_plan

        return execute_and_show(parse_plan({"models": models, **values}), planning, output)
