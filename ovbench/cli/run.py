"""ovbench run"""

from typing import Annotated

from cyclopts import Parameter

from ovbench.cli.options import (
    DecodingOptions,
    FeatureOptions,
    LengthOptions,
    MeasureOptions,
    ModelOptions,
    OutputOptions,
    PlanningOptions,
    PromptOptions,
    TemplateOptions,
    plan_values,
)


def run(
    *models: Annotated[str, Parameter(name="MODEL")],
    prompts: PromptOptions | None = None,
    template: TemplateOptions | None = None,
    decoding: DecodingOptions | None = None,
    length: LengthOptions | None = None,
    model: ModelOptions | None = None,
    features: FeatureOptions | None = None,
    measure: MeasureOptions | None = None,
    planning: PlanningOptions | None = None,
    output: OutputOptions | None = None,
) -> int:
    """Benchmark models: first-token latency, tokens/s and repetition for each prompt.

    A comma list in an option, or several models, makes a sweep.

    Parameters
    ----------
    models
        A Hugging Face id or folder, or an OpenVINO IR folder. LABEL=MODEL names it in reports.
    """
    from ovbench.cli.execute import execute_and_show
    from ovbench.schema.plan import parse_plan

    values = plan_values(prompts, template, decoding, length, model, features, measure)
    return execute_and_show(parse_plan({"models": models, **values}), planning, output)
