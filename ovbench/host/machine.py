"""Describe this machine and this Python installation."""

import contextlib
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import psutil

from ovbench.host.privacy import is_credential
from ovbench.schema.machine import Device, Environment, Host
from ovbench.schema.version import __version__

_LIBRARIES = ("openvino", "openvino-genai", "openvino-tokenizers", "numpy")
# Environment variables whose names begin like this can change the speed.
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
# The keys are flags in /proc/cpuinfo.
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
    usable_cores = None
    if hasattr(process, "cpu_affinity"):
        usable_cores = len(process.cpu_affinity())
    return Host(
        name=platform.node(),
        os=f"{platform.system()} {platform.release()}",
        architecture=platform.machine(),
        cpu=_cpu_name(),
        physical_cores=psutil.cpu_count(logical=False),
        logical_cores=psutil.cpu_count(),
        usable_cores=usable_cores,
        memory_mb=psutil.virtual_memory().total // 2**20,
        instruction_sets=_instruction_sets(),
        power_plan=_power_plan(),
    )


def describe_environment(devices: Sequence[Device]) -> Environment:
    """Describe this Python environment: its library versions, and the variables that can change the speed."""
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
    """List the CPU's instruction sets that matter for inference. Only Linux reports them."""
    with contextlib.suppress(OSError):
        flags = set(Path("/proc/cpuinfo").read_text(encoding="utf-8").split())
        return tuple(name for flag, name in _INSTRUCTION_SETS.items() if flag in flags)
    return ()


def _power_plan() -> str | None:
    """Return the name of Windows' power plan, or Linux's CPU governors, or None if there are none to read."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "win32":
            command = ["powercfg", "/getactivescheme"]
            output = subprocess.check_output(command, encoding="oem", errors="replace")
            # The name stands in parentheses, and may hold some itself.
            _, _, after_opening = output.partition("(")
            name, _, _ = after_opening.rpartition(")")
            return name or None
        else:  # noqa: RET505 - mypy checks only the platform's own branch
            files = Path("/sys/devices/system/cpu/cpufreq").glob("policy*/scaling_governor")
            governors = {file.read_text(encoding="utf-8").strip() for file in files}
            return ", ".join(sorted(governors)) or None
    return None
