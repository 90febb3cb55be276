"""Do the weights still predict plain text?"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ovbench.analysis.diagnosis.remedies import Commands
from ovbench.analysis.metrics import Figures
from ovbench.analysis.quality_findings import LOSS_KEYS, beats_reference, has_lost_quality, loss_in_words
from ovbench.schema.finding import Finding
from ovbench.schema.scoring import LogProbs
from ovbench.schema.text import counted

# Bits per byte of doctor's sentences, which unlike perplexity does not depend on the tokenizer. Measured:
# SmolLM2-360M 0.44, SmolLM2-135M 0.50 and 0.56 as int4, gpt2 0.59, distilgpt2 0.76; chance is about 3.5.
ABSURD_BITS = 1.5
POOR_BITS = 0.8
_POOR_BITS_WHEN_TINY = 1.1
_TINY_PARAMETERS = 80e6
_FLOATS = ("fp32", "fp16", "bf16", "f32", "f16")
_MANY_BITS = (*_FLOATS, "fp8", "int8", "q8_0")
# The most that rounding raises perplexity by, as a share of the reference's.
_MOST_FROM_ROUNDING = dict.fromkeys(_MANY_BITS, 0.08) | dict.fromkeys(_FLOATS, 0.0)
_MOST_FROM_FEW_BITS = 9.0


@dataclass(frozen=True)
class Fluency:
    """Infinite where a log-probability was not finite."""

    perplexity: float
    bits_per_byte: float

    @property
    def absurd(self) -> bool:
        return self.bits_per_byte > ABSURD_BITS

    def __str__(self) -> str:
        return f"{self.perplexity:,.2f}" if math.isfinite(self.perplexity) else "not a number"

    def as_evidence(self) -> dict[str, float | None]:
        return {key: round(value, 3) if math.isfinite(value) else None for key, value in vars(self).items()}


def total(values: LogProbs) -> float:
    return sum(-math.inf if value is None else value for value in values)


def fluency(scores: Sequence[LogProbs], text_bytes: int) -> Fluency:
    nats = -sum(map(total, scores))
    mean = nats / sum(map(len, scores))
    return Fluency(math.exp(mean) if mean < 700 else math.inf, nats / math.log(2) / text_bytes)


def tensor_findings(damaged: Mapping[str, str], weights: str | None, commands: Commands) -> Iterator[Finding]:
    if damaged:
        name, fault = next(iter(damaged.items()))
        more = f", and {counted(len(damaged) - 1, 'more tensor')} likewise" if len(damaged) > 1 else ""
        evidence = {"tensors": dict(list(damaged.items())[:8])}
        yield _broken(f"The weights are damaged: {name} {fault}{more}.", evidence, weights, commands)


def is_the_better(figures: Figures, weights: str | None) -> bool:
    """Than its reference. Weights that were never quantized need only differ from it, and be no worse."""
    no_worse = weights in _FLOATS and (figures["perplexity_change"] or 0) <= 0
    return beats_reference(figures) or (no_worse and has_lost_quality(figures))


def against_reference(figures: Figures, weights: str | None, commands: Commands) -> Iterator[Finding]:
    """`figures` are those of `ovbench quality`, and so is the rule for what counts as a loss."""
    if not has_lost_quality(figures):
        return
    measured, change = f"On the built-in text, {loss_in_words(figures)}.", figures["perplexity_change"] or 0
    evidence = {key: figures[key] for key in LOSS_KEYS}
    if change > _MOST_FROM_ROUNDING.get(weights or "", _MOST_FROM_FEW_BITS):
        message = f"{measured} That is more than {weights or 'rounding'} explains, so the weights are damaged"
        yield _broken(f"{message}, or were not made from the reference.", evidence, weights, commands)
    else:
        yield Finding(
            code="quantization-damage",
            severity="warning",
            message=f"{measured} Its answers may read well and still be worse.",
            evidence=evidence,
            remedy=commands.export("Give the weights more bits", "fp16" if weights in _MANY_BITS else "int8"),
        )


def on_its_own(
    ours: Fluency, parameters: int, weights: str | None, commands: Commands, *, answers_right: bool | None
) -> Iterator[Finding]:
    """`answers_right` is about easy questions, and None where that is unknown or mixed."""
    measured = f"Perplexity on plain English sentences is {ours}"
    evidence = {"model": ours.as_evidence()}
    poor = ours.bits_per_byte > (_POOR_BITS_WHEN_TINY if parameters < _TINY_PARAMETERS else POOR_BITS)
    if ours.absurd and not answers_right:
        message = f"{measured}, where a sound model has under 20. The weights are damaged or untrained"
        yield _broken(f"{message}, or the tokenizer is another model's.", evidence, weights, commands)
    elif poor and answers_right is False and weights in _MANY_BITS:
        message = f"{measured}, which is poor for a model of this size, and it gets easy questions wrong."
        yield _broken(f"{message} The weights are damaged.", evidence, weights, commands)
    elif poor:
        yield Finding(
            code="broken-weights" if weights in (None, *_MANY_BITS) else "quantization-damage",
            severity="warning",
            message=f"{measured}, which is poor for a model of this size. Unless it was made for code or "
            "another language, its weights have probably suffered. Only a reference can tell.",
            evidence=evidence,
            remedy=commands.compare(),
        )


def _broken(message: str, evidence: Mapping[str, object], weights: str | None, commands: Commands) -> Finding:
    return Finding(
        code="broken-weights",
        severity="error",
        message=message,
        evidence=dict(evidence),
        remedy=commands.export("Export it again", weights if weights in ("fp32", "fp16") else "int8"),
    )
