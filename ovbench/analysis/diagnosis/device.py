"""Does the device compute what the CPU does at full precision?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ovbench.analysis.diagnosis.answers import Answer
from ovbench.analysis.diagnosis.remedies import Commands
from ovbench.analysis.diagnosis.weights import Fluency
from ovbench.schema.finding import Finding
from ovbench.schema.text import excerpt

# Rounding makes greedy texts part ways where two tokens are nearly tied. This, in nats, is no tie.
NO_TIE = 2.0
_PERPLEXITY_RATIO = 1.25


@dataclass(frozen=True)
class Observation:
    """The same probes under one device and its settings."""

    answers: tuple[Answer, ...] = ()
    fluency: Fluency | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Departure:
    how: str
    probe: int = 0


def parting(one: Answer, other: Answer) -> int | None:
    pairs = enumerate(zip(one.ids, other.ids, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), None)


def departure(seen: Observation, control: Observation, gaps: Sequence[float | None]) -> Departure | None:
    """`gaps`: for each probe, how much less likely the control finds the token where the texts part."""
    if seen.failure:
        return Departure(f"fails ({seen.failure.rstrip('.')})")
    for index, (ours, theirs) in enumerate(zip(seen.answers, control.answers, strict=True)):
        # A tie can decide between an end token and a word, too.
        tied = ours.ended and (gap := gaps[index]) is not None and gap <= NO_TIE
        if ours.broken and not theirs.broken and not tied:
            return Departure(f"gives {ours.broken}", index)
    for index, gap in enumerate(gaps):
        if gap is not None and gap > NO_TIE:
            text = excerpt(seen.answers[index].shown)
            return Departure(
                f'writes "{text}", which is further from the right text than rounding explains', index
            )
    here, there = seen.fluency, control.fluency
    if here and there and not there.absurd and here.perplexity > _PERPLEXITY_RATIO * there.perplexity:
        return Departure(f"has a perplexity of {here} instead of {there}")
    return None


def device_finding(
    device: str, found: Departure, cure: str | None, control: Mapping[str, object], commands: Commands
) -> Finding:
    """`control` has the settings with which the CPU was right."""
    if cure:
        remedy = f"This cures it:\n{commands.run('--device', device, '--set', cure)}"
    else:
        words = [word for key, value in control.items() for word in ("--set", f"{key}={value}")]
        remedy = (
            "No single setting that was tried cures it. Update the driver and OpenVINO, or use the CPU at "
            f"f32:\n{commands.run('--device', 'CPU', *words)}"
        )
    return Finding(
        code="device-mismatch",
        severity="error",
        message=f"On {device} the model {found.how}. On the CPU at f32 it does not, so the fault lies in the "
        "device or its precision.",
        evidence={"device": device, "cure": cure},
        remedy=remedy,
    )
