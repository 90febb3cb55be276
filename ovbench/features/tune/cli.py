"""ovbench tune"""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Group, Parameter

from ovbench.cli.options import (
    DecodingOptions,
    FileOptions,
    ModelOptions,
    Number,
    OutputOptions,
    PromptOptions,
    SwitchList,
    TemplateOptions,
    plan_values,
)


@Parameter(name="*", group=Group("Aim", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class AimOptions:
    goal: Annotated[str | None, Parameter(metavar="decode|ttft|throughput")] = None
    "Tokens/s for one user (default), time to the first token, or tokens/s of a whole --batch."
    max_quality_loss: Annotated[str | None, Parameter(metavar="P%")] = None
    "How far perplexity may rise above the defaults' (default 2%)."


@Parameter(name="*", group=Group("Search", sort_key=4))
@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    budget: Annotated[str | None, Parameter(metavar="TIME")] = None
    "For the search, the scores and the final rounds (default 10m). Exports and the report come on top."
    max_new_tokens: Number = None
    "Where an answer that has not stopped is cut (default 128)."
    batch: Number = None
    "Copies of the prompt that are generated together (default 1; 8 for --goal throughput)."
    prompt_lookup: SwitchList = None
    "--prompt-lookup off leaves it out (default: on, but not for --goal ttft)."
    text: Annotated[str | None, Parameter(metavar="FILE")] = None
    "Plain text for perplexity, in place of the built-in one."
    limit: Number = None
    "Score only the first N windows of the text."
    timeout: Annotated[str | None, Parameter(metavar="SECONDS")] = None
    "For one trial (default 600)."


def tune(
    source: Annotated[str, Parameter(name="MODEL")],
    /,
    *,
    aim: AimOptions | None = None,
    prompts: PromptOptions | None = None,
    template: TemplateOptions | None = None,
    decoding: DecodingOptions | None = None,
    search: SearchOptions | None = None,
    model: ModelOptions | None = None,
    resume: bool = False,
    files: FileOptions | None = None,
    output: OutputOptions | None = None,
) -> int:
    """Find the fastest settings that keep a model's quality, and confirm them against the defaults.

    A list in an option of the model or device gives the values to try, and one value fixes it.
    Without one, tune tries int8 and a fitted int4, the CPU and every GPU, and the usual values of the others.
    The first --weights and --device are the defaults.

    Parameters
    ----------
    source
        A Hugging Face id or folder, an OpenVINO IR folder or a .gguf file.
    resume
        Go on with the run in --out. Only --budget may change.
    """
    from ovbench.cli.execute import run_and_show
    from ovbench.features.tune import run
    from ovbench.schema.plan import parse_plan, parse_settings
    from ovbench.schema.record import Aim

    wanted = parse_settings(Aim, plan_values(aim))
    plan = parse_plan({"models": source, **plan_values(prompts, template, decoding, search, model, files)})
    return run_and_show(lambda request: run.tune(request, wanted), plan, output, resume=resume)
