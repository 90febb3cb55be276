"""Ask a server for answers, token counts and scores, and read the facts of its tokenizer and template.

A request is either a chat, around which the server puts its chat template, or a completion, which it runs as
it is. Only some servers lend their tokenizer, which means that they encode, decode and render on request.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ovbench.features.doctor.answers import Answer, Probe, ask_with_room_to_think
from ovbench.features.doctor.model import Reference
from ovbench.features.doctor.session import TIMEOUT_S
from ovbench.features.quality.worker import score
from ovbench.pipelines.text.chat_template import render
from ovbench.pipelines.text.checks.facts import MARKER, Declared, PromptFacts
from ovbench.pipelines.text.checks.quick import read_facts
from ovbench.pipelines.text.protocols import LogProbs, Span
from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Formatting, Message, Prompt, Workload
from ovbench.schema.description import Description, Served
from ovbench.schema.errors import OvbenchError
from ovbench.schema.trial import Generation
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker, WorkerLostError

# This stands in for the source of the server's own template, which only the server renders.
_SERVERS_TEMPLATE = "the server's template"


class ServerClient:
    """The requests that `doctor` makes of a server, through a worker that is open on it."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.description = worker.backend.describe()
        assert self.description.server
        self.served: Served = self.description.server

    def encode(self, text: str) -> list[int]:
        return self._worker.tokenizer.encode(text)

    def ask(self, probe: Probe, prepared: TurnInput | None = None, **changes: Any) -> Answer:
        """Ask a probe as a chat, or send `prepared` in its place. `changes` are fields of a Workload."""

        def ask_once(probe: Probe) -> Answer:
            generation = self._generate(probe.text, probe.new_tokens, prepared, **changes)
            output = generation.outputs[0]
            return Answer(probe, output, output.text)

        return ask_with_room_to_think(ask_once, probe)

    def count_chat_tokens(self, text: str) -> int | None:
        """Return the prompt length that the server reports for a chat, or None if it reports none."""
        return _reported_input_tokens(self._generate(text, 1, None))

    def count_completion_tokens(self, text: str) -> int | None:
        """Return the prompt length that the server reports for a completion, or None if it gives none."""
        completion = TurnInput(token_ids=(), templated=False, text=text)
        try:
            return _reported_input_tokens(self._generate(text, 1, completion))
        except WorkerLostError:
            raise
        except OvbenchError:
            # Many servers have only the chat endpoint.
            return None

    def score(self, spans: Sequence[Span]) -> Sequence[LogProbs]:
        """Return the log-probabilities of each span's scored tokens."""
        return self._worker.within(TIMEOUT_S).call(score, spans).log_probs

    def prompt_facts(self, reference: Reference) -> PromptFacts:
        """Find out what the tokenizer and the chat template do, on a server that lends its tokenizer.

        A server's files cannot be seen, so the reference's stand in for them.
        """
        tokenizer = self._worker.tokenizer
        declared = replace(reference.declared, templates={}, stops={})
        facts = read_facts(
            _ServerTokenizer(self._worker, self.served, declared),
            declared,
            self.served.model.vocab_size,
            Formatting(),
            reference_template=reference.template,
        )
        if reference.tokenizer:
            facts = reference.tokenizer.add_differences(tokenizer, facts)

        # The stated BOS is unreliable: llama-server states an ordinary token if the file names none, and
        # vLLM states none. Unless it looks like a special token, take what the tokenizer puts first.
        bos_id = facts.bos_id
        if not MARKER.fullmatch(facts.bos_text):
            bos_id = facts.added_ids[0] if facts.added_ids else None
        bos_text = "" if bos_id is None else tokenizer.decode([bos_id], special_tokens=True)
        alternatives = [other for other in facts.alternatives if other.kind in ("reference", "format")]
        return replace(facts, alternatives=tuple(alternatives), bos_id=bos_id, bos_text=bos_text)

    def _generate(
        self, text: str, max_new_tokens: int, prepared: TurnInput | None, **changes: Any
    ) -> Generation:
        prompt = Prompt(id="probe", turns=(text,))
        workload = Workload(prompt=prompt, max_new_tokens=max_new_tokens, **changes)
        if prepared is None:
            message = Message(role="user", content=text)
            prepared = TurnInput(token_ids=(), templated=True, messages=(message,))
        return self._worker.within(TIMEOUT_S).call(calls.generate, workload, prepared).payload


def _reported_input_tokens(generation: Generation) -> int | None:
    if generation.exchange and generation.exchange.counts_estimated:
        return None
    return generation.input_tokens


class _ServerTokenizer:
    """A server's tokenizer that renders any chat template: its own on the server, and others locally."""

    def __init__(self, worker: Worker, served: Served, declared: Declared) -> None:
        self._worker = worker
        self._server_kind = served.kind
        self.encode = worker.tokenizer.encode
        self.decode = worker.tokenizer.decode
        description = worker.backend.describe()
        self._description = description.model_copy(update={"chat_template": _SERVERS_TEMPLATE})
        servers_bos = self._token_text(description.bos_token_id)
        servers_eos = self._token_text(description.eos_token_id)
        self._bos = declared.bos_token or servers_bos
        self._eos = declared.eos_token or servers_eos

    def describe(self) -> Description:
        return self._description

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        """Render messages as the server would run them. With `reply`, the text asks for an answer."""
        if formatting.chat_template == _SERVERS_TEMPLATE:
            hidden_bos = self._hidden_bos(messages[0])
            return hidden_bos + self._worker.tokenizer.render(Formatting(), messages, reply=reply)
        named_tokens = {"bos_token": self._bos, "eos_token": self._eos}
        text = render(formatting.chat_template or "", messages, named_tokens, reply=reply)
        if self._server_kind == "vllm":
            # vLLM shows its own prompt only as token ids, whose decoded text can differ in spaces. The
            # same round trip makes this prompt comparable.
            return self.decode(self.encode(text), special_tokens=True)
        return text

    def _token_text(self, token: int | None) -> str:
        ids = [] if token is None else [token]
        return self.decode(ids)

    def _hidden_bos(self, message: Message) -> str:
        """Return the BOS, if any, that llama-server's chat endpoint puts before the prompt that it shows."""
        if self._server_kind != "llama-server":
            return ""
        workload = Workload(prompt=Prompt(id="probe", turns=(message.content,)), max_new_tokens=1)
        sent_ids = self._worker.backend.prepare(workload, [message]).token_ids
        shown_ids = self.encode(self._worker.tokenizer.render(Formatting(), [message]))
        if len(sent_ids) != len(shown_ids) and sent_ids[0] == self._description.bos_token_id:
            return self._bos
        return ""
