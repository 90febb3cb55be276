"""ovbench load"""

from dataclasses import dataclass, field
from typing import Annotated

from cyclopts import Group, Parameter

from ovbench.cli.options import (
    DecodingOptions,
    FileOptions,
    ModelOptions,
    Number,
    Numbers,
    OutputOptions,
    PromptOptions,
    SwitchList,
    TemplateOptions,
    plan_values,
)
from ovbench.schema.errors import InputError


@Parameter(name="*", group=Group("Load", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    concurrency: Numbers = None
    "A closed loop: users who each ask again as soon as they have their answer (default 1,4,16)."
    rate: Annotated[str | None, Parameter(metavar="R,...")] = None
    "An open loop: requests a second, arriving at random whether or not others have been answered."
    trace: Annotated[str | None, Parameter(metavar="FILE")] = None
    "Replay the times and lengths of real requests, as Mooncake, Bailian, Azure or BurstGPT publish them."
    speed: Annotated[str | None, Parameter(metavar="X,...")] = None
    "Replay the trace this many times as fast (default 1)."
    requests: Number = None
    "For each level (default 4 for each user and 20 at least; 50 with --rate; all of a trace)."
    duration: Annotated[str | None, Parameter(metavar="TIME")] = None
    "Send for this long at each level, such as 30s, then wait for the answers."
    slo: Annotated[list[str], Parameter(metavar="KEY=TIME,...")] = field(default_factory=list)
    "Limits for a good request, such as ttft=500ms,tpot=50ms,e2e=10s."
    attainment: Annotated[str | None, Parameter(metavar="P%")] = None
    "The share of good requests with which a level meets the SLO (default 99%)."
    max_in_flight: Number = None
    "With --rate or --trace, drop an arrival that finds this many unanswered (default 512)."
    rounds: Number = None
    "Fresh processes for each case, interleaved; their requests are pooled (default 1)."
    timeout: Annotated[str | None, Parameter(metavar="SECONDS")] = None
    "For one request (default 600)."
    mode: Annotated[str | None, Parameter(metavar="fixed|eos|both")] = None
    "fixed (default): exactly --max-new-tokens, past end tokens. eos (default with a schema): stop at one."
    max_new_tokens: Numbers = None
    "For every prompt. Default: the length in its prompt file, or else 128."


@Parameter(name="*", group=Group("Batching", sort_key=6))
@dataclass(frozen=True, kw_only=True)
class BatchingOptions:
    kv_cache_tokens: Numbers = None
    "The size of the KV cache (default: room for every user, or for 64 requests in an open loop)."
    max_batched_tokens: Numbers = None
    "The most tokens in one step; longer prompts are read in parts (default 256)."
    prefix_cache: SwitchList = None
    "Let repeated prompts come from the prefix cache. --prefix-cache=off,on measures both."
    prompt_lookup: SwitchList = None
    "Guess tokens from the prompt. --prompt-lookup=off,on measures both."
    draft_model: Annotated[str | None, Parameter(metavar="MODEL|none,...")] = None
    "Guess tokens with this smaller model."
    assistant_tokens: Numbers = None
    "Tokens guessed for each step (default 5)."


def load(
    *models: Annotated[str, Parameter(name="MODEL")],
    levels: LoadOptions | None = None,
    prompts: PromptOptions | None = None,
    template: TemplateOptions | None = None,
    decoding: DecodingOptions | None = None,
    model: ModelOptions | None = None,
    batching: BatchingOptions | None = None,
    files: FileOptions | None = None,
    output: OutputOptions | None = None,
) -> int:
    """Serve many users at once: latency percentiles, throughput and the highest load within an SLO.

    The requests take the prompts in turn. Several models or settings give several curves.

    Parameters
    ----------
    models
        A Hugging Face id or folder, an OpenVINO IR folder, a GGUF file, or the address of a server that is
        yours to load. LABEL=MODEL names it in reports.
    """
    from ovbench.cli.execute import run_and_show
    from ovbench.features.load.plan import LoadPlan
    from ovbench.features.load.run import execute_load
    from ovbench.schema.plan import parse_plan, parse_settings

    if not models:
        raise InputError("there is no MODEL to load.", "Give one, or the address of a server.")
    values = plan_values(levels, prompts, template, decoding, model, batching, files)
    own = {key: values.pop(key) for key in LoadPlan.model_fields if key in values}
    load_plan = parse_settings(LoadPlan, own)
    plan = parse_plan({"models": models, **values})
    return run_and_show(lambda request: execute_load(request, load_plan), plan, output)
