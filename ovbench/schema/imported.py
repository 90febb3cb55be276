"""A trial that another tool measured."""

from typing import Literal

from ovbench.schema.base import Frozen


class Imported(Frozen):
    kind: Literal["imported"] = "imported"
    source: str
    """The tool."""
    figures: dict[str, float]
    """By the keys of our metrics. What the tool does not report is absent."""
