"""OpenVINO's real GPU plugin, GenAI's real NPU pipeline and Windows Python, with no true timings."""

import os
from pathlib import Path

import pytest

from tests.commands import ROOT

HOME = ROOT / ".venv" / "emulated"


def installed(name):
    """Without it a test is left out, but never in CI."""
    if not (HOME / name).exists():
        assert not os.environ.get("OVBENCH_TEST_EVERYTHING"), f"{HOME / name} is missing"
        pytest.skip("it needs the emulators that tests/emulated/set-up installs")
    return HOME / name


@pytest.fixture
def npu(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("devices")))
    monkeypatch.chdir(tmp_path)
    return "NPU"


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def gpu(npu, kernel_cache, monkeypatch):
    """Intel's OpenCL runtime for CPUs, which as_gpu.c presents as a GPU."""
    shim, libraries = installed("gpu/as_gpu.so"), HOME / "gpu" / "lib"
    monkeypatch.setenv("OCL_ICD_FILENAMES", str(libraries / "libintelocl.so"))
    monkeypatch.setenv("KERNEL_CACHE", str(kernel_cache))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries))
    # That runtime needs a newer TBB than the one in OpenVINO's wheel.
    monkeypatch.setenv("LD_PRELOAD", f"{shim} {libraries / 'libtbb.so.12'}")
    return "GPU"


@pytest.fixture
def windows_python(monkeypatch):
    """The start of a command."""
    home = installed("windows/ready").parent
    monkeypatch.setenv("WINEPREFIX", str(home / "prefix"))
    monkeypatch.setenv("WINEDEBUG", "-all")
    # Microsoft's own C runtime, which comes with that Python, before Wine's.
    runtime = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1,concrt140=n,b"
    monkeypatch.setenv("WINEDLLOVERRIDES", f"mscoree,mshtml=;{runtime}")
    for name in list(os.environ):
        if name.startswith(("OVBENCH_", "PYTEST_")):
            monkeypatch.delenv(name)
    return ["wine", str(home / "python" / "python.exe")]
