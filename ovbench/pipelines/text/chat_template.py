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

from ovbench.schema.case import Message
from ovbench.schema.errors import InputError, gist

TODAY = datetime(2026, 1, 1)
"""For a template that asks. The real date would give each day's runs other tokens."""
_PROBE = "Is this text kept?"


def render(
    source: str,
    messages: Sequence[Message],
    variables: Mapping[str, object],
    *,
    reply: bool = True,
    now: datetime = TODAY,
) -> str:
    """`variables` has the tokenizer's named tokens, such as bos_token, and the user's own."""
    context = {"tools": None, "documents": None, "strftime_now": now.strftime, **variables}
    try:
        turns = [_as_turn(message, in_parts=_wants_parts(source)) for message in messages]
        text = _compiled(source).render(context, messages=turns, add_generation_prompt=reply)
        # An escape can spell half of a character, which no tokenizer takes.
        return text.encode().decode()
    except Exception as error:  # A template can raise anything.
        raise InputError(
            f"the chat template failed: {gist(error)}",
            ("Some templates take no system prompt; try without it. " if messages[0].role == "system" else "")
            + "--chat-template FILE gives another template, and --raw uses none.",
        ) from None


def _as_turn(message: Message, *, in_parts: bool) -> dict[str, object]:
    content = [{"type": "text", "text": message.content}] if in_parts else message.content
    return {"role": message.role, "content": content}


@functools.lru_cache(maxsize=16)
def _wants_parts(source: str) -> bool:
    """Some vision-language templates take a message only as a list of its texts and pictures."""

    def keeps_the_text(in_parts: bool) -> bool:
        turn = _as_turn(Message(role="user", content=_PROBE), in_parts=in_parts)
        try:
            text = _compiled(source).render(
                messages=[turn], bos_token="", eos_token="", strftime_now=TODAY.strftime
            )
        except Exception:
            return False
        return _PROBE in text

    return not keeps_the_text(False) and keeps_the_text(True)


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(source, {"raise_exception": _refuse})


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own escapes HTML, and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """It marks the model's own words for training, and writes what it encloses."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
