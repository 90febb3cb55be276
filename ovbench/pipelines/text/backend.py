"""The module that a worker imports for language models. It offers what the `Runtime` protocol asks for."""

from pathlib import Path

from ovbench.pipelines.genai.loading import list_devices
from ovbench.pipelines.genai.properties import check_case
from ovbench.pipelines.text.llm import GenAIBackend
from ovbench.schema.backend import Backend
from ovbench.schema.case import Case

__all__ = ["check_case", "list_devices", "open_backend"]


def open_backend(case: Case, location: str) -> Backend:
    """Open the model at `location`. This loads its tokenizer, but not yet its weights."""
    if case.model.kind == "vision":
        from ovbench.pipelines.text.vision import VisionBackend

        return VisionBackend(case, Path(location))
    return GenAIBackend(case, Path(location))
