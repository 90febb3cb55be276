"""The protocols through which a worker process runs a model, and the types that they are given.

A `Runtime` opens a `Backend` for one case. The worker lets it `prepare` each input, tells it in `load` what
will be asked of it, and then calls `generate` for each trial.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ovbench.schema.base import Frozen
from ovbench.schema.case import Case, Formatting, Message, Workload
from ovbench.schema.description import Description
from ovbench.schema.machine import Device
from ovbench.schema.trial import Generation

TextSink = Callable[[str], bool]
"""A function that takes each piece of a streamed answer, and returns False to cancel the rest."""


class TurnInput(Frozen):
    """The input for one turn of a prompt, exactly as it will be sent."""

    token_ids: tuple[int, ...]
    """The input's tokens. It is empty where a server has no tokenizer to ask."""
    templated: bool
    """Whether a chat template was applied."""
    tokenize_ms: float | None = None
    template_date: str | None = None
    """The date that the chat template was given as today's, if it uses one."""
    made_up: str | None = None
    """The text of a prompt made for --input-tokens, with the template. A long text has its middle cut out."""
    messages: tuple[Message, ...] | None = None
    """The messages that a server's chat endpoint gets in place of the ids."""
    tools: str | None = None
    """The tools that it gets with them, as JSON text."""
    text: str | None = None
    """The text for VLMPipeline, a completions endpoint or a ChatHistory. The first two may add a BOS."""
    ending: str | None = None
    """The input's last few tokens as text, from a server that has a tokenizer. They may open a thought."""
    silence_limit_s: float | None = None
    """How long a server may be silent, for a request that has no deadline as a trial has."""
    as_written: "TurnInput | None" = None
    """The plain input, where this one starts with a new number in each trial to defeat a server's cache."""


class Shape(Frozen):
    """The size of one request."""

    batch: int = 1
    """The number of sequences that are held at once, beams included."""
    input_tokens: int
    new_tokens: int
    beams: int = 1
    """How many of the sequences share each input, which is read once for them all."""


class Demand(Frozen):
    """What a loaded model will be asked, so that its cache is sized once and never regrown in a trial."""

    shapes: tuple[Shape, ...]
    keep_history: bool = False
    """Whether a turn may reuse the work of the turn before, as in a chat application."""
    open_ended: bool = False
    """Whether longer inputs than `shapes` may come, so that the cache has to be free to grow."""
    is_load_test: bool = False
    """Whether the requests are batched continuously, which reads long prompts a few tokens at a time."""
    without_driver_cache: bool = False
    """Whether to turn off a GPU or NPU driver's own cache of kernels, which would make a cold load warm."""
    draft_location: str | None = None
    """The path of the draft model. The next two are those of the LoRA adapter and the compile cache."""
    lora_location: str | None = None
    compile_cache_location: str | None = None


@dataclass(frozen=True)
class MemoryNeed:
    """The memory that a loaded case takes on one device. What is not known for a device is 0."""

    weights_bytes: float = 0
    """The weights as the device computes with them. A CPU repacks them into a copy of its own."""
    cache_bytes: float = 0
    activation_bytes: float = 0
    runtime_bytes: float = 0
    """The worker process without its model: Python, OpenVINO and the tokenizer."""
    mapped_bytes: float = 0
    """The file of the weights, which is mapped into memory and no longer read once they are repacked."""

    @property
    def least_bytes(self) -> float:
        """What has to fit. The system takes the mapped file's pages back when it needs the room."""
        return self.weights_bytes + self.cache_bytes + self.activation_bytes + self.runtime_bytes

    @property
    def total_bytes(self) -> float:
        """The peak of resident memory where there is room to spare."""
        return self.least_bytes + self.mapped_bytes

    def __add__(self, other: "MemoryNeed") -> "MemoryNeed":
        return MemoryNeed(*map(operator.add, vars(self).values(), vars(other).values()))


class Backend(Protocol):
    """One case's model, in the worker process or behind a server."""

    def describe(self) -> Description:
        """Report what really runs. Before `load`, that is only what the tokenizer and the files tell."""

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        """Apply the template, tokenize and check the length. This works before `load`."""

    def load(self, demand: Demand) -> None:
        """Load the model, ready for the requests that `demand` announces."""

    def generate(self, workload: Workload, prepared: TurnInput, sink: TextSink | None = None) -> Generation:
        """Generate one answer and time it. With a `sink`, the text is streamed to that."""

    def forget(self) -> None:
        """Drop all that is cached, so that the next request starts cold."""


class Tokenizing(Protocol):
    """A backend that has a tokenizer. None of this needs the weights."""

    def describe(self) -> Description: ...

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        """Return the text that `prepare` tokenizes. With `reply`, it ends where the answer starts."""

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]: ...

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str: ...


class Runtime(Protocol):
    """A module that offers backends. The worker imports it by name."""

    def list_devices(self) -> Sequence[Device]: ...

    def check_case(self, case: Case) -> None:
        """Raise InputError for settings that are sure to be refused."""

    def open_backend(self, case: Case, location: str) -> Backend:
        """Make the backend of a case, not yet loaded. `location` is the model's path or address."""
