"""The cases that a plan's server addresses stand for."""

from collections.abc import Sequence

from ovbench.features.servers.keys import ANY_SERVER, api_key, key_variable, own_variable
from ovbench.models.resolve import served_model
from ovbench.models.source import Source
from ovbench.schema.address import SERVER_DEVICE, parse_address
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.options import OPTIONS, option_name
from ovbench.schema.plan import Plan

_LOAD_TIME = [key for key in Plan.model_fields if OPTIONS[key].is_load_time]


def server_cases(plan: Plan, models: Sequence[tuple[str, Source]]) -> list[Case]:
    """Beside a local model, the load-time options are meant for that one."""
    servers = [(label, source) for label, source in models if not source.runs_in_worker]
    addresses = [parse_address(source.typed) for _, source in servers]
    sharing = {each.origin: each for each in addresses if api_key(each) and key_variable(each) == ANY_SERVER}
    if len(sharing) > 1:
        raise InputError(
            f"{ANY_SERVER} would be sent to {len(sharing)} different servers.",
            "Unset it, and set a variable for each server that needs a key: "
            + ", ".join(map(own_variable, sharing.values())),
        )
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
