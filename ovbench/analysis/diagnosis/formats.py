"""Widespread turn formats. They only supply templates to try: a model in any other format is no fault."""

import json
import re
from dataclasses import dataclass

MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Za-z_]{2,20}\]")
"""What a role marker looks like, whether or not a vocabulary has it as one token."""


@dataclass(frozen=True)
class Format:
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
    def after_question(self) -> str:
        return self.end if self.user_end is None else self.user_end

    def exchange(self, question: str) -> str:
        return self.user + question + self.after_question + self.assistant

    @property
    def template(self) -> str:
        """Plain turns only. A system message becomes a turn of the user's."""
        return (
            ("{{ bos_token }}" if self.starts_with_bos else "")
            + "{% for turn in messages %}{% if turn['role'] == 'assistant' %}"
            + f"{say(self.assistant)}{{{{ turn['content'] }}}}{say(self.end)}{{% else %}}"
            + f"{say(self.user)}{{{{ turn['content'] }}}}{say(self.after_question)}"
            + "{% endif %}{% endfor %}"
            + generation_prompt(self.assistant)
        )


def say(text: str) -> str:
    """Jinja that writes exactly this text."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""


def generation_prompt(text: str) -> str:
    return "{% if add_generation_prompt %}" + say(text) + "{% endif %}"


_HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n"
FORMATS = (
    Format("ChatML", "<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>\n"),
    Format("Llama 3", _HEADER.format("user"), _HEADER.format("assistant"), "<|eot_id|>", None, True),
    Format("Gemma", "<start_of_turn>user\n", "<start_of_turn>model\n", "<end_of_turn>\n", None, True),
    Format("Phi-3", "<|user|>\n", "<|assistant|>\n", "<|end|>\n"),
    Format("OpenChat", "GPT4 Correct User: ", "GPT4 Correct Assistant:", "<|end_of_turn|>", None, True),
    Format("Mistral", "[INST] ", "", "</s>", " [/INST]", True),
)
