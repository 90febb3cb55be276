"""Does the converted tokenizer give the ids that the model was trained on?"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from ovbench.analysis.diagnosis.facts import Difference, Reading
from ovbench.analysis.diagnosis.remedies import Commands
from ovbench.schema.finding import Finding
from ovbench.schema.text import counted, excerpt

_SHOWN = 8


def tokenizer_findings(reading: Reading, commands: Commands, *, has_source: bool) -> Iterator[Finding]:
    if reading.differences:
        yield _differing(reading.differences, commands, has_source)
    elif reason := _crossed(reading) or _beyond_vocabulary(reading):
        yield Finding(
            code="tokenizer-mismatch",
            severity="error",
            message=f"The tokenizer does not fit the model: {reason}.",
            evidence={"tokens": reading.tokens, "vocab_size": reading.vocab_size},
            remedy=commands.fix_tokenizer(has_source=bool(commands.reference)),
        )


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
    return Finding(
        code="tokenizer-mismatch",
        severity="error" if first.everyday else "warning",
        message=f"The {whose} {first.part} is wrong: {what}{more}. "
        + (effect if first.everyday else "Plain English and the template's markers are not affected."),
        evidence={"differences": [asdict(difference) for difference in ranked[:_SHOWN]]},
        remedy=commands.fix_tokenizer(has_source=has_source),
    )


def _crossed(reading: Reading) -> str | None:
    """One id that disagrees with config.json is common and harmless. Two that have changed places are not."""
    declared = reading.declared
    bos, eos = (reading.tokens.get(text or "") for text in (declared.bos_token, declared.eos_token))
    stated = declared.stops.get("config.json", ())
    if eos is None or eos != declared.config_bos_id or bos not in stated or eos in stated:
        return None
    return (
        f'it makes "{declared.bos_token}" id {bos} and "{declared.eos_token}" id {eos}, '
        "and config.json has them the other way round"
    )


def _beyond_vocabulary(reading: Reading) -> str | None:
    highest = max(reading.chat.prompt_ids, default=0) if reading.chat else 0
    if reading.vocab_size and highest >= reading.vocab_size:
        return f"a prompt holds id {highest:,}, but the model has only {reading.vocab_size:,} tokens"
    return None


def wrong_source_finding() -> Finding:
    return Finding(
        code="tokenizer-mismatch",
        severity="warning",
        message="tokenizer.json disagrees with the converted tokenizer, and the converted one suits "
        "the model. OpenVINO GenAI is not affected; a program that reads tokenizer.json is.",
        remedy="Replace tokenizer.json with the model's own.",
    )
