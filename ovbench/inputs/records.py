"""One record of a user's file as a Prompt. A field that is neither read nor refused is metadata."""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from ovbench.schema.case import Message, Prompt
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_ID_CHARS, MAX_RECORDS, MAX_TURNS
from ovbench.schema.text import excerpt

# The field that holds a record's text, and those that follow it after a blank line. The first found is read.
SHAPES: dict[str, tuple[str, ...]] = {
    "prompt": (),  # llm_bench, HumanEval
    "turns": (),  # MT-Bench
    "messages": (),  # OpenAI
    "conversations": (),  # ShareGPT
    "instruction": ("input", "context", "instances"),  # Alpaca, Dolly, Alpaca's seed tasks
    "question": (),  # GSM8K
    "text": (),
    "user": (),  # MLPerf Client
}
_IDS = ("id", "question_id", "task_id")
_ANSWERS = ("output", "answer", "response", "completion")
_MORE_TEXT = "Make it part of the text that is sent, or remove it."
# The patterns match a name without its spaces and marks, so "Max Tokens" and maxTokens are max_tokens.
_SYSTEM = re.compile(r"sys(tem)?(prompt|message|msg|instructions?|role|content|text)?")
_FIX_FOR = {
    r"(user|input|system|source|extra|additional|retrieved)?(prompt|system|message|turn|followup|question|query"
    r"|instruction|input|context|content|text|passage|paragraph|article|document|example|fewshot(example)?"
    r"|choice|prefix|suffix|prefill|preamble)s?(text)?\d*|user|targetdelimiter": _MORE_TEXT,
    r"(chat|conversation)?history|conversations?": 'Give earlier turns as "messages", or remove it.',
    r"(input)?(media|image|img|video|audio|attachment)s?(url|path|file)?s?\d*|files": (
        'Remove it, or give the path of a picture as "image".'
    ),
    r"tools|tool(calls?|choice)|functions|functioncall|logitbias": "Remove it. It is not supported.",
    r"(response|output)?(format|schema)|jsonschema|grammar|guided(json|regex|choice|grammar)": (
        'Remove it. A JSON schema goes into a prompt\'s "response_format", or into --json-schema for all.'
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
_TEXT_FIELDS = ("prompt", "turns", "messages")
_ROLES: dict[str, Literal["system", "user", "assistant"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
_SPEAKERS = {**_ROLES, "human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")}


class UnusableConversationError(InputError):
    """A scraped set has thousands of these, so they are counted and left out."""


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


class Record(NamedTuple):
    place: str
    """Where a user finds it, such as "line 3"."""
    value: object


def all_records(records: Iterable[Record], path: Path, noun: str, fix: str) -> list[Record]:
    """All of them, if there are some and not too many. `fix` is for a file that has none."""
    found = list(islice(records, MAX_RECORDS + 1))
    if not found:
        raise InputError(f"{path} holds no {noun}.", fix)
    if len(found) > MAX_RECORDS:
        raise InputError(f"{path} holds more than {MAX_RECORDS:,} {noun}.", "Split it into smaller files.")
    return found


def is_message_list(value: object) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, dict) and "role" in item and item.keys().isdisjoint(_TEXT_FIELDS) for item in value
    )


def with_field(value: object, field: str) -> tuple[dict[str, object], list[str]]:
    """The record with this field as its only text, and the names of the texts that it loses by that."""
    fields = value if isinstance(value, dict) else {"prompt": value}
    if field not in fields:
        raise InputError(
            f"there is no {shown(field)} among the fields {shown(list(fields))}.",
            "Give --prompt-field one of them.",
        )
    texts = {name for name in fields if name in SHAPES or (name != "system" and _fix_for(name) == _MORE_TEXT)}
    kept = {name: one for name, one in fields.items() if name != field and name not in texts}
    _refuse_answer(fields[field], kept, field)
    lost = [name for name in texts - {field} if not _adds_nothing(fields[name], [str(fields[field])])]
    return kept | {field if field == "conversations" else "prompt": fields[field]}, lost


def to_prompt(value: object, default_id: str) -> Prompt:
    """Errors give the cause alone; the caller knows the file and the line."""
    fields = value if isinstance(value, dict) else {"prompt": value}
    shape = _shape(fields)
    history, turns = _history_and_turns(fields, shape)
    if fields.get("system") not in (None, ""):
        history.insert(0, Message(role="system", content=checked_text(fields["system"], '"system"')))
    read = [shape, *SHAPES[shape], "system", "response_format"]
    if shape == "instruction" and str(fields[shape]).strip() in str(fields.get("text")):
        # Alpaca on the Hub has the whole training example there, answer included.
        read.append("text")
    refuse_unread(fields, read, [*turns, *(each.content for each in history)])
    return Prompt(
        id=next(filter(None, (_id(fields.get(name)) for name in _IDS)), default_id),
        turns=tuple(turns),
        history=tuple(history),
        json_schema=_json_schema(fields.get("response_format")),
    )


def checked_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{what} is {shown(value)}, not text.", "Write it as a string in double quotes.")
    if not value.strip():
        raise InputError(f"{what} is empty.", "Give it some text, or remove it.")
    if surrogate := re.search(r"[\ud800-\udfff]", value):
        raise InputError(
            f"{what} holds U+{ord(surrogate[0]):04X}, which is half a character or a byte that is not UTF-8.",
            "Retype the character, and use UTF-8.",
        )
    return value


def shown(value: object) -> str:
    """The start of a value, as JSON spells it."""
    return excerpt(json.dumps(value, ensure_ascii=False))


def _shape(fields: dict[str, object]) -> str:
    present = [name for name in SHAPES if name in fields]
    # Beside other fields, "user" is more often someone's name.
    if not present or (present == ["user"] and fields.keys() - {"user", "system", "assistant", "id"}):
        raise InputError(
            f'there is no "prompt" or "messages" among the fields {shown(list(fields))}.',
            'Name the field that holds the text "prompt", or give its name with --prompt-field.',
        )
    filled = [name for name in present if fields[name] is not None] or present
    if len(filled) > 1 and filled[1] in _TEXT_FIELDS:
        raise InputError(f'the record has both "{filled[0]}" and "{filled[1]}".', "Keep one of them.")
    return filled[0]


def _history_and_turns(fields: dict[str, object], shape: str) -> tuple[list[Message], list[str]]:
    body = fields[shape]
    if isinstance(body, list) and len(body) > MAX_TURNS:
        raise InputError(f"the prompt has more than {MAX_TURNS:,} turns or messages.", "Shorten it.")
    if shape == "conversations":
        try:
            return _users_side(body)
        except InputError as error:
            raise UnusableConversationError(error.cause) from None
    if shape not in _TEXT_FIELDS:
        _refuse_answer(body, fields, shape)
        more = [_addition(name, fields.get(name)) for name in SHAPES[shape]]
        return [], ["\n\n".join([checked_text(body, f'"{shape}"'), *filter(None, more)])]
    if shape == "messages" or is_message_list(body):
        return _conversation(body)
    if isinstance(body, list) and body:
        return [], [checked_text(turn, f"turn {number}") for number, turn in enumerate(body, 1)]
    return [], [checked_text(body, "the prompt")]


def _addition(name: str, value: object) -> str:
    if name == "instances" and value:
        match value:
            case [{"input": only}]:
                value = only
            case _:
                raise InputError('"instances" is not a list of one "input".', "Make a record of each.")
    return "" if _adds_nothing(value, []) else checked_text(value, f'"{name}"')


def _refuse_answer(text: object, fields: Mapping[str, object], name: str) -> None:
    """A set for training may have whole examples in one field, or a record for each message."""
    answers = tuple(
        one.strip() for key in _ANSWERS if isinstance(one := fields.get(key), str) and one.strip()
    )
    if fields.get("role") == "assistant" or (name == "text" and str(text).rstrip().endswith(answers)):
        raise InputError(
            f"{shown(name)} holds a stored answer.",
            "Keep only the questions, or name the field that has them with --prompt-field.",
        )


def _users_side(items: object) -> tuple[list[Message], list[str]]:
    """Of a stored conversation. The model writes the answers anew."""
    history: list[Message] = []
    turns: list[str] = []
    for number, item in enumerate(items if isinstance(items, list) else [items], 1):
        match item:
            case {"from": speaker, "value": text} | {"role": speaker, "content": text}:
                role = _SPEAKERS.get(str(speaker).strip().lower())
            case _:
                raise InputError(f'message {number} has no "from" and "value".')
        if role == "user":
            turns.append(checked_text(text, f"message {number}"))
        elif role == "system" and number == 1:
            history = [Message(role="system", content=checked_text(text, "message 1"))] if text else []
        elif role != "assistant":
            raise InputError(f"message {number} is from {shown(speaker)}.")
        elif not turns:
            raise InputError("it starts with an answer.")
    if not turns:
        raise InputError("it has no question.")
    return history, turns


def _json_schema(response_format: object) -> str | None:
    match response_format or None:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", **rest} if not rest:
            return json.dumps({"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return checked_text(json.dumps(schema, ensure_ascii=False), "the schema")
    raise InputError(
        f'"response_format" cannot be {shown(response_format)}.',
        'In a JSON file, write {"type": "json_schema", "json_schema": {"schema": {...}}}, '
        '{"type": "json_object"} or {"type": "text"}.',
    )


def _id(value: object) -> str:
    if value is None:
        return ""
    name = str(value).strip()
    if type(value) not in (str, int) or not name.isprintable() or len(name) > MAX_ID_CHARS:
        raise InputError(
            f"{shown(value)} cannot be an id.",
            f"Use a whole number, or one line of at most {MAX_ID_CHARS} printable characters.",
        )
    return name


def _conversation(items: object) -> tuple[list[Message], list[str]]:
    if not isinstance(items, list) or not items:
        raise InputError(
            f'"messages" is {shown(items)}, not a list of messages.',
            'Write it as [{"role": "user", "content": "..."}].',
        )
    *history, last = (_message(item, f"message {number}") for number, item in enumerate(items, 1))
    if last.role != "user":
        raise InputError(
            f"the last message is from the {last.role}, so the model has nothing to answer.",
            "Remove that message, or add a user message after it.",
        )
    return history, [last.content]


def _message(item: object, what: str) -> Message:
    if not isinstance(item, dict) or "role" not in item:
        raise InputError(f'{what} has no "role".', 'Write it as {"role": "user", "content": "..."}.')
    refuse_unread(item, ["content"], [], message=what)
    role = _ROLES.get(str(item["role"]).strip().lower())
    if role is None:
        raise InputError(f"{what} has the role {shown(item['role'])}.", f"Use one of: {', '.join(_ROLES)}.")
    content = item.get("content")
    if isinstance(content, list):
        content = "\n".join(_part_text(part, what) for part in content)
    if role == "system" and content == "":
        # An empty system message is how a template's default one is switched off.
        return Message(role=role, content="")
    return Message(role=role, content=checked_text(content, f"the content of {what}"))


def _part_text(part: object, what: str) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)} | str(text):
            return text
    raise InputError(
        f"{what} has a part that is not text: {shown(part)}.",
        'Keep only parts like {"type": "text", "text": "..."}.',
    )
