"""Find the processes of a server on this machine, and read how much CPU time they use."""

import contextlib

import psutil

from ovbench.schema.address import Address

_DEFAULT_PORTS = {"http": 80, "https": 443}


def server_processes(address: Address) -> list[psutil.Process]:
    """Return the processes that listen at an address, with their children.

    The list is empty where they are on another machine, or belong to another user.
    """
    if not address.is_loopback:
        return []
    port = address.port or _DEFAULT_PORTS[address.scheme]
    processes = set()
    with contextlib.suppress(psutil.Error, OSError):
        for socket in psutil.net_connections("tcp"):
            listens_there = socket.status == psutil.CONN_LISTEN and socket.laddr and socket.laddr.port == port
            if listens_there and socket.pid:
                listener = psutil.Process(socket.pid)
                processes |= {listener, *listener.children(recursive=True)}
    processes.discard(psutil.Process())
    return list(processes)


def cpu_s(processes: list[psutil.Process]) -> float | None:
    """Add up the CPU time of these processes. Return None if there are none, or one cannot be read."""
    if not processes:
        return None
    try:
        readings = [process.cpu_times() for process in processes]
    except psutil.Error:
        return None
    return sum(reading.user + reading.system for reading in readings)


def cpu_s_since(processes: list[psutil.Process], before_s: float | None) -> float | None:
    """Return the CPU time used since `cpu_s` gave `before_s`, or None if either reading is missing."""
    after_s = cpu_s(processes)
    if before_s is None or after_s is None:
        return None
    return round(after_s - before_s, 4)
