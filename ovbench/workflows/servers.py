"""The Cases of a plan's servers. How a server runs its model was decided when it was started."""

from collections.abc import Iterable, Sequence

from ovbench.host.api_keys import refuse_shared_key
from ovbench.models.address import served_model
from ovbench.models.source import Source
from ovbench.schema.address import SERVER_DEVICE, is_address, parse_address
from ovbench.schema.case import NAMED_PROPERTIES, Case
from ovbench.schema.errors import InputError
from ovbench.schema.plan import Plan, option_name, split_label

SERVER_RUNTIME = "ovbench.backends.openai.runtime"
_LOAD_TIME = (
    *("weights", "group_size", "ratio", "symmetric", "device", "threads", *NAMED_PROPERTIES, "set"),
    *("compile_cache", "draft_model", "prompt_lookup", "assistant_tokens", "lookup_ngram"),
    *("draft_device", "assistant_confidence", "lora", "lora_alpha", "lora_mode"),
    *("scheduler_config", "python"),
)


def runtime_for(models: Iterable[str], runtime: str) -> str:
    """A worker that only asks servers starts sooner, and needs no OpenVINO."""
    return SERVER_RUNTIME if all(is_address(split_label(model)[1]) for model in models) else runtime


def server_cases(plan: Plan, models: Sequence[tuple[str, Source]]) -> list[Case]:
    """Beside a local model, the load-time options are meant for that one."""
    servers = [(label, source) for label, source in models if source.format == "server"]
    refuse_shared_key(parse_address(source.typed) for _, source in servers)
    given = [key for key in _LOAD_TIME if getattr(plan, key) != Plan.model_fields[key].default]
    if given and len(servers) == len(models):
        raise InputError(
            f"{option_name(given[0])} does not reach a server, which has loaded its model already.",
            "Leave it out, and start the server with that setting.",
        )
    return [
        Case(label=label, model=served_model(source).info, device=SERVER_DEVICE, prefix_cache=prefix_cache)
        for label, source in servers
        for prefix_cache in plan.prefix_cache
    ]
