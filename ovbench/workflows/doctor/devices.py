"""Set a device against the CPU at full precision, and look for the setting that makes them agree."""

from collections.abc import Sequence

from ovbench.analysis.diagnosis.answers import Answer, Experiment, Probe, experiment, symptoms
from ovbench.analysis.diagnosis.device import Observation, departure, device_finding, parting
from ovbench.analysis.diagnosis.weights import total
from ovbench.backends.device_rules import ATTENTION, kind_of
from ovbench.schema.case import Scalar
from ovbench.schema.errors import OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.progress import Progress
from ovbench.workflows.doctor.lab import Lab
from ovbench.workflows.doctor.patient import Patient
from ovbench.workflows.doctor.scores import Scores, take_scores
from ovbench.workflows.quality.reference import EXACT

_CURES: tuple[tuple[str, str, Scalar], ...] = (
    ("inference precision", "INFERENCE_PRECISION_HINT", "f32"),
    ("KV precision", "KV_CACHE_PRECISION", "f16"),
    ("activation precision", "DYNAMIC_QUANTIZATION_GROUP_SIZE", 0),
    ("attention", ATTENTION, "SDPA"),
)


def observe(lab: Lab, patient: Patient, probes: Sequence[Probe]) -> tuple[Observation, Scores]:
    try:
        scores = take_scores(lab, patient)
        return Observation(tuple(map(lab.ask, probes)), scores.fluency), scores
    except OvbenchError as error:
        return Observation(failure=error.cause), Scores()


def compare_device(
    runtime: str,
    patient: Patient,
    device: str,
    seen: Observation,
    control: tuple[Lab, Observation],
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
        with Lab(runtime, patient.model, probes, device, **{key: value}) as lab:
            other, _ = observe(lab, patient, probes)
        cured = departure(other, right, _gaps(judge, other, right)) is None
        tried.append(record(name, f"{key}={value}", other, cured))
        if cured:
            cure = f"{key}={value}"
            break
    return [device_finding(device, found, cure, EXACT, patient.commands)], tried


def _text(observation: Observation, index: int) -> str:
    return f"(failed: {observation.failure})" if observation.failure else observation.answers[index].shown


def _gaps(judge: Lab, seen: Observation, right: Observation) -> list[float | None]:
    return [_gap(judge, *pair) for pair in zip(seen.answers, right.answers, strict=False)]


def _gap(judge: Lab, ours: Answer, theirs: Answer) -> float | None:
    """How much less likely the judge finds our token than its own, at the first that differs."""
    index = parting(ours, theirs)
    if index is None:
        return None
    scores = judge.score([(*answer.probe.ids, *answer.ids[: index + 1]) for answer in (theirs, ours)])
    return total(scores[0][-1:]) - total(scores[1][-1:]) if scores else None
