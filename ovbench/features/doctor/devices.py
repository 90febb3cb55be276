"""Does the device compute what the CPU does at full precision?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ovbench.devices import ATTENTION, kind_of
from ovbench.features.doctor.answers import Answer, Experiment, Probe, experiment, symptoms
from ovbench.features.doctor.experiments import Scores, take_scores
from ovbench.features.doctor.model import InspectedModel
from ovbench.features.doctor.session import ProbeSession
from ovbench.features.doctor.weights import Fluency, total
from ovbench.features.quality.reference import EXACT
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.schema.case import Scalar
from ovbench.schema.errors import OvbenchError
from ovbench.schema.finding import Code, Finding
from ovbench.schema.progress import Progress
from ovbench.schema.text import excerpt

# Rounding makes greedy texts part ways where two tokens are nearly tied. This, in nats, is no tie.
NO_TIE = 2.0
_PERPLEXITY_RATIO = 1.25
_CURES: tuple[tuple[str, str, Scalar], ...] = (
    ("inference precision", "INFERENCE_PRECISION_HINT", "f32"),
    ("KV precision", "KV_CACHE_PRECISION", "f16"),
    ("activation precision", "DYNAMIC_QUANTIZATION_GROUP_SIZE", 0),
    ("attention", ATTENTION, "SDPA"),
)

DEVICE_MISMATCH = Code(
    "device-mismatch",
    "error",
    "gibberish",
    "The device fails, overflows (`!!!!`) or writes other text, while the CPU at f32 is right.",
    "The `--set` that `doctor` found, or another driver or device.",
    check="device",
)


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
    return DEVICE_MISMATCH.finding(
        f"On {device} the model {found.how}. On the CPU at f32 it does not, so the fault lies in the "
        "device or its precision.",
        remedy,
        device=device,
        cure=cure,
    )


def observe(
    session: ProbeSession, inspected: InspectedModel, probes: Sequence[Probe]
) -> tuple[Observation, Scores]:
    try:
        scores = take_scores(session, inspected)
        return Observation(tuple(map(session.ask, probes)), scores.fluency), scores
    except OvbenchError as error:
        return Observation(failure=error.cause), Scores()


def compare_device(
    runtime: str,
    inspected: InspectedModel,
    device: str,
    seen: Observation,
    control: tuple[ProbeSession, Observation],
    progress: Progress,
) -> tuple[list[Finding], list[Experiment]]:
    judge, right = control
    found = departure(seen, right, _gaps(judge, seen, right))
    index = found.probe if found else 0

    def record(name: str, change: str, other: Observation, cured: bool | None) -> Experiment:
        texts = {"before": _text(seen, index), "after": _text(other, index)}
        answer = right.answers[index]
        return experiment(name, change, answer, answer, cured).model_copy(update=texts)

    outcome = bool(found) if found or any(symptoms(seen.answers)) else None
    tried = [record("device", f"the CPU at f32 instead of {device} at its defaults", right, outcome)]
    if found is None:
        return [], tried
    probes, cure = [answer.probe for answer in right.answers], None
    for name, key, value in () if kind_of(device) == "NPU" else _CURES:
        progress.status(f"trying {key}={value} on {device}")
        with ProbeSession(runtime, inspected.model, probes, device, **{key: value}) as session:
            other, _ = observe(session, inspected, probes)
        cured = departure(other, right, _gaps(judge, other, right)) is None
        tried.append(record(name, f"{key}={value}", other, cured))
        if cured:
            cure = f"{key}={value}"
            break
    return [device_finding(device, found, cure, EXACT, inspected.commands)], tried


def _text(observation: Observation, index: int) -> str:
    return f"(failed: {observation.failure})" if observation.failure else observation.answers[index].shown


def _gaps(judge: ProbeSession, seen: Observation, right: Observation) -> list[float | None]:
    return [_gap(judge, *pair) for pair in zip(seen.answers, right.answers, strict=False)]


def _gap(judge: ProbeSession, ours: Answer, theirs: Answer) -> float | None:
    """How much less likely the judge finds our token than its own, at the first that differs."""
    index = parting(ours, theirs)
    if index is None:
        return None
    scores = judge.score([(*answer.probe.ids, *answer.ids[: index + 1]) for answer in (theirs, ours)])
    return total(scores[0][-1:]) - total(scores[1][-1:]) if scores else None
