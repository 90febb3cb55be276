"""One model on one server: what it says of itself, and the requests that it takes."""

import contextlib
import json
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import urlencode

import psutil

from ovbench.features.servers.connection import Connection, ServerError
from ovbench.features.servers.discovery import LlamaPrompter, ServerPrompter, VllmPrompter, discover
from ovbench.features.servers.requests import (
    FORCING,
    Request,
    cache_fields,
    new_salt,
    prefix_of,
    request_body,
    with_prefix,
)
from ovbench.features.servers.wire import ModelFacts, Props, Version
from ovbench.schema.address import parse_address
from ovbench.schema.backend import Prepared
from ovbench.schema.base import content_id
from ovbench.schema.case import Workload
from ovbench.schema.description import Description, Served
from ovbench.schema.model import ModelInfo

T = TypeVar("T")
_PROMPTERS: dict[str, type[LlamaPrompter | VllmPrompter]] = {
    "llama-server": LlamaPrompter,
    "vllm": VllmPrompter,
}


class Server:
    def __init__(self, typed: str) -> None:
        self.connection = Connection(parse_address(typed))
        self.found = discover(self.connection)
        self.always_caches = not cache_fields(self.found.kind, "", cold=True)
        """Or it may, and no request can tell it not to."""
        self.prompter = self._prompter()
        self._stop_tokens: dict[tuple[str, ...], dict[int, str]] = {(): {}}
        props, hide = self._props(), self.connection.credentials.hide_in_text
        self.served = Served(
            kind=self.found.kind,
            version=hide(props.build_info or self._version() or "") or None,
            model=self._model(typed, props),
            has_tokenizer=self.prompter is not None,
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

    def request(
        self, workload: Workload, prepared: Prepared, salt: str | None = None, *, first: bool = False
    ) -> Request:
        """Requests with the same `salt` may share the prompt cache; the `first` of them, and one without
        a salt, defeat it: by a field where the server has one, or else by the prompt's start."""
        kind, cold, salt = self.served.kind, first or salt is None, salt or new_salt()
        caching = cache_fields(kind, salt, cold=cold)
        prefix = prefix_of(salt) if prepared.as_written else None
        prepared = with_prefix(prepared, prefix) if prefix else prepared
        body = request_body(self.served, workload, prepared, self.stop_tokens(workload))
        if kind == "ollama":
            path = self.found.root + ("/api/generate" if prepared.messages is None else "/api/chat")
        else:
            path = self.found.base + ("/completions" if prepared.messages is None else "/chat/completions")
        return Request(
            url=self.connection.address.origin + path,
            headers=self.connection.headers,
            body=json.dumps({"model": self.found.listed.id, **body, **caching}).encode(),
            endpoint="completions" if prepared.messages is None else "chat",
            workload=workload,
            prepared=prepared,
            length_forced_by=FORCING[kind] if workload.mode == "fixed" else None,
            defeats_cache=cold and bool(caching or prefix),
            kind=kind,
            prompt_prefix=prefix,
        )

    def stop_tokens(self, workload: Workload) -> dict[int, str]:
        """Their ids and texts. The server is asked only the first time, which is in `prepare`."""
        if self.prompter and workload.stop_tokens not in self._stop_tokens:
            self._stop_tokens[workload.stop_tokens] = {
                token: self.prompter.decode([token])
                for token in self.prompter.stop_ids(workload, self.served.model.vocab_size)
            }
        return self._stop_tokens.get(workload.stop_tokens, {})

    def processes(self) -> list[psutil.Process]:
        """Empty unless it runs on this machine."""
        address = self.connection.address
        port = address.port or {"http": 80, "https": 443}[address.scheme]
        return processes_behind(port) if address.is_loopback else []

    def _prompter(self) -> ServerPrompter | None:
        if not (kind := _PROMPTERS.get(self.found.kind)):
            return None
        prompter = kind(self.connection, self.found)
        # A gateway may pass on only the OpenAI endpoints.
        return prompter if _if_offered(lambda: prompter.encode("a")) else None

    def _props(self) -> Props:
        if self.found.kind != "llama-server":
            return Props()
        path = f"{self.found.root}/props?{urlencode({'model': self.found.listed.id})}"
        return _if_offered(lambda: self.connection.ask(path, Props)) or Props()

    def _version(self) -> str | None:
        path = {"vllm": "/version", "model-server": "/v2", "ollama": "/api/version"}.get(self.found.kind)
        return (
            _if_offered(lambda: self.connection.ask(self.found.root + path, Version).version)
            if path
            else None
        )

    def _model(self, typed: str, props: Props) -> ModelInfo:
        listed = self.found.listed
        facts = listed.meta or ModelFacts()
        return ModelInfo(
            source=typed,
            name=self.connection.credentials.hide_in_text(listed.id),
            format="server",
            # All that can be seen of the content. It tells when another model has taken the address.
            content_hash=content_id(typed, self.found.kind, listed.id, facts.model_dump()),
            size_bytes=facts.size,
            context_length=props.default_generation_settings.n_ctx or listed.max_model_len,
            vocab_size=facts.n_vocab,
        )

    def _token_id(self, text: str | None) -> int | None:
        ids = self.prompter.encode(text) if self.prompter and text else []
        return ids[0] if len(ids) == 1 else None


def _if_offered(ask: Callable[[], T]) -> T | None:
    try:
        return ask()
    except ServerError as error:
        # A gateway forbids what it does not pass on.
        if error.not_offered or error.status == HTTPStatus.FORBIDDEN:
            return None
        raise


def processes_behind(port: int) -> list[psutil.Process]:
    """With their children. Empty where they are another user's, or the system does not tell."""
    found: set[psutil.Process] = set()
    with contextlib.suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.pid and each.laddr and each.laddr.port == port:
                listener = psutil.Process(each.pid)
                found |= {listener, *listener.children(recursive=True)}
    return list(found - {psutil.Process()})


def cpu_s(processes: list[psutil.Process]) -> float | None:
    try:
        return sum(sum(process.cpu_times()[:2]) for process in processes) if processes else None
    except psutil.Error:
        return None


def cpu_s_since(processes: list[psutil.Process], before_s: float | None) -> float | None:
    after_s = cpu_s(processes)
    return None if before_s is None or after_s is None else round(after_s - before_s, 4)
