"""Many requests at once: what is asked, and what became of each."""

from typing import Literal, Protocol

from ovbench.schema.base import Frozen


class Load(Frozen):
    """One level of load."""


class LoadTest(Frozen):
    kind: Literal["load-test"] = "load-test"


class Submitter(Protocol):
    """Serves many requests at once."""
