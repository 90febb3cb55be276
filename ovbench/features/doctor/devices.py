"""Check that a device computes what the CPU does at full precision, and if not, look for a cure.

A probe is a prompt that is ready to be asked, and a `ProbeSession` is a model on one device. `on_cpu` and
`cpu_session` always mean the CPU at f32, which is taken to be right. Fluency is the perplexity on a few
plain sentences.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ovbench.devices import ATTENTION, EXACT, kind_of
from ovbench.features.doctor.answers import Answer, Probe, bad_answers
from ovbench.features.doctor.causes import DEVICE_MISMATCH
from ovbench.features.doctor.model import InspectedModel
from ovbench.features.doctor.notes import Notes
from ovbench.features.doctor.session import ProbeSession, Scores, take_scores
from ovbench.features.doctor.weights import sum_log_probs
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.schema.case import Scalar
from ovbench.schema.errors import OvbenchError
from ovbench.schema.text import excerpt

# Rounding makes greedy texts part ways where two tokens are nearly tied. A larger gap, in nats, is no tie.
_LARGEST_TIED_GAP = 2.0
# The most that the device's perplexity may be, as a multiple of the CPU's.
_LARGEST_PERPLEXITY_RATIO = 1.25


class _Cure(NamedTuple):
    """An OpenVINO property that may cure a device, under the name of its experiment."""

    name: str
    key: str
    value: Scalar


_CURES = (
    _Cure("inference precision", "INFERENCE_PRECISION_HINT", "f32"),
    _Cure("KV precision", "KV_CACHE_PRECISION", "f16"),
    _Cure("activation precision", "DYNAMIC_QUANTIZATION_GROUP_SIZE", 0),
    _Cure("attention", ATTENTION, "SDPA"),
)


class _Mismatch(NamedTuple):
    description: str
    """What the model does on the device, worded to follow "the model"."""
    probe_index: int = 0
    """The probe whose answer is shown for it."""


@dataclass(frozen=True)
class Observation:
    """What a model gave for the probes on one device with one set of properties, or why it failed there."""

    answers: tuple[Answer, ...] = ()
    scores: Scores = field(default_factory=Scores)
    failure: str | None = None

    def text(self, probe_index: int) -> str:
        """Return the text of one answer, or the failure in its place."""
        if self.failure:
            return f"(failed: {self.failure})"
        return self.answers[probe_index].shown


def observe(session: ProbeSession, inspected: InspectedModel, probes: Sequence[Probe]) -> Observation:
    """Score the model and ask it every probe. An error becomes the observation's `failure`."""
    try:
        scores = take_scores(session, inspected)
        answers = tuple(session.ask(probe) for probe in probes)
    except OvbenchError as error:
        return Observation(failure=error.cause)
    return Observation(answers, scores)


def compare_device(
    device: str,
    on_device: Observation,
    cpu_session: ProbeSession,
    on_cpu: Observation,
    observe_with: Callable[[str, Scalar], Observation],
    notes: Notes,
    commands: Commands,
) -> None:
    """Make the check "device", and write it into `notes` with its experiments.

    If the device is wrong, each cure is tried until one works, but none on an NPU. `observe_with` runs the
    model on `device` with one property changed. `on_cpu` must hold at least one answer.
    """
    mismatch = _find_mismatch(on_device, cpu_session, on_cpu)
    index = mismatch.probe_index if mismatch else 0
    prompt = on_cpu.answers[index].probe.text
    before = on_device.text(index)

    # None means that there was nothing to cure.
    cured_by_cpu = None
    if mismatch:
        cured_by_cpu = True
    elif bad_answers(on_device.answers):
        cured_by_cpu = False
    change = f"the CPU at f32 instead of {device} at its defaults"
    notes.add_experiment_from_texts("device", change, prompt, before, on_cpu.text(index), cured_by_cpu)
    if mismatch is None:
        notes.record("device", detail=f"{device} agrees with the CPU at f32")
        return

    curing_setting = None
    cures = () if kind_of(device) == "NPU" else _CURES
    for cure in cures:
        setting = f"{cure.key}={cure.value}"
        changed = observe_with(cure.key, cure.value)
        cured = _find_mismatch(changed, cpu_session, on_cpu) is None
        notes.add_experiment_from_texts(cure.name, setting, prompt, before, changed.text(index), cured)
        if cured:
            curing_setting = setting
            break

    message = (
        f"On {device} the model {mismatch.description}. On the CPU at f32 it does not, so the fault lies in "
        "the device or its precision."
    )
    remedy = _remedy(device, curing_setting, commands)
    notes.record("device", [DEVICE_MISMATCH.finding(message, remedy, device=device, cure=curing_setting)])


def _remedy(device: str, curing_setting: str | None, commands: Commands) -> str:
    if curing_setting:
        return f"This cures it:\n{commands.run('--device', device, '--set', curing_setting)}"
    options = ["--device", "CPU"]
    for key, value in EXACT.items():
        options += ["--set", f"{key}={value}"]
    return (
        "No single setting that was tried cures it. Update the driver and OpenVINO, or use the CPU at "
        f"f32:\n{commands.run(*options)}"
    )


def _find_mismatch(
    on_device: Observation, cpu_session: ProbeSession, on_cpu: Observation
) -> _Mismatch | None:
    """Return the gravest way in which the device is wrong, or None if rounding explains all differences."""
    if on_device.failure:
        return _Mismatch(f"fails ({on_device.failure.rstrip('.')})")

    pairs = list(zip(on_device.answers, on_cpu.answers, strict=True))
    gaps = [_gap_at_first_difference(cpu_session, answer, cpu_answer) for answer, cpu_answer in pairs]
    for index, (answer, cpu_answer) in enumerate(pairs):
        gap = gaps[index]
        # A tie can decide between an end token and a word, too.
        ended_by_a_tie = answer.ended and gap is not None and gap <= _LARGEST_TIED_GAP
        if answer.breakage and not cpu_answer.breakage and not ended_by_a_tie:
            return _Mismatch(f"gives {answer.breakage}", index)

    for index, gap in enumerate(gaps):
        if gap is not None and gap > _LARGEST_TIED_GAP:
            text = excerpt(on_device.text(index))
            description = f'writes "{text}", which is further from the right text than rounding explains'
            return _Mismatch(description, index)

    device_fluency = on_device.scores.fluency
    cpu_fluency = on_cpu.scores.fluency
    if not device_fluency or not cpu_fluency or cpu_fluency.absurd:
        return None
    if device_fluency.perplexity > _LARGEST_PERPLEXITY_RATIO * cpu_fluency.perplexity:
        return _Mismatch(f"has a perplexity of {device_fluency} instead of {cpu_fluency}")
    return None


def _gap_at_first_difference(cpu_session: ProbeSession, answer: Answer, cpu_answer: Answer) -> float | None:
    """Return how much likelier the CPU finds its own token than the device's, where the two first differ.

    The gap is in nats. It is None if no token differs, or if the CPU gives no scores.
    """
    token_pairs = zip(answer.ids, cpu_answer.ids, strict=False)
    for length, (token, cpu_token) in enumerate(token_pairs, start=1):
        if token == cpu_token:
            continue
        cpu_sequence = (*cpu_answer.probe.ids, *cpu_answer.ids[:length])
        device_sequence = (*answer.probe.ids, *answer.ids[:length])
        scores = cpu_session.score([cpu_sequence, device_sequence])
        if not scores:
            return None
        cpu_log_probs, device_log_probs = scores
        return sum_log_probs(cpu_log_probs[-1:]) - sum_log_probs(device_log_probs[-1:])
    return None
