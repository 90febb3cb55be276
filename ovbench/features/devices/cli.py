"""ovbench devices"""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ovbench.cli.option_group import parse_value
from ovbench.schema.errors import InputError
from ovbench.schema.options import OPTIONS

if TYPE_CHECKING:
    from ovbench.features.devices.check import DeviceCheck
    from ovbench.schema.machine import Environment, Host


def devices(
    *,
    check: bool = False,
    probe: bool = False,
    threads: Annotated[str | None, Parameter(metavar="N,...")] = None,
    json: bool = False,
) -> int:
    """List the devices that OpenVINO can use here, with versions.

    Parameters
    ----------
    check
        Run a tiny model on each device, compare its tokens with the CPU's, and write a file for a bug report.
    probe
        Measure memory bandwidth and matrix throughput. Later runs then show their distance from these limits.
    threads
        The CPU thread counts to probe (default: the runtime's own).
    json
        Print one JSON object, and nothing else, on stdout.
    """
    from ovbench.cli.console import print_json, progress_display
    from ovbench.features.devices.check import check_devices, write_check
    from ovbench.features.devices.run import probe_devices
    from ovbench.runner.run import probed_host
    from ovbench.schema.plan import parse_plan
    from ovbench.worker import calls
    from ovbench.worker.supervisor import Worker

    if threads is not None and not probe:
        raise InputError("--threads is for the probe.", "Add --probe, or leave it out.")
    counts: tuple[int, ...] = ()
    if threads is not None:
        counts = parse_plan({"models": "any", "threads": parse_value(OPTIONS["threads"], threads)}).threads
    with Worker() as worker, progress_display() as progress:
        environment = worker.call(calls.environment)
        host = probe_devices(worker, environment, counts, progress) if probe else probed_host()
        checks = check_devices(environment, progress) if check else []
    printed = {"host": host.model_dump(mode="json"), **environment.model_dump(mode="json")}
    if checks:
        printed |= {"checks": [one.model_dump(mode="json") for one in checks]}
        printed["file"] = str(write_check(host, environment, checks))
    if json:
        print_json(printed)
    else:
        _show_devices(host, environment)
        _show_limits(host)
        if checks:
            _show_checks(checks, printed["file"])
    return int(any(one.fault for one in checks))


def _show_checks(checks: "list[DeviceCheck]", file: str) -> None:
    from ovbench.cli.console import print_table, print_text

    lines = []
    for one in checks:
        ran = one.process.description if one.process else None
        same = f"{one.shortfalls.count(0)} of {len(one.shortfalls)}" if one.shortfalls else "-"
        fell_back = ", after PagedAttention did not load" if ran and ran.fallback_reason else ""
        lines.append([one.device, (ran and ran.attention) or "-", same, (one.fault or "passed") + fell_back])
    print_text("")
    print_table(["device", "attention", "tokens as on the CPU", "result"], lines)
    print_text("A token that differs still passes where the CPU at f32 found the two nearly as likely.")
    print_text(f"For a bug report, attach {file}")


def _show_devices(host: "Host", environment: "Environment") -> None:
    from ovbench.cli.console import print_table, print_text

    lines = []
    for device in environment.devices:
        memory_mb = host.memory_mb if device.name == "CPU" else device.memory_mb
        memory = f"{memory_mb / 1024:.1f}" if memory_mb else "-"
        number_types = " ".join(kind for kind in device.capabilities if kind[-1].isdigit())
        lines.append([device.name, device.full_name or "-", device.driver or "-", memory, number_types])
    print_table(["device", "name", "driver", "memory GiB", "computes in"], lines, right=["memory GiB"])
    print_text("\nAUTO lets OpenVINO choose among them.")
    print_text(f"{host.name}: {host.os}, {host.physical_cores} cores, {host.logical_cores} threads")
    print_text(", ".join(f"{name} {version}" for name, version in environment.versions.items()))


def _show_limits(host: "Host") -> None:
    from ovbench.cli.console import print_table, print_text

    if not host.limits:
        return
    numbers = ["threads", "memory GB/s", "float GFLOP/s", "int8 weights GFLOP/s"]
    lines = [
        [
            one.device,
            str(one.threads or "-"),
            *(f"{rate:,.1f}" for rate in (one.bandwidth_gb_s, one.float_gflop_s, one.quantized_gflop_s)),
            one.measured_at[:10] + ", beside other work" * one.disturbed,
        ]
        for one in host.limits
    ]
    print_text("")
    print_table(["device", *numbers, "probed"], lines, right=numbers)
    print_text("Runs with these devices and threads show their distance from these limits.")
