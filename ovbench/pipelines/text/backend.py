"""The Runtime of language models: the devices, the check of their settings, and the backend to open."""

from pathlib import Path

from ovbench.pipelines.genai.loading import list_devices
from ovbench.pipelines.genai.properties import check_case
from ovbench.pipelines.text.llm import GenAIBackend
from ovbench.schema.backend import Backend
from ovbench.schema.case import Case

__all__ = ["check_case", "list_devices", "open_backend"]


def open_backend(case: Case, location: str) -> Backend:
    if case.model.kind == "vision":
        from ovbench.pipelines.text.vision import VisionBackend

        return VisionBackend(case, Path(location))
    return GenAIBackend(case, Path(location))
