"""Does the device compute what the CPU does at full precision?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ovbench.devices import ATTENTION, EXACT, kind_of
from ovbench.features.doctor.answers import Answer, Probe, symptoms
from ovbench.features.doctor.causes import DEVICE_MISMATCH
from ovbench.features.doctor.model import InspectedModel
from ovbench.features.doctor.notes import Notes
from ovbench.features.doctor.session import ProbeSession, Scores, take_scores
from ovbench.features.doctor.weights import total
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.schema.case import Scalar
from ovbench.schema.errors import OvbenchError
from ovbench.schema.text import excerpt

# Rounding makes greedy texts part ways where two tokens are nearly tied. This, in nats, is no tie.
_NO_TIE = 2.0
_PERPLEXITY_RATIO = 1.25
_CURES: tuple[tuple[str, str, Scalar], ...] = (
    ("inference precision", "INFERENCE_PRECISION_HINT", "f32"),
    ("KV precision", "KV_CACHE_PRECISION", "f16"),
    ("activation precision", "DYNAMIC_QUANTIZATION_GROUP_SIZE", 0),
    ("attention", ATTENTION, "SDPA"),
)


@dataclass(frozen=True)
class Observation:
    """The same probes under one device and its settings."""

    answers: tuple[Answer, ...] = ()
    scores: Scores = field(default_factory=Scores)
    failure: str | None = None

    def text(self, index: int) -> str:
        return f"(failed: {self.failure})" if self.failure else self.answers[index].shown


def observe(session: ProbeSession, inspected: InspectedModel, probes: Sequence[Probe]) -> Observation:
    try:
        scores = take_scores(session, inspected)
        return Observation(tuple(map(session.ask, probes)), scores)
    except OvbenchError as error:
        return Observation(failure=error.cause)


def compare_device(
    device: str,
    seen: Observation,
    cpu: ProbeSession,
    right: Observation,
    observe_with: Callable[[str, Scalar], Observation],
    notes: Notes,
    commands: Commands,
) -> None:
    """`cpu` computes at f32, and gave `right`. `observe_with` runs `device` with one setting changed."""
    found = _departure(seen, cpu, right)
    how, index = found or ("", 0)
    prompt, before = right.answers[index].probe.text, seen.text(index)
    cured = bool(found) if found or any(symptoms(seen.answers)) else None
    change = f"the CPU at f32 instead of {device} at its defaults"
    notes.tried_texts("device", change, prompt, before, right.text(index), cured)
    if found is None:
        return notes.record("device", (), f"{device} agrees with the CPU at f32")
    exact = [word for key, value in EXACT.items() for word in ("--set", f"{key}={value}")]
    cure, remedy = (
        None,
        (
            "No single setting that was tried cures it. Update the driver and OpenVINO, or use the CPU at "
            f"f32:\n{commands.run('--device', 'CPU', *exact)}"
        ),
    )
    for name, key, value in () if kind_of(device) == "NPU" else _CURES:
        other = observe_with(key, value)
        cured = _departure(other, cpu, right) is None
        notes.tried_texts(name, f"{key}={value}", prompt, before, other.text(index), cured)
        if cured:
            cure = f"{key}={value}"
            remedy = f"This cures it:\n{commands.run('--device', device, '--set', cure)}"
            break
    message = (
        f"On {device} the model {how}. On the CPU at f32 it does not, so the fault lies in the "
        "device or its precision."
    )
    return notes.record("device", [DEVICE_MISMATCH.finding(message, remedy, device=device, cure=cure)])


def _departure(seen: Observation, cpu: ProbeSession, right: Observation) -> tuple[str, int] | None:
    """How `seen` is wrong, and the index of the probe that shows it."""
    if seen.failure:
        return f"fails ({seen.failure.rstrip('.')})", 0
    gaps = [_gap(cpu, *pair) for pair in zip(seen.answers, right.answers, strict=True)]
    for index, (ours, theirs, gap) in enumerate(zip(seen.answers, right.answers, gaps, strict=True)):
        # A tie can decide between an end token and a word, too.
        tied = ours.ended and gap is not None and gap <= _NO_TIE
        if ours.broken and not theirs.broken and not tied:
            return f"gives {ours.broken}", index
    for index, gap in enumerate(gaps):
        if gap is not None and gap > _NO_TIE:
            text = excerpt(seen.text(index))
            return f'writes "{text}", which is further from the right text than rounding explains', index
    here, there = seen.scores.fluency, right.scores.fluency
    if here and there and not there.absurd and here.perplexity > _PERPLEXITY_RATIO * there.perplexity:
        return f"has a perplexity of {here} instead of {there}", 0
    return None


def _gap(cpu: ProbeSession, ours: Answer, theirs: Answer) -> float | None:
    """How much less likely the CPU finds our token than its own, at the first that differs."""
    for length, (one, other) in enumerate(zip(ours.ids, theirs.ids, strict=False), start=1):
        if one != other:
            scores = cpu.score([(*answer.probe.ids, *answer.ids[:length]) for answer in (theirs, ours)])
            return total(scores[0][-1:]) - total(scores[1][-1:]) if scores else None
    return None
