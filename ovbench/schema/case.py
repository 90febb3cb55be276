"""What needs a process of its own (Case), and what is asked of it once loaded (Workload)."""

from typing import Any, Literal

from pydantic import Field

from ovbench.schema.base import Frozen, content_id
from ovbench.schema.input_limits import MAX_TOKENS
from ovbench.schema.model import ModelInfo, Pooling
from ovbench.schema.scheduler import Scheduler

Mode = Literal["fixed", "eos"]
LoraMode = Literal["auto", "fuse", "static", "static_rank", "dynamic"]
Scalar = bool | int | float | str
_NOT_IDENTITY: dict[str, Any] = {"model": True, "speculation": {"draft"}, "lora": {"source", "name"}}
_MEDIA_PATHS: dict[str, Any] = {"prompt": {"images": {"__all__": {"path"}}}, "audio": {"path"}}


class Message(Frozen):
    role: Literal["system", "user", "assistant"]
    content: str


class Media(Frozen):
    """A picture or a sound. The result holds its name and its hash, but not the file."""

    path: str
    content_hash: str


class Prompt(Frozen):
    """One question, or a conversation in which the model answers each of the user's turns."""

    id: str = Field(min_length=1)
    turns: tuple[str, ...] = Field(min_length=1)
    history: tuple[Message, ...] = ()
    """Given messages that stand before the first turn, such as a system prompt or examples."""
    images: tuple[Media, ...] = ()
    """They stand before the text of the first turn."""
    json_schema: str | None = None
    """As JSON text. Each answer has to follow it."""
    max_new_tokens: int | None = Field(default=None, gt=0, le=MAX_TOKENS)
    """The length that the prompt asks for. In a Workload this is unset, and the Workload has the length."""
    raw: bool = False
    """The prompt asks for no chat template. In a Workload this is unset too, and its Formatting says so."""


class Speculation(Frozen):
    """Guess several tokens and check them in one step: from a draft model, or else from the prompt."""

    tokens: int
    draft: ModelInfo | None = None
    lookup_ngram: int | None = None
    draft_device: str | None = None
    """None is the device of the main model."""
    confidence: float | None = None
    """The draft model goes on guessing while it is this sure, instead of for `tokens` tokens."""


class Adapter(Frozen):
    source: str
    name: str
    content_hash: str
    alpha: float
    mode: LoraMode = "auto"


class Case(Frozen):
    label: str
    model: ModelInfo
    device: str = "CPU"
    threads: int | None = None
    properties: dict[str, Scalar] = {}
    """OpenVINO properties, as given to the pipeline."""
    prefix_cache: bool = False
    scheduler_config: Scheduler | None = None
    speculation: Speculation | None = None
    lora: Adapter | None = None
    compile_cache: Literal["off", "cold", "warm"] = "off"
    pooling: Pooling | None = None
    """In place of what an embedding model's files ask for."""
    python: str | None = None
    """The name of the Python environment that the worker runs in, where the plan chose one."""
    borrows_tokenizer: bool = False
    """That environment is too old for the model's tokenizer, and gets its token ids from ours."""

    @property
    def id(self) -> str:
        """The same for the same label, settings and model content, wherever the files lie."""
        settings = self.model_dump(mode="json", exclude=_NOT_IDENTITY, exclude_defaults=True)
        models = (self.model, self.speculation.draft if self.speculation else None)
        return content_id(
            settings, [model.content_hash or (model.source, model.recipe) for model in models if model]
        )


class Formatting(Frozen):
    """How messages become the text that is tokenized."""

    raw: bool = False
    require_template: bool = False
    system: str | None = None
    chat_template: str | None = None
    """Jinja source that stands in for the model's own."""
    variables: dict[str, Scalar] = {}
    """Given to the template, such as enable_thinking."""


class Sampling(Frozen):
    """Temperature 0 is greedy. Nothing is inherited from the model's generation_config.json."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    repetition_penalty: float = 1.0
    seed: int = 0


class Workload(Frozen):
    prompt: Prompt
    input_tokens: int | None = None
    """Repeat or cut the prompt's text to exactly this many tokens, template included."""
    max_input_tokens: int | None = None
    """Send only the first so many tokens, even if that cuts the template."""
    depth: int = 0
    """Put this many tokens of `filler` before the prompt's text."""
    filler: str | None = None
    mode: Mode = "eos"
    max_new_tokens: int = 128
    batch: int = 1
    beams: int = 1
    formatting: Formatting = Formatting()
    sampling: Sampling = Sampling()
    stop_tokens: tuple[str, ...] = ()
    """End tokens beside the model's own, each as its text or its id."""
    stop_strings: tuple[str, ...] = ()
    interactive: bool = False
    """The turns were typed one by one, and the cache was kept throughout."""
    image_size: int | None = None
    """Send a made-up square picture of so many pixels with the prompt."""
    json_schema: str | None = None
    """The name of the prompt's schema."""
    documents: tuple[str, ...] = ()
    """For a reranker, whose query is the prompt."""
    audio: Media | None = None
    """For a speech model. Without it, the built-in sound."""
    language: str | None = None
    transcript: str | None = None

    @property
    def id(self) -> str:
        """The same wherever its pictures or its sound lie."""
        return content_id(self.model_dump(mode="json", exclude=_MEDIA_PATHS, exclude_defaults=True))

    @property
    def image_count(self) -> int:
        return len(self.prompt.images) + bool(self.image_size)

    @property
    def is_conversation(self) -> bool:
        return self.interactive or len(self.prompt.turns) > 1
