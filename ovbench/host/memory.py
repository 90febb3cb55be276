"""Find how much memory a new process can get, also inside a container, and how large the caches are.

A container's limit is set by a control group (cgroup) of Linux, which has two versions with different files.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class _Controller:
    """Where one version of Linux's control groups keeps its figures."""

    folder: str
    limit_file: str
    usage_file: str
    cache_keys: tuple[str, ...]
    """The counters in memory.stat of memory that can be reclaimed."""


_VERSION_1 = _Controller(
    folder="memory",
    limit_file="memory.limit_in_bytes",
    usage_file="memory.usage_in_bytes",
    cache_keys=("total_active_file", "total_inactive_file"),
)
_VERSION_2 = _Controller(
    folder="",
    limit_file="memory.max",
    usage_file="memory.current",
    cache_keys=("active_file", "inactive_file", "slab_reclaimable"),
)


def available_bytes() -> int:
    """Return what the system can give without swapping, or less where a control group sets a limit."""
    return min([psutil.virtual_memory().available, *_room_in_groups()])


def last_level_cache_bytes() -> int | None:
    """Return the size of all the processor's last-level caches together.

    Return None if /sys lists no cache, which is always so outside Linux.
    """
    # A shared cache is listed under each of its cores. Keying it by that list of cores counts it only once.
    sizes_by_level: dict[int, dict[str, int]] = {}
    for folder in Path("/sys/devices/system/cpu").glob("cpu*/cache/index*"):
        with contextlib.suppress(OSError, ValueError):
            level = int((folder / "level").read_text(encoding="ascii"))
            cores = (folder / "shared_cpu_list").read_text(encoding="ascii").strip()
            size_kib = int((folder / "size").read_text(encoding="ascii").strip().removesuffix("K"))
            sizes_by_level.setdefault(level, {})[cores] = 1024 * size_kib
    if not sizes_by_level:
        return None
    last_level_sizes = sizes_by_level[max(sizes_by_level)]
    return sum(last_level_sizes.values()) or None


def _room_in_groups() -> Iterator[int]:
    """Yield the bytes that are left under each control group that limits this process's memory."""
    try:
        memberships = _OWN_GROUPS.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if "memory" in controllers.split(","):
            controller = _VERSION_1
        elif not controllers:
            controller = _VERSION_2
        else:
            continue
        # Any ancestor group may hold the limit. A container often sees only its own group, as the root.
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            room = _room_in(_GROUPS / controller.folder / level, controller)
            if room is not None:
                yield room


def _room_in(group: Path, controller: _Controller) -> int | None:
    """Return the bytes that are left under a group's limit, or None if it has no limit that we can read."""
    try:
        limit = int((group / controller.limit_file).read_bytes())
        usage = int((group / controller.usage_file).read_bytes())
        lines = (group / "memory.stat").read_text(encoding="ascii").splitlines()
    except (OSError, ValueError):
        # The group is not visible here, or its limit is "max".
        return None
    counters = dict(line.split() for line in lines)
    # The usage counts cached files and folders, which give way to a process that needs the room.
    cached = sum(int(counters.get(key, 0)) for key in controller.cache_keys)
    return max(0, limit - usage + cached)
