"""The two halves of every measurement: the `Case` and the `Workload`.

A case is a model with a device and settings, which needs a worker process of its own. A workload is what is
asked of a loaded case: a prompt, a length and a mode.
"""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ovbench.schema.base import Frozen, content_id
from ovbench.schema.functions import Functions
from ovbench.schema.input_limits import MAX_TOKENS
from ovbench.schema.model import Head, ModelInfo, Pooling
from ovbench.schema.scheduler import Scheduler

Mode = Literal["fixed", "eos"]
"""In fixed mode, exactly `max_new_tokens` are generated. In eos mode, an end token stops the answer."""
LoraMode = Literal["auto", "fuse", "static", "static_rank", "dynamic"]
Role = Literal["system", "user", "assistant", "tool"]
Scalar = bool | int | float | str
DEFAULT_NEW_TOKENS = 128
THINKING_SWITCHES = ("enable_thinking", "thinking")
"""The variables by which templates turn thinking on and off. A template reads one of them at most."""
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""The names under which recordings hold an earlier answer's thought, and templates look for it."""
# The fields that are left out of the ids, as pydantic's `exclude` takes them, since they hold paths.
# `Case.id` adds the models back by their content.
_NOT_IN_CASE_ID: dict[str, Any] = {"model": True, "speculation": {"draft"}, "lora": {"source", "name"}}
_NOT_IN_WORKLOAD_ID: dict[str, Any] = {
    "prompt": {"images": {"__all__": {"path"}}},
    "audio": {"path"},
    # It is the same work for any model that does not think.
    "has_default_length": True,
}


class Message(Frozen):
    role: Role
    content: str
    thought: str | None = None
    """What the assistant thought before it said this. A chat template decides whether that is sent again."""
    tool_calls: Functions | None = None
    """The calls that the assistant made."""
    has_null_content: bool = False
    """Whether the empty content beside those calls was written as null. Some templates tell the two apart."""
    tool_call_id: str | None = None
    """For a tool's result, the id of the call that it answers."""
    name: str | None = None
    """For a tool's result, the name of the tool."""

    @property
    def characters(self) -> int:
        return len(self.content) + len(self.thought or "") + len(self.tool_calls or "")


def turn_positions(messages: Sequence[Message]) -> list[int]:
    """Find the turns of a recorded conversation: the messages that the assistant answered, and the last."""
    positions = []
    for position, message in enumerate(messages):
        is_last = position == len(messages) - 1
        if message.role in ("user", "tool") and (is_last or messages[position + 1].role == "assistant"):
            positions.append(position)
    return positions


class Media(Frozen):
    """A picture or a sound. The result holds its name and its hash, but not the file."""

    path: str
    content_hash: str


class Prompt(Frozen):
    """One question, or a conversation in which the model answers each turn."""

    id: str = Field(min_length=1)
    turns: tuple[str, ...] = Field(min_length=1)
    history: tuple[Message, ...] = ()
    """The messages that stand before the first turn, such as a system prompt or examples."""
    recorded: tuple[Message, ...] = ()
    """The messages from the first turn on, where `turns`, which has only texts, cannot say them all.

    A turn can then be a tool's result, and the answers between the turns are sent in place of the model's.
    """
    tools: Functions | None = None
    """The tools that the model may call. In a Workload this is unset, and its Formatting has them."""
    images: tuple[Media, ...] = ()
    """The pictures, which stand before the text of the first turn."""
    json_schema: str | None = None
    """The JSON Schema that each answer has to follow, as JSON text."""
    max_new_tokens: int | None = Field(default=None, gt=0, le=MAX_TOKENS)
    """The length that the prompt asks for. In a Workload this is unset, and the Workload has the length."""
    raw: bool = False
    """Whether it asks for no chat template. In a Workload this is unset too, and its Formatting says so."""

    @model_validator(mode="after")
    def _require_recorded_turns(self) -> Self:
        texts = tuple(self.recorded[position].content for position in turn_positions(self.recorded))
        # A load test keeps only the first turn.
        if self.recorded and texts[: len(self.turns)] != self.turns:
            raise ValueError("should have the texts of its recorded turns as its turns")
        return self

    @property
    def characters(self) -> int:
        """The length of all its text."""
        messages = (*self.history, *self.recorded)
        characters = len(self.tools or "") + sum(message.characters for message in messages)
        if self.recorded:
            return characters
        return characters + sum(len(turn) for turn in self.turns)

    def messages_after(self, answers: Sequence[Message]) -> list[Message]:
        """Return the messages from the first turn up to the one that follows the model's `answers`."""
        if self.recorded:
            position = turn_positions(self.recorded)[len(answers)]
            return list(self.recorded[: position + 1])
        messages = [Message(role="user", content=self.turns[0])]
        for answer, question in zip(answers, self.turns[1:], strict=False):
            messages += [answer, Message(role="user", content=question)]
        return messages


class Speculation(Frozen):
    """The settings of speculative decoding, in which several draft tokens are checked in one step.

    The draft tokens come from a draft model or head, or else from a lookup in the prompt.
    """

    tokens: int
    """The number of draft tokens for each step."""
    draft: ModelInfo | None = None
    lookup_ngram: int | None = None
    """The longest n-gram that prompt lookup searches for. None means that there is no lookup."""
    draft_device: str | None = None
    """The draft model's device. None means that of the main model."""
    confidence: float | None = None
    """If set, the draft model goes on drafting while it is this sure, instead of for `tokens` tokens."""
    tree_depth: int | None = None
    """If set, an EAGLE-3 head drafts a tree of this depth, of which the best `tokens` tokens are checked."""
    branching_factor: int | None = None
    """The number of branches at each level of that tree. None means 1."""

    @property
    def head(self) -> Head | None:
        """The kind of head that drafts, or None for a whole draft model and for prompt lookup."""
        return self.draft.head if self.draft else None


class Adapter(Frozen):
    """A LoRA adapter."""

    source: str
    name: str
    content_hash: str
    alpha: float
    mode: LoraMode = "auto"


class Case(Frozen):
    """A model with all the settings that are fixed when it is loaded."""

    label: str
    """The name that the user gave to the model, or else the model's own name. Several cases can share it."""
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
    """The pooling to use in place of what an embedding model's files ask for."""
    python: str | None = None
    """The name of the Python environment that the worker runs in, where the plan chose one."""
    borrows_tokenizer: bool = False
    """Whether that environment is too old for the model's tokenizer, and gets its token ids from ours."""

    @property
    def models(self) -> list[ModelInfo]:
        """Its model, and its draft model if it has one."""
        if self.speculation and self.speculation.draft:
            return [self.model, self.speculation.draft]
        return [self.model]

    @property
    def size_mb(self) -> float | None:
        """The size of its model's weights. An MTP head is part of a model, and counts where it drafts."""
        if self.speculation and self.speculation.head == "mtp":
            return sum(model.size_mb or 0 for model in self.models)
        return self.model.size_mb

    @property
    def id(self) -> str:
        """An id that is the same for the same label, settings and model content, wherever the files lie."""
        settings = self.model_dump(mode="json", exclude=_NOT_IN_CASE_ID, exclude_defaults=True)
        # A model without files to hash, such as a server's, is known by its source and its export settings.
        contents = [model.content_hash or (model.source, model.recipe) for model in self.models]
        return content_id(settings, contents)


class Formatting(Frozen):
    """How messages become the text that is tokenized."""

    raw: bool = False
    """Whether the text is sent without a chat template."""
    require_template: bool = False
    """Whether a model without a chat template is refused, instead of being sent bare text."""
    system: str | None = None
    chat_template: str | None = None
    """Jinja source that stands in for the model's own."""
    variables: dict[str, Scalar] = {}
    """Variables for the template. --thinking adds the template's own switch to these."""
    tools: Functions | None = None
    """The prompt's tools, which the template writes into the text."""


class Sampling(Frozen):
    """How tokens are chosen. Temperature 0 is greedy. Nothing comes from generation_config.json."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    repetition_penalty: float = 1.0
    seed: int = 0


class Workload(Frozen):
    """One piece of work for a loaded case: a prompt with all the settings of a request."""

    prompt: Prompt
    input_tokens: int | None = None
    """If set, the prompt's text is repeated or cut to exactly this many tokens, template included."""
    max_input_tokens: int | None = None
    """If set, only the first so many tokens are sent, even if that cuts the template."""
    depth: int = 0
    """The number of tokens of `filler` to put before the prompt's text."""
    filler: str | None = None
    mode: Mode = "eos"
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    has_default_length: bool = False
    """Whether this is eos mode and nobody chose its limit, which is then raised for a model that thinks."""
    thinking: bool | None = None
    """The value of --thinking. `formatting.variables` has the switches that tell it to the template."""
    batch: int = 1
    beams: int = 1
    formatting: Formatting = Formatting()
    sampling: Sampling = Sampling()
    stop_tokens: tuple[str, ...] = ()
    """End tokens beside the model's own, each as its text or its id."""
    stop_strings: tuple[str, ...] = ()
    interactive: bool = False
    """Whether the turns were typed one by one, and the cache was kept throughout."""
    image_size: int | None = None
    """The side in pixels of a made-up square picture that is sent with the prompt."""
    json_schema: str | None = None
    """The name of the JSON Schema whose text is in `prompt.json_schema`."""
    documents: tuple[str, ...] = ()
    """What a reranker ranks. Its query is the prompt."""
    audio: Media | None = None
    """The recording for a speech model. None means the built-in sound."""
    language: str | None = None
    transcript: str | None = None
    """What is said in `audio`, for the word error rate."""

    @property
    def id(self) -> str:
        """An id that is the same for the same content, wherever its pictures or its sound lie."""
        content = self.model_dump(mode="json", exclude=_NOT_IN_WORKLOAD_ID, exclude_defaults=True)
        return content_id(content)

    @property
    def has_raised_limit(self) -> bool:
        """Whether `max_new_tokens` has been raised from its default, for a model that thinks."""
        return self.has_default_length and self.max_new_tokens > DEFAULT_NEW_TOKENS

    @property
    def users_variables(self) -> dict[str, Scalar]:
        """The variables of --template-var, without the switches that --thinking has added."""
        ours = () if self.thinking is None else THINKING_SWITCHES
        return {name: value for name, value in self.formatting.variables.items() if name not in ours}

    @property
    def image_count(self) -> int:
        """The number of pictures that are sent: the prompt's own, and a made-up one."""
        made_up = 1 if self.image_size else 0
        return len(self.prompt.images) + made_up

    @property
    def is_conversation(self) -> bool:
        return self.interactive or len(self.prompt.turns) > 1

    @property
    def is_replay(self) -> bool:
        """Whether it is a conversation whose turns follow recorded answers, and not the model's own."""
        return self.is_conversation and bool(self.prompt.recorded)
