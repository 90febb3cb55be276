"""What a model is asked."""

from typing import Literal

from pydantic import Field

from ovbench.schema.base import Frozen


class Message(Frozen):
    role: Literal["system", "user", "assistant"]
    content: str


class Prompt(Frozen):
    """One question, or a conversation in which the model answers each of the user's turns."""

    id: str = Field(min_length=1)
    turns: tuple[str, ...] = Field(min_length=1)
    history: tuple[Message, ...] = ()
    """Given messages that stand before the first turn, such as a system prompt or examples."""
