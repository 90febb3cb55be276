"""ovbench run"""

from typing import Annotated

from cyclopts import Parameter

from ovbench.cli.options import (
    DecodingOptions,
    LengthOptions,
    MeasureOptions,
    ModelOptions,
    OutputOptions,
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
    measure: MeasureOptions | None = None,
    output: OutputOptions | None = None,
) -> int:
    """Benchmark models: first-token latency, tokens/s and repetition for each prompt.

    A comma list in an option, or several models, makes a sweep.

    Parameters
    ----------
    models
        A Hugging Face id or folder, or an OpenVINO IR folder. LABEL=MODEL names it in reports.
    """
    from ovbench.cli.console import progress_display
    from ovbench.cli.invocation import command_line
    from ovbench.cli.show import report_and_show
    from ovbench.schema.plan import parse_plan
    from ovbench.workflows.run import execute

    output = output or OutputOptions()
    plan = parse_plan({"models": models, **plan_values(prompts, template, decoding, length, model, measure)})
    with progress_display() as progress:
        results = execute(plan, out=output.out, command=command_line.get(), progress=progress)
    report_and_show(results, as_json=output.json)
    return 0 if results.ok else 1
