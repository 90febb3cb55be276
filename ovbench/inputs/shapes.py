"""One record of a prompt file as a Prompt, by the shapes in which prompts are published."""

import json
import re
from typing import NamedTuple

from ovbench.inputs.messages import (
    TOOL_FIELDS,
    TURN_FIELDS,
    Conversation,
    is_message_list,
    read_messages,
    read_users_side,
    refuse_tools,
    take_history,
)
from ovbench.inputs.nested_records import unwrapped
from ovbench.inputs.questions import (
    CHOICES_FIELDS,
    PASSAGE_FIELDS,
    is_choice_column,
    take_choices,
    take_passages,
    with_plain_question,
    without_repeated_labels,
)
from ovbench.inputs.records import (
    Fields,
    bare_name,
    checked_text,
    filled_names,
    is_empty,
    is_phrase_of,
    shown,
)
from ovbench.schema.case import Message, Prompt
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_ID_CHARS, MAX_TOKENS, MAX_TURNS

# The first of these that a record has holds its text.
TEXT_FIELDS = (
    "prompt",  # llm_bench, HumanEval
    "turns",  # MT-Bench
    "messages",  # OpenAI
    "conversations",  # ShareGPT
    "instruction",  # Alpaca, Dolly
    "question",  # GSM8K, SQuAD, MMLU
    "question_stem",  # OpenBookQA
    "text",
    "user",  # MLPerf Client
)
ID_FIELDS = ("id", "question_id", "task_id")
_AFTER_AN_INSTRUCTION = ("input", "context", "instances")  # Alpaca, Dolly, Alpaca's seed tasks
_PICTURE_FIELDS = ("image", "media")
_ANSWER_FIELDS = ("output", "answer", "response", "completion")
# As bare names. The first that a record has counts, so a limit goes before the length of a stored answer.
_LENGTH_FIELDS = (
    *("maxnewtokens", "maxcompletiontokens", "maxoutputtokens", "maxtokens", "maxgenlen"),
    *("numpredict", "npredict", "outputtokens", "outputtokenscount", "outputlength", "outputlen"),
)
# As in 1200, 1200.0 and 1.2E+03. Not 1.000, which is a thousand in much of Europe.
_COUNT = re.compile(r"-?[0-9]+(\.00?|(\.[0-9]+)?[eE]\+?[0-9]+)?")
_USED_FIELDS = {
    *TEXT_FIELDS,
    *ID_FIELDS,
    *_AFTER_AN_INSTRUCTION,
    *_PICTURE_FIELDS,
    *PASSAGE_FIELDS,
    *CHOICES_FIELDS,
    *TOOL_FIELDS,
    *("system", "history", "response_format", "role", "content", "body", "custom_id"),
}


class Reading(NamedTuple):
    prompt: Prompt
    pictures: list[str]
    """Their files are read only if the prompt is drawn."""
    unused: list[str]


def may_be_used(name: str) -> bool:
    """Tell whether a field of this name is sent in any shape, so that its value has to be sound."""
    return name in _USED_FIELDS or bare_name(name) in _LENGTH_FIELDS or is_choice_column(name)


def plain_records(value: object, field: str | None) -> list[Fields]:
    """Give the fields of each prompt that a record holds. Most records hold one."""
    if not isinstance(value, dict):
        return [{"prompt": value}]
    if field in value or not value.keys().isdisjoint(TEXT_FIELDS):
        return [value]
    return unwrapped(value)


def read_prompt(record: Fields, default_id: str, field: str | None) -> Reading:
    """Read a plain record. Errors give the cause alone, since the caller knows the file and the line.

    With `field`, that field's text is sent without a passage, an input or choices.
    """
    fields = with_plain_question(record)
    refuse_tools(fields)
    conversation = _take_named_text(fields, field) if field else _take_text(fields)
    system = fields.pop("system", None)
    if system not in (None, ""):
        conversation.history.insert(0, Message(role="system", content=checked_text(system, '"system"')))
    prompt = Prompt(
        id=_take_id(fields) or default_id,
        turns=tuple(conversation.turns),
        history=tuple(conversation.history),
        json_schema=_json_schema(fields.pop("response_format", None)),
        max_new_tokens=_take_length(fields),
        raw=_take_raw(fields),
    )
    pictures = _take_pictures(fields)
    return Reading(prompt, pictures, [*filled_names(fields), *conversation.unused])


def _take_named_text(fields: Fields, field: str) -> Conversation:
    if field not in fields:
        raise InputError(
            f"there is no {shown(field)} among the fields {shown(list(fields))}.",
            "Give --prompt-field one of them.",
        )
    _refuse_answer(fields, field)
    return _conversation(fields.pop(field), "conversations" if field == "conversations" else "prompt")


def _take_text(fields: Fields) -> Conversation:
    name = _text_field(fields)
    if name in ("turns", "messages", "conversations"):
        return _conversation(fields.pop(name), name)
    if name == "prompt":
        if isinstance(fields[name], list):
            return _conversation(fields.pop(name), name)
        text = checked_text(fields.pop(name), "the prompt")
    else:
        _refuse_answer(fields, name)
        text = checked_text(fields.pop(name), f'"{name}"')
    return Conversation(take_history(fields), [_whole_question(text, name, fields)], [])


def _whole_question(text: str, name: str, fields: Fields) -> str:
    """Join a text with what belongs to it. An instruction goes before its input, and a question after."""
    parts = [text]
    if name == "instruction":
        parts += _take_inputs(fields)
    else:
        parts = take_passages(fields, text) + parts
    parts += _take_unlisted_choices(fields, "\n\n".join(parts))
    return "\n\n".join(parts)


def _text_field(fields: Fields) -> str:
    present = [name for name in TEXT_FIELDS if name in fields]
    if not present and fields.keys() >= {"input", "context"}:
        # LongBench. Its tasks of summing up have no question.
        return "context" if is_empty(fields["input"]) else "input"
    if not present or (present == ["user"] and not _is_mlperf_record(fields)):
        raise InputError(
            f'there is no "prompt" or "messages" among the fields {shown(list(fields))}.',
            'Name the field that holds the text "prompt", or give its name with --prompt-field.',
        )
    filled = [name for name in present if fields[name] is not None] or present
    if len(filled) > 1 and filled[1] in TURN_FIELDS:
        raise InputError(
            f'the record has both "{filled[0]}" and "{filled[1]}".',
            "Keep one of them, or name the one to send with --prompt-field.",
        )
    return filled[0]


def _is_mlperf_record(fields: Fields) -> bool:
    """Beside other fields than these, "user" is more often someone's name."""
    others = fields.keys() - {"user", "system", "assistant", "id"}
    return all(bare_name(name) in _LENGTH_FIELDS for name in others)


def _conversation(body: object, name: str) -> Conversation:
    if isinstance(body, list) and len(body) > MAX_TURNS:
        raise InputError(f"the prompt has more than {MAX_TURNS:,} turns or messages.", "Shorten it.")
    if name == "conversations":
        return read_users_side(body)
    if name == "messages" or is_message_list(body):
        return read_messages(body)
    if isinstance(body, list) and body:
        turns = [_turn_text(turn, number) for number, turn in enumerate(body, 1)]
        return Conversation([], turns, [])
    return Conversation([], [checked_text(body, "the prompt")], [])


def _turn_text(turn: object, number: int) -> str:
    match turn:
        case {"content": content, **rest} if not rest:  # Arena-Hard
            turn = content
    return checked_text(turn, f"turn {number}")


def _take_inputs(fields: Fields) -> list[str]:
    """Take the texts that an instruction is to be applied to."""
    inputs = []
    for name in _AFTER_AN_INSTRUCTION:
        value = fields.pop(name, None)
        if name == "instances" and value:
            match value:
                case [{"input": only}]:
                    value = only
                case _:
                    raise InputError('"instances" is not a list of one "input".', "Make a record of each.")
        if not is_empty(value):
            inputs.append(checked_text(value, f'"{name}"'))
    return inputs


def _take_unlisted_choices(fields: Fields, question: str) -> list[str]:
    """Take the choices, and give them as one text unless the question lists them already."""
    if choices := take_choices(fields):
        choices = without_repeated_labels(choices)
        return [] if choices.are_in(question) else [choices.lines()]
    for name in CHOICES_FIELDS:
        # MathQA and many tables have all choices in one text.
        if isinstance(fields.get(name), str) and not is_empty(fields[name]):
            text = checked_text(fields.pop(name), f'"{name}"')
            return [] if is_phrase_of(text, question) else [text]
    return []


def _refuse_answer(fields: Fields, name: str) -> None:
    """A set for training may have whole examples in one field, or a record for each message."""
    stored = [fields.get(key) for key in _ANSWER_FIELDS]
    answers = tuple(answer.strip() for answer in stored if isinstance(answer, str) and answer.strip())
    ends_in_answer = name == "text" and str(fields[name]).rstrip().endswith(answers)
    if ends_in_answer or fields.get("role") == "assistant":
        raise InputError(
            f"{shown(name)} holds a stored answer.",
            "Keep only the questions, or name the field that has them with --prompt-field.",
        )


def _take_id(fields: Fields) -> str | None:
    for name in ID_FIELDS:
        value = fields.pop(name, None)
        if value is None:
            continue
        text = str(value).strip()
        if type(value) not in (str, int) or not text.isprintable() or len(text) > MAX_ID_CHARS:
            raise InputError(
                f"{shown(value)} cannot be an id.",
                f"Use a whole number, or one line of at most {MAX_ID_CHARS} printable characters.",
            )
        if text:
            return text
    return None


def _take_length(fields: Fields) -> int | None:
    names = [name for name in filled_names(fields) if bare_name(name) in _LENGTH_FIELDS]
    for name in sorted(names, key=lambda name: _LENGTH_FIELDS.index(bare_name(name))):
        length = _token_count(fields[name], name)
        # Servers write -1 for no limit, and logs have 0 for a request that failed.
        if length > 0:
            del fields[name]
            return length
    return None


def _token_count(value: object, name: str) -> int:
    text = str(value).strip()
    if _COUNT.fullmatch(text) and float(text).is_integer() and float(text) <= MAX_TOKENS:
        return int(float(text))
    raise InputError(
        f"{shown(name)} cannot be {shown(value)}.",
        f"Give a whole number of tokens from 1 to {MAX_TOKENS}, or leave it empty.",
    )


def _take_raw(fields: Fields) -> bool:
    return isinstance(fields.get("raw"), bool) and bool(fields.pop("raw"))


def _take_pictures(fields: Fields) -> list[str]:
    paths: list[object] = []
    for name in _PICTURE_FIELDS:
        value = fields.pop(name, None) or []
        paths += value if isinstance(value, list) else [value]
    return [checked_text(path, "a picture's path") for path in paths]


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
