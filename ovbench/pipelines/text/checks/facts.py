"""The facts that the checks go by: what a model's files state, and what its tokenizer and templates do.

A template is judged by rendering the short conversation of QUESTION, ANSWER and FOLLOW_UP. A "marker" is text
such as <|im_end|>, with which a template opens or closes a turn. The "generation prompt" is what a template
writes after a question to make the model answer. BOS and EOS are the beginning- and end-of-sequence tokens.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Za-z_]{2,20}\]")
"""What a role marker looks like, whether or not a vocabulary has it as one token."""
_LLAMA_3_HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n"
QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
FOLLOW_UP = "And that of Italy?"
Ids = tuple[int, ...]


@dataclass(frozen=True)
class TurnFormat:
    """A widespread chat format, which supplies a template to try. A model may rightly use none of them."""

    name: str
    user: str
    """The text before a question."""
    assistant: str
    """The text before an answer."""
    end: str
    """The text after an answer."""
    user_end: str | None = None
    """The text after a question, where that is not `end`."""
    starts_with_bos: bool = False

    @property
    def markers(self) -> list[str]:
        return MARKER.findall(self.user + self.assistant + self.end)

    @property
    def end_token(self) -> str:
        return self.end.strip()

    @property
    def question(self) -> str:
        """The prompt that asks QUESTION in this format."""
        return self.user + QUESTION + (self.user_end or self.end) + self.assistant

    @property
    def template(self) -> str:
        """A Jinja template for plain turns in this format. A system message becomes a turn of the user's."""
        start = "{{ bos_token }}" if self.starts_with_bos else ""
        content = "{{ turn['content'] }}"
        answer = _jinja_literal(self.assistant) + content + _jinja_literal(self.end)
        question = _jinja_literal(self.user) + content + _jinja_literal(self.user_end or self.end)
        turn = "{% if turn['role'] == 'assistant' %}" + answer + "{% else %}" + question + "{% endif %}"
        all_turns = "{% for turn in messages %}" + turn + "{% endfor %}"
        return start + all_turns + generation_prompt(self.assistant)


FORMATS = (
    TurnFormat("ChatML", "<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>\n"),
    TurnFormat(
        "Llama 3",
        _LLAMA_3_HEADER.format("user"),
        _LLAMA_3_HEADER.format("assistant"),
        "<|eot_id|>",
        starts_with_bos=True,
    ),
    TurnFormat(
        "Gemma", "<start_of_turn>user\n", "<start_of_turn>model\n", "<end_of_turn>\n", starts_with_bos=True
    ),
    TurnFormat("Phi-3", "<|user|>\n", "<|assistant|>\n", "<|end|>\n"),
    TurnFormat(
        "OpenChat", "GPT4 Correct User: ", "GPT4 Correct Assistant:", "<|end_of_turn|>", starts_with_bos=True
    ),
    TurnFormat("Mistral", "[INST] ", "", "</s>", user_end=" [/INST]", starts_with_bos=True),
)


@dataclass(frozen=True)
class Declared:
    """What a model's files state. It is empty for a model that has no folder.

    The "source" is the Hugging Face tokenizer that OpenVINO's was converted from.
    """

    added_tokens: dict[str, int] = field(default_factory=dict)
    """The ids of the source's special and added tokens, by their text."""
    words: dict[str, int] = field(default_factory=dict)
    """The ids of a few ordinary words in the source's vocabulary."""
    bos_token: str | None = None
    eos_token: str | None = None
    adds_bos: bool = False
    """Whether the source puts a BOS before a text."""
    config_bos_id: int | None = None
    """The bos_token_id of config.json."""
    stops: dict[str, Ids] = field(default_factory=dict)
    """The ids of the end tokens, by the name of the file that states them."""
    templates: dict[str, str] = field(default_factory=dict)
    """The chat templates by file name, without the one in the tokenizer IR, which wins over them."""
    generation: dict[str, Any] = field(default_factory=dict)
    """The content of generation_config.json."""
    origin: str | None = None
    """The Hub id that the model was exported from."""


@dataclass(frozen=True)
class ChatTemplate:
    """One template, and what the runtime makes of QUESTION, ANSWER and FOLLOW_UP with it."""

    kind: Literal["own", "option", "reference", "file", "edit", "format", "bos"]
    """Where it comes from: the model, --chat-template, the --reference model, or a file of the model's that
    is not in effect. The last three are made by ovbench: the template in effect with a generation prompt
    added, a widespread format, and the template in effect with its BOS corrected."""
    name: str
    source: str
    """Its Jinja text."""
    error: str | None = None
    """Why it cannot render the question, if it cannot. The texts below are then empty."""
    prompt: str = ""
    """The question, with the generation prompt."""
    prompt_ids: Ids = ()
    unprompted: str = ""
    """The question without a generation prompt."""
    answered: str = ""
    """The question and the answer, without a generation prompt. It is empty if the template refuses them."""
    continued: str = ""
    """All three messages, with the generation prompt. It is empty if the template refuses them."""

    @property
    def after_answer(self) -> str:
        """The text that closes an answer that is the last message."""
        return _after(self.answered, ANSWER)

    @property
    def between_turns(self) -> str:
        """The text between an answer and the next question."""
        return _between(self.continued, ANSWER, FOLLOW_UP)

    @property
    def missing_header(self) -> str:
        """The generation prompt that the template lacks, or an empty string if it lacks none.

        That is the text that stands before an answer in the history, but is never written to ask for one.
        """
        has_generation_prompt = self.prompt != self.unprompted
        if has_generation_prompt or ANSWER not in self.continued:
            return ""
        after_question = _after(self.prompt, QUESTION)
        before_answer = _between(self.continued, QUESTION, ANSWER)
        if not before_answer.startswith(after_question) or before_answer.strip() == after_question.strip():
            return ""
        return before_answer.removeprefix(after_question)


@dataclass(frozen=True)
class Difference:
    """One text on which the converted tokenizer or detokenizer departs from its source."""

    part: Literal["tokenizer", "detokenizer"]
    text: str
    expected: Ids | str
    found: Ids | str
    everyday: bool = True
    """Whether the text is of a common sort. It is False for text that few prompts hold."""


@dataclass(frozen=True)
class PromptFacts:
    """What the files state, beside what the runtime's tokenizer and template do."""

    declared: Declared
    chat: ChatTemplate | None
    """The template in effect, or None if there is none."""
    alternatives: tuple[ChatTemplate, ...]
    """Other templates, the most trusted first."""
    formats: tuple[TurnFormat, ...]
    """Known formats whose markers are all tokens of this vocabulary."""
    tokens: dict[str, int]
    """The ids of the markers that are one token, by their text."""
    stops: dict[int, str]
    """The text of each token that ends a generation, by its id."""
    ordinary_stops: Ids
    """The end tokens that are part of normal text."""
    bos_id: int | None
    bos_text: str
    eos_text: str
    added_ids: Ids
    """The ids that the tokenizer puts before a raw prompt."""
    differences: tuple[Difference, ...]
    vocab_size: int | None

    def true_id(self, marker: str) -> int:
        """Return a marker's id in the source tokenizer, or in the runtime's if the source has none.

        The source comes first, so that a faulty conversion is not also reported as faulty end tokens.
        """
        return self.declared.added_tokens.get(marker, self.tokens[marker])

    def leading_bos(self, ids: Ids) -> int:
        """Count the BOS tokens at the start of `ids`."""
        for count, token in enumerate(ids):
            if token != self.bos_id:
                return count
        return len(ids)

    @property
    def reference(self) -> ChatTemplate | None:
        """The template of the model given as --reference."""
        for template in self.alternatives:
            if template.kind == "reference":
                return template
        return None

    @property
    def native_formats(self) -> list[TurnFormat]:
        """The formats that the model was trained on: those that close a turn with one of its end tokens.

        A format's markers in the vocabulary show nothing, since base models carry those too.
        """
        end_texts = (self.eos_text, *self.stops.values())
        return [turn_format for turn_format in self.formats if turn_format.end_token in end_texts]

    @property
    def bos_comes_from_both(self) -> bool:
        """Whether the template writes one BOS, and the tokenizer would add another."""
        if not self.chat:
            return False
        return self.leading_bos(self.chat.prompt_ids) == 1 and self.leading_bos(self.added_ids) == 1

    def without_bos(self, text: str) -> str:
        """Remove every BOS from the start of a text."""
        return re.sub(f"^({re.escape(self.bos_text)})+", "", text)


def generation_prompt(text: str) -> str:
    """Return Jinja that writes this text as the generation prompt."""
    return "{% if add_generation_prompt %}" + _jinja_literal(text) + "{% endif %}"


def _jinja_literal(text: str) -> str:
    """Return Jinja that writes exactly this text."""
    if not text:
        return ""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _after(text: str, start: str) -> str:
    return text.partition(start)[2]


def _between(text: str, start: str, end: str) -> str:
    return _after(text, start).partition(end)[0]
