"""What is known of a model, of a server and of the --reference before any of them is asked anything."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ovbench.features.doctor.answers import QUESTIONS, Probe, new_tokens
from ovbench.features.doctor.source import SourceTokenizer, tokenizer_files
from ovbench.features.doctor.worker import EngineFault, engine_fault
from ovbench.models.cache import installed_exporter
from ovbench.models.gguf.model import read_gguf
from ovbench.models.ir import read_ir
from ovbench.models.resolve import materialize
from ovbench.models.source import Source
from ovbench.pipelines.text.chat_template import render
from ovbench.pipelines.text.checks.facts import MARKER, ChatTemplate, Declared, Ids, PromptFacts
from ovbench.pipelines.text.checks.files import TEMPLATE_KEY, read_declared
from ovbench.pipelines.text.checks.quick import read_facts
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.schema.backend import Tokenizing
from ovbench.schema.case import Case, Formatting, Message, Prompt, Workload
from ovbench.schema.description import Description, Served
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Environment
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

_MOST_OTHER_TEMPLATES = 3
_OWN = "the server's template"


@dataclass(frozen=True)
class Original:
    """What --reference gives to compare with. Empty without it."""

    declared: Declared = field(default_factory=Declared)
    tokenizer: SourceTokenizer | None = None
    template: str | None = None
    model: LocalModel | None = None
    """None where only its small files were read."""

    @classmethod
    def read(cls, place: Path) -> Self:
        declared = read_declared(place)
        return cls(declared, SourceTokenizer.read(place), _stated_template(place, declared))

    @classmethod
    def with_weights(cls, source: Source, progress: Progress) -> Self:
        """Without them where they need the exporter, and that is not installed."""
        try:
            model = materialize(source, Recipe(weights="fp16") if source.needs_export else None, progress)
        except InputError:
            if not source.needs_export or installed_exporter():
                raise
            return cls.read(tokenizer_files(source, progress))
        return replace(cls.read(model.path), model=model)

    @property
    def ir_folder(self) -> Path | None:
        return self.model.path if self.model and self.model.info.format == "ir" else None


@dataclass(frozen=True)
class InspectedModel:
    model: LocalModel
    original: Original
    facts: PromptFacts
    source: SourceTokenizer | None
    commands: Commands
    tokenizer: Tokenizing
    """Of a worker that never loads the model."""
    environment: Environment
    engine_fault: EngineFault | None

    def true_ids(self, text: str) -> Ids:
        """The source's where there is one, so that a faulty conversion is not blamed on the weights."""
        return tuple((self.source or self.tokenizer).encode(text))

    def probe(self, text: str, chat: ChatTemplate | None, *, by_source: bool = False) -> Probe:
        rendered = text
        if chat:
            rendered = self.tokenizer.render(
                Formatting(chat_template=chat.source), [Message(role="user", content=text)]
            )
        encoder = self.source if by_source and self.source else self.tokenizer
        ids = tuple(encoder.encode(rendered, add_special_tokens=chat is None))
        wanted = new_tokens(text)
        room = (self.model.info.context_length or len(ids) + wanted) - len(ids)
        if chat is None:
            return Probe(text, ids, min(wanted, room))
        return Probe(text, ids, min(wanted, room), QUESTIONS.get(text), True, chat.opens_a_thought)

    def questions(self, chat: ChatTemplate | None) -> list[Probe]:
        return [self.probe(text, chat) for text in QUESTIONS]

    @property
    def chat(self) -> ChatTemplate | None:
        """The template in effect, if it gives a prompt at all."""
        chat = self.facts.chat
        return chat if chat and chat.prompt_ids else None

    @property
    def other_templates(self) -> list[ChatTemplate]:
        """Those worth running, the most trusted first. No two give the same prompt."""
        by_prompt: dict[str, ChatTemplate] = {}
        for other in self.facts.alternatives:
            if (
                other.kind != "bos"
                and other.prompt_ids
                and not (self.chat and other.prompt == self.chat.prompt)
            ):
                by_prompt.setdefault(other.prompt, other)
        return list(by_prompt.values())[:_MOST_OTHER_TEMPLATES]


def inspect_model(
    worker: Worker, model: LocalModel, original: Original, commands: Commands
) -> InspectedModel:
    worker.call(calls.open_model, Case(label="", model=model.info), str(model.path))
    declared, theirs = read_declared(model.path), original.declared
    if original.tokenizer:
        declared = replace(
            declared, added_tokens=theirs.added_tokens, words=theirs.words, adds_bos=theirs.adds_bos
        )
    source = original.tokenizer or SourceTokenizer.read(model.path)
    facts = read_facts(
        worker.tokenizer, declared, model.info.vocab_size, Formatting(), reference_template=original.template
    )
    facts = source.compared(worker.tokenizer, facts) if source else facts
    commands = replace(commands, origin=commands.origin or declared.origin)
    return InspectedModel(
        model,
        original,
        facts,
        source,
        commands,
        worker.tokenizer,
        worker.call(calls.environment),
        worker.call(engine_fault),
    )


def read_server_facts(worker: Worker, served: Served, original: Original) -> PromptFacts:
    """Of a server that lends its tokenizer."""
    declared = replace(original.declared, templates={}, stops={})
    asked = _AnyTemplate(worker, served, declared)
    facts = read_facts(
        asked, declared, served.model.vocab_size, Formatting(), reference_template=original.template
    )
    facts = original.tokenizer.compared(worker.tokenizer, facts) if original.tokenizer else facts
    # llama-server makes an ordinary token the BOS of a file that names none, and vLLM names none.
    bos_id = facts.bos_id if MARKER.fullmatch(facts.bos_text) else next(iter(facts.added_ids), None)
    return replace(
        facts,
        alternatives=tuple(one for one in facts.alternatives if one.kind in ("reference", "format")),
        bos_id=bos_id,
        bos_text="" if bos_id is None else worker.tokenizer.decode([bos_id], special_tokens=True),
    )


class _AnyTemplate:
    """A server renders only its own template. Others are rendered here."""

    def __init__(self, worker: Worker, served: Served, declared: Declared) -> None:
        self._worker, self._kind = worker, served.kind
        self.encode, self.decode = worker.tokenizer.encode, worker.tokenizer.decode
        described = worker.backend.describe()
        self._described = described.model_copy(update={"chat_template": _OWN})
        own = [
            self.decode([] if one is None else [one])
            for one in (described.bos_token_id, described.eos_token_id)
        ]
        self._bos, self._eos = declared.bos_token or own[0], declared.eos_token or own[1]

    def describe(self) -> Description:
        return self._described

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        if formatting.chat_template == _OWN:
            return self._lead(messages) + self._worker.tokenizer.render(Formatting(), messages, reply=reply)
        named = {"bos_token": self._bos, "eos_token": self._eos}
        text = render(formatting.chat_template or "", messages, named, reply=reply)
        # vLLM shows its own only as token ids, and their text can have other spaces.
        return self.decode(self.encode(text), special_tokens=True) if self._kind == "vllm" else text

    def _lead(self, messages: Sequence[Message]) -> str:
        """What the chat endpoint puts before the text that the server shows: llama-server's BOS."""
        if self._kind != "llama-server":
            return ""
        workload = Workload(prompt=Prompt(id="probe", turns=(messages[0].content,)), max_new_tokens=1)
        sent = self._worker.backend.prepare(workload, messages[:1]).token_ids
        added = len(sent) - len(self.encode(self._worker.tokenizer.render(Formatting(), messages[:1])))
        return self._bos if added and sent[0] == self._described.bos_token_id else ""


def _stated_template(place: Path, declared: Declared) -> str | None:
    """The one that a model's makers meant, which need not be the one in effect."""
    if place.is_file():
        return read_gguf(place, place.name).get(TEMPLATE_KEY, str)
    converted = None
    with contextlib.suppress(OSError, ValueError):
        converted = read_ir(place / "openvino_tokenizer.xml").rt_info.get("chat_template")
    return next(iter(declared.templates.values()), converted if isinstance(converted, str) else None)
