"""What is known of a local model, and of the --reference, before either is asked anything.

`Declared` is what a model's files state. `PromptFacts` holds that beside what the runtime's tokenizer and
chat template really do. The source tokenizer is the one that the runtime's tokenizer was converted from.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ovbench.features.doctor.answers import QUESTIONS, Probe, make_probe
from ovbench.features.doctor.source import SourceTokenizer, fetch_tokenizer_files
from ovbench.features.doctor.worker import EngineFault, engine_fault
from ovbench.models.cache import installed_exporter
from ovbench.models.gguf.model import read_gguf
from ovbench.models.ir import read_ir
from ovbench.models.resolve import materialize
from ovbench.models.source import Source
from ovbench.pipelines.text.checks.facts import ChatTemplate, Declared, Ids, PromptFacts
from ovbench.pipelines.text.checks.files import TEMPLATE_KEY, read_declared
from ovbench.pipelines.text.checks.quick import read_facts
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.schema.backend import Tokenizing
from ovbench.schema.case import Case, Formatting, Message
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Environment
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

_MOST_OTHER_TEMPLATES = 3


@dataclass(frozen=True)
class Reference:
    """What --reference gives to compare with. Without that option, every field is empty."""

    declared: Declared = field(default_factory=Declared)
    tokenizer: SourceTokenizer | None = None
    template: str | None = None
    model: LocalModel | None = None
    """The reference as a model that can run, or None if only its small files were read."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the settings, tokenizer and chat template of a folder or a GGUF file, but not the weights."""
        declared = read_declared(path)
        return cls(declared, SourceTokenizer.read(path), _stated_template(path, declared))

    @classmethod
    def with_weights(cls, source: Source, progress: Progress) -> Self:
        """Fetch the reference with its weights, which are exported as fp16 if they need an export.

        If they do and the exporter is not installed, only the small files are read.
        """
        recipe = Recipe(weights="fp16") if source.needs_export else None
        try:
            model = materialize(source, recipe, progress)
        except InputError:
            if not source.needs_export or installed_exporter():
                raise
            return cls.read(fetch_tokenizer_files(source, progress))
        return replace(cls.read(model.path), model=model)

    @property
    def ir_folder(self) -> Path | None:
        """The folder of the reference if it is in OpenVINO's IR format, and else None."""
        if self.model and self.model.info.format == "ir":
            return self.model.path
        return None


@dataclass(frozen=True)
class InspectedModel:
    """A local model, with all that its files and its tokenizer show."""

    model: LocalModel
    reference: Reference
    facts: PromptFacts
    source_tokenizer: SourceTokenizer | None
    """The reference's tokenizer, or else the model's own source, or None if neither can be read."""
    commands: Commands
    """The builder of the command lines that findings suggest for this model."""
    tokenizer: Tokenizing
    """The runtime's tokenizer, in a worker that never loads the model."""
    environment: Environment
    engine_fault: EngineFault | None
    """How GenAI's own template engine goes wrong on the chat template, or None if it does not."""

    def true_ids(self, text: str) -> Ids:
        """Encode with the source tokenizer if there is one, to keep a faulty conversion out of scores."""
        tokenizer = self.source_tokenizer or self.tokenizer
        return tuple(tokenizer.encode(text))

    def probe(self, text: str, chat: ChatTemplate | None, *, by_source: bool = False) -> Probe:
        """Make a prompt ready to ask: as a user's turn in the template `chat`, or raw if that is None.

        With `by_source`, the source tokenizer encodes it. If the prompt leaves no room in the context, the
        probe's `new_tokens` is 0 or less.
        """
        rendered = text
        if chat:
            messages = [Message(role="user", content=text)]
            rendered = self.tokenizer.render(Formatting(chat_template=chat.source), messages)
        encoder = self.source_tokenizer if by_source and self.source_tokenizer else self.tokenizer
        ids = tuple(encoder.encode(rendered, add_special_tokens=chat is None))

        context_length = self.model.info.context_length
        room = context_length - len(ids) if context_length else None
        return make_probe(text, ids, room, templated=chat is not None)

    def questions(self, chat: ChatTemplate | None) -> list[Probe]:
        """Make a probe of each easy question, in this template."""
        return [self.probe(text, chat) for text in QUESTIONS]

    @property
    def chat(self) -> ChatTemplate | None:
        """The chat template in effect, or None if there is none or it gives no prompt."""
        chat = self.facts.chat
        if chat and chat.prompt_ids:
            return chat
        return None

    @property
    def other_templates(self) -> list[ChatTemplate]:
        """The other templates that are worth running, the most trusted first. Each gives another prompt."""
        own_prompt = self.chat.prompt if self.chat else None
        by_prompt: dict[str, ChatTemplate] = {}
        for template in self.facts.alternatives:
            # One of the kind "bos" differs from the model's own only in its BOS, which has its own check.
            if template.kind != "bos" and template.prompt_ids and template.prompt != own_prompt:
                by_prompt.setdefault(template.prompt, template)
        return list(by_prompt.values())[:_MOST_OTHER_TEMPLATES]


def inspect_model(
    worker: Worker, model: LocalModel, reference: Reference, commands: Commands
) -> InspectedModel:
    """Open the model in `worker` without loading its weights, and examine its tokenizer and template."""
    worker.call(calls.open_model, Case(label="", model=model.info), str(model.path))
    declared = read_declared(model.path)
    if reference.tokenizer:
        # The reference's tokenizer is taken to be right, so its tokens replace those that the model states.
        declared = replace(
            declared,
            added_tokens=reference.declared.added_tokens,
            words=reference.declared.words,
            adds_bos=reference.declared.adds_bos,
        )
    source_tokenizer = reference.tokenizer or SourceTokenizer.read(model.path)
    facts = read_facts(
        worker.tokenizer, declared, model.info.vocab_size, Formatting(), reference_template=reference.template
    )
    if source_tokenizer:
        facts = source_tokenizer.add_differences(worker.tokenizer, facts)
    return InspectedModel(
        model=model,
        reference=reference,
        facts=facts,
        source_tokenizer=source_tokenizer,
        commands=replace(commands, origin=commands.origin or declared.origin),
        tokenizer=worker.tokenizer,
        environment=worker.call(calls.environment),
        engine_fault=worker.call(engine_fault),
    )


def _stated_template(path: Path, declared: Declared) -> str | None:
    """Return the chat template that a model's makers meant, which need not be the one in effect.

    In a folder, a template file comes before the template in the converted tokenizer.
    """
    if path.is_file():
        return read_gguf(path, path.name).get(TEMPLATE_KEY, str)
    if declared.templates:
        return next(iter(declared.templates.values()))
    try:
        template = read_ir(path / "openvino_tokenizer.xml").rt_info.get("chat_template")
    except (OSError, ValueError):
        return None
    return template if isinstance(template, str) else None
