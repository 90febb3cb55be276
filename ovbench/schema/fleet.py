"""How a sweep is to be spread over hosts."""

from typing import Annotated

from pydantic import Field

from ovbench.schema.base import Frozen
from ovbench.schema.plan import Axis, Count, Name
from ovbench.schema.quantities import Seconds


class Spread(Frozen):
    """A field has the name of its command-line option."""

    hosts: Count = 1
    """The sweep starts once so many have joined."""
    wait: Seconds = 60.0
    """For those hosts, and for a lost one to come back."""
    share: Annotated[Axis[Name], Field(max_length=20)] = ()
    """The axes by whose values identical hosts divide the cases."""
