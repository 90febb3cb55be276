"""Turning one record of a prompt file into a Prompt, in any of the shapes in which prompts are published.

A record is a dict of fields. A `take_` function removes the fields that it reads, so that those left at the
end can be reported as unused. A shape is the layout of fields in a data set such as Alpaca or ShareGPT.
"""

import json
import re
from typing import NamedTuple

from ovbench.inputs.messages import (
    TURN_FIELDS,
    Conversation,
    is_message_list,
    read_messages,
    read_users_side,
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
from ovbench.inputs.tools import CALL_FIELDS, TOOL_FIELDS, take_tools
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
# The fields that can say how many tokens to generate, spelled as `bare_name` does. The first that a record
# has counts, so a limit wins over the length of a stored answer.
_LENGTH_FIELDS = (
    "maxnewtokens",
    "maxcompletiontokens",
    "maxoutputtokens",
    "maxtokens",
    "maxgenlen",
    "numpredict",
    "npredict",
    "outputtokens",
    "outputtokenscount",
    "outputlength",
    "outputlen",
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
    *CALL_FIELDS,
    "replay",
    "system",
    "history",
    "response_format",
    "role",
    "content",
    "body",
    "custom_id",
}


class Reading(NamedTuple):
    """What was read from one record."""

    prompt: Prompt
    pictures: list[str]
    """The paths of its pictures. They are not read yet, since --sample may leave the prompt out."""
    unused: list[str]
    """The names of the filled fields that were not used."""


def may_be_used(name: str) -> bool:
    """Tell whether a field of this name is sent in any shape, so that its value has to be sound."""
    return name in _USED_FIELDS or bare_name(name) in _LENGTH_FIELDS or is_choice_column(name)


def plain_records(value: object, field: str | None) -> list[Fields]:
    """Return the fields of each prompt that a record holds. Most records hold one.

    `field` is the field that the user named as holding the text, if any.
    """
    if not isinstance(value, dict):
        return [{"prompt": value}]
    if field in value or not value.keys().isdisjoint(TEXT_FIELDS):
        return [value]
    return unwrapped(value)


def read_prompt(record: Fields, default_id: str, field: str | None) -> Reading:
    """Read one prompt's fields. Errors do not name the file and the line, which the caller knows.

    With `field`, that field's text is sent without a passage, an input or choices.
    """
    fields = with_plain_question(record)
    conversation = _take_named_text(fields, field) if field else _take_text(fields)
    system = fields.pop("system", None)
    if system not in (None, ""):
        system_message = Message(role="system", content=checked_text(system, '"system"'))
        conversation.history.insert(0, system_message)
    prompt = Prompt(
        id=_take_id(fields) or default_id,
        turns=tuple(conversation.turns),
        history=tuple(conversation.history),
        recorded=conversation.recorded,
        tools=take_tools(fields),
        json_schema=_json_schema(fields.pop("response_format", None)),
        max_new_tokens=_take_length(fields),
        raw=bool(_take_switch(fields, "raw")),
    )
    pictures = _take_pictures(fields)
    unused = filled_names(fields) + conversation.unused
    return Reading(prompt, pictures, unused)


def _take_named_text(fields: Fields, field: str) -> Conversation:
    """Take the text or the conversation from the field that --prompt-field names."""
    if field not in fields:
        raise InputError(
            f"there is no {shown(field)} among the fields {shown(list(fields))}.",
            "Give --prompt-field one of them.",
        )
    _refuse_answer(fields, field)
    shape = "conversations" if field == "conversations" else "prompt"
    return _take_conversation(fields, field, shape)


def _take_text(fields: Fields) -> Conversation:
    """Take the text or the conversation from whichever of the usual fields holds it."""
    name = _text_field(fields)
    if name in ("turns", "messages", "conversations"):
        return _take_conversation(fields, name, shape=name)
    if name == "prompt":
        if isinstance(fields[name], list):
            return _take_conversation(fields, name, shape=name)
        text = checked_text(fields.pop(name), "the prompt")
    else:
        _refuse_answer(fields, name)
        text = checked_text(fields.pop(name), f'"{name}"')
    history = take_history(fields)
    question = _whole_question(text, name, fields)
    return Conversation(history, turns=[question], unused=[])


def _whole_question(text: str, text_field: str, fields: Fields) -> str:
    """Join a text with what belongs to it, which is taken out of the fields.

    An instruction goes before its input, and a question after its passage. Choices come last.
    """
    if text_field == "instruction":
        parts = [text, *_take_inputs(fields)]
    else:
        parts = [*take_passages(fields, text), text]
    question = "\n\n".join(parts)
    choices = _take_unlisted_choices(fields, question)
    if choices:
        return f"{question}\n\n{choices}"
    return question


def _text_field(fields: Fields) -> str:
    """Return the name of the field that holds the text, which is the first of TEXT_FIELDS that is not null.

    Refuse a record with none, or with two of "prompt", "turns" and "messages".
    """
    present = [name for name in TEXT_FIELDS if name in fields]
    if not present and fields.keys() >= {"input", "context"}:
        # This is LongBench, whose summarization tasks have an empty "input".
        return "context" if is_empty(fields["input"]) else "input"
    if not present or (present == ["user"] and not _is_mlperf_record(fields)):
        raise InputError(
            f'there is no "prompt" or "messages" among the fields {shown(list(fields))}.',
            'Name the field that holds the text "prompt", or give its name with --prompt-field.',
        )
    filled = [name for name in present if fields[name] is not None]
    if not filled:
        filled = present
    if len(filled) > 1 and filled[1] in TURN_FIELDS:
        raise InputError(
            f'the record has both "{filled[0]}" and "{filled[1]}".',
            "Keep one of them, or name the one to send with --prompt-field.",
        )
    return filled[0]


def _is_mlperf_record(fields: Fields) -> bool:
    """Tell whether a record has only MLPerf Client's fields. Elsewhere, "user" is often someone's name."""
    others = fields.keys() - {"user", "system", "assistant", "id"}
    return all(bare_name(name) in _LENGTH_FIELDS for name in others)


def _take_conversation(fields: Fields, name: str, shape: str) -> Conversation:
    """Take a text, a list of turns or a list of messages. `shape` is the name of the field to read it as."""
    body = fields.pop(name)
    if isinstance(body, list) and len(body) > MAX_TURNS:
        raise InputError(f"the prompt has more than {MAX_TURNS:,} turns or messages.", "Shorten it.")
    if shape == "conversations":
        return read_users_side(body)
    if shape == "messages" or is_message_list(body):
        has_tools = not all(is_empty(fields.get(tool_field)) for tool_field in TOOL_FIELDS)
        return read_messages(body, replay=_take_switch(fields, "replay"), has_tools=has_tools)
    if isinstance(body, list) and body:
        turns = [_turn_text(turn, number) for number, turn in enumerate(body, 1)]
    else:
        turns = [checked_text(body, "the prompt")]
    return Conversation(history=[], turns=turns, unused=[])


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
                case [{"input": only_input}]:
                    value = only_input
                case _:
                    raise InputError('"instances" is not a list of one "input".', "Make a record of each.")
        if not is_empty(value):
            inputs.append(checked_text(value, f'"{name}"'))
    return inputs


def _take_unlisted_choices(fields: Fields, question: str) -> str | None:
    """Take the choices as one text. Return None if there are none, or if the question lists them."""
    if choices := take_choices(fields):
        choices = without_repeated_labels(choices)
        return None if choices.are_in(question) else choices.lines()
    for name in CHOICES_FIELDS:
        # MathQA and many tables have all choices in one text.
        if isinstance(fields.get(name), str) and not is_empty(fields[name]):
            text = checked_text(fields.pop(name), f'"{name}"')
            return None if is_phrase_of(text, question) else text
    return None


def _refuse_answer(fields: Fields, name: str) -> None:
    """Refuse a field that holds a stored answer, which must not be sent as a prompt.

    A data set for training may have a "text" that ends in the record's answer, or a record for each message,
    the assistant's among them.
    """
    answers = []
    for answer_field in _ANSWER_FIELDS:
        answer = fields.get(answer_field)
        if isinstance(answer, str) and answer.strip():
            answers.append(answer.strip())
    ends_in_answer = name == "text" and str(fields[name]).rstrip().endswith(tuple(answers))
    if ends_in_answer or fields.get("role") == "assistant":
        raise InputError(
            f"{shown(name)} holds a stored answer.",
            "Keep only the questions, or name the field that has them with --prompt-field.",
        )


def _take_id(fields: Fields) -> str | None:
    """Take the first id that is not blank, or return None if there is none."""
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
    """Take the number of tokens to generate, or return None if no field gives a positive one."""
    names = [name for name in filled_names(fields) if bare_name(name) in _LENGTH_FIELDS]
    names.sort(key=lambda name: _LENGTH_FIELDS.index(bare_name(name)))
    for name in names:
        length = _token_count(fields[name], name)
        # Servers write -1 for no limit, and logs have 0 for a request that failed.
        if length > 0:
            del fields[name]
            return length
    return None


def _token_count(value: object, name: str) -> int:
    """Read the value of the field `name` as a whole number of tokens, or refuse it."""
    text = str(value).strip()
    if _COUNT.fullmatch(text) and float(text).is_integer() and float(text) <= MAX_TOKENS:
        return int(float(text))
    raise InputError(
        f"{shown(name)} cannot be {shown(value)}.",
        f"Give a whole number of tokens from 1 to {MAX_TOKENS}, or leave it empty.",
    )


def _take_switch(fields: Fields, name: str) -> bool | None:
    """Take a field that is true or false. Any other value stays, is unused, and gives None."""
    if not isinstance(fields.get(name), bool):
        return None
    return bool(fields.pop(name))


def _take_pictures(fields: Fields) -> list[str]:
    """Take the paths of the prompt's pictures. A field may hold one or a list."""
    paths: list[object] = []
    for name in _PICTURE_FIELDS:
        value = fields.pop(name, None)
        if isinstance(value, list):
            paths.extend(value)
        elif value:
            paths.append(value)
    return [checked_text(path, "a picture's path") for path in paths]


def _json_schema(response_format: object) -> str | None:
    """Return the JSON schema that OpenAI's "response_format" asks for, as text. None means free text."""
    if not response_format:
        return None
    match response_format:
        case {"type": "text"}:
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
