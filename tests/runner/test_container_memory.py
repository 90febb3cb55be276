"""A container's memory limit counts, in either version of Linux's control groups."""

from types import SimpleNamespace

import psutil
import pytest

from ovbench.host import memory

GIB = 2**30


@pytest.fixture
def available_gib(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=60 * GIB))
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)

    def available_gib(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return memory.available_bytes() / GIB

    return available_gib


def version_2(folder, limit):
    return {
        f"{folder}memory.max": limit,
        f"{folder}memory.current": 4 * GIB,
        f"{folder}memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}\nslab_reclaimable {GIB}",
    }


def version_1(folder, limit):
    return {
        f"memory/{folder}memory.limit_in_bytes": limit,
        f"memory/{folder}memory.usage_in_bytes": 4 * GIB,
        f"memory/{folder}memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GIB}",
    }


@pytest.mark.parametrize(
    ("files", "expected_gib"),
    [
        ({}, 60),
        ({"own": "0::/", **version_2("", 8 * GIB)}, 7),
        ({"own": "0::/", **version_2("", "max")}, 60),
        ({"own": "0::/", **version_2("", 100 * GIB)}, 60),
        ({"own": "0::/pod/job", **version_2("pod/", 5 * GIB), **version_2("pod/job/", "max")}, 4),
        ({"own": "4:memory:/job\n3:cpu:/\n0::/", **version_1("job/", 8 * GIB)}, 7),
        ({"own": "4:memory:/docker/unseen", **version_1("", 8 * GIB)}, 7),
        ({"own": "4:memory:/", **version_1("", 2**63 - 4096)}, 60),
    ],
)
def test_the_tightest_limit_counts_and_cached_files_do_not(available_gib, files, expected_gib):
    assert available_gib(files) == expected_gib
