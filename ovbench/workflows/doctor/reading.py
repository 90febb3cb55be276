"""Question the runtime's tokenizer and template. No weights are loaded."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from ovbench.analysis.diagnosis.bos import bos_edit
from ovbench.analysis.diagnosis.facts import ANSWER, FOLLOW_UP, QUESTION, Chat, Declared, Difference, Reading
from ovbench.analysis.diagnosis.formats import FORMATS, MARKER, generation_prompt
from ovbench.analysis.diagnosis.templates import follows, native_formats
from ovbench.schema.case import Formatting
from ovbench.schema.description import Description
from ovbench.schema.errors import InputError
from ovbench.schema.prompt import Message

CONVERSATION = (
    Message(role="user", content=QUESTION),
    Message(role="assistant", content=ANSWER),
    Message(role="user", content=FOLLOW_UP),
)
_PLAIN = "The water in the old harbour was cold, and 12 boats lay still."


class Tokenizing(Protocol):
    """The part of a Worker that needs no weights."""

    def describe(self) -> Description: ...

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str: ...

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]: ...

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str: ...


def read_model(
    worker: Tokenizing,
    declared: Declared,
    vocab_size: int | None,
    formatting: Formatting,
    *,
    stop_tokens: Sequence[str] = (),
    reference_template: str | None = None,
) -> Reading:
    described = worker.describe()
    chat = None
    if not formatting.raw and (source := formatting.chat_template or described.chat_template):
        own = Chat("option" if formatting.chat_template else "own", "the template in effect", source)
        chat = _rendered(worker, own, formatting)
    stop_ids = [*described.stop_token_ids, *(one for text in stop_tokens for one in _as_id(worker, text))]
    stops = {token: _text(worker, token, vocab_size) for token in stop_ids}
    bos_id = declared.added_tokens.get(declared.bos_token or "", described.bos_token_id)
    eos_text = declared.eos_token or _text(worker, described.eos_token_id, vocab_size)

    others = list(_stated_templates(worker, declared, chat, formatting, reference_template))
    known = [one for one in FORMATS if chat is None or one.end_token in (eos_text, *stops.values())]
    texts = [*(one.continued + one.answered for one in (chat, *others) if one), eos_text]
    markers = _markers(declared, "\n".join([*texts, declared.bos_token or ""]))
    encoded = {
        text: tuple(worker.encode(text)) for text in (*markers, *(m for f in known for m in f.markers))
    }
    tokens = {text: ids[-1] for text, ids in encoded.items() if _is_one_token(worker, ids)}
    plain = worker.encode(_PLAIN)
    reading = Reading(
        declared=declared,
        chat=chat,
        alternatives=tuple(others),
        formats=tuple(one for one in known if all(marker in tokens for marker in one.markers)),
        tokens=tokens,
        stops=stops,
        ordinary_stops=tuple(
            token
            for token in described.stop_token_ids
            if _is_ordinary(worker, token, stops[token], declared) and stops[token] != eos_text
        ),
        bos_id=bos_id,
        bos_text=declared.bos_token or _text(worker, bos_id, vocab_size),
        eos_text=eos_text,
        added_ids=_before(plain, worker.encode(_PLAIN, add_special_tokens=True)),
        differences=(
            *_marker_differences(declared, encoded, tokens),
            *_text_differences(worker, declared, plain),
        ),
        vocab_size=vocab_size,
    )
    guesses = [] if formatting.raw else [_rendered(worker, one, formatting) for one in _guesses(reading)]
    return replace(reading, alternatives=(*others, *guesses))


def _rendered(worker: Tokenizing, chat: Chat, formatting: Formatting) -> Chat:
    using = Formatting(chat_template=chat.source, variables=formatting.variables)
    try:
        prompt = worker.render(using, CONVERSATION[:1])
    except InputError as error:
        return replace(chat, error=error.cause.rpartition("error: ")[2].partition(" at row ")[0])

    def attempt(length: int, *, reply: bool) -> str:
        # A template for single questions may refuse a conversation.
        try:
            return worker.render(using, CONVERSATION[:length], reply=reply)
        except InputError:
            return ""

    return replace(
        chat,
        prompt=prompt,
        prompt_ids=tuple(worker.encode(prompt)),
        unprompted=attempt(1, reply=False),
        answered=attempt(2, reply=False),
        continued=attempt(3, reply=True),
    )


def _stated_templates(
    worker: Tokenizing, declared: Declared, chat: Chat | None, formatting: Formatting, reference: str | None
) -> Iterator[Chat]:
    if reference:
        yield _rendered(worker, Chat("reference", "the reference's template", reference), formatting)
    # Of the files, the runtime and transformers both take the first.
    for name, source in list(declared.templates.items())[:1]:
        if chat and chat.kind == "own" and source != chat.source:
            yield _rendered(worker, Chat("file", name, source), formatting)


def _guesses(reading: Reading) -> Iterator[Chat]:
    chat = reading.chat
    if chat and chat.missing_header:
        source = chat.source.removesuffix("\n") + generation_prompt(chat.missing_header)
        yield Chat("edit", "the template with a generation prompt", source)
    for known in native_formats(reading) if chat else reading.formats:
        if not (chat and follows(chat, known)):
            yield Chat("format", f"the {known.name} format", known.template)
    if chat and not chat.error and (edited := bos_edit(chat, reading)):
        yield Chat("bos", "the template with one BOS", edited)


def _markers(declared: Declared, text: str) -> Iterable[str]:
    added = (token for token in declared.added_tokens if token.strip() and token in text)
    return dict.fromkeys([*MARKER.findall(text), *added])


def _text(worker: Tokenizing, token: int | None, vocab_size: int | None) -> str:
    known = token is not None and 0 <= token < (vocab_size or token + 1)
    return worker.decode([token], special_tokens=True) if token is not None and known else ""


def _as_id(worker: Tokenizing, token: str) -> list[int]:
    return [int(token)] if token.isascii() and token.isdigit() else worker.encode(token)[-1:]


def _is_one_token(worker: Tokenizing, ids: Sequence[int]) -> bool:
    # SentencePiece may put a space token in front.
    return len(ids) == 1 or (len(ids) == 2 and not worker.decode(ids[:1], special_tokens=True).strip())


def _is_ordinary(worker: Tokenizing, token: int, text: str, declared: Declared) -> bool:
    if not text or token in declared.added_tokens.values() or MARKER.fullmatch(text):
        return False
    return bool(worker.decode([token]))


def _before(plain: list[int], dressed: list[int]) -> tuple[int, ...]:
    starts = (start for start in range(len(dressed)) if dressed[start : start + len(plain)] == plain)
    return tuple(dressed[: next(starts, 0)])


def _marker_differences(
    declared: Declared, encoded: dict[str, tuple[int, ...]], tokens: dict[str, int]
) -> Iterator[Difference]:
    for text, ids in encoded.items():
        if text in declared.added_tokens and tokens.get(text) != declared.added_tokens[text]:
            yield Difference("tokenizer", text, (declared.added_tokens[text],), ids)


def _text_differences(worker: Tokenizing, declared: Declared, plain: list[int]) -> Iterator[Difference]:
    back = worker.decode(plain)
    # Some tokenizers fold case or tidy spaces, and are meant to.
    if "".join(back.lower().split()) != "".join(_PLAIN.lower().split()):
        yield Difference("detokenizer", _PLAIN, _PLAIN, back)
    for word, token in declared.words.items():
        if (found := worker.decode([token]).strip()) != word:
            yield Difference("detokenizer", word, word, found)
