"""What --reference gives to compare with."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ovbench.features.doctor.answers import OPENINGS, QUESTIONS, Probe, new_tokens
from ovbench.features.doctor.source import SourceTokenizer
from ovbench.models.export import installed_exporter
from ovbench.models.resolve import materialize, tokenizer_files
from ovbench.models.source import Source
from ovbench.pipelines.text.checks.facts import Chat, Declared, Ids, Reading
from ovbench.pipelines.text.checks.files import read_declared, stated_template
from ovbench.pipelines.text.checks.reading import read_model
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.pipelines.text.checks.settings import overflow_finding
from ovbench.schema.backend import Tokenizing
from ovbench.schema.case import Case, Formatting, Message
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding
from ovbench.schema.machine import Environment
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker


@dataclass(frozen=True)
class Original:
    """Empty without --reference."""

    declared: Declared = field(default_factory=Declared)
    tokenizer: SourceTokenizer | None = None
    template: str | None = None
    model: LocalModel | None = None
    """None where only its small files were read."""

    @classmethod
    def read(cls, place: Path) -> Self:
        declared = read_declared(place)
        return cls(declared, SourceTokenizer.read(place), stated_template(place, declared))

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
    reading: Reading
    source: SourceTokenizer | None
    commands: Commands
    tokenizer: Tokenizing
    """Of a worker that never loads the model."""
    environment: Environment

    def true_ids(self, text: str) -> Ids:
        """The source's where there is one, so that a faulty conversion is not blamed on the weights."""
        return tuple((self.source or self.tokenizer).encode(text))

    def probe(self, text: str, chat: Chat | None, *, by_source: bool = False) -> Probe:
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

    def questions(self, chat: Chat | None) -> list[Probe]:
        return [self.probe(text, chat) for text in QUESTIONS]

    @property
    def chat(self) -> Chat | None:
        """The template in effect, if it gives a prompt at all."""
        chat = self.reading.chat
        return chat if chat and chat.prompt_ids else None

    def probes(self, prompts: Sequence[str]) -> tuple[list[Probe], list[Finding]]:
        """Those that fit, and a finding for each that does not."""
        texts = dict.fromkeys([*prompts, *(QUESTIONS if self.chat else OPENINGS)])
        probes = [self.probe(text, self.chat) for text in texts]
        too_long = [
            overflow_finding(probe.text, len(probe.ids), len(probe.ids) + probe.new_tokens)
            for probe in probes
            if probe.new_tokens < 1
        ]
        return [probe for probe in probes if probe.new_tokens > 0], too_long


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
    reading = read_model(
        worker.tokenizer, declared, model.info.vocab_size, Formatting(), reference_template=original.template
    )
    reading = source.compared(worker.tokenizer, reading) if source else reading
    commands = replace(commands, origin=commands.origin or declared.origin)
    return InspectedModel(
        model, original, reading, source, commands, worker.tokenizer, worker.call(calls.environment)
    )
