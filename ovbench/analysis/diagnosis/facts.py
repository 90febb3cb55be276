"""What is known about a model before its weights load."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ovbench.analysis.diagnosis.formats import Format

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
FOLLOW_UP = "And that of Italy?"

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Declared:
    """What a model's files state. Empty for a model that has no folder."""

    added_tokens: dict[str, int] = field(default_factory=dict)
    words: dict[str, int] = field(default_factory=dict)
    """A few ordinary entries of the source's vocabulary."""
    bos_token: str | None = None
    eos_token: str | None = None
    adds_bos: bool = False
    config_bos_id: int | None = None
    stops: dict[str, Ids] = field(default_factory=dict)
    """By file."""
    templates: dict[str, str] = field(default_factory=dict)
    """By file, but for the one in the tokenizer IR, which wins over them."""
    generation: dict[str, Any] = field(default_factory=dict)
    origin: str | None = None
    """The Hub id that it was exported from."""


@dataclass(frozen=True)
class Chat:
    """One template, and what the runtime makes of QUESTION, ANSWER and FOLLOW_UP with it."""

    kind: Literal["own", "option", "reference", "file", "edit", "format", "bos"]
    name: str
    source: str
    error: str | None = None
    prompt: str = ""
    prompt_ids: Ids = ()
    unprompted: str = ""
    """The question without a generation prompt."""
    answered: str = ""
    continued: str = ""
    """All three messages."""

    @property
    def after_answer(self) -> str:
        return self.answered.partition(ANSWER)[2]

    @property
    def between_turns(self) -> str:
        return self.continued.partition(ANSWER)[2].partition(FOLLOW_UP)[0]

    @property
    def opens_a_thought(self) -> bool:
        return self.prompt.rstrip().endswith("<think>")

    @property
    def missing_header(self) -> str:
        """What stands before an answer in the history, where the template never writes it to ask for one."""
        asked = self.prompt.partition(QUESTION)[2]
        header = self.continued.partition(QUESTION)[2].partition(ANSWER)[0]
        if self.prompt != self.unprompted or ANSWER not in self.continued or not header.startswith(asked):
            return ""
        return header.removeprefix(asked) if header.strip() != asked.strip() else ""


@dataclass(frozen=True)
class Difference:
    """One text on which the converted tokenizer or detokenizer departs from its source."""

    part: Literal["tokenizer", "detokenizer"]
    text: str
    expected: Ids | str
    found: Ids | str
    everyday: bool = True
    """False for text that few prompts hold."""


@dataclass(frozen=True)
class Reading:
    """The files' word beside what the runtime's tokenizer does."""

    declared: Declared
    chat: Chat | None
    """The template in effect."""
    alternatives: tuple[Chat, ...]
    """Other templates, the most trusted first."""
    formats: tuple[Format, ...]
    """Known formats whose markers are all tokens of this vocabulary."""
    tokens: dict[str, int]
    """Those of the markers met that are one token."""
    stops: dict[int, str]
    """What ends a generation, with its text."""
    ordinary_stops: Ids
    """Those that are part of normal text."""
    bos_id: int | None
    bos_text: str
    eos_text: str
    added_ids: Ids
    """What the tokenizer puts before a raw prompt."""
    differences: tuple[Difference, ...]
    vocab_size: int | None

    def true_id(self, marker: str) -> int:
        """The source's id, so that a faulty conversion is not also taken for a faulty stop set."""
        return self.declared.added_tokens.get(marker, self.tokens[marker])

    def leading_bos(self, ids: Ids) -> int:
        return next((count for count, token in enumerate(ids) if token != self.bos_id), len(ids))
