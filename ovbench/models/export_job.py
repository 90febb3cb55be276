"""What the exporting process is told, and what it says back, one JSON line at a time."""

from pathlib import Path
from typing import Literal

from ovbench.schema.base import Frozen
from ovbench.schema.model import Recipe


class Job(Frozen):
    typed: str
    """The model as the user named it, for messages."""
    source: Path
    staging: Path
    recipe: Recipe
    trust_remote_code: bool
    check_only: bool = False
    """Stop once it is known that the architecture and the tokenizer are supported. Needs no weights."""

    @property
    def output(self) -> Path:
        return self.staging / "model"


class Event(Frozen):
    kind: Literal["stage", "note", "refused", "disk-full", "failed", "done"]
    text: str = ""
    fix: str = ""
    recipe: Recipe | None = None
    """With `done`: the recipe as it was applied."""
