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
_SPEED_VARIABLES = (
    "OMP_",
    "KMP_",
    "MKL_",
    "TBB_",
    "ONEDNN_",
    "DNNL_",
    "MALLOC_",
    "OV_",
    "NEO_",
    "LD_PRELOAD",
)
# By their flags in /proc/cpuinfo.
_INSTRUCTION_SETS = {
    "avx2": "AVX2",
    "avx_vnni": "AVX-VNNI",
    "avx512f": "AVX-512",
    "avx512_vnni": "AVX-512 VNNI",
    "avx512_bf16": "AVX-512 BF16",
    "amx_int8": "AMX INT8",
    "amx_bf16": "AMX BF16",
    "amx_fp16": "AMX FP16",
    "asimd": "NEON",
    "i8mm": "I8MM",
    "sve": "SVE",
}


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
        instruction_sets=_instruction_sets(),
        power_plan=_power_plan(),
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


def _instruction_sets() -> tuple[str, ...]:
    with contextlib.suppress(OSError):
        flags = set(Path("/proc/cpuinfo").read_text(encoding="utf-8").split())
        return tuple(name for flag, name in _INSTRUCTION_SETS.items() if flag in flags)
    return ()


def _power_plan() -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "win32":
            said = subprocess.check_output(["powercfg", "/getactivescheme"], encoding="oem", errors="replace")
            return said.partition("(")[2].rpartition(")")[0] or None
        else:  # noqa: RET505 - mypy checks only the platform's own branch
            files = Path("/sys/devices/system/cpu/cpufreq").glob("policy*/scaling_governor")
            return ", ".join(sorted({file.read_text(encoding="utf-8").strip() for file in files})) or None
    return None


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
