"""ovbench fleet, and the options by which a sweep runs on one."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Group, Parameter

from ovbench.cli.options import Number, OutputOptions, PlanningOptions, plan_values
from ovbench.schema.errors import InputError

if TYPE_CHECKING:
    from ovbench.schema.plan import Plan
    from ovbench.workflows.fleet.endpoint import Endpoint

app = App(name="fleet", help="Set up several machines for `ovbench sweep --scheduler`.")
_FLATTENED = Parameter(name="*", group=Group("Fleet", sort_key=8))


@_FLATTENED
@dataclass(frozen=True, kw_only=True)
class TrustOptions:
    tls: Annotated[Path | None, Parameter(metavar="DIR")] = None
    "A folder from `ovbench fleet certificates`. Without it, a fleet is for one user on one machine."
    insecure: bool = False
    "Do without TLS. Whoever reaches the scheduler can run any program on every host."

    def endpoint(self, address: str) -> "Endpoint":
        from ovbench.workflows.fleet.endpoint import parse_endpoint, require_extra

        endpoint = parse_endpoint(address, tls=self.tls, insecure=self.insecure)
        require_extra()
        return endpoint


@_FLATTENED
@dataclass(frozen=True, kw_only=True)
class FleetOptions(TrustOptions):
    scheduler: Annotated[str | None, Parameter(metavar="ADDRESS")] = None
    "Run on every host that has joined this scheduler: see `ovbench fleet`."
    hosts: Number = None
    "Start once so many hosts have joined (default 1). Later ones take part too."
    wait: Annotated[str | None, Parameter(metavar="TIME")] = None
    "How long to wait for those, and for a lost host to come back (default 60s)."
    share: Annotated[str | None, Parameter(metavar="AXIS,...")] = None
    "Identical hosts divide the cases by these axes, such as model. Those that agree in them stay together."


@app.command
def scheduler(address: str = "127.0.0.1:8786", /, *, trust: TrustOptions | None = None) -> int:
    """Start the scheduler that hosts join. It runs until Ctrl-C.

    Parameters
    ----------
    address
        Where to listen, as HOST or HOST:PORT (default 127.0.0.1:8786). Port 0 takes a free one.
    """
    endpoint = (trust or TrustOptions()).endpoint(address)
    import asyncio

    from ovbench.cli.console import PlainProgress
    from ovbench.workflows.fleet import cluster

    asyncio.run(cluster.serve(endpoint, PlainProgress()))
    return 0


@app.command
def join(address: str, /, *, name: str | None = None, trust: TrustOptions | None = None) -> int:
    """Make this machine a host of a fleet, until Ctrl-C.

    Parameters
    ----------
    address
        Of the scheduler, as HOST or HOST:PORT.
    name
        What reports call this host (default: the machine's name).
    """
    endpoint = (trust or TrustOptions()).endpoint(address)
    import asyncio

    from ovbench.cli.console import PlainProgress
    from ovbench.workflows.fleet import cluster

    asyncio.run(cluster.join(endpoint, name, PlainProgress()))
    return 0


@app.command
def certificates(folder: Annotated[Path, Parameter(name="DIR")], /) -> int:
    """Make the certificates for --tls.

    Parameters
    ----------
    folder
        A new folder, to be copied to every machine of the fleet.
    """
    from ovbench.cli.console import print_text
    from ovbench.workflows.fleet.endpoint import require_extra

    require_extra()
    from ovbench.workflows.fleet.certificates import VALID_DAYS, make_certificates

    make_certificates(folder)
    print_text(
        f"Copy {folder} to each machine of the fleet, and give it as --tls.\n"
        f"It is valid for {VALID_DAYS} days. Whoever has it can run any program on every host."
    )
    return 0


def sweep_on_fleet(
    plan: "Plan", fleet: FleetOptions, planning: PlanningOptions, output: OutputOptions
) -> int:
    from ovbench.cli.console import progress_display
    from ovbench.cli.invocation import command_line
    from ovbench.cli.show import report_and_show
    from ovbench.schema.fleet import Spread
    from ovbench.schema.plan import option_name, parse_settings

    given = plan_values(fleet)
    if fleet.scheduler is None:
        raise InputError(
            f"{option_name(next(iter(given)))} is for a fleet.", "Add --scheduler, or leave it out."
        )
    if planning.dry_run:
        raise InputError("--dry-run knows only this machine's devices and speed.", "Leave out --scheduler.")
    spread = parse_settings(Spread, {key: given[key] for key in Spread.model_fields if key in given})
    endpoint = fleet.endpoint(fleet.scheduler)
    from ovbench.workflows.fleet.coordinator import execute_on_fleet

    with progress_display() as progress:
        results = execute_on_fleet(
            plan,
            endpoint,
            spread,
            out=output.out,
            resume=planning.resume,
            command=command_line.get(),
            progress=progress,
        )
    report_and_show(results, as_json=output.json)
    return 0 if results.ok else 1
