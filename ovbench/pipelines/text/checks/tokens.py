"""Check that the ids are those that the model was trained on, with one BOS and the right end tokens.

BOS and EOS are the beginning- and end-of-sequence tokens. The rules go by `PromptFacts`, in which `chat` is
the template in effect, as rendered on a short conversation. A "marker" is text such as <|im_end|>, with which
a template opens or closes a turn. The "source" is the tokenizer that OpenVINO's was converted from.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from ovbench.pipelines.text.checks.facts import FORMATS, QUESTION, ChatTemplate, Difference, PromptFacts
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import counted, excerpt, shell_line

_MOST_DIFFERENCES_IN_EVIDENCE = 8
_TOKENIZER_OWNERS = {"server": "server's", "gguf": "runtime's"}
"""What a tokenizer is called, by the model's format. That of an IR model is the "converted" one."""
_WRITES_BOS = r"\{\{-?\s*bos_token\s*-?\}\}|bos_token\s*[+~]\s*"

END_TOKEN_NOT_STOP = Code(
    "end-token-not-stop",
    severity="error",
    symptom="repeats",
    cause="The token that ends a turn in the chat template does not stop generation. This is only a warning "
    "if the marker is plain text, if it only opens the next turn and was seen in no answer, or if `doctor` "
    "saw every answer end without it.",
    cure="Stop there with `--stop-token TOKEN` or `--stop-string TEXT`, or repair a copy with `doctor "
    "--fix`.",
    check="stop set",
)
STOP_SET_CONFLICT = Code(
    "stop-set-conflict",
    severity="warning",
    symptom="empty",
    cause="An ordinary word or sign is an end token, so answers are cut short. This is only info if the "
    "wrong end token is in a file that the runtime ignores.",
    cure="Repair a copy with `doctor --fix`. For the info, edit the file that is named.",
    check="stop set",
)
MISSING_BOS = Code(
    "missing-bos",
    severity="warning",
    symptom="gibberish",
    cause="Prompts lack a beginning-of-sequence (BOS) token, although the turn format or the source model "
    "has one, or perplexity triples without it.",
    cure="Repair a copy with `doctor --fix`.",
    check="BOS",
)
TOKENIZER_MISMATCH = Code(
    "tokenizer-mismatch",
    severity="error",
    symptom="worse",
    cause="The converted tokenizer or detokenizer disagrees with `tokenizer.json`, or does not fit the "
    "model. This is only a warning if nothing but unusual text is affected.",
    cure="Repair a copy with `doctor --fix`.",
    check="tokenizer",
)
DOUBLE_BOS = Code(
    "double-bos",
    severity="warning",
    symptom="worse",
    cause="Prompts start with two beginning-of-sequence (BOS) tokens. This is only info if the template and "
    "the tokenizer each supply one: ovbench then sends one, but another program may send both.",
    cure="Repair a copy with `doctor --fix`. In your own code, encode templated text with "
    "`add_special_tokens=False`.",
    check="BOS",
)


def tokenizer_findings(facts: PromptFacts, commands: Commands, *, has_source: bool) -> Iterator[Finding]:
    """Yield a finding if the tokenizer differs from its source, or does not fit the model.

    `has_source` says that the source's files are available, so that the tokenizer can be converted again.
    """
    if facts.differences:
        yield _difference_finding(facts.differences, commands, has_source)
    elif reason := _swapped_bos_and_eos(facts) or _id_beyond_vocabulary(facts):
        # The model's own source would give the same ids again, so only a reference can repair this.
        yield TOKENIZER_MISMATCH.finding(
            f"The tokenizer does not fit the model: {reason}.",
            commands.fix_tokenizer(has_source=bool(commands.reference)),
            tokens=facts.tokens,
            vocab_size=facts.vocab_size,
        )


def bos_findings(facts: PromptFacts, commands: Commands, *, needed: bool = False) -> Iterator[Finding]:
    """Yield a finding if prompts start with several BOS tokens, or lack one that the model expects.

    `needed` says that the model was measured to do far worse without a BOS.
    """
    chat = facts.chat
    ids = chat.prompt_ids if chat else facts.added_ids
    if facts.bos_id is None or (chat and chat.error):
        return
    count = facts.leading_bos(ids)
    evidence = {"bos_token_id": facts.bos_id, "first_ids": list(ids[:4])}
    writer = "chat template" if chat else "tokenizer"
    if count > 1:
        bos_ids = ", ".join(str(token) for token in ids[:count])
        yield DOUBLE_BOS.finding(
            f'The {writer} starts each prompt with "{facts.bos_text}" {count} times (ids {bos_ids}). '
            "Models are trained with one, and answer worse with more.",
            _bos_remedy(facts, commands),
            **evidence,
        )
    elif count == 0:
        reason = "it predicts text far better with one" if needed else _why_bos_is_expected(facts)
        if reason:
            yield MISSING_BOS.finding(
                f'The {writer} does not start a prompt with "{facts.bos_text}", though {reason}. '
                "Some models give nonsense without it.",
                _bos_remedy(facts, commands),
                **evidence,
            )


def bos_edit(chat: ChatTemplate, facts: PromptFacts) -> str | None:
    """Return the template's Jinja with one BOS fewer if it writes several, or with one if it writes none.

    Return None if it writes exactly one, or if the model has no BOS.
    """
    count = facts.leading_bos(chat.prompt_ids)
    if count == 1 or facts.bos_id is None:
        return None
    if count == 0:
        return "{{ bos_token }}" + chat.source
    edited, changes = re.subn(_WRITES_BOS, "", chat.source, count=1)
    if changes:
        return edited
    # The template spells the token out.
    return chat.source.replace(facts.bos_text, "", 1)


def with_one_bos(facts: PromptFacts) -> ChatTemplate | None:
    """Find a template that differs from the one in effect only in that it writes exactly one BOS."""
    if facts.chat is None:
        return None
    wanted = facts.bos_text + facts.without_bos(facts.chat.prompt)
    for template in facts.alternatives:
        if template.prompt == wanted:
            return template
    return None


def end_markers(chat: ChatTemplate, facts: PromptFacts) -> list[str]:
    """List the tokens that may close an answer, the likeliest first.

    Some formats close the last answer with another token than the earlier ones, and some with several.
    """
    after_last_answer = _leading_markers(chat.after_answer, facts)
    after_earlier_answer = _leading_markers(chat.between_turns, facts)[:1]
    return list(dict.fromkeys(after_last_answer + after_earlier_answer))


def end_marker_not_in_stops(facts: PromptFacts) -> str | None:
    """Return the marker that closes an answer in the template, if generation stops at no such marker."""
    if not facts.chat:
        return None
    markers = end_markers(facts.chat, facts)
    if not markers or any(facts.true_id(marker) in facts.stops for marker in markers):
        return None
    return markers[0]


def only_opens_a_turn(marker: str, chat: ChatTemplate) -> bool:
    """Tell whether the template uses a marker only to open a turn, and not to close the last answer.

    The model may then end an answer with this marker or with its EOS.
    """
    before_question = chat.prompt.partition(QUESTION)[0]
    return marker not in chat.after_answer and marker in before_question


def stop_findings(
    facts: PromptFacts, commands: Commands, *, stop_strings: Sequence[str] = (), overruns: bool | None = None
) -> Iterator[Finding]:
    """Yield a finding if neither an end token nor one of `stop_strings` stops at the end of a turn.

    `overruns` is True if the model was seen to write the marker and go on, and False if it was seen to end
    every answer without it. It is None if neither was seen.
    """
    marker = end_marker_not_in_stops(facts)
    if not marker or not facts.chat:
        return
    if any(stop in marker or marker in stop for stop in stop_strings):
        return
    token = facts.true_id(marker)
    is_certain = overruns
    if is_certain is None:
        is_certain = not only_opens_a_turn(marker, facts.chat)
    code = END_TOKEN_NOT_STOP if is_certain else END_TOKEN_NOT_STOP.with_severity("warning")
    runs = "runs" if is_certain else "may run"
    remedy = f"Stop there:\n{commands.run('--stop-token', marker)}\n{commands.fix()}"
    if facts.chat.kind == "option":
        # The two commands above would lack the user's --chat-template.
        remedy = f"Add this to the command: {shell_line(['--stop-token', marker])}"
    yield code.finding(
        f'A turn ends with "{marker}" (id {token}), but generation stops {where_it_stops(facts)}. '
        f"The model {runs} past its answer, and repeats or talks to itself.",
        remedy,
        end_token=marker,
        end_token_id=token,
        **stop_evidence(facts),
    )


def ordinary_stop_findings(facts: PromptFacts, commands: Commands) -> Iterator[Finding]:
    """Yield a finding if ordinary text is an end token, unless the template closes an answer with it."""
    closing = facts.chat.after_answer.strip() if facts.chat else ""
    premature_stops = [
        token for token in facts.ordinary_stops if not closing or facts.stops[token] != closing
    ]
    if premature_stops:
        names = _name_stops(premature_stops, facts)
        yield STOP_SET_CONFLICT.finding(
            f"Generation stops at {names}, which is ordinary text, so answers are cut short.",
            commands.fix(),
            ordinary_ids=premature_stops,
            **stop_evidence(facts),
        )


def where_it_stops(facts: PromptFacts) -> str:
    """Complete the sentence "Generation stops ..."."""
    if not facts.stops:
        return "at no token"
    return f"only at {_name_stops(list(facts.stops), facts)}"


def stop_evidence(facts: PromptFacts) -> dict[str, object]:
    """Return a finding's evidence: the end tokens in effect, and those that each file states."""
    return {"stop_token_ids": list(facts.stops), "stated": facts.declared.stops}


def _difference_finding(differences: Sequence[Difference], commands: Commands, has_source: bool) -> Finding:
    """Describe the tokenizer's worst difference from its source. One in everyday text is an error."""
    everyday_first = sorted(differences, key=lambda difference: not difference.everyday)
    worst = everyday_first[0]
    if worst.part == "tokenizer":
        text = excerpt(worst.text)
        example = f'"{text}" becomes {list(worst.found)} where the source has {list(worst.expected)}'
        effect = "The model is fed ids that it was not trained on, even if its text looks healthy."
    else:
        text = excerpt(str(worst.expected))
        decoded = excerpt(str(worst.found))
        example = f'the ids of "{text}" come back as "{decoded}"'
        effect = "The text shown is not what the model wrote."
    if len(differences) > 1:
        example += f" ({counted(len(differences), 'difference')} in all)"
    code = TOKENIZER_MISMATCH
    if not worst.everyday:
        code = code.with_severity("warning")
        effect = "Plain English and the template's markers are not affected."
    whose = _TOKENIZER_OWNERS.get(commands.format, "converted")
    return code.finding(
        f"The {whose} {worst.part} is wrong: {example}. {effect}",
        commands.fix_tokenizer(has_source=has_source),
        differences=[asdict(difference) for difference in everyday_first[:_MOST_DIFFERENCES_IN_EVIDENCE]],
    )


def _swapped_bos_and_eos(facts: PromptFacts) -> str | None:
    """Describe the fault if the tokenizer has config.json's BOS and EOS ids swapped, or return None.

    One id that disagrees with config.json is common and harmless. Two that have changed places are not.
    """
    declared = facts.declared
    bos_id = facts.tokens.get(declared.bos_token or "")
    eos_id = facts.tokens.get(declared.eos_token or "")
    config_eos_ids = declared.stops.get("config.json", ())
    eos_is_config_bos = eos_id is not None and eos_id == declared.config_bos_id
    only_bos_is_config_eos = bos_id in config_eos_ids and eos_id not in config_eos_ids
    if not (eos_is_config_bos and only_bos_is_config_eos):
        return None
    return (
        f'it makes "{declared.bos_token}" id {bos_id} and "{declared.eos_token}" id {eos_id}, '
        "and config.json has them the other way round"
    )


def _id_beyond_vocabulary(facts: PromptFacts) -> str | None:
    """Describe the fault if a prompt holds an id that the model does not have, or return None."""
    highest = max(facts.chat.prompt_ids, default=0) if facts.chat else 0
    if facts.vocab_size and highest >= facts.vocab_size:
        return f"a prompt holds id {highest:,}, but the model has only {facts.vocab_size:,} tokens"
    return None


def _why_bos_is_expected(facts: PromptFacts) -> str | None:
    """Give a reason to think that this model's prompts should start with a BOS, or return None."""
    chat = facts.chat
    tokenizer_adds_bos = facts.declared.adds_bos or facts.bos_id in facts.added_ids
    if chat is None:
        return "the source's tokenizer does" if tokenizer_adds_bos else None
    for template in facts.alternatives:
        if template.kind in ("reference", "file") and not template.error:
            return f"{template.name} does" if facts.leading_bos(template.prompt_ids) else None
    # A tokenizer that adds a BOS is no proof by itself: Zephyr and TinyLlama were tuned on prompts without.
    for turn_format in FORMATS:
        if tokenizer_adds_bos and turn_format.starts_with_bos and turn_format.user.strip() in chat.prompt:
            return f"the {turn_format.name} format has one"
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
    """Split off the one-token markers with which a text starts, each time the longest that fits."""
    markers: list[str] = []
    rest = text.lstrip()
    while True:
        fitting = [marker for marker in facts.tokens if rest.startswith(marker)]
        longest = max(fitting, key=len, default="")
        if not longest:
            return markers
        markers.append(longest)
        rest = rest.removeprefix(longest)


def _name_stops(ids: Sequence[int], facts: PromptFacts) -> str:
    return ", ".join(f'"{excerpt(facts.stops[token])}" (id {token})' for token in ids)
