"""ovbench devices"""

from ovbench.cli.options import Numbers
from ovbench.schema.errors import InputError


def devices(*, probe: bool = False, threads: Numbers = None, json: bool = False) -> int:
    """List the devices that OpenVINO can use here, with versions.

    Parameters
    ----------
    probe
        Measure memory bandwidth and matrix throughput. Later runs then show their distance from these limits.
    threads
        The CPU thread counts to probe (default: the runtime's own).
    json
        Print one JSON object, and nothing else, on stdout.
    """
    from ovbench.cli.console import print_json, print_table, print_text, progress_display
    from ovbench.features.limits.run import probe_devices
    from ovbench.runner.run import probed_host
    from ovbench.schema.plan import parse_plan
    from ovbench.worker import calls
    from ovbench.worker.supervisor import Worker

    if threads is not None and not probe:
        raise InputError("--threads is for the probe.", "Add --probe, or leave it out.")
    counts = () if threads is None else parse_plan({"models": "any", "threads": threads.split(",")}).threads
    with Worker() as worker, progress_display() as progress:
        environment = worker.call(calls.environment)
        host = probe_devices(worker, environment, counts, progress) if probe else probed_host()
    if json:
        print_json({"host": host.model_dump(mode="json"), **environment.model_dump(mode="json")})
        return 0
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
    if not host.limits:
        return 0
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
    return 0
