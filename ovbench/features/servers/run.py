"""Make the cases that a plan's server addresses stand for."""

from collections.abc import Sequence

from ovbench.features.servers.keys import SHARED_KEY_VARIABLE, api_key, key_variable, server_key_variable
from ovbench.models.resolve import served_model
from ovbench.models.source import Source
from ovbench.schema.address import SERVER_DEVICE, Address, parse_address
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.options import OPTIONS, option_name
from ovbench.schema.plan import Plan


def server_cases(plan: Plan, models: Sequence[tuple[str, Source]]) -> list[Case]:
    """Make a case for each server among the labelled models, and each setting of --prefix-cache."""
    servers = [(label, source) for label, source in models if not source.runs_in_worker]
    _refuse_a_shared_key([parse_address(source.typed) for _, source in servers])
    # If there is a local model too, the options for loading a model are meant for that one.
    if len(servers) == len(models):
        _refuse_load_time_options(plan)
    cases = []
    for label, source in servers:
        for prefix_cache in plan.prefix_cache:
            model = served_model(source).info
            cases.append(Case(label=label, model=model, device=SERVER_DEVICE, prefix_cache=prefix_cache))
    return cases


def _refuse_a_shared_key(addresses: Sequence[Address]) -> None:
    """Refuse to send one API key to several servers, of which it can belong to only one."""
    recipients = {}
    for address in addresses:
        if api_key(address) and key_variable(address) == SHARED_KEY_VARIABLE:
            recipients[address.origin] = address
    if len(recipients) > 1:
        variables = ", ".join(server_key_variable(address) for address in recipients.values())
        raise InputError(
            f"{SHARED_KEY_VARIABLE} would be sent to {len(recipients)} different servers.",
            f"Unset it, and set a variable for each server that needs a key: {variables}",
        )


def _refuse_load_time_options(plan: Plan) -> None:
    for key, field in Plan.model_fields.items():
        if OPTIONS[key].is_load_time and getattr(plan, key) != field.default:
            raise InputError(
                f"{option_name(key)} does not reach a server, which has loaded its model already.",
                "Leave it out, and start the server with that setting.",
            )
