"""Does the device compute what the CPU does at full precision?"""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.analysis.diagnosis.answers import Answer
from ovbench.analysis.diagnosis.output import broken_output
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


def departure(seen: Observation, control: Observation, gaps: Sequence[float]) -> Departure | None:
    """`gaps`: for each probe, how much less likely the control finds the token where the texts part."""
    if seen.failure:
        return Departure(f"fails ({seen.failure.rstrip('.')})")
    for index, (ours, theirs) in enumerate(zip(seen.answers, control.answers, strict=True)):
        if (broken := broken_output(ours.output)) and not broken_output(theirs.output):
            return Departure(f"gives {broken}", index)
    for index, gap in enumerate(gaps):
        if gap > NO_TIE:
            text = excerpt(seen.answers[index].shown)
            return Departure(
                f'writes "{text}", which is further from the right text than rounding explains', index
            )
    here, there = seen.fluency, control.fluency
    if here and there and not there.absurd and here.perplexity > _PERPLEXITY_RATIO * there.perplexity:
        return Departure(f"has a perplexity of {here} instead of {there}")
    return None


def device_finding(device: str, found: Departure, cure: str | None, commands: Commands) -> Finding:
    if cure:
        remedy = f"This cures it:\n{commands.run('--device', device, '--set', cure)}"
    else:
        exact = commands.run("--device", "CPU", "--set", "INFERENCE_PRECISION_HINT=f32")
        remedy = (
            f"No setting that was tried cures it. Update the driver and OpenVINO, or use the CPU:\n{exact}"
        )
    return Finding(
        code="device-mismatch",
        severity="error",
        message=f"On {device} the model {found.how}. On the CPU at f32 it does not, so the fault lies in the "
        "device or its precision.",
        evidence={"device": device, "cure": cure},
        remedy=remedy,
    )
