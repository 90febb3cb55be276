"""Do the weights still predict plain text?"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ovbench.analysis.diagnosis.remedies import Commands
from ovbench.schema.finding import Finding
from ovbench.schema.scoring import LogProbs
from ovbench.schema.text import counted

# Bits per byte of doctor's sentences, which unlike perplexity does not depend on the tokenizer. Measured:
# SmolLM2-360M 0.44, SmolLM2-135M 0.50 and 0.56 as int4, gpt2 0.59, distilgpt2 0.76; chance is about 3.5.
ABSURD_BITS = 1.5
POOR_BITS = 0.8
_POOR_BITS_WHEN_TINY = 1.1
_TINY_PARAMETERS = 80e6
# Perplexity over the reference's. Measured on SmolLM2-135M: int8 1.01, int4 1.21.
_NOTICEABLE_RATIO = 1.08
_MOST_FROM_FEW_BITS = 10.0
_MANY_BITS = ("fp32", "fp16", "bf16", "fp8", "int8", "f16", "q8_0")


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


def against_reference(
    ours: Fluency, theirs: Fluency, weights: str | None, commands: Commands
) -> Iterator[Finding]:
    ratio = ours.perplexity / theirs.perplexity
    if not ratio > _NOTICEABLE_RATIO:
        return
    measured = f"Perplexity on plain sentences is {ours}, and the reference's is {theirs}"
    evidence = {"model": ours.as_evidence(), "reference": theirs.as_evidence()}
    if weights in _MANY_BITS or ratio > _MOST_FROM_FEW_BITS:
        message = f"{measured}. That is more than {weights} explains, so the weights are not the reference's."
        yield _broken(message, evidence, weights, commands)
    else:
        yield Finding(
            code="quantization-damage",
            severity="warning",
            message=f"{measured}: {weights} has raised it by {ratio - 1:.0%}. "
            "The text stays fluent, but is worse.",
            evidence=evidence,
            remedy=commands.export("Give the weights more bits", "int8"),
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
            code="broken-weights" if weights in _MANY_BITS else "quantization-damage",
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
