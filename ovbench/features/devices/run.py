"""Do the work of `ovbench devices --probe`: measure this machine's limits, and keep them for later runs.

`Limits` are the memory bandwidth and the GFLOP/s of one device at one thread count. They are kept in
ovbench's cache, as a part of the `Host`, which `probed_host` reads back.
"""

from collections.abc import Sequence

from ovbench.analysis.counters import disturbances, disturbances_in_words
from ovbench.devices import kind_of
from ovbench.features.devices.worker import probe
from ovbench.models.disk import cache_root, remember
from ovbench.runner.run import limits_file, probed_host
from ovbench.schema.errors import OvbenchError
from ovbench.schema.machine import Environment, Host, Limits
from ovbench.schema.progress import Progress
from ovbench.schema.text import counted
from ovbench.worker.supervisor import Worker


def probe_devices(
    worker: Worker, environment: Environment, threads: Sequence[int], progress: Progress
) -> Host:
    """Probe the CPU and each GPU, but no NPU, and return this host with its old and new limits.

    The CPU is probed once for each count in `threads`, or with the runtime's own choice if there is none.
    """
    host = probed_host()
    for device in environment.devices:
        if kind_of(device.name) not in ("CPU", "GPU"):
            continue
        thread_counts: Sequence[int | None] = [None]
        if device.name == "CPU" and threads:
            thread_counts = threads
        for thread_count in thread_counts:
            host = _probe_device(worker, host, device.name, thread_count, progress)
            remember(limits_file(host), host.model_dump_json())
    if probed_host().limits != host.limits:
        progress.note(f"warning: {cache_root()} cannot be written, so runs will not know these limits.")
    return host


def _probe_device(worker: Worker, host: Host, device: str, threads: int | None, progress: Progress) -> Host:
    """Probe one device, warn if other work disturbed that, and return the host with the limits added."""
    status = f"probing {device}"
    if threads:
        status += f" with {counted(threads, 'thread')}"
    progress.status(status)
    try:
        probed = worker.call(probe, device, threads)
    except OvbenchError as error:
        raise OvbenchError(f"{device} could not be probed: {error.cause}", error.fix) from None
    used_threads = probed.limits.threads
    if threads and used_threads != threads:
        progress.note(f"note: {threads} threads were asked for, but the runtime used {used_threads}.")

    noise = disturbances([probed.contention], host.logical_cores or 1)
    new_limits = probed.limits.model_copy(update={"disturbed": bool(noise)})
    all_limits = with_limits(host.limits, new_limits)
    if noise:
        outcome = "Its limits may be too low" if new_limits in all_limits else "The earlier limits stay"
        progress.note(f"warning: while {device} was probed, {disturbances_in_words(noise)}. {outcome}.")
    return host.model_copy(update={"limits": all_limits})


def with_limits(known: Sequence[Limits], new: Limits) -> tuple[Limits, ...]:
    """Add a probe's limits to the known ones, sorted by device and thread count.

    The new limits replace those of the same device and threads, unless only the new probe was disturbed.
    """
    limits_by_key: dict[tuple[str, int], Limits] = {}
    for limits in (*known, new):
        key = (limits.device, limits.threads or 0)
        has_quiet_probe = key in limits_by_key and not limits_by_key[key].disturbed
        if limits.disturbed and has_quiet_probe:
            continue
        limits_by_key[key] = limits
    return tuple(limits_by_key[key] for key in sorted(limits_by_key))
