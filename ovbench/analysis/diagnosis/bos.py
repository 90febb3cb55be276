"""Does a prompt begin with exactly as many BOS tokens as the model expects?"""

import re
from collections.abc import Iterator

from ovbench.analysis.diagnosis.facts import Chat, Reading
from ovbench.analysis.diagnosis.formats import FORMATS
from ovbench.analysis.diagnosis.remedies import Commands
from ovbench.schema.finding import Finding

_WRITES_BOS = r"\{\{-?\s*bos_token\s*-?\}\}|bos_token\s*[+~]\s*"


def bos_findings(reading: Reading, commands: Commands, *, needed: bool = False) -> Iterator[Finding]:
    """`needed` says that the model was measured to do far worse without a BOS."""
    chat = reading.chat
    ids = chat.prompt_ids if chat else reading.added_ids
    if reading.bos_id is None or (chat and chat.error):
        return
    count, evidence = reading.leading_bos(ids), {"bos_token_id": reading.bos_id, "first_ids": list(ids[:4])}
    writer = "chat template" if chat else "tokenizer"
    if count > 1:
        yield Finding(
            code="double-bos",
            severity="warning",
            message=f'The {writer} starts each prompt with "{reading.bos_text}" {count} times (ids '
            f"{', '.join(map(str, ids[:count]))}). Models are trained with one, and answer worse with more.",
            evidence=evidence,
            remedy=_remedy(reading, commands),
        )
    elif count == 0 and (sign := "it predicts text far better with one" if needed else _expects_bos(reading)):
        yield Finding(
            code="missing-bos",
            severity="warning",
            message=f'The {writer} does not start a prompt with "{reading.bos_text}", though {sign}. '
            "Some models give nonsense without it.",
            evidence=evidence,
            remedy=_remedy(reading, commands),
        )


def caller_findings(reading: Reading) -> Iterator[Finding]:
    if reading.chat and reading.leading_bos(reading.chat.prompt_ids) == 1 == reading.leading_bos(
        reading.added_ids
    ):
        yield Finding(
            code="double-bos",
            severity="info",
            message=f'The template writes "{reading.bos_text}" and the tokenizer adds it too. ovbench sends '
            "one; a program that encodes the rendered text with the defaults sends two.",
            evidence={"bos_token_id": reading.bos_id},
            remedy="Encode templated text with add_special_tokens=False.",
        )


def bos_edit(chat: Chat, reading: Reading) -> str | None:
    """The template with one BOS fewer where it has several, or with one where it has none."""
    count = reading.leading_bos(chat.prompt_ids)
    if count == 1 or reading.bos_id is None:
        return None
    if count == 0:
        return "{{ bos_token }}" + chat.source
    edited, changes = re.subn(_WRITES_BOS, "", chat.source, count=1)
    return edited if changes else chat.source.replace(reading.bos_text, "", 1)


def with_one_bos(reading: Reading) -> Chat | None:
    """A template that differs from the one in effect only in that it writes exactly one BOS."""
    if reading.chat is None:
        return None
    wanted = reading.bos_text + re.sub(f"^({re.escape(reading.bos_text)})+", "", reading.chat.prompt)
    return next((other for other in reading.alternatives if other.prompt == wanted), None)


def _expects_bos(reading: Reading) -> str | None:
    chat, adds = reading.chat, reading.declared.adds_bos or reading.bos_id in reading.added_ids
    if chat is None:
        return "the source's tokenizer does" if adds else None
    for other in reading.alternatives:
        if other.kind in ("reference", "file") and not other.error:
            return f"{other.name} does" if reading.leading_bos(other.prompt_ids) else None
    # That the tokenizer adds one proves nothing: Zephyr and TinyLlama were tuned on prompts without.
    for known in FORMATS:
        if adds and known.starts_with_bos and known.user.strip() in chat.prompt:
            return f"the {known.name} format has one"
    if reading.bos_text not in ("", reading.eos_text) and reading.bos_text in chat.prompt:
        return "it writes one before later turns"
    return None


def _remedy(reading: Reading, commands: Commands) -> str:
    if reading.chat and reading.chat.kind == "option":
        return "Make that file write the BOS exactly once."
    if reading.chat:
        return commands.fix() if with_one_bos(reading) else commands.fix_from_original()
    return commands.fix_tokenizer(has_source=reading.declared.adds_bos)
