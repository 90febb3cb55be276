"""The model under examination, with all that can be learnt about it before its weights load."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ovbench.analysis.diagnosis.answers import Probe
from ovbench.analysis.diagnosis.facts import Chat, Ids, Reading
from ovbench.analysis.diagnosis.remedies import Commands
from ovbench.analysis.diagnosis.settings import overflow_finding
from ovbench.schema.case import Case, Formatting
from ovbench.schema.finding import Finding
from ovbench.schema.model import LocalModel
from ovbench.schema.prompt import Message
from ovbench.worker.supervisor import Worker
from ovbench.workflows.doctor.folder import read_declared
from ovbench.workflows.doctor.original import Original
from ovbench.workflows.doctor.reading import read_model
from ovbench.workflows.doctor.source import SourceTokenizer
from ovbench.workflows.doctor.texts import OPENINGS, QUESTIONS, new_tokens


@dataclass(frozen=True)
class Patient:
    model: LocalModel
    original: Original
    reading: Reading
    source: SourceTokenizer | None
    commands: Commands
    tokenizer: Worker
    """Open on the model, and never loaded."""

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


def admit(worker: Worker, model: LocalModel, original: Original, commands: Commands) -> Patient:
    worker.open(Case(label="", model=model.info), str(model.path))
    declared, theirs = read_declared(model.path), original.declared
    if original.tokenizer:
        declared = replace(
            declared, added_tokens=theirs.added_tokens, words=theirs.words, adds_bos=theirs.adds_bos
        )
    source = original.tokenizer or SourceTokenizer.read(model.path)
    reading = read_model(
        worker, declared, model.info.vocab_size, Formatting(), reference_template=original.template
    )
    reading = source.compared(worker, reading) if source else reading
    commands = replace(commands, origin=commands.origin or declared.origin)
    return Patient(model, original, reading, source, commands, worker)
