"""What the names of a record's fields mean. A field that is neither read nor listed here is metadata."""

import functools
import re
from collections.abc import Mapping, Sequence

from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt

# The patterns match a name without its spaces and marks, so "Max Tokens" and maxTokens are max_tokens.
_SYSTEM = re.compile(r"sys(tem)?(prompt|message|msg|instructions?|role|content|text)?")
_FIX_FOR = {
    r"(user|input|system|source|extra|additional|retrieved)?(prompt|system|message|turn|followup|question|query"
    r"|instruction|input|context|content|text|passage|paragraph|article|document|example|fewshot(example)?"
    r"|choice|prefix|suffix|prefill|preamble)s?(text)?\d*|user|targetdelimiter": (
        "Make it part of the text that is sent, or remove it."
    ),
    r"(chat|conversation)?history|conversations?": 'Give earlier turns as "messages", or remove it.',
    r"(input)?(media|image|img|video|audio|attachment)s?(url|path|file)?s?\d*|files": (
        "Remove it. Only text can be sent."
    ),
    r"tools|tool(calls?|choice)|functions|functioncall|(response|output)?(format|schema)|jsonschema|grammar"
    r"|guided(json|regex|choice|grammar)|logitbias": (
        "Remove it. Tools and structured output are not supported."
    ),
    r"(max|min)(new|output|completion|gen)?(tokens|len|length)|n(um)?predict|output(len|length)|ignoreeos": (
        "Remove it. --max-new-tokens and --mode set the length for all prompts."
    ),
    r"stop(s|sequences?|strings?|words|tokenids)?": "Remove it. --stop-string applies to all prompts.",
    r"temperature|top[pk]|minp|(repetition|repeat|presence|frequency)penalty|dosample|numbeams|options"
    r"|extrabody|(generation|sampling)(config|params|kwargs)|param(eter)?s": (
        "Remove it. Options such as --temperature apply to all prompts."
    ),
    r"chattemplate(kwargs)?|enablethinking|think|reasoningeffort": (
        "Remove it. --chat-template and --template-var apply to all prompts."
    ),
}
# Beside a prompt these are a title and a stored answer, but in a message a chat template may show them.
_OF_A_MESSAGE = ("name", "reasoning", "reasoning_content", "thinking")


@functools.lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    return "system" if _SYSTEM.fullmatch(_bare(written)) else written.strip().lower()


def is_metadata(name: str) -> bool:
    return name not in ("id", "role") and not _fix_for(name)


def refuse_unread(
    fields: Mapping[str, object], read: Sequence[str], sent: Sequence[str], message: str | None = None
) -> None:
    """Refuses a field that would change the question. `message` names the message that has the fields."""
    for name, value in fields.items():
        fix = "Remove it." if message and name in _OF_A_MESSAGE else _fix_for(name)
        if fix and name not in read and not _adds_nothing(value, sent):
            where = f" in {message}" if message else ""
            raise InputError(f'"{excerpt(name)}"{where} would be left out, which changes the question.', fix)


def _bare(name: str) -> str:
    return re.sub(r"\([^()]*\)|[\W_]", "", name.lower())


@functools.lru_cache(maxsize=1024)
def _fix_for(name: str) -> str | None:
    return next((fix for pattern, fix in _FIX_FOR.items() if re.fullmatch(pattern, _bare(name))), None)


def _adds_nothing(value: object, sent: Sequence[str]) -> bool:
    """Data sets keep the parts of a prompt beside it. A single word could be in it by chance."""
    if isinstance(value, list):
        return all(_adds_nothing(item, sent) for item in value)
    if isinstance(value, str):
        part = value.strip()
        return not part or (" " in part and any(part in text for text in sent))
    return value in (None, {})
