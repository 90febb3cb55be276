"""The processes behind a port of this machine. Their work is a server's own, and no disturbance."""

import contextlib

import psutil


def processes_behind(port: int) -> list[psutil.Process]:
    """With their children. Empty where they are another user's, or the system does not tell."""
    found: set[psutil.Process] = set()
    with contextlib.suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.pid and each.laddr and each.laddr.port == port:
                listener = psutil.Process(each.pid)
                found |= {listener, *listener.children(recursive=True)}
    return list(found - {psutil.Process()})


def cpu_s(processes: list[psutil.Process]) -> float | None:
    try:
        return sum(sum(process.cpu_times()[:2]) for process in processes) if processes else None
    except psutil.Error:
        return None


def cpu_s_since(processes: list[psutil.Process], before_s: float | None) -> float | None:
    after_s = cpu_s(processes)
    return None if before_s is None or after_s is None else round(after_s - before_s, 4)
