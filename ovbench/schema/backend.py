"""What a worker runs a model with, and what it is told beforehand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ovbench.schema.base import Frozen
from ovbench.schema.case import Case, Formatting, Message, Workload
from ovbench.schema.description import Description
from ovbench.schema.machine import Device
from ovbench.schema.trial import Generation

TextSink = Callable[[str], bool]
"""Takes each piece of a streamed answer, and returns False to cancel the rest."""


class TurnInput(Frozen):
    """A turn's input, exactly as it will be sent."""

    token_ids: tuple[int, ...]
    """Empty where a server has no tokenizer to ask."""
    templated: bool
    tokenize_ms: float | None = None
    template_date: str | None = None
    made_up: str | None = None
    """Of a prompt that was made to a length: its text, with the template. A long one lacks its middle."""
    messages: tuple[Message, ...] | None = None
    """For a server's chat endpoint, which gets these in place of the ids."""
    text: str | None = None
    """For VLMPipeline or a server's completions endpoint, which gets this for the ids and may add a BOS."""
    as_written: "TurnInput | None" = None
    """Set where this input gets a new number before it in each trial: the input to send without one."""


class Shape(Frozen):
    batch: int = 1
    """Sequences that are held at once, beams included."""
    input_tokens: int
    new_tokens: int


class Demand(Frozen):
    """What a loaded model will be asked, so that its cache is sized once and never regrown in a trial."""

    shapes: tuple[Shape, ...]
    keep_history: bool = False
    """Let one turn reuse the work of the turn before, as a chat application does."""
    open_ended: bool = False
    """Longer inputs than `shapes` may come, so the cache has to be free to grow."""
    without_driver_cache: bool = False
    """A GPU's or NPU's driver keeps compiled kernels by itself, which would make a cold load warm."""
    draft_location: str | None = None
    lora_location: str | None = None
    compile_cache_location: str | None = None


@dataclass(frozen=True)
class MemoryNeed:
    """The least that is held. Repacked weights and activations come on top."""

    weights_bytes: float
    cache_bytes: float


class Backend(Protocol):
    def describe(self) -> Description:
        """Before `load`, only what the tokenizer and the model's files tell."""

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        """Apply the template, tokenize and check the length. Works before `load`."""

    def load(self, demand: Demand) -> None: ...

    def generate(
        self, workload: Workload, prepared: TurnInput, sink: TextSink | None = None
    ) -> Generation: ...

    def forget(self) -> None:
        """Drop all that is cached, so that the next request starts cold."""


class Tokenizing(Protocol):
    """A backend that has a tokenizer. None of this needs the weights."""

    def describe(self) -> Description: ...

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        """The text that `prepare` tokenizes; with `reply`, it ends where the model's answer starts."""

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]: ...

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str: ...


class Runtime(Protocol):
    """A module that offers backends. The worker imports it by name."""

    def list_devices(self) -> Sequence[Device]: ...

    def check_case(self, case: Case) -> None:
        """Raise InputError for settings that are sure to be refused."""

    def open_backend(self, case: Case, location: str) -> Backend: ...
