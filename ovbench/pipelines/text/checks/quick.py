"""The quick checks of `run`. They question the runtime's tokenizer and template, and load no weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ovbench.models.recipe import option_words
from ovbench.pipelines.text.checks.facts import (
    ANSWER,
    FOLLOW_UP,
    FORMATS,
    MARKER,
    QUESTION,
    ChatTemplate,
    Declared,
    Difference,
    Ids,
    PromptFacts,
    generation_prompt,
)
from ovbench.pipelines.text.checks.files import misreading_findings, read_declared, sampling_findings
from ovbench.pipelines.text.checks.remedies import TRUST, Commands, has_error
from ovbench.pipelines.text.checks.templates import (
    TemplateResults,
    overridden_file_findings,
    raw_prompt_finding,
    template_findings,
)
from ovbench.pipelines.text.checks.tokens import (
    bos_edit,
    bos_findings,
    ordinary_stop_findings,
    stop_findings,
    tokenizer_findings,
)
from ovbench.schema.backend import Tokenizing
from ovbench.schema.case import Formatting, Message, Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Finding, most_important_first
from ovbench.schema.model import LocalModel
from ovbench.worker.supervisor import Worker, WorkerLostError

CONVERSATION = (
    Message(role="user", content=QUESTION),
    Message(role="assistant", content=ANSWER),
    Message(role="user", content=FOLLOW_UP),
)
_PLAIN = "The water in the old harbour was cold, and 12 boats lay still."


def quick_findings(worker: Worker, model: LocalModel, workloads: Sequence[Workload]) -> list[Finding]:
    """What would spoil these workloads' output. `worker` is open on `model`, and needs no weights."""
    if not model.info.runs_in_worker or model.info.has_random_weights:
        return []
    declared = read_declared(model.path)
    info = model.info
    # Without it, a pasted command would export a Hugging Face model again, as int8.
    options = tuple(option_words(info.recipe))
    # The exporter keeps a model's own code only where that was trusted.
    options += (TRUST,) if info.recipe and any(model.path.glob("*.py")) else ()
    commands = Commands(
        info.source, info.name, model.path, options, origin=declared.origin, format=info.format
    )
    found: list[Finding] = []
    setups = {(w.formatting.model_dump_json(), w.stop_tokens, w.stop_strings): w for w in workloads}
    for workload in setups.values():
        try:
            found += [one for one in _check(worker, model, declared, commands, workload) if one not in found]
        except WorkerLostError:
            raise
        except OvbenchError:
            # A tokenizer that refuses a probe may still take the user's prompts, and `prepare` tells.
            continue
    found += misreading_findings(model)
    found += sampling_findings(declared.generation, commands)
    return most_important_first(found)


def read_facts(
    tokenizer: Tokenizing,
    declared: Declared,
    vocab_size: int | None,
    formatting: Formatting,
    *,
    stop_tokens: Sequence[str] = (),
    reference_template: str | None = None,
) -> PromptFacts:
    described = tokenizer.describe()
    chat = None
    if not formatting.raw and (source := formatting.chat_template or described.chat_template):
        own = ChatTemplate("option" if formatting.chat_template else "own", "the template in effect", source)
        chat = _rendered(tokenizer, own, formatting)
    stop_ids = [*described.stop_token_ids, *(one for text in stop_tokens for one in _as_id(tokenizer, text))]
    stops = {token: _text(tokenizer, token, vocab_size) for token in stop_ids}
    bos_id = declared.added_tokens.get(declared.bos_token or "", described.bos_token_id)
    eos_text = declared.eos_token or _text(tokenizer, described.eos_token_id, vocab_size)

    others = list(_stated_templates(tokenizer, declared, chat, formatting, reference_template))
    known = [one for one in FORMATS if chat is None or one.end_token in (eos_text, *stops.values())]
    written = [one.continued + one.answered for one in (chat, *others) if one]
    seen = "\n".join([*written, eos_text, declared.bos_token or ""])
    added = (token for token in declared.added_tokens if token.strip() and token in seen)
    markers = [*MARKER.findall(seen), *added, *(marker for one in known for marker in one.markers)]
    encoded = {text: tuple(tokenizer.encode(text)) for text in dict.fromkeys(markers)}
    tokens = {text: ids[-1] for text, ids in encoded.items() if _is_one_token(tokenizer, ids)}
    plain = tokenizer.encode(_PLAIN)
    facts = PromptFacts(
        declared=declared,
        chat=chat,
        alternatives=tuple(others),
        formats=tuple(one for one in known if all(marker in tokens for marker in one.markers)),
        tokens=tokens,
        stops=stops,
        ordinary_stops=tuple(
            token
            for token in described.stop_token_ids
            if _is_ordinary(tokenizer, token, stops[token], declared) and stops[token] != eos_text
        ),
        bos_id=bos_id,
        bos_text=declared.bos_token or _text(tokenizer, bos_id, vocab_size),
        eos_text=eos_text,
        added_ids=_before(plain, tokenizer.encode(_PLAIN, add_special_tokens=True)),
        differences=tuple(_differences(tokenizer, declared, encoded, tokens, plain)),
        vocab_size=vocab_size,
    )
    guesses = [] if formatting.raw else [_rendered(tokenizer, one, formatting) for one in _guesses(facts)]
    return replace(facts, alternatives=(*others, *guesses))


def _check(
    worker: Worker, model: LocalModel, declared: Declared, commands: Commands, workload: Workload
) -> Iterator[Finding]:
    """Yield the faults in this workload's prompts, with each cause before its effects."""
    formatting = workload.formatting
    facts = read_facts(
        worker.tokenizer, declared, model.info.vocab_size, formatting, stop_tokens=workload.stop_tokens
    )
    has_source = (model.path / "tokenizer.json").is_file()
    causes = list(tokenizer_findings(facts, commands, has_source=has_source))
    if not formatting.raw:
        causes += [
            one for one in template_findings(facts, commands, TemplateResults()) if one.severity != "info"
        ]
    elif worker.backend.describe().chat_template:
        yield raw_prompt_finding()
        # With a chat model, a raw prompt may bring its own BOS.
        facts = replace(facts, bos_id=None)
    yield from causes
    if not has_error(causes):
        yield from stop_findings(facts, commands, stop_strings=workload.stop_strings)
        yield from bos_findings(facts, commands)
        yield from ordinary_stop_findings(facts, commands)
        if not formatting.raw and not formatting.chat_template:
            yield from overridden_file_findings(facts, commands)


def _rendered(tokenizer: Tokenizing, chat: ChatTemplate, formatting: Formatting) -> ChatTemplate:
    using = Formatting(chat_template=chat.source, variables=formatting.variables)
    try:
        prompt = tokenizer.render(using, CONVERSATION[:1])
    except InputError as error:
        return replace(chat, error=error.cause.removeprefix("the chat template failed: "))

    def attempt(length: int, *, reply: bool) -> str:
        # A template for single questions may refuse a conversation.
        try:
            return tokenizer.render(using, CONVERSATION[:length], reply=reply)
        except InputError:
            return ""

    return replace(
        chat,
        prompt=prompt,
        prompt_ids=tuple(tokenizer.encode(prompt)),
        unprompted=attempt(1, reply=False),
        answered=attempt(2, reply=False),
        continued=attempt(3, reply=True),
    )


def _stated_templates(
    tokenizer: Tokenizing,
    declared: Declared,
    chat: ChatTemplate | None,
    formatting: Formatting,
    reference: str | None,
) -> Iterator[ChatTemplate]:
    if reference:
        yield _rendered(
            tokenizer, ChatTemplate("reference", "the reference's template", reference), formatting
        )
    # Of the files, the runtime and transformers both take the first.
    for name, source in list(declared.templates.items())[:1]:
        if chat and chat.kind == "own" and source != chat.source:
            yield _rendered(tokenizer, ChatTemplate("file", name, source), formatting)


def _guesses(facts: PromptFacts) -> Iterator[ChatTemplate]:
    chat = facts.chat
    if chat and chat.missing_header:
        source = chat.source.removesuffix("\n") + generation_prompt(chat.missing_header)
        yield ChatTemplate("edit", "the template with a generation prompt", source)
    for known in facts.native_formats if chat else facts.formats:
        if not (chat and known.question in chat.prompt):
            yield ChatTemplate("format", f"the {known.name} format", known.template)
    if chat and not chat.error and (edited := bos_edit(chat, facts)):
        yield ChatTemplate("bos", "the template with one BOS", edited)


def _text(tokenizer: Tokenizing, token: int | None, vocab_size: int | None) -> str:
    known = token is not None and 0 <= token < (vocab_size or token + 1)
    return tokenizer.decode([token], special_tokens=True) if token is not None and known else ""


def _as_id(tokenizer: Tokenizing, token: str) -> list[int]:
    return [int(token)] if token.isascii() and token.isdigit() else tokenizer.encode(token)[-1:]


def _is_one_token(tokenizer: Tokenizing, ids: Sequence[int]) -> bool:
    # SentencePiece may put a space token in front.
    return len(ids) == 1 or (len(ids) == 2 and not tokenizer.decode(ids[:1], special_tokens=True).strip())


def _is_ordinary(tokenizer: Tokenizing, token: int, text: str, declared: Declared) -> bool:
    if not text or token in declared.added_tokens.values() or MARKER.fullmatch(text):
        return False
    return bool(tokenizer.decode([token]))


def _before(plain: list[int], dressed: list[int]) -> tuple[int, ...]:
    starts = (start for start in range(len(dressed)) if dressed[start : start + len(plain)] == plain)
    return tuple(dressed[: next(starts, 0)])


def _differences(
    tokenizer: Tokenizing,
    declared: Declared,
    encoded: dict[str, Ids],
    tokens: dict[str, int],
    plain: list[int],
) -> Iterator[Difference]:
    """`encoded` has every marker that was met, and `tokens` those that are one token."""
    for text, ids in encoded.items():
        if text in declared.added_tokens and tokens.get(text) != declared.added_tokens[text]:
            yield Difference("tokenizer", text, (declared.added_tokens[text],), ids)
    back = tokenizer.decode(plain)
    # Some tokenizers fold case or tidy spaces, and are meant to.
    if "".join(back.lower().split()) != "".join(_PLAIN.lower().split()):
        yield Difference("detokenizer", _PLAIN, _PLAIN, back)
    for word, token in declared.words.items():
        if (found := tokenizer.decode([token]).strip()) != word:
            yield Difference("detokenizer", word, word, found)
