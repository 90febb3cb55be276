"""ovbench devices"""


def devices(*, json: bool = False) -> int:
    """List the devices that OpenVINO can use here, with versions.

    Parameters
    ----------
    json
        Print one JSON object, and nothing else, on stdout.
    """
    from ovbench.cli.console import print_json, print_table, print_text
    from ovbench.host.machine import describe_host
    from ovbench.worker.supervisor import Worker

    with Worker() as worker:
        host, environment = describe_host(), worker.environment()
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
    return 0
