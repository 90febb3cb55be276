"""The parts of servers' JSON that are read. All else is ignored."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field

T = TypeVar("T")
Count = Annotated[int, Field(ge=0, lt=2**31)]
Items = Annotated[list[T], Field(fail_fast=True)]
"""Otherwise a long list of wrong items takes far more memory in errors than in text."""
_MOST_CHOICES = 100


class ModelFacts(BaseModel):
    """Every field goes into the content hash of a served model, and so into the ids of its cases."""

    n_vocab: Count | None = None
    n_params: int | None = None
    size: int | None = None


class ListedModel(BaseModel):
    id: str
    owned_by: str | None = None
    aliases: Items[str] | None = None
    max_model_len: Count | None = None
    meta: ModelFacts | None = None


class Listing(BaseModel):
    data: Items[ListedModel] | None
    """Null from an Ollama without models."""


class SlotSettings(BaseModel):
    n_ctx: Count | None = None


class Props(BaseModel):
    """llama-server's /props."""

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
    tokens: Items[Count]


class Text(BaseModel):
    content: str | None = None
    prompt: str | None = None


class PromptDetails(BaseModel):
    cached_tokens: Count | None = None


class Usage(BaseModel):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: PromptDetails | None = None


class Timings(BaseModel):
    cache_n: int | None = None


class Delta(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Choice(BaseModel):
    delta: Delta | None = None
    text: str | None = None
    token_ids: Items[Count] | None = None
    finish_reason: str | None = None


class Chunk(BaseModel):
    choices: Annotated[Items[Choice], Field(max_length=_MOST_CHOICES)] | None = None
    usage: Usage | None = None
    timings: Timings | None = None
    error: Any = None
    object: str | None = None
    system_fingerprint: str | None = None


class OllamaMessage(BaseModel):
    content: str = ""
    thinking: str = ""


class OllamaLine(BaseModel):
    """Of its /api/chat or /api/generate."""

    message: OllamaMessage | None = None
    response: str = ""
    thinking: str = ""
    done: bool
    done_reason: str | None = None
    prompt_eval_count: Count | None = None
    eval_count: Count | None = None

    def as_chunk(self) -> Chunk:
        said = self.message or OllamaMessage(content=self.response, thinking=self.thinking)
        delta = Delta(content=said.content, reasoning=said.thinking)
        usage = Usage(prompt_tokens=self.prompt_eval_count, completion_tokens=self.eval_count)
        return Chunk(choices=[Choice(delta=delta, finish_reason=self.done_reason)], usage=usage)


class EchoedTokens(BaseModel):
    tokens: Items[str] = []
    token_logprobs: Items[float | None] = []


class EchoChoice(BaseModel):
    logprobs: EchoedTokens | None = None


class Echo(BaseModel):
    choices: Annotated[Items[EchoChoice], Field(min_length=1, max_length=_MOST_CHOICES)]
    usage: Usage | None = None


class Rival(BaseModel):
    id: int
    logprob: float | None = None


class Likelihood(Rival):
    top_logprobs: Items[Rival] = []


class Forced(BaseModel):
    """llama-server's /completion."""

    completion_probabilities: Items[Likelihood] = []


def error_words(body: str) -> str:
    """The message of an error, in whichever of the usual wrappings it came."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return body
    while isinstance(found, dict) and (
        inner := found.get("error") or found.get("message") or found.get("detail")
    ):
        found = found["message"] if isinstance(inner, str) and found.get("message") else inner
    return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)
