"""The Runtime that the worker uses by default: OpenVINO's devices and a GenAI backend."""

import difflib
from pathlib import Path

import openvino as ov

from ovbench.backends.device_rules import ATTENTION, kind_of
from ovbench.backends.genai.backend import GenAIBackend
from ovbench.backends.genai.devices import list_devices
from ovbench.backends.genai.probe import probe
from ovbench.backends.library_errors import gist
from ovbench.schema.backend import Backend
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError

__all__ = ["check_case", "list_devices", "open_backend", "probe"]


def check_case(case: Case) -> None:
    for key, value in case.properties.items():
        if key == ATTENTION:
            if value not in ("PA", "SDPA"):
                raise InputError(f"there is no attention backend {value}.", "Choose PA or SDPA.")
        # AUTO and NPU pass keys on to layers that cannot be asked before a model is compiled.
        elif kind_of(case.device) in ("CPU", "GPU"):
            _check_property(case.device, key, value)


def open_backend(case: Case, location: str) -> Backend:
    if case.model.format == "server":
        # Only now, so that a worker in another environment needs no HTTP library.
        from ovbench.backends.openai.backend import ServerBackend

        return ServerBackend(case)
    return GenAIBackend(case, Path(location))


def _check_property(device: str, key: str, value: object) -> None:
    core = ov.Core()
    supported = core.get_property(device, "SUPPORTED_PROPERTIES")
    try:
        core.set_property(device, {key: value})
    except (RuntimeError, TypeError) as error:
        if key in supported:
            raise InputError(
                f"{device} refuses {key}={value}: {gist(error)}", "Give it another value."
            ) from None
        writable = [name for name, access in supported.items() if "W" in access]
        nearest = difflib.get_close_matches(key.upper(), writable, 1)
        fix = f"The nearest one is {nearest[0]}." if nearest else f"It has {', '.join(writable)}."
        raise InputError(f"{device} has no property {key}.", fix) from None
