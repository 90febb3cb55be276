"""The JSON that servers answer with, as far as ovbench reads it. Any other field is ignored."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field

T = TypeVar("T")
Count = Annotated[int, Field(ge=0, lt=2**31)]
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list that fails at its first wrong item. An error for each would take far more memory than the text."""
_MOST_CHOICES = 100


class ModelFacts(BaseModel):
    """What llama-server lists about a model's file.

    Every field goes into the content hash of a served model, and so into the ids of its cases.
    """

    n_vocab: Count | None = None
    n_params: int | None = None
    size: int | None = None


class ListedModel(BaseModel):
    """One entry of /models."""

    id: str
    owned_by: str | None = None
    aliases: Items[str] | None = None
    max_model_len: Count | None = None
    meta: ModelFacts | None = None


class Listing(BaseModel):
    """The answer of /models."""

    data: Items[ListedModel] | None
    """It is null where Ollama has no models."""


class SlotSettings(BaseModel):
    n_ctx: Count | None = None


class Props(BaseModel):
    """The answer of llama-server's /props."""

    default_generation_settings: SlotSettings = SlotSettings()
    total_slots: Count | None = None
    chat_template: str | None = None
    bos_token: str | None = None
    eos_token: str | None = None
    build_info: str | None = None
    model_path: str | None = None


class Version(BaseModel):
    version: str | None = None


class Tokens(BaseModel):
    """The answer of /tokenize."""

    tokens: Items[Count]


class Text(BaseModel):
    """The answer of /detokenize or /apply-template. Which field holds the text depends on the endpoint."""

    content: str | None = None
    prompt: str | None = None


class PromptDetails(BaseModel):
    cached_tokens: Count | None = None


class CompletionDetails(BaseModel):
    reasoning_tokens: Count | None = None


class Usage(BaseModel):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: CompletionDetails | None = None

    @property
    def reasoning_tokens(self) -> int:
        """The tokens of thought, or 0 if the server does not count them apart. Gemini's are in the total."""
        details = self.completion_tokens_details or CompletionDetails()
        return details.reasoning_tokens or self.tokens_only_in_total or 0

    @property
    def tokens_only_in_total(self) -> int | None:
        """The tokens that are neither the prompt's nor the completion's, or None if a count is missing."""
        if not self.total_tokens or not self.prompt_tokens or self.completion_tokens is None:
            return None
        surplus = max(self.total_tokens - self.prompt_tokens - self.completion_tokens, 0)
        # A gateway may leave the cached tokens out of the prompt's.
        details = self.prompt_tokens_details or PromptDetails()
        return 0 if surplus == details.cached_tokens else surplus

    @property
    def output_tokens(self) -> int | None:
        """All the tokens that were written. Some servers leave the thought out of `completion_tokens`."""
        if self.completion_tokens is None:
            return None
        total_has_both = self.tokens_only_in_total == self.reasoning_tokens
        if total_has_both or self.reasoning_tokens > self.completion_tokens:
            return self.completion_tokens + self.reasoning_tokens
        return self.completion_tokens


class Timings(BaseModel):
    cache_n: int | None = None
    """How many of the prompt's tokens llama-server took from its cache."""
    predicted_n: int | None = None
    """How many tokens it has written so far."""
    draft_n: Count | None = None
    """How many tokens its speculative decoding has drafted so far."""
    draft_n_accepted: Count | None = None


class Function(BaseModel):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    """A part of their JSON text, or from Ollama the whole object."""


class ToolCall(BaseModel):
    """A tool call, or a part of one."""

    index: int | None = None
    id: str | None = None
    function: Function | None = None


class TextPart(BaseModel):
    """A part of a text that comes as a list. One that is encrypted has no text."""

    text: str | None = None
    summary: str | None = None


class ContentPart(TextPart):
    """A part of Mistral's content, which holds either text or thought."""

    thinking: str | Items[TextPart] | None = None


def _joined(parts: str | Sequence[TextPart] | None) -> str:
    if isinstance(parts, str):
        return parts
    return "".join(part.text or part.summary or "" for part in parts or ())


class Delta(BaseModel):
    content: str | Items[ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: Items[TextPart] | None = None
    thinking: str | None = None
    tool_calls: Items[ToolCall] | None = None
    function_call: Function | None = None
    """The older form of `tool_calls`."""

    @property
    def thought(self) -> str:
        """The thought of the first field that has any, since some servers send it in two."""
        if isinstance(self.content, list):
            in_content = "".join(_joined(part.thinking) for part in self.content)
        else:
            in_content = ""
        as_text = self.reasoning_content or self.reasoning or self.thinking
        return as_text or _joined(self.reasoning_details) or in_content

    @property
    def content_text(self) -> str:
        return _joined(self.content)

    @property
    def calls(self) -> list[ToolCall]:
        if self.function_call and not self.tool_calls:
            return [ToolCall(index=0, function=self.function_call)]
        return self.tool_calls or []


class Choice(BaseModel):
    delta: Delta | None = None
    text: str | None = None
    token_ids: Items[Count] | None = None
    finish_reason: str | None = None


class Chunk(BaseModel):
    """One event of a streamed completion, or the whole of one that was not streamed."""

    choices: Annotated[Items[Choice], Field(max_length=_MOST_CHOICES)] | None = None
    usage: Usage | None = None
    timings: Timings | None = None
    error: Any = None
    object: str | None = None
    system_fingerprint: str | None = None


class OllamaMessage(BaseModel):
    content: str = ""
    thinking: str = ""
    tool_calls: Items[ToolCall] | None = None


class OllamaLine(BaseModel):
    """One line of the stream of Ollama's /api/chat or /api/generate."""

    message: OllamaMessage | None = None
    response: str = ""
    thinking: str = ""
    done: bool
    done_reason: str | None = None
    prompt_eval_count: Count | None = None
    eval_count: Count | None = None

    def as_chunk(self) -> Chunk:
        """Translate the line into the OpenAI form."""
        message = self.message or OllamaMessage(content=self.response, thinking=self.thinking)
        delta = Delta(content=message.content, thinking=message.thinking, tool_calls=message.tool_calls)
        usage = Usage(prompt_tokens=self.prompt_eval_count, completion_tokens=self.eval_count)
        return Chunk(choices=[Choice(delta=delta, finish_reason=self.done_reason)], usage=usage)


class EchoedTokens(BaseModel):
    tokens: Items[str] = []
    token_logprobs: Items[float | None] = []


class EchoChoice(BaseModel):
    logprobs: EchoedTokens | None = None


class Echo(BaseModel):
    """The answer of /completions when it is asked to echo the prompt with its log-probabilities."""

    choices: Annotated[Items[EchoChoice], Field(min_length=1, max_length=_MOST_CHOICES)]
    usage: Usage | None = None


class TokenLogProb(BaseModel):
    id: int
    logprob: float | None = None


class GeneratedToken(TokenLogProb):
    top_logprobs: Items[TokenLogProb] = []
    """The likeliest tokens at its position."""


class LlamaCompletion(BaseModel):
    """The answer of llama-server's own /completion."""

    completion_probabilities: Items[GeneratedToken] = []


def error_words(body: str) -> str:
    """Take an error's message out of whichever of the usual JSON wrappings it came in.

    A body that is no JSON is returned as it is, and JSON without a message is returned as JSON.
    """
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return body
    while isinstance(value, dict):
        inner = value.get("error") or value.get("message") or value.get("detail")
        if not inner:
            break
        # Beside a message, an error that is a plain text only names the kind of error.
        if isinstance(inner, str) and value.get("message"):
            inner = value["message"]
        value = inner
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)
