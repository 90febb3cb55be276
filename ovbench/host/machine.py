"""Describe this machine and this Python installation."""

import contextlib
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Literal

import psutil

from ovbench.host.privacy import is_credential
from ovbench.schema.machine import Device, Environment, Host
from ovbench.schema.text import shell_line
from ovbench.schema.version import __version__

_LIBRARIES = ("openvino", "openvino-genai", "openvino-tokenizers", "numpy")
_SPEED_VARIABLES = ("OMP_", "KMP_", "MKL_", "TBB_", "ONEDNN_", "DNNL_", "MALLOC_", "OV_", "LD_PRELOAD")


def describe_host() -> Host:
    process = psutil.Process()
    return Host(
        name=platform.node(),
        os=f"{platform.system()} {platform.release()}",
        architecture=platform.machine(),
        cpu=_cpu_name(),
        physical_cores=psutil.cpu_count(logical=False),
        logical_cores=psutil.cpu_count(),
        usable_cores=len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else None,
        memory_mb=psutil.virtual_memory().total >> 20,
    )


def describe_environment(devices: Sequence[Device]) -> Environment:
    versions = {"ovbench": __version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_SPEED_VARIABLES) and not is_credential(name, value)
    }
    return Environment(versions=versions, devices=tuple(devices), variables=variables)


def _cpu_name() -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "win32":
            import winreg

            path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        elif sys.platform == "darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        else:
            for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return platform.processor() or None


def install_hint(extra: Literal["export", "eval", "fleet"]) -> str:
    """Names the libraries, not "ovbench[extra]": no index holds ovbench, and its clone may be gone."""
    try:
        declared = [line.partition(";") for line in metadata.requires("ovbench") or ()]
    except metadata.PackageNotFoundError:
        declared = []
    libraries = [library for library, _, marker in declared if extra in marker]
    where = "" if libraries else ", in the clone of ovbench"
    command = shell_line([sys.executable, "-m", "pip", "install", *(libraries or [f".[{extra}]"])])
    return f"Install the {extra} extra{where}:\n  {command}"
