"""The command `ovbench tune` and its own options."""

from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter

from ovbench.cli.option_group import option_group, plan_values
from ovbench.cli.options import (
    DecodingOptions,
    FileOptions,
    ModelOptions,
    OutputOptions,
    PromptOptions,
    TemplateOptions,
)
from ovbench.schema.options import OPTIONS, Option

_AIM = (
    Option(
        "goal",
        "Tokens/s for one user (default), time to the first token, or tokens/s of a whole --batch.",
        metavar="decode|ttft|throughput",
    ),
    Option("max_quality_loss", "How far perplexity may rise above the defaults' (default 2%).", metavar="P%"),
)


@option_group("Aim", 0, _AIM)
class AimOptions: ...


_SEARCH = (
    replace(
        OPTIONS["budget"],
        help="For the search, the scores and the final rounds (default 10m). "
        "Exports and the report come on top.",
    ),
    replace(
        OPTIONS["max_new_tokens"],
        help="Where an answer that has not stopped is cut (default 128).",
        is_list=False,
    ),
    replace(
        OPTIONS["batch"],
        help="Copies of the prompt that are generated together (default 1; 8 for --goal throughput).",
        is_list=False,
    ),
    replace(
        OPTIONS["prompt_lookup"],
        help="--prompt-lookup off leaves it out (default: on, but not for --goal ttft).",
    ),
    replace(OPTIONS["text"], help="Plain text for perplexity, in place of the built-in one."),
    replace(OPTIONS["limit"], help="Score only the first N windows of the text."),
    OPTIONS["timeout"],
)


@option_group("Search", 4, _SEARCH)
class SearchOptions: ...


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

    parsed_aim = parse_settings(Aim, plan_values(aim))
    plan = parse_plan({"models": source, **plan_values(prompts, template, decoding, search, model, files)})
    return run_and_show(lambda request: run.tune(request, parsed_aim), plan, output, resume=resume)
