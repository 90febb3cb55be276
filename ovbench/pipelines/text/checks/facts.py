"""What the rules go by: a model's files, its chat templates as rendered, and the widespread turn formats."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Za-z_]{2,20}\]")
"""What a role marker looks like, whether or not a vocabulary has it as one token."""
_HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n"
QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
FOLLOW_UP = "And that of Italy?"
Ids = tuple[int, ...]


@dataclass(frozen=True)
class TurnFormat:
    """A widespread turn format. It only supplies a template to try: a model in any other is no fault."""

    name: str
    user: str
    assistant: str
    end: str
    """Follows an answer."""
    user_end: str | None = None
    """Follows a question, where that is not `end`."""
    starts_with_bos: bool = False

    @property
    def markers(self) -> list[str]:
        return MARKER.findall(self.user + self.assistant + self.end)

    @property
    def end_token(self) -> str:
        return self.end.strip()

    @property
    def question(self) -> str:
        """QUESTION as a prompt."""
        return self.user + QUESTION + (self.user_end or self.end) + self.assistant

    @property
    def template(self) -> str:
        """Plain turns only. A system message becomes a turn of the user's."""
        return (
            ("{{ bos_token }}" if self.starts_with_bos else "")
            + "{% for turn in messages %}{% if turn['role'] == 'assistant' %}"
            + f"{_say(self.assistant)}{{{{ turn['content'] }}}}{_say(self.end)}{{% else %}}"
            + f"{_say(self.user)}{{{{ turn['content'] }}}}{_say(self.user_end or self.end)}"
            + "{% endif %}{% endfor %}"
            + generation_prompt(self.assistant)
        )


FORMATS = (
    TurnFormat("ChatML", "<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>\n"),
    TurnFormat("Llama 3", _HEADER.format("user"), _HEADER.format("assistant"), "<|eot_id|>", None, True),
    TurnFormat("Gemma", "<start_of_turn>user\n", "<start_of_turn>model\n", "<end_of_turn>\n", None, True),
    TurnFormat("Phi-3", "<|user|>\n", "<|assistant|>\n", "<|end|>\n"),
    TurnFormat("OpenChat", "GPT4 Correct User: ", "GPT4 Correct Assistant:", "<|end_of_turn|>", None, True),
    TurnFormat("Mistral", "[INST] ", "", "</s>", " [/INST]", True),
)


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
class ChatTemplate:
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
class PromptFacts:
    """What the files state, beside what the runtime's tokenizer and template do."""

    declared: Declared
    chat: ChatTemplate | None
    """The template in effect."""
    alternatives: tuple[ChatTemplate, ...]
    """Other templates, the most trusted first."""
    formats: tuple[TurnFormat, ...]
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

    @property
    def reference(self) -> ChatTemplate | None:
        """The template of the model given as --reference."""
        return next((other for other in self.alternatives if other.kind == "reference"), None)

    @property
    def native_formats(self) -> list[TurnFormat]:
        """Base models carry chat markers too. One whose end token closes a format was trained on it."""
        return [known for known in self.formats if known.end_token in (self.eos_text, *self.stops.values())]

    @property
    def bos_comes_from_both(self) -> bool:
        """The template writes one BOS, and the tokenizer would add another."""
        written = self.leading_bos(self.chat.prompt_ids) if self.chat else 0
        return written == 1 == self.leading_bos(self.added_ids)

    def without_bos(self, text: str) -> str:
        return re.sub(f"^({re.escape(self.bos_text)})+", "", text)


def generation_prompt(text: str) -> str:
    return "{% if add_generation_prompt %}" + _say(text) + "{% endif %}"


def _say(text: str) -> str:
    """Jinja that writes exactly this text."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""
