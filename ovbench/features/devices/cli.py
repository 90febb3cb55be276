"""The command `ovbench devices`. Its heavy imports are inside the functions, to keep --help quick."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ovbench.cli.option_group import parse_value
from ovbench.schema.errors import InputError
from ovbench.schema.options import OPTIONS

if TYPE_CHECKING:
    from ovbench.features.devices.check import DeviceCheck
    from ovbench.schema.machine import Environment, Host, Limits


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
    thread_counts: tuple[int, ...] = ()
    if threads is not None:
        # Going through a plan checks the counts as `ovbench run` would. Its model is a placeholder.
        plan = parse_plan({"models": "any", "threads": parse_value(OPTIONS["threads"], threads)})
        thread_counts = plan.threads

    with Worker() as worker, progress_display() as progress:
        environment = worker.call(calls.environment)
        # Without --probe, the host has the limits that earlier probes have left.
        host = probe_devices(worker, environment, thread_counts, progress) if probe else probed_host()
        device_checks = check_devices(environment, progress) if check else []

    output = {"host": host.model_dump(mode="json"), **environment.model_dump(mode="json")}
    if device_checks:
        output["checks"] = [device_check.model_dump(mode="json") for device_check in device_checks]
        output["file"] = str(write_check(host, environment, device_checks))
    if json:
        print_json(output)
    else:
        _show_devices(host, environment)
        _show_limits(host)
        if device_checks:
            _show_checks(device_checks, output["file"])
    has_fault = any(device_check.fault for device_check in device_checks)
    return 1 if has_fault else 0


def _show_devices(host: "Host", environment: "Environment") -> None:
    """Print a table of the devices, and then the host and the versions."""
    from ovbench.cli.console import print_table, print_text

    lines = []
    for device in environment.devices:
        memory_mb = host.memory_mb if device.name == "CPU" else device.memory_mb
        memory_gib = f"{memory_mb / 1024:.1f}" if memory_mb else "-"
        # Of the capabilities, only the number types end in a digit, such as FP16 or INT8.
        number_types = " ".join(name for name in device.capabilities if name[-1].isdigit())
        lines.append([device.name, device.full_name or "-", device.driver or "-", memory_gib, number_types])
    print_table(["device", "name", "driver", "memory GiB", "computes in"], lines, right=["memory GiB"])
    print_text("\nAUTO lets OpenVINO choose among them.")
    print_text(f"{host.name}: {host.os}, {host.physical_cores} cores, {host.logical_cores} threads")
    print_text(", ".join(f"{name} {version}" for name, version in environment.versions.items()))


def _show_limits(host: "Host") -> None:
    """Print a table of the limits that --probe has measured, now or earlier, if there are any."""
    from ovbench.cli.console import print_table, print_text

    if not host.limits:
        return
    number_headings = ["threads", "memory GB/s", "float GFLOP/s", "int8 weights GFLOP/s"]
    lines = [_limits_cells(limits) for limits in host.limits]
    print_text("")
    print_table(["device", *number_headings, "probed"], lines, right=number_headings)
    print_text("Runs with these devices and threads show their distance from these limits.")


def _limits_cells(limits: "Limits") -> list[str]:
    probed = limits.measured_at[: len("YYYY-MM-DD")]
    if limits.disturbed:
        probed += ", beside other work"
    return [
        limits.device,
        str(limits.threads or "-"),
        f"{limits.bandwidth_gb_s:,.1f}",
        f"{limits.float_gflop_s:,.1f}",
        f"{limits.quantized_gflop_s:,.1f}",
        probed,
    ]


def _show_checks(checks: "list[DeviceCheck]", file: str) -> None:
    """Print a table of what --check found, and name the file that it wrote."""
    from ovbench.cli.console import print_table, print_text

    lines = [_check_cells(check) for check in checks]
    print_text("")
    print_table(["device", "attention", "tokens as on the CPU", "result"], lines)
    print_text("A token that differs still passes where the CPU at f32 found the two nearly as likely.")
    print_text(f"For a bug report, attach {file}")


def _check_cells(check: "DeviceCheck") -> list[str]:
    attention = "-"
    result = check.fault or "passed"
    if check.process:
        description = check.process.description
        attention = description.attention or "-"
        if description.fallback_reason:
            result += ", after PagedAttention did not load"
    same_tokens = "-"
    if check.shortfalls:
        # Each token has a shortfall, which is 0 if the CPU would have chosen it too.
        same_tokens = f"{check.shortfalls.count(0)} of {len(check.shortfalls)}"
    return [check.device, attention, same_tokens, result]
