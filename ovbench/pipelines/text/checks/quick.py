"""Run the quick checks of `ovbench run`. They try the runtime's tokenizer and template, and load no weights.

`read_facts` gathers the facts, and the rules of the other modules here turn those into findings. A "marker"
is text such as <|im_end|>, with which a template opens or closes a turn. BOS and EOS are the beginning- and
end-of-sequence tokens.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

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
    TurnFormat,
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
_PLAIN_TEXT = "The water in the old harbour was cold, and 12 boats lay still."


def quick_findings(worker: Worker, model: LocalModel, workloads: Sequence[Workload]) -> list[Finding]:
    """Find what would spoil the output of these workloads. `worker` has `model` open, without its weights.

    A server's model is not checked, and nor is one with random weights.
    """
    if not model.info.runs_in_worker or model.info.has_random_weights:
        return []
    declared = read_declared(model.path)
    commands = _commands_for(model, declared)
    findings: list[Finding] = []
    for workload in _distinct_setups(workloads):
        try:
            workload_findings = list(_check_workload(worker, model, declared, commands, workload))
        except WorkerLostError:
            raise
        except OvbenchError:
            # A tokenizer that refuses a probe may still take the user's prompts, which are tried later.
            continue
        findings += [finding for finding in workload_findings if finding not in findings]
    findings += misreading_findings(model)
    findings += sampling_findings(declared.generation, commands)
    return most_important_first(findings)


def _commands_for(model: LocalModel, declared: Declared) -> Commands:
    """Set up the commands that findings offer as remedies for this model."""
    info = model.info
    # Without these, a pasted command would export a Hugging Face model again, as int8.
    options = tuple(option_words(info.recipe))
    # An export holds the model's own Python files only if it was made with --trust-remote-code.
    if info.recipe and any(model.path.glob("*.py")):
        options += (TRUST,)
    return Commands(info.source, info.name, model.path, options, origin=declared.origin, format=info.format)


def _distinct_setups(workloads: Sequence[Workload]) -> list[Workload]:
    """Keep one workload of each way of formatting and stopping, which is all that the checks look at."""
    setups = {}
    for workload in workloads:
        key = (workload.formatting.model_dump_json(), workload.stop_tokens, workload.stop_strings)
        setups[key] = workload
    return list(setups.values())


def _check_workload(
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
        template_faults = template_findings(facts, commands, TemplateResults())
        causes += [finding for finding in template_faults if finding.severity != "info"]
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


def read_facts(
    tokenizer: Tokenizing,
    declared: Declared,
    vocab_size: int | None,
    formatting: Formatting,
    *,
    stop_tokens: Sequence[str] = (),
    reference_template: str | None = None,
) -> PromptFacts:
    """Try the tokenizer and each template that might apply on a short conversation, and collect the results.

    `declared` is what the model's files state. `stop_tokens` are the user's own end tokens, as texts or ids.
    `reference_template` is the chat template of the model that was given as --reference.
    """
    description = tokenizer.describe()
    chat = _template_in_effect(tokenizer, description.chat_template, formatting)
    stop_ids = list(description.stop_token_ids)
    for stop_token in stop_tokens:
        stop_ids += _stop_token_id(tokenizer, stop_token)
    stops = {token: _token_text(tokenizer, token, vocab_size) for token in stop_ids}
    bos_id = declared.added_tokens.get(declared.bos_token or "", description.bos_token_id)
    eos_text = declared.eos_token or _token_text(tokenizer, description.eos_token_id, vocab_size)

    stated_templates = list(_stated_templates(tokenizer, declared, chat, formatting, reference_template))
    # Without a template, any known format may suit. With one, only those that end in a token of the model's.
    formats = list(FORMATS)
    templates = stated_templates
    if chat:
        end_texts = (eos_text, *stops.values())
        formats = [turn_format for turn_format in FORMATS if turn_format.end_token in end_texts]
        templates = [chat, *stated_templates]
    markers = _markers(templates, formats, declared, eos_text)
    marker_ids = {marker: tuple(tokenizer.encode(marker)) for marker in markers}
    single_token_ids = {
        marker: ids[-1] for marker, ids in marker_ids.items() if _is_one_token(tokenizer, ids)
    }
    formats_in_vocabulary = [
        turn_format for turn_format in formats if single_token_ids.keys() >= set(turn_format.markers)
    ]

    plain_ids = tokenizer.encode(_PLAIN_TEXT)
    ordinary_stops = []
    for token in description.stop_token_ids:
        if _is_ordinary_text(tokenizer, token, stops[token], declared) and stops[token] != eos_text:
            ordinary_stops.append(token)
    facts = PromptFacts(
        declared=declared,
        chat=chat,
        alternatives=tuple(stated_templates),
        formats=tuple(formats_in_vocabulary),
        tokens=single_token_ids,
        stops=stops,
        ordinary_stops=tuple(ordinary_stops),
        bos_id=bos_id,
        bos_text=declared.bos_token or _token_text(tokenizer, bos_id, vocab_size),
        eos_text=eos_text,
        added_ids=_ids_added_in_front(tokenizer, plain_ids),
        differences=tuple(_differences(tokenizer, declared, marker_ids, single_token_ids, plain_ids)),
        vocab_size=vocab_size,
    )
    if formatting.raw:
        return facts
    candidates = [_rendered(tokenizer, template, formatting) for template in _candidate_templates(facts)]
    return replace(facts, alternatives=(*stated_templates, *candidates))


def _template_in_effect(
    tokenizer: Tokenizing, model_template: str | None, formatting: Formatting
) -> ChatTemplate | None:
    """Render the template of --chat-template, or else the model's. Return None if none is applied."""
    source = formatting.chat_template or model_template
    if formatting.raw or not source:
        return None
    kind: Literal["option", "own"] = "option" if formatting.chat_template else "own"
    return _rendered(tokenizer, ChatTemplate(kind, "the template in effect", source), formatting)


def _markers(
    templates: Sequence[ChatTemplate], formats: Sequence[TurnFormat], declared: Declared, eos_text: str
) -> list[str]:
    """List the distinct markers and added tokens in the rendered templates, the formats, the BOS and EOS."""
    written = [template.continued + template.answered for template in templates]
    text = "\n".join([*written, eos_text, declared.bos_token or ""])
    markers = MARKER.findall(text)
    markers += [token for token in declared.added_tokens if token.strip() and token in text]
    for turn_format in formats:
        markers += turn_format.markers
    return list(dict.fromkeys(markers))


def _rendered(tokenizer: Tokenizing, chat: ChatTemplate, formatting: Formatting) -> ChatTemplate:
    """Fill in what a template makes of CONVERSATION, or its error if it fails on the first question."""
    with_template = Formatting(chat_template=chat.source, variables=formatting.variables)
    try:
        prompt = tokenizer.render(with_template, CONVERSATION[:1])
    except InputError as error:
        return replace(chat, error=error.cause.removeprefix("the chat template failed: "))

    def render_first(message_count: int, *, reply: bool) -> str:
        # A template for single questions may refuse a conversation.
        try:
            return tokenizer.render(with_template, CONVERSATION[:message_count], reply=reply)
        except InputError:
            return ""

    return replace(
        chat,
        prompt=prompt,
        prompt_ids=tuple(tokenizer.encode(prompt)),
        unprompted=render_first(1, reply=False),
        answered=render_first(2, reply=False),
        continued=render_first(3, reply=True),
    )


def _stated_templates(
    tokenizer: Tokenizing,
    declared: Declared,
    chat: ChatTemplate | None,
    formatting: Formatting,
    reference: str | None,
) -> Iterator[ChatTemplate]:
    """Yield the reference's template, and that of the model's files if it is not the one in effect."""
    if reference:
        template = ChatTemplate("reference", "the reference's template", reference)
        yield _rendered(tokenizer, template, formatting)
    if declared.templates and chat and chat.kind == "own":
        # Of the files, the runtime and transformers both take the first.
        file_name, source = next(iter(declared.templates.items()))
        if source != chat.source:
            yield _rendered(tokenizer, ChatTemplate("file", file_name, source), formatting)


def _candidate_templates(facts: PromptFacts) -> Iterator[ChatTemplate]:
    """Yield the templates that ovbench makes itself as possible repairs. They are not rendered yet."""
    chat = facts.chat
    if chat and chat.missing_header:
        source = chat.source.removesuffix("\n") + generation_prompt(chat.missing_header)
        yield ChatTemplate("edit", "the template with a generation prompt", source)
    formats = facts.native_formats if chat else facts.formats
    for turn_format in formats:
        is_in_effect = chat and turn_format.question in chat.prompt
        if not is_in_effect:
            yield ChatTemplate("format", f"the {turn_format.name} format", turn_format.template)
    if chat and not chat.error and (edited := bos_edit(chat, facts)):
        yield ChatTemplate("bos", "the template with one BOS", edited)


def _token_text(tokenizer: Tokenizing, token: int | None, vocab_size: int | None) -> str:
    """Return a token's text, or an empty string if there is no id or it is outside the vocabulary."""
    if token is None or token < 0:
        return ""
    if vocab_size and token >= vocab_size:
        return ""
    return tokenizer.decode([token], special_tokens=True)


def _stop_token_id(tokenizer: Tokenizing, token: str) -> list[int]:
    """Return a list with the id of a --stop-token. For a text, that is its last token, if it has any."""
    if token.isascii() and token.isdigit():
        return [int(token)]
    return tokenizer.encode(token)[-1:]


def _is_one_token(tokenizer: Tokenizing, ids: Sequence[int]) -> bool:
    if len(ids) == 2:
        # SentencePiece may put a space token in front.
        first_text = tokenizer.decode(ids[:1], special_tokens=True)
        return not first_text.strip()
    return len(ids) == 1


def _is_ordinary_text(tokenizer: Tokenizing, token: int, text: str, declared: Declared) -> bool:
    """Tell whether a token, whose text is `text`, is neither an added token, a marker nor a special token."""
    if not text or token in declared.added_tokens.values() or MARKER.fullmatch(text):
        return False
    # A special token decodes to nothing.
    return bool(tokenizer.decode([token]))


def _ids_added_in_front(tokenizer: Tokenizing, plain_ids: list[int]) -> Ids:
    """Return the special tokens that the tokenizer puts before a text. `plain_ids` are of `_PLAIN_TEXT`."""
    with_special = tokenizer.encode(_PLAIN_TEXT, add_special_tokens=True)
    for start in range(len(with_special)):
        if with_special[start : start + len(plain_ids)] == plain_ids:
            return tuple(with_special[:start])
    return ()


def _differences(
    tokenizer: Tokenizing,
    declared: Declared,
    marker_ids: dict[str, Ids],
    single_token_ids: dict[str, int],
    plain_ids: list[int],
) -> Iterator[Difference]:
    """Yield where the runtime's tokenizer or detokenizer disagrees with the model's files.

    `marker_ids` has the ids of every marker, and `single_token_ids` the id of those that are one token.
    `plain_ids` are the ids of `_PLAIN_TEXT`.
    """
    for marker, ids in marker_ids.items():
        declared_id = declared.added_tokens.get(marker)
        if declared_id is not None and single_token_ids.get(marker) != declared_id:
            yield Difference("tokenizer", marker, expected=(declared_id,), found=ids)
    decoded = tokenizer.decode(plain_ids)
    # Some tokenizers fold case or tidy spaces, and are meant to.
    if _without_case_and_spaces(decoded) != _without_case_and_spaces(_PLAIN_TEXT):
        yield Difference("detokenizer", _PLAIN_TEXT, expected=_PLAIN_TEXT, found=decoded)
    for word, token in declared.words.items():
        decoded = tokenizer.decode([token]).strip()
        if decoded != word:
            yield Difference("detokenizer", word, expected=word, found=decoded)


def _without_case_and_spaces(text: str) -> str:
    return "".join(text.lower().split())
