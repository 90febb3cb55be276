"""Render a chat template as transformers does. GenAI's engine refuses or misreads some valid ones."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ovbench.pipelines.text.tools import message_fields
from ovbench.schema.case import THOUGHT_FIELDS, Message
from ovbench.schema.errors import InputError, short_message
from ovbench.schema.functions import entries_of

TODAY = datetime(2026, 1, 1)
"""The date for a template that asks for one. The real date would give each day's runs other tokens."""
_PROBE = "Is this text kept?"


def render(
    source: str,
    messages: Sequence[Message],
    variables: Mapping[str, object],
    *,
    tools: str | None = None,
    reply: bool = True,
    now: datetime = TODAY,
) -> str:
    """Render messages with the Jinja template `source`, or raise InputError.

    `variables` has the tokenizer's named tokens, such as bos_token, and the user's own. With `reply`, the
    text ends in the generation prompt, where the model's answer starts.
    """
    context = {
        "tools": entries_of(tools) or None,
        "documents": None,
        "strftime_now": now.strftime,
        **variables,
    }
    try:
        text = _render_any_form(source, messages, {**context, "add_generation_prompt": reply})
        # An escape can spell half of a character, which no tokenizer takes.
        return text.encode().decode()
    except Exception as error:  # A template can raise anything.
        fix = "--chat-template FILE gives another template, and --raw uses none."
        if messages[0].role == "system":
            fix = f"Some templates take no system prompt; try without it. {fix}"
        raise InputError(f"the chat template failed: {short_message(error)}", fix) from None


def _render_any_form(source: str, messages: Sequence[Message], context: Mapping[str, object]) -> str:
    """Render the messages in the form that transformers asks for, or else in one that the template takes.

    Some templates fail on the null content beside a call, and some on arguments that are not text.
    """
    template = _compiled(source)
    in_parts = _wants_parts(source)
    forms = [(messages, False)]
    if any(message.tool_calls for message in messages):
        without_null = [message.model_copy(update={"has_null_content": False}) for message in messages]
        forms += [(without_null, False), (messages, True), (without_null, True)]
        forms.append(([_without_thought_beside_text(message) for message in without_null], False))
    errors = []
    for form, as_text in forms:
        turns = [_as_turn(message, in_parts=in_parts, arguments_as_text=as_text) for message in form]
        try:
            return template.render(context, messages=turns)
        except Exception as error:
            errors.append(error)
    # The second form is the one that most templates take, so its error is the likeliest to name the cause.
    raise errors[1] if len(errors) > 1 else errors[0]


def _without_thought_beside_text(message: Message) -> Message:
    """Drop the thought of a call that has text too, since gpt-oss's template has room for only one."""
    if message.tool_calls and message.content:
        return message.model_copy(update={"thought": None})
    return message


def _as_turn(message: Message, *, in_parts: bool, arguments_as_text: bool = False) -> dict[str, object]:
    turn = message_fields(message, arguments_as_text=arguments_as_text)
    if in_parts:
        turn["content"] = [{"type": "text", "text": message.content}]
    if message.thought:
        turn |= dict.fromkeys(THOUGHT_FIELDS, message.thought)
    return turn


@functools.lru_cache(maxsize=16)
def _wants_parts(source: str) -> bool:
    """Tell whether a template takes a message only as a list of parts, as some for pictures do."""

    def keeps_the_text(in_parts: bool) -> bool:
        turn = _as_turn(Message(role="user", content=_PROBE), in_parts=in_parts)
        try:
            text = _compiled(source).render(
                messages=[turn], bos_token="", eos_token="", strftime_now=TODAY.strftime
            )
        except Exception:
            return False
        return _PROBE in text

    return not keeps_the_text(in_parts=False) and keeps_the_text(in_parts=True)


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(source, globals={"raise_exception": _raise_template_error})


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Stand in for Jinja's `tojson` filter, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """The {% generation %} tag, which marks the model's own words for training. It writes its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
