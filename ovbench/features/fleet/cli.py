"""The `ovbench fleet` commands, and the way from `ovbench sweep --scheduler` to a fleet of machines.

Imports are inside the functions, so that --help stays quick and a missing Dask gets a proper error.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from ovbench.cli.option_group import plan_values
from ovbench.cli.options import (
    FleetOptions,
    OutputOptions,
    PlanningOptions,
    TableOptions,
    TrustOptions,
)
from ovbench.schema.errors import InputError

if TYPE_CHECKING:
    from ovbench.features.fleet.endpoint import Endpoint
    from ovbench.schema.plan import Plan


fleet = App(name="fleet", help="Set up several machines for `ovbench sweep --scheduler`.")


@fleet.command
def scheduler(address: str = "127.0.0.1:8786", /, *, trust: TrustOptions | None = None) -> int:
    """Start the scheduler that hosts join. It runs until Ctrl-C.

    Parameters
    ----------
    address
        Where to listen, as HOST or HOST:PORT (default 127.0.0.1:8786). Port 0 takes a free one.
    """
    endpoint = _endpoint(address, trust)
    import asyncio

    from ovbench.cli.console import PlainProgress
    from ovbench.features.fleet import cluster

    asyncio.run(cluster.serve(endpoint, PlainProgress()))
    return 0


@fleet.command
def join(address: str, /, *, name: str | None = None, trust: TrustOptions | None = None) -> int:
    """Make this machine a host of a fleet, until Ctrl-C.

    Parameters
    ----------
    address
        Of the scheduler, as HOST or HOST:PORT.
    name
        What reports call this host (default: the machine's name).
    """
    endpoint = _endpoint(address, trust)
    import asyncio

    from ovbench.cli.console import PlainProgress
    from ovbench.features.fleet import cluster

    asyncio.run(cluster.join(endpoint, name, PlainProgress()))
    return 0


@fleet.command
def certificates(folder: Annotated[Path, Parameter(name="DIR")], /) -> int:
    """Make the certificates for --tls.

    Parameters
    ----------
    folder
        A new folder, to be copied to every machine of the fleet.
    """
    _require_extra()
    from ovbench.cli.console import print_text
    from ovbench.features.fleet.endpoint import VALID_DAYS, make_certificates

    make_certificates(folder)
    print_text(
        f"Copy {folder} to each machine of the fleet, and give it as --tls.\n"
        f"It is valid for {VALID_DAYS} days. Whoever has it can run any program on every host."
    )
    return 0


def sweep_on_fleet(
    plan: "Plan",
    options: FleetOptions,
    planning: PlanningOptions,
    output: OutputOptions | None,
    table: TableOptions | None,
) -> int:
    """Run a sweep that was given a fleet option on the fleet's hosts, show it, and return the exit code."""
    from ovbench.cli.execute import run_and_show
    from ovbench.schema.options import option_name
    from ovbench.schema.plan import parse_settings

    option_values = plan_values(options)
    if options.scheduler is None:
        first_key = next(iter(option_values))
        raise InputError(f"{option_name(first_key)} is for a fleet.", "Add --scheduler, or leave it out.")
    if planning.dry_run:
        raise InputError("--dry-run knows only this machine's devices and speed.", "Leave out --scheduler.")
    endpoint = _endpoint(options.scheduler, options)
    from ovbench.features.fleet.run import FleetPlan, execute_on_fleet

    settings = {key: option_values[key] for key in FleetPlan.model_fields if key in option_values}
    fleet_plan = parse_settings(FleetPlan, settings)
    return run_and_show(
        lambda request: execute_on_fleet(request, endpoint, fleet_plan),
        plan,
        output,
        table,
        resume=planning.resume,
    )


def _endpoint(address: str, trust: TrustOptions | None) -> "Endpoint":
    """Check that Dask is installed, and parse a scheduler's address with its --tls or --insecure."""
    _require_extra()
    from ovbench.features.fleet.endpoint import parse_endpoint

    trust = trust or TrustOptions()
    return parse_endpoint(address, tls=trust.tls, insecure=trust.insecure)


def _require_extra() -> None:
    """Raise InputError unless the fleet's libraries are installed. Call this before importing its modules."""
    from ovbench.host.extras import install_on_demand
    from ovbench.host.installer import install_hint

    install_on_demand("fleet")
    if not (find_spec("distributed") and find_spec("cryptography")):
        raise InputError(
            "a fleet needs Dask distributed and cryptography, which are not both installed.",
            install_hint("fleet"),
        )
