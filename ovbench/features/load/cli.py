"""The command `ovbench load` and its own options."""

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
from ovbench.schema.errors import InputError
from ovbench.schema.options import OPTIONS, Option

_LOAD = (
    Option(
        "concurrency",
        "A closed loop: users who each ask again as soon as they have their answer (default 1,4,16).",
        metavar="N",
        is_list=True,
    ),
    Option(
        "rate",
        "An open loop: requests a second, arriving at random whether or not others have been answered.",
        metavar="R",
        is_list=True,
    ),
    Option(
        "trace",
        "Replay the times and lengths of real requests, "
        "as Mooncake, Bailian, Azure or BurstGPT publish them.",
        metavar="FILE",
    ),
    Option("speed", "Replay the trace this many times as fast (default 1).", metavar="X", is_list=True),
    Option(
        "requests",
        "For each level (default 4 for each user and 20 at least; 50 with --rate; all of a trace).",
        metavar="N",
    ),
    replace(
        OPTIONS["duration"], help="Send for this long at each level, such as 30s, then wait for the answers."
    ),
    Option(
        "slo",
        "Limits for a good request, such as ttft=500ms,tpot=50ms,e2e=10s. "
        "first_answer limits the wait until a model's thought is over.",
        metavar="KEY=TIME",
        is_list=True,
        is_repeatable=True,
    ),
    Option(
        "attainment",
        "The share of good requests with which a level meets the SLO (default 99%).",
        metavar="P%",
    ),
    Option(
        "max_in_flight",
        "With --rate or --trace, drop an arrival that finds this many unanswered (default 512).",
        metavar="N",
    ),
    replace(
        OPTIONS["rounds"],
        help="Fresh processes for each case, interleaved; their requests are pooled (default 1).",
    ),
    replace(OPTIONS["timeout"], help="For one request (default 600)."),
    replace(
        OPTIONS["mode"],
        help="fixed (default): exactly --max-new-tokens, past end tokens. "
        "eos (default with a schema, or an SLO on first_answer): stop at one.",
    ),
    OPTIONS["max_new_tokens"],
)


@option_group("Load", 0, _LOAD)
class LoadOptions: ...


_BATCHING = (
    Option(
        "kv_cache_tokens",
        "The size of the KV cache (default: room for every user, or for 64 requests in an open loop).",
        metavar="N",
        is_list=True,
    ),
    Option(
        "max_batched_tokens",
        "The most tokens in one step; longer prompts are read in parts (default 256).",
        metavar="N",
        is_list=True,
    ),
    replace(
        OPTIONS["prefix_cache"],
        help="Let repeated prompts come from the prefix cache. --prefix-cache=off,on measures both.",
    ),
    OPTIONS["prompt_lookup"],
    OPTIONS["draft_model"],
    OPTIONS["assistant_tokens"],
)


@option_group("Batching", 6, _BATCHING)
class BatchingOptions: ...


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
    load_values = {}
    for key in LoadPlan.model_fields:
        if key in values:
            load_values[key] = values.pop(key)
    load_plan = parse_settings(LoadPlan, load_values)
    plan = parse_plan({"models": models, **values})
    return run_and_show(lambda request: execute_load(request, load_plan), plan, output)
