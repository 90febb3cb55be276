"""ovbench.doctor"""

import os
from collections.abc import Sequence
from typing import Any

from ovbench.features.doctor.run import DoctorRequest, diagnose, for_a_result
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
    request = DoctorRequest(
        os.fspath(model),
        (prompt,) if isinstance(prompt, str) else tuple(prompt),
        None if reference is None else os.fspath(reference),
        device,
        parse_settings(Recipe, {"weights": weights}) if weights else None,
        trust_remote_code,
    )
    return diagnose(for_a_result(request, Progress()), Progress()).as_json() | {"fix": None}
