"""Measure this machine's limits, and keep them for the runs to come."""

from collections.abc import Sequence

from ovbench.analysis.counters import disturbances, told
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
    """An NPU is not probed."""
    host = probed_host()
    for device in (one.name for one in environment.devices if kind_of(one.name) in ("CPU", "GPU")):
        for count in (threads if device == "CPU" else ()) or (None,):
            progress.status(f"probing {device}" + (f" with {counted(count, 'thread')}" if count else ""))
            try:
                probed = worker.call(probe, device, count)
            except OvbenchError as error:
                raise OvbenchError(f"{device} could not be probed: {error.cause}", error.fix) from None
            new = probed.limits
            if count and new.threads != count:
                progress.note(f"note: {count} threads were asked for, but the runtime used {new.threads}.")
            noise = disturbances([probed.contention], host.logical_cores or 1)
            new = new.model_copy(update={"disturbed": bool(noise)})
            host = host.model_copy(update={"limits": with_limits(host.limits, new)})
            if noise:
                outcome = "Its limits may be too low" if new in host.limits else "The earlier limits stay"
                progress.note(f"warning: while {device} was probed, {told(noise)}. {outcome}.")
            remember(limits_file(host), host.model_dump_json())
    if probed_host().limits != host.limits:
        progress.note(f"warning: {cache_root()} cannot be written, so runs will not know these limits.")
    return host


def with_limits(known: Sequence[Limits], new: Limits) -> tuple[Limits, ...]:
    """The latest for each device and threads, but never a disturbed probe in place of a quiet one."""
    best_last = sorted((*known, new), key=lambda one: not one.disturbed)
    kept = {(one.device, one.threads or 0): one for one in best_last}
    return tuple(kept[key] for key in sorted(kept))
