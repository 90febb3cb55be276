"""Judge a model's weights: by how well it predicts plain text, alone or beside a reference, and by tensors.

`weights` is the name of a weight format, such as "int4", or None if that is not known. `figures` are the
scores of `ovbench quality` against the reference, by key. `Commands` writes the commands of a remedy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.analysis.metrics import Figures
from ovbench.features.doctor.causes import BROKEN_WEIGHTS
from ovbench.features.doctor.tensors import damaged_tensors
from ovbench.features.quality.findings import (
    LOSS_KEYS,
    QUANTIZATION_DAMAGE,
    beats_reference,
    has_lost_quality,
    loss_in_words,
)
from ovbench.features.quality.metrics import MOST_NATS
from ovbench.models.recipe import RECOMMENDED_COMPRESSION
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.pipelines.text.protocols import LogProbs
from ovbench.schema.finding import Finding
from ovbench.schema.model import LocalModel
from ovbench.schema.text import counted

# Bits per byte of doctor's sentences, which unlike perplexity does not depend on the tokenizer. Measured:
# SmolLM2-360M 0.44, SmolLM2-135M 0.50 and 0.56 as int4, gpt2 0.59, distilgpt2 0.76; chance is about 3.5.
ABSURD_BITS = 1.5
POOR_BITS = 0.8
_POOR_BITS_WHEN_TINY = 1.1
_TINY_PARAMETERS = 80e6
_FLOAT_FORMATS = ("fp32", "fp16", "bf16", "f32", "f16")
_FORMATS_OF_8_BITS_OR_MORE = (*_FLOAT_FORMATS, "fp8", "int8", "q8_0")
_MOST_TENSORS_IN_EVIDENCE = 8


@dataclass(frozen=True)
class Fluency:
    """How well a model predicts plain sentences. Both are infinite if a log-probability was not finite."""

    perplexity: float
    bits_per_byte: float

    @property
    def absurd(self) -> bool:
        """Whether it is far worse than that of any sound model."""
        return self.bits_per_byte > ABSURD_BITS

    def __str__(self) -> str:
        if math.isfinite(self.perplexity):
            return f"{self.perplexity:,.2f}"
        return "not a number"

    def as_evidence(self) -> dict[str, float | None]:
        """Return both figures for a finding's JSON, with None for infinity."""
        evidence = {}
        for key, value in vars(self).items():
            evidence[key] = round(value, 3) if math.isfinite(value) else None
        return evidence


def sum_log_probs(log_probs: LogProbs) -> float:
    """Add up log-probabilities. A None, which stands for one that was not finite, gives minus infinity."""
    return sum(-math.inf if value is None else value for value in log_probs)


def fluency(scores: Sequence[LogProbs], text_bytes: int) -> Fluency:
    """Compute the fluency from each sentence's log-probabilities, and the size of all the sentences."""
    nats = -sum(sum_log_probs(log_probs) for log_probs in scores)
    token_count = sum(len(log_probs) for log_probs in scores)
    nats_per_token = nats / token_count
    perplexity = math.exp(nats_per_token) if nats_per_token < MOST_NATS else math.inf
    return Fluency(perplexity, bits_per_byte=nats / math.log(2) / text_bytes)


def tensor_findings(model: LocalModel, commands: Commands) -> Iterator[Finding]:
    """Read the model's tensors, and yield one finding if any are damaged."""
    damaged = list(damaged_tensors(model.path).items())
    if not damaged:
        return
    name, fault = damaged[0]
    message = f"The weights are damaged: {name} {fault}"
    if len(damaged) > 1:
        message += f", and {counted(len(damaged) - 1, 'more tensor')} likewise"
    evidence = dict(damaged[:_MOST_TENSORS_IN_EVIDENCE])
    yield _broken_weights_finding(f"{message}.", model.info.weights, commands, tensors=evidence)


def is_better_than_reference(figures: Figures, weights: str | None) -> bool:
    """Tell whether the model is the better of the two, so that the reference is no measure for it.

    A model with float weights also counts as better if it diverges from the reference, but its perplexity
    is no higher.
    """
    if beats_reference(figures):
        return True
    is_no_worse = (figures["perplexity_change"] or 0) <= 0
    return weights in _FLOAT_FORMATS and is_no_worse and has_lost_quality(figures)


def findings_against_reference(
    figures: Figures, weights: str | None, commands: Commands, *, already_tuned: bool = False
) -> Iterator[Finding]:
    """Report a loss of quality: as quantization damage if the format explains it, else as broken weights.

    What counts as a loss is the rule of `ovbench quality`. `already_tuned` says that the weights were
    compressed by a method that wins back part of the loss, so the remedy suggests no such method.
    """
    if not has_lost_quality(figures):
        return
    measured = f"On the built-in text, {loss_in_words(figures)}."
    evidence = {key: figures[key] for key in LOSS_KEYS}
    change = figures["perplexity_change"] or 0
    if change > _most_change_from_rounding(weights):
        message = (
            f"{measured} That is more than {weights or 'rounding'} explains, so the weights are damaged, or "
            "were not made from the reference."
        )
        yield _broken_weights_finding(message, weights, commands, **evidence)
        return

    larger_format = "fp16" if weights in _FORMATS_OF_8_BITS_OR_MORE else "int8"
    remedy = commands.export("Give the weights more bits", f"--weights {larger_format}")
    if weights == "int4" and not already_tuned:
        fitted_recipe = f"--weights int4 --compression {RECOMMENDED_COMPRESSION}"
        remedy += "\n" + commands.export("Or win back part of the loss at the same size", fitted_recipe)
    message = f"The {weights or 'compressed'} weights have lost quality. {measured}"
    yield QUANTIZATION_DAMAGE.finding(message, remedy, **evidence)


def findings_without_reference(
    model_fluency: Fluency,
    parameters: int,
    weights: str | None,
    commands: Commands,
    *,
    answers_right: bool | None,
) -> Iterator[Finding]:
    """Report a perplexity that is absurd, or poor for a model with this number of parameters.

    `answers_right` says whether it got the easy questions right, and is None if that is unknown or mixed.
    """
    measured = f"Perplexity on plain English sentences is {model_fluency}"
    evidence = {"model": model_fluency.as_evidence()}
    poor_bits = _POOR_BITS_WHEN_TINY if parameters < _TINY_PARAMETERS else POOR_BITS
    is_poor = model_fluency.bits_per_byte > poor_bits
    has_many_bits = weights in _FORMATS_OF_8_BITS_OR_MORE

    if model_fluency.absurd and not answers_right:
        message = (
            f"{measured}, where a sound model has under 20. The weights are damaged or untrained, or the "
            "tokenizer is another model's."
        )
        yield _broken_weights_finding(message, weights, commands, **evidence)
    elif is_poor and answers_right is False and has_many_bits:
        message = (
            f"{measured}, which is poor for a model of this size, and it gets easy questions wrong. "
            "The weights are damaged."
        )
        yield _broken_weights_finding(message, weights, commands, **evidence)
    elif is_poor:
        code = BROKEN_WEIGHTS if weights is None or has_many_bits else QUANTIZATION_DAMAGE
        yield code.with_severity("warning").finding(
            f"{measured}, which is poor for a model of this size. Unless it was made for code or "
            "another language, its weights have probably suffered. Only a reference can tell.",
            commands.compare(),
            **evidence,
        )


def _most_change_from_rounding(weights: str | None) -> float:
    """Return the most that rounding to this format raises perplexity by, as a share of the reference's."""
    if weights in _FLOAT_FORMATS:
        return 0.0
    if weights in _FORMATS_OF_8_BITS_OR_MORE:
        return 0.08
    return 9.0


def _broken_weights_finding(
    message: str, weights: str | None, commands: Commands, **evidence: object
) -> Finding:
    new_format = weights if weights in ("fp32", "fp16") else "int8"
    remedy = commands.export(recipe=f"--weights {new_format}")
    return BROKEN_WEIGHTS.finding(message, remedy, **evidence)
