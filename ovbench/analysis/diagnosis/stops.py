"""Does generation stop at the token that really ends a turn?"""

from collections.abc import Iterator, Sequence

from ovbench.analysis.diagnosis.facts import QUESTION, Chat, Reading
from ovbench.analysis.diagnosis.remedies import Commands
from ovbench.schema.finding import Finding
from ovbench.schema.text import excerpt, shell_line


def end_markers(chat: Chat, reading: Reading) -> list[str]:
    """The tokens that may close an answer, the likeliest first.

    Some formats close the last answer with another token than the earlier ones, and some with several.
    """
    last = _leading_markers(chat.after_answer, reading)
    return list(dict.fromkeys([*last, *_leading_markers(chat.between_turns, reading)[:1]]))


def unheeded_marker(reading: Reading) -> str | None:
    markers = end_markers(reading.chat, reading) if reading.chat else []
    return (
        markers[0] if markers and not any(reading.true_id(one) in reading.stops for one in markers) else None
    )


def only_opens_a_turn(marker: str, chat: Chat) -> bool:
    """The template closes no answer, so the model may end one with this marker or with its EOS."""
    return marker not in chat.after_answer and marker in chat.prompt.partition(QUESTION)[0]


def stop_findings(
    reading: Reading, commands: Commands, *, stop_strings: Sequence[str] = (), overruns: bool | None = None
) -> Iterator[Finding]:
    """`overruns`: it was seen to write the marker and go on, or else to end every answer without it."""
    marker = unheeded_marker(reading)
    if not marker or not reading.chat or any(stop in marker or marker in stop for stop in stop_strings):
        return
    token = reading.true_id(marker)
    certain = not only_opens_a_turn(marker, reading.chat) if overruns is None else overruns
    remedy = f"Stop there:\n{commands.run('--stop-token', marker)}\n{commands.fix()}"
    if reading.chat.kind == "option":
        # Neither command would have that template.
        remedy = f"Add this to the command: {shell_line(['--stop-token', marker])}"
    yield Finding(
        code="end-token-not-stop",
        severity="error" if certain else "warning",
        message=f'A turn ends with "{marker}" (id {token}), but generation stops {_stops_at(reading)}. '
        f"The model {'runs' if certain else 'may run'} past its answer, and repeats or talks to itself.",
        evidence={"end_token": marker, "end_token_id": token, **_evidence(reading)},
        remedy=remedy,
    )


def text_marker_finding(marker: str, commands: Commands) -> Finding:
    return Finding(
        code="end-token-not-stop",
        severity="warning",
        message=f'The model wrote "{excerpt(marker)}", which follows an answer in its template, and went on. '
        "That is plain text to this tokenizer, so no stop token can catch it.",
        evidence={"stop_string": marker},
        remedy=f"Stop at that text:\n{commands.run('--stop-string', marker)}",
    )


def ordinary_stop_findings(reading: Reading, commands: Commands) -> Iterator[Finding]:
    closing = reading.chat.after_answer.strip() if reading.chat else ""
    early = [token for token in reading.ordinary_stops if not closing or reading.stops[token] != closing]
    if early:
        yield Finding(
            code="stop-set-conflict",
            severity="warning",
            message=f"Generation stops at {_named(early, reading)}, which is ordinary text, "
            "so answers are cut short.",
            evidence={"ordinary_ids": early, **_evidence(reading)},
            remedy=commands.fix(),
        )


def stale_file_findings(reading: Reading) -> Iterator[Finding]:
    """A file may list fewer end tokens than are in effect; one that lists none of them is out of step."""
    stale = [name for name, ids in reading.declared.stops.items() if not reading.stops.keys() & set(ids)]
    if stale and reading.stops:
        stated = " and ".join(f"{name} says {list(reading.declared.stops[name])}" for name in stale)
        yield Finding(
            code="stop-set-conflict",
            severity="info",
            message=f"Generation stops {_stops_at(reading)}, but {stated}. OpenVINO GenAI is not misled; "
            "a program that takes its end token from there is.",
            evidence=_evidence(reading),
            remedy=f"Make the end token in {' and '.join(stale)} one of those in effect.",
        )


def _leading_markers(text: str, reading: Reading) -> list[str]:
    found, rest = [], text.lstrip()
    while marker := max((one for one in reading.tokens if rest.startswith(one)), key=len, default=None):
        found.append(marker)
        rest = rest.removeprefix(marker)
    return found


def _named(ids: Sequence[int], reading: Reading) -> str:
    return ", ".join(f'"{excerpt(reading.stops[token])}" (id {token})' for token in ids)


def _stops_at(reading: Reading) -> str:
    return f"only at {_named(list(reading.stops), reading)}" if reading.stops else "at no token"


def _evidence(reading: Reading) -> dict[str, object]:
    return {"stop_token_ids": list(reading.stops), "stated": reading.declared.stops}
