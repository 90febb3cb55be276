"""Are the ids those that the model was trained on, with one BOS and the right end tokens?"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from ovbench.pipelines.text.checks.facts import FORMATS, QUESTION, ChatTemplate, Difference, PromptFacts
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import counted, excerpt, shell_line

_SHOWN = 8
_WRITES_BOS = r"\{\{-?\s*bos_token\s*-?\}\}|bos_token\s*[+~]\s*"

END_TOKEN_NOT_STOP = Code(
    "end-token-not-stop",
    "error",
    "repeats",
    "The token that ends a turn in the chat template does not stop generation. This is only a warning if the "
    "marker is plain text, if it only opens the next turn and was seen in no answer, or if `doctor` saw "
    "every answer end without it.",
    "Stop there with `--stop-token TOKEN` or `--stop-string TEXT`, or repair a copy with `doctor --fix`.",
    check="stop set",
)
STOP_SET_CONFLICT = Code(
    "stop-set-conflict",
    "warning",
    "empty",
    "An ordinary word or sign is an end token, so answers are cut short. This is only info if the wrong end "
    "token is in a file that the runtime ignores.",
    "Repair a copy with `doctor --fix`. For the info, edit the file that is named.",
    check="stop set",
)
MISSING_BOS = Code(
    "missing-bos",
    "warning",
    "gibberish",
    "Prompts lack a beginning-of-sequence (BOS) token, although the turn format or the source model has one, "
    "or perplexity triples without it.",
    "Repair a copy with `doctor --fix`.",
    check="BOS",
)
TOKENIZER_MISMATCH = Code(
    "tokenizer-mismatch",
    "error",
    "worse",
    "The converted tokenizer or detokenizer disagrees with `tokenizer.json`, or does not fit the model. This "
    "is only a warning if nothing but unusual text is affected.",
    "Repair a copy with `doctor --fix`.",
    check="tokenizer",
)
DOUBLE_BOS = Code(
    "double-bos",
    "warning",
    "worse",
    "Prompts start with two beginning-of-sequence (BOS) tokens. This is only info if the template and the "
    "tokenizer each supply one: ovbench then sends one, but another program may send both.",
    "Repair a copy with `doctor --fix`. In your own code, encode templated text with "
    "`add_special_tokens=False`.",
    check="BOS",
)


def tokenizer_findings(facts: PromptFacts, commands: Commands, *, has_source: bool) -> Iterator[Finding]:
    if facts.differences:
        yield _differing(facts.differences, commands, has_source)
    elif reason := _crossed(facts) or _beyond_vocabulary(facts):
        yield TOKENIZER_MISMATCH.finding(
            f"The tokenizer does not fit the model: {reason}.",
            commands.fix_tokenizer(has_source=bool(commands.reference)),
            tokens=facts.tokens,
            vocab_size=facts.vocab_size,
        )


def bos_findings(facts: PromptFacts, commands: Commands, *, needed: bool = False) -> Iterator[Finding]:
    """`needed` says that the model was measured to do far worse without a BOS."""
    chat = facts.chat
    ids = chat.prompt_ids if chat else facts.added_ids
    if facts.bos_id is None or (chat and chat.error):
        return
    count, evidence = facts.leading_bos(ids), {"bos_token_id": facts.bos_id, "first_ids": list(ids[:4])}
    writer = "chat template" if chat else "tokenizer"
    if count > 1:
        yield DOUBLE_BOS.finding(
            f'The {writer} starts each prompt with "{facts.bos_text}" {count} times (ids '
            f"{', '.join(map(str, ids[:count]))}). Models are trained with one, and answer worse with more.",
            _bos_remedy(facts, commands),
            **evidence,
        )
    elif count == 0 and (sign := "it predicts text far better with one" if needed else _expects_bos(facts)):
        yield MISSING_BOS.finding(
            f'The {writer} does not start a prompt with "{facts.bos_text}", though {sign}. '
            "Some models give nonsense without it.",
            _bos_remedy(facts, commands),
            **evidence,
        )


def bos_edit(chat: ChatTemplate, facts: PromptFacts) -> str | None:
    """The template with one BOS fewer where it has several, or with one where it has none."""
    count = facts.leading_bos(chat.prompt_ids)
    if count == 1 or facts.bos_id is None:
        return None
    if count == 0:
        return "{{ bos_token }}" + chat.source
    edited, changes = re.subn(_WRITES_BOS, "", chat.source, count=1)
    return edited if changes else chat.source.replace(facts.bos_text, "", 1)


def with_one_bos(facts: PromptFacts) -> ChatTemplate | None:
    """A template that differs from the one in effect only in that it writes exactly one BOS."""
    if facts.chat is None:
        return None
    wanted = facts.bos_text + facts.without_bos(facts.chat.prompt)
    return next((other for other in facts.alternatives if other.prompt == wanted), None)


def end_markers(chat: ChatTemplate, facts: PromptFacts) -> list[str]:
    """The tokens that may close an answer, the likeliest first.

    Some formats close the last answer with another token than the earlier ones, and some with several.
    """
    last = _leading_markers(chat.after_answer, facts)
    return list(dict.fromkeys([*last, *_leading_markers(chat.between_turns, facts)[:1]]))


def unheeded_marker(facts: PromptFacts) -> str | None:
    markers = end_markers(facts.chat, facts) if facts.chat else []
    return markers[0] if markers and not any(facts.true_id(one) in facts.stops for one in markers) else None


def only_opens_a_turn(marker: str, chat: ChatTemplate) -> bool:
    """The template closes no answer, so the model may end one with this marker or with its EOS."""
    return marker not in chat.after_answer and marker in chat.prompt.partition(QUESTION)[0]


def stop_findings(
    facts: PromptFacts, commands: Commands, *, stop_strings: Sequence[str] = (), overruns: bool | None = None
) -> Iterator[Finding]:
    """`overruns`: it was seen to write the marker and go on, or else to end every answer without it."""
    marker = unheeded_marker(facts)
    if not marker or not facts.chat or any(stop in marker or marker in stop for stop in stop_strings):
        return
    token = facts.true_id(marker)
    certain = not only_opens_a_turn(marker, facts.chat) if overruns is None else overruns
    remedy = f"Stop there:\n{commands.run('--stop-token', marker)}\n{commands.fix()}"
    if facts.chat.kind == "option":
        # Neither command would have that template.
        remedy = f"Add this to the command: {shell_line(['--stop-token', marker])}"
    yield END_TOKEN_NOT_STOP.at("error" if certain else "warning").finding(
        f'A turn ends with "{marker}" (id {token}), but generation stops {where_it_stops(facts)}. '
        f"The model {'runs' if certain else 'may run'} past its answer, and repeats or talks to itself.",
        remedy,
        end_token=marker,
        end_token_id=token,
        **stop_evidence(facts),
    )


def ordinary_stop_findings(facts: PromptFacts, commands: Commands) -> Iterator[Finding]:
    closing = facts.chat.after_answer.strip() if facts.chat else ""
    early = [token for token in facts.ordinary_stops if not closing or facts.stops[token] != closing]
    if early:
        yield STOP_SET_CONFLICT.finding(
            f"Generation stops at {_named(early, facts)}, which is ordinary text, so answers are cut short.",
            commands.fix(),
            ordinary_ids=early,
            **stop_evidence(facts),
        )


def where_it_stops(facts: PromptFacts) -> str:
    return f"only at {_named(list(facts.stops), facts)}" if facts.stops else "at no token"


def stop_evidence(facts: PromptFacts) -> dict[str, object]:
    return {"stop_token_ids": list(facts.stops), "stated": facts.declared.stops}


def _differing(differences: Sequence[Difference], commands: Commands, has_source: bool) -> Finding:
    ranked = sorted(differences, key=lambda difference: not difference.everyday)
    first = ranked[0]
    if first.part == "tokenizer":
        what = (
            f'"{excerpt(first.text)}" becomes {list(first.found)} where the source has {list(first.expected)}'
        )
        effect = "The model is fed ids that it was not trained on, even if its text looks healthy."
    else:
        what = f'the ids of "{excerpt(str(first.expected))}" come back as "{excerpt(str(first.found))}"'
        effect = "The text shown is not what the model wrote."
    more = f" ({counted(len(ranked), 'difference')} in all)" if len(ranked) > 1 else ""
    whose = {"server": "server's", "gguf": "runtime's"}.get(commands.format, "converted")
    return TOKENIZER_MISMATCH.at("error" if first.everyday else "warning").finding(
        f"The {whose} {first.part} is wrong: {what}{more}. "
        + (effect if first.everyday else "Plain English and the template's markers are not affected."),
        commands.fix_tokenizer(has_source=has_source),
        differences=[asdict(difference) for difference in ranked[:_SHOWN]],
    )


def _crossed(facts: PromptFacts) -> str | None:
    """One id that disagrees with config.json is common and harmless. Two that have changed places are not."""
    declared = facts.declared
    bos, eos = (facts.tokens.get(text or "") for text in (declared.bos_token, declared.eos_token))
    stated = declared.stops.get("config.json", ())
    if eos is None or eos != declared.config_bos_id or bos not in stated or eos in stated:
        return None
    return (
        f'it makes "{declared.bos_token}" id {bos} and "{declared.eos_token}" id {eos}, '
        "and config.json has them the other way round"
    )


def _beyond_vocabulary(facts: PromptFacts) -> str | None:
    highest = max(facts.chat.prompt_ids, default=0) if facts.chat else 0
    if facts.vocab_size and highest >= facts.vocab_size:
        return f"a prompt holds id {highest:,}, but the model has only {facts.vocab_size:,} tokens"
    return None


def _expects_bos(facts: PromptFacts) -> str | None:
    chat, adds = facts.chat, facts.declared.adds_bos or facts.bos_id in facts.added_ids
    if chat is None:
        return "the source's tokenizer does" if adds else None
    for other in facts.alternatives:
        if other.kind in ("reference", "file") and not other.error:
            return f"{other.name} does" if facts.leading_bos(other.prompt_ids) else None
    # That the tokenizer adds one proves nothing: Zephyr and TinyLlama were tuned on prompts without.
    for known in FORMATS:
        if adds and known.starts_with_bos and known.user.strip() in chat.prompt:
            return f"the {known.name} format has one"
    if facts.bos_text not in ("", facts.eos_text) and facts.bos_text in chat.prompt:
        return "it writes one before later turns"
    return None


def _bos_remedy(facts: PromptFacts, commands: Commands) -> str:
    if facts.chat and facts.chat.kind == "option":
        return "Make that file write the BOS exactly once."
    if facts.chat:
        return commands.fix() if with_one_bos(facts) else commands.fix_from_original()
    return commands.fix_tokenizer(has_source=facts.declared.adds_bos)


def _leading_markers(text: str, facts: PromptFacts) -> list[str]:
    found, rest = [], text.lstrip()
    while marker := max((one for one in facts.tokens if rest.startswith(one)), key=len, default=None):
        found.append(marker)
        rest = rest.removeprefix(marker)
    return found


def _named(ids: Sequence[int], facts: PromptFacts) -> str:
    return ", ".join(f'"{excerpt(facts.stops[token])}" (id {token})' for token in ids)
