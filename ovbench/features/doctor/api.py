"""`ovbench.doctor`, the function of the Python API."""

import os
from collections.abc import Sequence
from typing import Any

from ovbench.features.doctor.from_result import resolve_result
from ovbench.features.doctor.run import DoctorRequest, diagnose
from ovbench.schema.model import Recipe, Weights
from ovbench.schema.plan import parse_settings
from ovbench.schema.progress import Progress


def doctor(
    model: str | os.PathLike[str],
    *,
    prompt: str | Sequence[str] = (),
    reference: str | os.PathLike[str] | None = None,
    device: str | None = None,
    weights: Weights | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Examine a model as `ovbench doctor` does, and return what its --json prints."""
    prompts = (prompt,) if isinstance(prompt, str) else tuple(prompt)
    reference_name = None if reference is None else os.fspath(reference)
    recipe = parse_settings(Recipe, {"weights": weights}) if weights else None
    request = DoctorRequest(os.fspath(model), prompts, reference_name, device, recipe, trust_remote_code)
    request = resolve_result(request, Progress())
    diagnosis = diagnose(request, Progress())
    return diagnosis.as_json() | {"fix": None}
