"""A converted tokenizer can crash a release that is older than its converter, as 2026.4's does 2026.3."""

import re

from ovbench.schema.machine import Environment
from ovbench.schema.model import ModelInfo

_PACKAGE = "openvino-tokenizers"


def tokenizer_is_newer(model: ModelInfo, environment: Environment) -> str | None:
    """The release that converted the model's tokenizer, if that is newer than the environment's."""
    converter, runtime = (
        _release(versions.get(_PACKAGE, "")) for versions in (model.exporter_versions, environment.versions)
    )
    return ".".join(map(str, converter)) if runtime and converter > runtime else None


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
