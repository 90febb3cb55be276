"""A Workload as the request that each kind of server understands. No I/O."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Sampling, Workload
from ovbench.schema.description import Forcing, Served, ServerKind
from ovbench.schema.errors import InputError

Body = dict[str, object]
FORCING: dict[ServerKind, Forcing] = {
    "llama-server": "masked_eos",
    "vllm": "ignore_eos",
    "model-server": "ignore_eos",
    "ollama": "none",
    "plain": "none",
}
# Stands in for a context that the server does not tell. It allocates the penalty's window for each request.
_LONG_CONTEXT = 2**17


@dataclass(frozen=True)
class ServerRequest:
    url: str
    body: bytes
    kind: ServerKind
    workload: Workload
    prepared: TurnInput
    defeats_cache: bool
    prompt_prefix: str | None = None

    @property
    def endpoint(self) -> Literal["chat", "completions"]:
        return "completions" if self.prepared.messages is None else "chat"


def check_supported(served: Served, workload: Workload) -> None:
    """Servers ignore what they do not know, so the rows would name a setting that never applied."""
    plain, sampling = served.kind == "plain", workload.sampling
    lacking = {
        "--stop-token": workload.stop_tokens and not served.has_tokenizer,
        "way to cut a prompt to a number of tokens": workload.max_input_tokens and not served.has_tokenizer,
        "--template-var": served.kind in ("plain", "ollama") and workload.formatting.variables,
        "--top-k": plain and sampling.top_k,
        "--repetition-penalty": plain and sampling.repetition_penalty != 1,
    }
    for option, asked in lacking.items():
        if asked:
            raise InputError(f"this server's protocol has no {option}.", "Leave that option out.")


def request_body(
    served: Served, workload: Workload, prepared: TurnInput, stop_tokens: Mapping[int, str]
) -> Body:
    kind = served.kind
    if kind == "ollama":
        return _ollama_body(served, workload, prepared)
    return {
        **_prompt(workload, prepared),
        "max_tokens": workload.max_new_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
        **sampling_fields(served, workload.sampling),
        **(_stops(kind, workload, stop_tokens) if workload.mode == "eos" else {}),
        **({"ignore_eos": forcing(kind, workload) not in (None, "none")} if kind != "plain" else {}),
        **_schema(kind, workload, prepared),
        **({"return_token_ids": True} if kind == "vllm" else {}),
    }


def forcing(kind: ServerKind, workload: Workload) -> Forcing | None:
    if workload.mode != "fixed":
        return None
    # llama-server crashes where a grammar allows only the end token, and that is masked.
    return "none" if workload.prompt.json_schema else FORCING[kind]


def cache_fields(kind: ServerKind, salt: str, *, cold: bool) -> Body:
    """Empty for a server whose prompt cache no request can steer."""
    if kind == "llama-server":
        return {"cache_prompt": not cold}
    return {"cache_salt": salt} if kind == "vllm" else {}


def new_salt() -> str:
    """Random, so that another process or an earlier run has not used it either."""
    return f"{secrets.randbits(128):039d}"


def prefix_of(salt: str) -> str:
    """Digits, since nearly every tokenizer makes the same number of tokens of any six."""
    return f"{salt[-6:]}\n"


def with_prefix(prepared: TurnInput, prefix: str) -> TurnInput:
    """Before the system prompt, if there is one: a cache serves all up to the first difference."""
    if prepared.messages is None:
        return prepared.model_copy(update={"text": f"{prefix}{prepared.text}"})
    first, *rest = prepared.messages
    first = first.model_copy(update={"content": prefix + first.content})
    return prepared.model_copy(update={"messages": (first, *rest)})


def sampling_fields(served: Served, sampling: Sampling) -> Body:
    """All of them, since one that is left out takes the server's default."""
    fields: Body = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        **({"seed": sampling.seed} if sampling.temperature else {}),
    }
    if served.kind in ("llama-server", "ollama"):
        # The whole context, as in GenAI. Newer builds of llama.cpp refuse -1 for that.
        window = served.model.context_length or _LONG_CONTEXT
        fields |= {
            "top_k": sampling.top_k or 0,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": window if sampling.repetition_penalty != 1 else 0,
        }
    if served.kind == "llama-server":
        # GenAI's order; its other samplers are left out.
        fields |= {"samplers": ["penalties", "temperature", "top_p", "top_k"], "mirostat": 0}
    elif served.kind == "ollama":
        fields["min_p"] = 0.0
    elif served.kind != "plain":
        fields["repetition_penalty"] = sampling.repetition_penalty
        if sampling.temperature:
            fields |= {"top_k": sampling.top_k or -1, "min_p": 0.0}
    return fields


def _ollama_body(served: Served, workload: Workload, prepared: TurnInput) -> Body:
    """For its own API. Its OpenAI endpoints template a raw prompt, cut a long one, and keep its penalty."""
    return {
        **_prompt(workload, prepared),
        **({"raw": True} if prepared.messages is None else {}),
        **_schema(served.kind, workload, prepared),
        "stream": True,
        "truncate": False,
        "shift": False,
        "options": {
            "num_predict": workload.max_new_tokens,
            **sampling_fields(served, workload.sampling),
            **(_stops(served.kind, workload, {}) if workload.mode == "eos" else {}),
        },
    }


def _prompt(workload: Workload, prepared: TurnInput) -> Body:
    if prepared.messages is None:
        return {"prompt": prepared.token_ids if prepared.text is None else prepared.text}
    variables = workload.formatting.variables
    return {
        "messages": [message.model_dump() for message in prepared.messages],
        **({"chat_template_kwargs": variables} if variables else {}),
    }


def _schema(kind: ServerKind, workload: Workload, prepared: TurnInput) -> Body:
    if not workload.prompt.json_schema:
        return {}
    schema = json.loads(workload.prompt.json_schema)
    if kind == "ollama":
        return {"format": schema}
    if kind == "llama-server" and prepared.messages is None:
        # Its completions endpoint ignores response_format.
        return {"json_schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def _stops(kind: ServerKind, workload: Workload, tokens: Mapping[int, str]) -> Body:
    fields: Body = {"stop": workload.stop_strings} if workload.stop_strings else {}
    if tokens and kind == "llama-server":
        # It stops at texts only, and a special token has one only if it is preserved.
        fields |= {"stop": [*workload.stop_strings, *tokens.values()], "preserved_tokens": [*tokens.values()]}
    elif tokens:
        fields["stop_token_ids"] = list(tokens)
    return fields
