"""Write a workload as the request that each kind of server understands. It does no I/O.

The kind "model-server" is OpenVINO Model Server, and "plain" is any unknown server with the OpenAI endpoints.
A prepared prompt with `messages` goes to the chat endpoint, and one with text or token ids to completions.
Fixed mode asks for exactly `max_new_tokens`, and eos mode lets the answer stop at an end token.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ovbench.features.servers.messages import conversation_fields
from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Message, Sampling, Workload
from ovbench.schema.description import Forcing, Served, ServerKind
from ovbench.schema.errors import InputError
from ovbench.schema.functions import entries_of, entries_text

Body = dict[str, object]
FORCING: dict[ServerKind, Forcing] = {
    "llama-server": "masked_eos",
    "vllm": "ignore_eos",
    "model-server": "ignore_eos",
    "ollama": "none",
    "plain": "none",
}
"""How each kind of server is made to write a fixed length: by forbidding end tokens, or by ignoring them."""
_EFFORT = "reasoning_effort"
_TAKING_ONLY_EFFORT = ("plain", "ollama")
"""The kinds of server that take no template variables, but have a field for that one."""
# The repetition penalty's window where the context length is unknown. A server allocates it for each request.
_LONG_CONTEXT = 2**17


@dataclass(frozen=True)
class ServerRequest:
    """A request that is ready to send, with what is needed to make sense of its reply."""

    url: str
    body: bytes
    kind: ServerKind
    workload: Workload
    prepared: TurnInput
    defeats_cache: bool
    """Whether it was written so that the server's prompt cache cannot serve it."""
    prompt_prefix: str | None = None
    """The text that was put before the prompt to defeat the cache."""

    @property
    def endpoint(self) -> Literal["chat", "completions"]:
        return "completions" if self.prepared.messages is None else "chat"


def check_supported(served: Served, workload: Workload) -> None:
    """Refuse a setting that this server cannot be told.

    Servers ignore what they do not know, so the rows would name a setting that never applied.
    """
    if option := _unsupported_option(served, workload):
        raise InputError(f"this server's protocol has no {option}.", "Leave that option out.")


def _unsupported_option(served: Served, workload: Workload) -> str | None:
    if workload.stop_tokens and not served.has_tokenizer:
        return "--stop-token"
    if workload.max_input_tokens and not served.has_tokenizer:
        return "way to cut a prompt to a number of tokens"
    if workload.thinking is not None and served.kind == "plain":
        return "--thinking"
    if workload.users_variables.keys() - {_EFFORT} and served.kind in _TAKING_ONLY_EFFORT:
        return f"--template-var other than {_EFFORT}"
    if workload.users_variables and workload.thinking is not None and served.kind == "ollama":
        return f"way to take both --thinking and {_EFFORT}"
    if workload.sampling.top_k and served.kind == "plain":
        return "--top-k"
    if workload.sampling.repetition_penalty != 1 and served.kind == "plain":
        return "--repetition-penalty"
    return None


def request_body(
    served: Served, workload: Workload, prepared: TurnInput, stop_tokens: Mapping[int, str]
) -> Body:
    """Write the body of a streamed generation, without the model's name and the cache's fields.

    `stop_tokens` has the texts of the workload's own stop tokens, by id.
    """
    kind = served.kind
    if kind == "ollama":
        return _ollama_body(served, workload, prepared)
    body = _prompt_fields(kind, workload, prepared)
    body["max_tokens"] = workload.max_new_tokens
    body["stream"] = True
    body["stream_options"] = {"include_usage": True}
    body |= sampling_fields(served, workload.sampling)
    body |= _stop_fields(kind, workload, stop_tokens)
    if kind != "plain":
        body["ignore_eos"] = forcing(kind, workload) not in (None, "none")
    body |= _schema_fields(kind, workload, prepared)
    if kind == "vllm":
        body["return_token_ids"] = True
    if kind == "llama-server":
        # Each chunk then tells how many tokens there have been, including those that a parser swallowed.
        body["timings_per_token"] = True
    return body


def forcing(kind: ServerKind, workload: Workload) -> Forcing | None:
    """Return how a fixed length is forced: "none" if it cannot be, and None if it is not asked for."""
    if workload.mode != "fixed":
        return None
    # llama-server crashes where a schema's grammar allows only the end token, and that token is masked.
    if workload.prompt.json_schema:
        return "none"
    # It holds a tool call to a grammar too, which ends in the same way.
    if workload.formatting.tools and kind == "llama-server":
        return "none"
    return FORCING[kind]


def cache_fields(kind: ServerKind, salt: str, *, cold: bool) -> Body:
    """Return the fields that steer the server's prompt cache, which are none if no request can.

    llama-server is told not to use it for a `cold` request. vLLM shares it only among those of one `salt`.
    """
    if kind == "llama-server":
        return {"cache_prompt": not cold}
    if kind == "vllm":
        return {"cache_salt": salt}
    return {}


def can_steer_cache(kind: ServerKind) -> bool:
    """Tell whether a request can keep this kind of server from using its prompt cache."""
    return bool(cache_fields(kind, salt="any", cold=True))


def new_salt() -> str:
    """Make a text of random digits, which neither another process nor an earlier run has used."""
    return f"{secrets.randbits(128):039d}"


def prefix_of(salt: str) -> str:
    """Make a line to put before a prompt, so that no cache holds that prompt.

    It has six digits, since nearly every tokenizer makes the same number of tokens of any six.
    """
    return f"{salt[-6:]}\n"


def with_prefix(prepared: TurnInput, prefix: str) -> TurnInput:
    """Put a text at a prompt's very start, even before a system prompt.

    A prompt cache serves every token up to the first one that differs. A template may write the tools before
    the first message or after it, so the first tool gets the text too.
    """
    if prepared.messages is None:
        return prepared.model_copy(update={"text": f"{prefix}{prepared.text}"})
    first, *rest = prepared.messages
    first = first.model_copy(update={"content": prefix + first.content, "has_null_content": False})
    tools = _with_prefix_in_first_tool(prepared.tools, prefix)
    return prepared.model_copy(update={"messages": (first, *rest), "tools": tools})


def _with_prefix_in_first_tool(tools: str | None, prefix: str) -> str | None:
    """Start the first tool's description with a text. Its name has to stay, since calls refer to it."""
    if not tools or not prefix:
        return tools
    first, *rest = entries_of(tools)
    function = first["function"]
    description = function.pop("description", None) or ""
    # The description goes before the parameters, wherever it stood.
    first["function"] = {"name": function["name"], "description": f"{prefix}{description}", **function}
    return entries_text([first, *rest])


def raw_text(messages: Sequence[Message]) -> str:
    """Join the messages into a prompt that has no chat template."""
    return "\n".join(message.content for message in messages)


def sampling_fields(served: Served, sampling: Sampling) -> Body:
    """Return every sampling setting that the server knows, since one that is left out takes its default."""
    fields: Body = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
    }
    if sampling.temperature:
        fields["seed"] = sampling.seed
    if served.kind in ("llama-server", "ollama"):
        penalty_window = 0
        if sampling.repetition_penalty != 1:
            # The whole context, as in GenAI. Newer builds of llama.cpp refuse -1 for that.
            penalty_window = served.model.context_length or _LONG_CONTEXT
        fields |= {
            "top_k": sampling.top_k or 0,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": penalty_window,
        }
    if served.kind == "llama-server":
        # The order in which OpenVINO GenAI applies them. llama-server's other samplers are left out.
        fields |= {"samplers": ["penalties", "temperature", "top_p", "top_k"], "mirostat": 0}
    elif served.kind == "ollama":
        fields["min_p"] = 0.0
    elif served.kind != "plain":
        fields["repetition_penalty"] = sampling.repetition_penalty
        if sampling.temperature:
            fields |= {"top_k": sampling.top_k or -1, "min_p": 0.0}
    return fields


def _ollama_body(served: Served, workload: Workload, prepared: TurnInput) -> Body:
    """Write the body for Ollama's own API.

    Its OpenAI endpoints would template a raw prompt, cut a long one, and keep its repetition penalty.
    """
    body = _prompt_fields(served.kind, workload, prepared)
    if workload.thinking is not None:
        body["think"] = workload.thinking
    if prepared.messages is None:
        body["raw"] = True
    body |= _schema_fields(served.kind, workload, prepared)
    body |= {"stream": True, "truncate": False, "shift": False}
    body["options"] = {
        "num_predict": workload.max_new_tokens,
        **sampling_fields(served, workload.sampling),
        **_stop_fields(served.kind, workload, {}),
    }
    return body


def _prompt_fields(kind: ServerKind, workload: Workload, prepared: TurnInput) -> Body:
    if prepared.messages is not None:
        fields = conversation_fields(kind, prepared.messages, prepared.tools)
        variables = workload.formatting.variables
        if variables and kind not in _TAKING_ONLY_EFFORT:
            fields["chat_template_kwargs"] = variables
        elif _EFFORT in variables:
            fields["think" if kind == "ollama" else _EFFORT] = variables[_EFFORT]
        return fields
    if prepared.text is not None:
        return {"prompt": prepared.text}
    return {"prompt": prepared.token_ids}


def _schema_fields(kind: ServerKind, workload: Workload, prepared: TurnInput) -> Body:
    """Return the fields that hold the answer to the prompt's JSON schema, if it has one."""
    if not workload.prompt.json_schema:
        return {}
    schema = json.loads(workload.prompt.json_schema)
    if kind == "ollama":
        return {"format": schema}
    if kind == "llama-server" and prepared.messages is None:
        # Its completions endpoint ignores response_format.
        return {"json_schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def _stop_fields(kind: ServerKind, workload: Workload, stop_tokens: Mapping[int, str]) -> Body:
    """Return the fields for the workload's stop strings and stop tokens. In fixed mode nothing stops it."""
    if workload.mode != "eos":
        return {}
    if stop_tokens and kind == "llama-server":
        # llama-server stops at texts only, and a special token has a text only if it is preserved.
        token_texts = list(stop_tokens.values())
        return {"stop": [*workload.stop_strings, *token_texts], "preserved_tokens": token_texts}
    fields: Body = {}
    if workload.stop_strings:
        fields["stop"] = workload.stop_strings
    if stop_tokens:
        fields["stop_token_ids"] = list(stop_tokens)
    return fields
