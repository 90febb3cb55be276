"""Ask a device whether it takes the properties of a case, before a model is compiled."""

import difflib

import openvino as ov

from ovbench.devices import ATTENTION, kind_of
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError, short_message


def check_case(case: Case) -> None:
    """Raise InputError if the case has an OpenVINO property, or a value, that its device refuses."""
    for key, value in case.properties.items():
        # GenAI reads this key itself. Its backends are PagedAttention and scaled dot-product attention.
        if key == ATTENTION:
            if value not in ("PA", "SDPA"):
                raise InputError(f"there is no attention backend {value}.", "Choose PA or SDPA.")
        # AUTO and NPU pass keys on to layers that cannot be asked before a model is compiled.
        elif kind_of(case.device) in ("CPU", "GPU"):
            _check_property(case.device, key, value)


def _check_property(device: str, key: str, value: object) -> None:
    core = ov.Core()
    supported = core.get_property(device, "SUPPORTED_PROPERTIES")
    try:
        core.set_property(device, {key: value})
    except (RuntimeError, TypeError) as error:
        if key in supported:
            raise InputError(
                f"{device} refuses {key}={value}: {short_message(error)}", "Give it another value."
            ) from None
        writable = [name for name, access in supported.items() if "W" in access]
        nearest = difflib.get_close_matches(key.upper(), writable, n=1)
        fix = f"The nearest one is {nearest[0]}." if nearest else f"It has {', '.join(writable)}."
        raise InputError(f"{device} has no property {key}.", fix) from None
