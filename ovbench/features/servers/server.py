"""One model on one server: what can be learned about it, and the requests that it takes.

A prompter turns text and conversations into token ids and back. For a server it does so through that server's
own tokenizer and chat template, which only llama-server and vLLM offer.
"""

import json
import re
from collections.abc import Callable
from http import HTTPStatus
from pathlib import PureWindowsPath
from typing import TypeVar
from urllib.parse import urlencode

from ovbench.features.servers.connection import Answer, Connection, ServerError
from ovbench.features.servers.discovery import discover, root_of
from ovbench.features.servers.prompters import LlamaPrompter, ServerPrompter, VllmPrompter
from ovbench.features.servers.requests import (
    Body,
    ServerRequest,
    cache_fields,
    can_steer_cache,
    new_salt,
    prefix_of,
    request_body,
    with_prefix,
)
from ovbench.features.servers.wire import ListedModel, ModelFacts, Props, Version
from ovbench.pipelines.text.checks.facts import ANSWER, MARKER, QUESTION
from ovbench.schema.address import parse_address
from ovbench.schema.backend import TurnInput
from ovbench.schema.base import content_id
from ovbench.schema.case import Formatting, Message, Workload
from ovbench.schema.description import Description, Served
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_QUESTION_S
from ovbench.schema.model import ModelInfo

T = TypeVar("T")
_PROMPTERS: dict[str, type[LlamaPrompter | VllmPrompter]] = {
    "llama-server": LlamaPrompter,
    "vllm": VllmPrompter,
}
_VERSION_PATHS = {"vllm": "/version", "model-server": "/v2", "ollama": "/api/version"}
# As in the names of GGUF files: q4_k_m, iq3_xxs, bf16, mxfp4.
_WEIGHT_TYPE = re.compile(
    r"(?<![a-z0-9])(?:[it]?q|b?fp?|mxfp|nvfp)(?P<bits>16|32|\d)(?:_(?:[01klm]|nl|x{0,2}s|xl)){0,2}(?![a-z0-9])"
)
# A file's name is believed unless it claims over this many bits a weight more than the file's size shows.
_BITS_MARGIN = 1


class Server:
    """A served model. Making one asks the server what it is and what it offers."""

    def __init__(self, typed_address: str) -> None:
        """Take the address as the user typed it. Among several models, its #NAME must pick one."""
        self.connection = Connection(parse_address(typed_address))
        self.kind, self.base, model = discover(self.connection)
        self.root = root_of(self.base)
        """The path of the server's own endpoints, as `base` is that of the OpenAI ones."""
        self._model_id = model.id
        self.always_caches = not can_steer_cache(self.kind)
        """Whether the server may use a prompt cache that no request can turn off."""
        self.prompter = self._find_prompter()
        """The server's tokenizer and chat template, or None if it has no endpoints for them."""
        self._stop_tokens: dict[tuple[str, ...], dict[int, str]] = {}
        """The results of `stop_tokens`, by the stop tokens as the user gave them."""
        props = self._props()
        self.served = self._describe_model(typed_address, model, props)
        self.description = self._describe_backend(props)

    def post(
        self, path: str, answer_type: type[Answer], body: Body, timeout_s: float | None = MAX_QUESTION_S
    ) -> Answer:
        """Send a request about this model, and parse the whole answer."""
        return self.connection.ask(path, answer_type, {"model": self._model_id, **body}, timeout_s)

    def request(
        self, workload: Workload, prepared: TurnInput, salt: str | None = None, *, first: bool = False
    ) -> ServerRequest:
        """Build a request for a streamed generation, without sending it.

        Requests with the same `salt` may share the prompt cache. The `first` of them, and one without a salt,
        are cold. They defeat the cache by a field of the request where the server has one, or else by a
        number at the prompt's start, if the prompt was prepared for that.
        """
        is_cold = first or salt is None
        salt = salt or new_salt()
        caching = cache_fields(self.kind, salt, cold=is_cold)
        prefix = None
        # The backend sets `as_written`, a copy for use without a number, only on prompts that are to get one.
        takes_prefix = prepared.as_written is not None
        if takes_prefix:
            prefix = prefix_of(salt)
            prepared = with_prefix(prepared, prefix)
        body = request_body(self.served, workload, prepared, self.stop_tokens(workload))
        return ServerRequest(
            url=self.connection.address.origin + self._generation_path(prepared),
            body=json.dumps({"model": self._model_id, **body, **caching}).encode(),
            kind=self.kind,
            workload=workload,
            prepared=prepared,
            defeats_cache=is_cold and bool(caching or prefix),
            prompt_prefix=prefix,
        )

    def stop_tokens(self, workload: Workload) -> dict[int, str]:
        """Return the texts of a workload's own stop tokens, by id.

        The server is asked only the first time, which is while the workload is prepared and nothing is timed.
        Without a prompter there are none, since `check_supported` refuses --stop-token for such a server.
        """
        if not self.prompter or not workload.stop_tokens:
            return {}
        if workload.stop_tokens not in self._stop_tokens:
            ids = self.prompter.stop_ids(workload, self.served.model.vocab_size)
            self._stop_tokens[workload.stop_tokens] = {token: self.prompter.decode([token]) for token in ids}
        return self._stop_tokens[workload.stop_tokens]

    def _generation_path(self, prepared: TurnInput) -> str:
        is_chat = prepared.messages is not None
        if self.kind == "ollama":
            endpoint = "/api/chat" if is_chat else "/api/generate"
            return self.root + endpoint
        endpoint = "/chat/completions" if is_chat else "/completions"
        return self.base + endpoint

    def _describe_model(self, typed_address: str, model: ListedModel, props: Props) -> Served:
        hide_key = self.connection.credentials.hide_in_text
        facts = model.meta or ModelFacts()
        turn_end = self._turn_end_marker()
        version = props.build_info or self._version() or ""
        # PureWindowsPath splits at both kinds of slash, so the server may run on any system.
        model_file = hide_key(PureWindowsPath(props.model_path or "").name)
        info = ModelInfo(
            source=typed_address,
            name=hide_key(model.id),
            format="server",
            # The weights cannot be read, but this hash changes when another model takes the address.
            content_hash=content_id(typed_address, self.kind, model.id, facts.model_dump()),
            size_bytes=facts.size,
            context_length=props.default_generation_settings.n_ctx or model.max_model_len,
            vocab_size=facts.n_vocab,
        )
        return Served(
            kind=self.kind,
            version=hide_key(version) or None,
            model=info,
            model_file=model_file or None,
            weights=_weight_type(model_file, facts),
            has_tokenizer=self.prompter is not None,
            turn_end_token=hide_key(turn_end) or None,
            turn_end_token_id=self._token_id(turn_end),
        )

    def _describe_backend(self, props: Props) -> Description:
        eos_id = self._token_id(props.eos_token)
        stop_ids = () if eos_id is None else (eos_id,)
        effective_settings = {}
        if props.total_slots:
            effective_settings["slots"] = str(props.total_slots)
        template = self.connection.credentials.hide_in_text(props.chat_template or "")
        return Description(
            backend="openai",
            chat_template=template or None,
            bos_token_id=self._token_id(props.bos_token),
            eos_token_id=eos_id,
            stop_token_ids=stop_ids,
            effective=effective_settings,
            server=self.served,
        )

    def _find_prompter(self) -> ServerPrompter | None:
        if self.kind not in _PROMPTERS:
            return None
        prompter = _PROMPTERS[self.kind](self.connection, self.root, self._model_id)
        # A gateway may pass on only the OpenAI endpoints.
        can_tokenize = _if_offered(lambda: prompter.encode("a"))
        return prompter if can_tokenize else None

    def _props(self) -> Props:
        """Return what llama-server says of itself. For any other server, all the fields are empty."""
        if self.kind != "llama-server":
            return Props()
        query = urlencode({"model": self._model_id})
        props = _if_offered(lambda: self.connection.ask(f"{self.root}/props?{query}", Props))
        return props or Props()

    def _version(self) -> str | None:
        path = _VERSION_PATHS.get(self.kind)
        if path is None:
            return None
        return _if_offered(lambda: self.connection.ask(self.root + path, Version).version)

    def _turn_end_marker(self) -> str:
        """Return the marker that vLLM's template puts after an answer, or "" if it is unknown.

        Only vLLM streams the ids of the generated tokens, which show whether the model wrote the marker.
        """
        if self.kind != "vllm" or not self.prompter:
            return ""
        turns = [Message(role="user", content=QUESTION), Message(role="assistant", content=ANSWER)]
        try:
            rendered = self.prompter.render(Formatting(), turns, reply=False)
        except (InputError, ServerError):
            # A base model has no template, and some templates refuse to end on an answer.
            return ""
        _, _, after_answer = rendered.partition(ANSWER)
        marker = MARKER.match(after_answer.lstrip())
        return marker[0] if marker else ""

    def _token_id(self, text: str | None) -> int | None:
        """Return the id of a text that is a single token, such as "</s>". No BOS is added to the text.

        Return None for any other text, or without a prompter.
        """
        if not self.prompter or not text:
            return None
        ids = self.prompter.encode(text)
        return ids[0] if len(ids) == 1 else None


def _if_offered(ask: Callable[[], T]) -> T | None:
    """Return the result of a request, or None if the server lacks its endpoint or forbids it with 403."""
    try:
        return ask()
    except ServerError as error:
        # A gateway forbids what it does not pass on.
        if error.not_offered or error.status == HTTPStatus.FORBIDDEN:
            return None
        raise


def _weight_type(model_file: str, facts: ModelFacts) -> str | None:
    """Name the weights' type from the file's name, or else give their mean bits. None if neither is known."""
    bits_per_weight = None
    if facts.size and facts.n_params:
        bits_per_weight = 8 * facts.size / facts.n_params
    matches = list(_WEIGHT_TYPE.finditer(model_file.lower()))
    if matches:
        named = matches[-1]
        # A name may tell only what the file was quantized from, and then claims more bits than it has.
        if bits_per_weight is None or int(named["bits"]) <= bits_per_weight + _BITS_MARGIN:
            return named[0]
    if bits_per_weight:
        return f"{bits_per_weight:.1f} bits"
    return None
