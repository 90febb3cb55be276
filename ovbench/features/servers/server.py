"""One model on one server: what kind of server it is, the requests that it takes, and its tokenizer."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from http import HTTPStatus
from pathlib import PureWindowsPath
from typing import TypeVar
from urllib.parse import urlencode

import psutil

from ovbench.features.servers.connection import Answer, Connection, ServerError
from ovbench.features.servers.requests import (
    Body,
    ServerRequest,
    cache_fields,
    new_salt,
    prefix_of,
    request_body,
    with_prefix,
)
from ovbench.features.servers.wire import ListedModel, Listing, ModelFacts, Props, Text, Tokens, Version
from ovbench.pipelines.text.checks.facts import ANSWER, MARKER, QUESTION
from ovbench.pipelines.text.prompting import Prompting
from ovbench.schema.address import parse_address
from ovbench.schema.backend import TurnInput
from ovbench.schema.base import content_id
from ovbench.schema.case import Formatting, Message, Workload
from ovbench.schema.description import Description, Served, ServerKind
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_QUESTION_S
from ovbench.schema.model import ModelInfo
from ovbench.schema.text import excerpt, listed

T = TypeVar("T")
_OWNERS: dict[str | None, ServerKind] = {"llamacpp": "llama-server", "vllm": "vllm", "OVMS": "model-server"}
_VERSION = re.compile(r"/v\d+$")
_LISTED_MODELS = 12
_OLLAMA_GREETING = b"Ollama is running"
_VERSION_PATHS = {"vllm": "/version", "model-server": "/v2", "ollama": "/api/version"}
_WEIGHT_TYPE = re.compile(
    r"(?<![a-z0-9])(?:[it]?q|b?fp?|mxfp|nvfp)(?P<bits>16|32|\d)(?:_(?:[01klm]|nl|x{0,2}s|xl)){0,2}(?![a-z0-9])"
)


class Server:
    def __init__(self, typed: str) -> None:
        self.connection = Connection(parse_address(typed))
        self.kind, self.base, model = _discover(self.connection)
        self.root = _VERSION.sub("", self.base)
        """The path of the server's own endpoints, as `base` is that of the OpenAI ones."""
        self._model_id = model.id
        self.always_caches = not cache_fields(self.kind, "", cold=True)
        """Or it may, and no request can tell it not to."""
        self.prompter = self._prompter()
        self._stop_tokens: dict[tuple[str, ...], dict[int, str]] = {(): {}}
        props, facts, hide = (
            self._props(),
            model.meta or ModelFacts(),
            self.connection.credentials.hide_in_text,
        )
        turn_end = self._turn_end()
        # Windows paths too, wherever the client runs.
        model_file = hide(PureWindowsPath(props.model_path or "").name)
        self.served = Served(
            kind=self.kind,
            version=hide(props.build_info or self._version() or "") or None,
            model=ModelInfo(
                source=typed,
                name=hide(model.id),
                format="server",
                # All that can be seen of the content. It tells when another model has taken the address.
                content_hash=content_id(typed, self.kind, model.id, facts.model_dump()),
                size_bytes=facts.size,
                context_length=props.default_generation_settings.n_ctx or model.max_model_len,
                vocab_size=facts.n_vocab,
            ),
            model_file=model_file or None,
            weights=_weight_type(model_file, facts),
            has_tokenizer=self.prompter is not None,
            turn_end_token=turn_end and hide(turn_end),
            turn_end_token_id=self._token_id(turn_end),
        )
        eos = self._token_id(props.eos_token)
        self.description = Description(
            backend="openai",
            chat_template=hide(props.chat_template or "") or None,
            bos_token_id=self._token_id(props.bos_token),
            eos_token_id=eos,
            stop_token_ids=() if eos is None else (eos,),
            effective={"slots": str(props.total_slots)} if props.total_slots else {},
            server=self.served,
        )

    def post(
        self, path: str, answer: type[Answer], body: Body, timeout_s: float | None = MAX_QUESTION_S
    ) -> Answer:
        return self.connection.ask(path, answer, {"model": self._model_id, **body}, timeout_s)

    def request(
        self, workload: Workload, prepared: TurnInput, salt: str | None = None, *, first: bool = False
    ) -> ServerRequest:
        """Requests with the same `salt` may share the prompt cache; the `first` of them, and one without
        a salt, defeat it: by a field where the server has one, or else by the prompt's start."""
        kind, cold, salt = self.kind, first or salt is None, salt or new_salt()
        caching = cache_fields(kind, salt, cold=cold)
        prefix = prefix_of(salt) if prepared.as_written else None
        prepared = with_prefix(prepared, prefix) if prefix else prepared
        body = request_body(self.served, workload, prepared, self.stop_tokens(workload))
        if kind == "ollama":
            path = self.root + ("/api/generate" if prepared.messages is None else "/api/chat")
        else:
            path = self.base + ("/completions" if prepared.messages is None else "/chat/completions")
        content = json.dumps({"model": self._model_id, **body, **caching}).encode()
        url, defeats_cache = self.connection.address.origin + path, cold and bool(caching or prefix)
        return ServerRequest(url, content, kind, workload, prepared, defeats_cache, prefix)

    def stop_tokens(self, workload: Workload) -> dict[int, str]:
        """Their ids and texts. The server is asked only the first time, which is in `prepare`."""
        if self.prompter and workload.stop_tokens not in self._stop_tokens:
            self._stop_tokens[workload.stop_tokens] = {
                token: self.prompter.decode([token])
                for token in self.prompter.stop_ids(workload, self.served.model.vocab_size)
            }
        return self._stop_tokens.get(workload.stop_tokens, {})

    def processes(self) -> list[psutil.Process]:
        """With their children. Empty where they are on another machine or another user's."""
        address, found = self.connection.address, set[psutil.Process]()
        port = address.port or {"http": 80, "https": 443}[address.scheme]
        with contextlib.suppress(psutil.Error, OSError):
            for each in psutil.net_connections("tcp") if address.is_loopback else ():
                if each.status == psutil.CONN_LISTEN and each.pid and each.laddr and each.laddr.port == port:
                    listener = psutil.Process(each.pid)
                    found |= {listener, *listener.children(recursive=True)}
        return list(found - {psutil.Process()})

    def _prompter(self) -> "ServerPrompter | None":
        if self.kind not in ("llama-server", "vllm"):
            return None
        prompter = VllmPrompter(self) if self.kind == "vllm" else LlamaPrompter(self)
        # A gateway may pass on only the OpenAI endpoints.
        return prompter if _if_offered(lambda: prompter.encode("a")) else None

    def _props(self) -> Props:
        if self.kind != "llama-server":
            return Props()
        path = f"{self.root}/props?{urlencode({'model': self._model_id})}"
        return _if_offered(lambda: self.connection.ask(path, Props)) or Props()

    def _version(self) -> str | None:
        path = _VERSION_PATHS.get(self.kind)
        return path and _if_offered(lambda: self.connection.ask(self.root + path, Version).version)

    def _turn_end(self) -> str | None:
        """Return the marker that vLLM's template puts after an answer. No other server's ids can show it."""
        if self.kind != "vllm" or not self.prompter:
            return None
        turns = [Message(role="user", content=QUESTION), Message(role="assistant", content=ANSWER)]
        try:
            answered = self.prompter.render(Formatting(), turns, reply=False)
        except (InputError, ServerError):
            # A base model has no template, and some templates refuse to end on an answer.
            return None
        marker = MARKER.match(answered.partition(ANSWER)[2].lstrip())
        return marker[0] if marker else None

    def _token_id(self, text: str | None) -> int | None:
        ids = self.prompter.encode(text) if self.prompter and text else []
        return ids[0] if len(ids) == 1 else None


class ServerPrompter(Prompting):
    """The tokenizer and the chat template of a server that lends them."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def has_template(self, formatting: Formatting) -> bool:
        return not formatting.raw

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        """Special tokens are always spelled out: neither server can be told otherwise."""
        text = self._ask("/detokenize", Text, tokens=list(ids)) if ids else Text()
        return text.content or text.prompt or ""

    def _apply_template(
        self,
        path: str,
        answer: type[Answer],
        formatting: Formatting,
        messages: Sequence[Message],
        reply: bool,
    ) -> Answer:
        try:
            return self._ask(
                path,
                answer,
                messages=[message.model_dump() for message in messages],
                add_generation_prompt=reply,
                chat_template_kwargs=formatting.variables,
            )
        except ServerError as error:
            if error.status not in (400, 500):
                raise
            fix = "Start the server with another template, or use none with --raw."
            raise InputError(f"the chat template failed: {error.cause}", fix) from None

    def _ask(self, path: str, answer: type[Answer], **body: object) -> Answer:
        return self._server.post(self._server.root + path, answer, body)


class LlamaPrompter(ServerPrompter):
    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self._ask("/tokenize", Tokens, content=text, add_special=add_special_tokens).tokens

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        if formatting.raw:
            return raw_text(messages)
        return self._apply_template("/apply-template", Text, formatting, messages, reply).prompt or ""

    def _ids(self, formatting: Formatting, messages: Sequence[Message]) -> list[int]:
        # As its chat endpoint does: it takes the BOS out of a template, and lets the tokenizer add it.
        return self.encode(self.render(formatting, messages), add_special_tokens=True)


class VllmPrompter(ServerPrompter):
    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self._ask("/tokenize", Tokens, prompt=text, add_special_tokens=add_special_tokens).tokens

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        if formatting.raw:
            return raw_text(messages)
        return self.decode(self._apply_template("/tokenize", Tokens, formatting, messages, reply).tokens)

    def _ids(self, formatting: Formatting, messages: Sequence[Message]) -> list[int]:
        if formatting.raw:
            return super()._ids(formatting, messages)
        return self._apply_template("/tokenize", Tokens, formatting, messages, True).tokens


def raw_text(messages: Sequence[Message]) -> str:
    return "\n".join(message.content for message in messages)


def cpu_s(processes: list[psutil.Process]) -> float | None:
    try:
        return sum(sum(process.cpu_times()[:2]) for process in processes) if processes else None
    except psutil.Error:
        return None


def cpu_s_since(processes: list[psutil.Process], before_s: float | None) -> float | None:
    after_s = cpu_s(processes)
    return None if before_s is None or after_s is None else round(after_s - before_s, 4)


def _discover(connection: Connection) -> tuple[ServerKind, str, ListedModel]:
    """The kind of server by its list of models, the path of its OpenAI endpoints, and the model."""
    address = connection.address
    path = address.path
    bases = [path] if _VERSION.search(path) else [f"{path}/v1", f"{path}/v3", path]
    for base in bases:
        try:
            models = connection.ask(f"{base}/models", Listing).data or []
        except ServerError as error:
            if error.not_offered:
                continue
            raise
        chosen = _choose(models, connection)
        kind = _OWNERS.get(chosen.owned_by) or ("ollama" if _greets_as_ollama(connection, base) else "plain")
        return kind, base, chosen
    if not address.model:
        raise InputError(
            f"{address.origin} lists no models at {' or '.join(f'{base}/models' for base in bases)}.",
            f"Check the address. For a server without that list, write {address.origin}{bases[0]}#NAME.",
        )
    # Older releases of Model Server have no list.
    return "model-server" if path == "/v3" else "plain", bases[0], ListedModel(id=address.model)


def _greets_as_ollama(connection: Connection, base: str) -> bool:
    """Its `owned_by` is whoever published the model, and other servers imitate its endpoints."""
    try:
        return connection.read(_VERSION.sub("", base) + "/", len(_OLLAMA_GREETING)) == _OLLAMA_GREETING
    except ServerError as error:
        # Without a status, an Ollama would be measured as another kind.
        if error.status is None:
            raise
        return False


def _choose(models: list[ListedModel], connection: Connection) -> ListedModel:
    address = connection.address
    if not models:
        raise ServerError(f"{address.origin} serves no model.", "Load one into it.")
    fitting = [each for each in models if address.model in (None, each.id, *(each.aliases or ()))]
    if len(fitting) == 1 or (fitting and address.model):
        return fitting[0]
    names = [excerpt(connection.credentials.hide_in_text(each.id), 100) for each in models]
    problem = f'has no model "{excerpt(address.model)}"' if address.model else "serves several models"
    raise InputError(
        f"{address.origin} {problem}. It has {listed(names, _LISTED_MODELS)}.",
        f"Choose one as in {address.origin}{address.path}#{names[0]}",
    )


def _if_offered(ask: Callable[[], T]) -> T | None:
    try:
        return ask()
    except ServerError as error:
        # A gateway forbids what it does not pass on.
        if error.not_offered or error.status == HTTPStatus.FORBIDDEN:
            return None
        raise


def _weight_type(model_file: str, facts: ModelFacts) -> str | None:
    bits = 8 * facts.size / facts.n_params if facts.size and facts.n_params else None
    named = list(_WEIGHT_TYPE.finditer(model_file.lower()))
    # A name may tell only what the file was quantized from.
    if named and (bits is None or int(named[-1]["bits"]) <= bits + 1):
        return named[-1][0]
    return f"{bits:.1f} bits" if bits else None
