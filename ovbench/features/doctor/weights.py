"""Are the weights sound? By their tensors, and by how well the model predicts plain text."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ovbench.analysis.metrics import Figures
from ovbench.features.doctor.causes import BROKEN_WEIGHTS
from ovbench.features.quality.findings import (
    LOSS_KEYS,
    QUANTIZATION_DAMAGE,
    beats_reference,
    has_lost_quality,
    loss_in_words,
)
from ovbench.models.gguf.model import Gguf, read_gguf
from ovbench.models.inspect import layer_weights
from ovbench.models.ir import Constant, Ir, read_ir
from ovbench.models.recipe import BEST_FOR_ITS_TIME
from ovbench.models.source import graph_in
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
_FLOATS = ("fp32", "fp16", "bf16", "f32", "f16")
_MANY_BITS = (*_FLOATS, "fp8", "int8", "q8_0")
# The most that rounding raises perplexity by, as a share of the reference's.
_MOST_FROM_ROUNDING = dict.fromkeys(_MANY_BITS, 0.08) | dict.fromkeys(_FLOATS, 0.0)
_MOST_FROM_FEW_BITS = 9.0
# A float is not finite when all its exponent bits are set. numpy has no bf16, and is slow on f16.
_EXPONENTS = {"f32": (np.uint32, 0x7F800000), "f16": (np.uint16, 0x7C00), "bf16": (np.uint16, 0x7F80)}
# By GGUF type: the bytes of a block, and those of them that are f16 scales and offsets.
_BLOCK_SCALES = {"Q8_0": (34, slice(2)), "Q4_0": (18, slice(2)), "Q4_1": (20, slice(4))}
_BLOCK_SCALES |= {"Q2_K": (84, slice(80, 84)), "Q4_K": (144, slice(4)), "Q6_K": (210, slice(208, 210))}
_CHUNK = 1 << 22
# Smaller constants are arithmetic, in which infinity has its uses.
_LEAST_ELEMENTS = 32
_LEAST_ROWS = 128
# NNCF gives a row of near-zero weights a floor for a scale, and such a row spans nothing.
_LIVE_SCALE = 1e-6
_SAMPLE_SIDE = 2048
Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Fluency:
    """How well a model predicts plain sentences. Infinite where a log-probability was not finite."""

    perplexity: float
    bits_per_byte: float

    @property
    def absurd(self) -> bool:
        return self.bits_per_byte > ABSURD_BITS

    def __str__(self) -> str:
        return f"{self.perplexity:,.2f}" if math.isfinite(self.perplexity) else "not a number"

    def as_evidence(self) -> dict[str, float | None]:
        return {key: round(value, 3) if math.isfinite(value) else None for key, value in vars(self).items()}


@dataclass(frozen=True)
class _Fit:
    """How well an int8 matrix agrees with the way that it was quantized, each from 0 to 1."""

    spanning: float
    """Scales are chosen so that every row reaches the end of the range."""
    centred: float | None
    """Weights average about zero, so a row's mean follows its zero point."""


def total(values: LogProbs) -> float:
    return sum(-math.inf if value is None else value for value in values)


def fluency(scores: Sequence[LogProbs], text_bytes: int) -> Fluency:
    nats = -sum(map(total, scores))
    mean = nats / sum(map(len, scores))
    return Fluency(math.exp(mean) if mean < 700 else math.inf, nats / math.log(2) / text_bytes)


def tensor_findings(model: LocalModel, commands: Commands) -> Iterator[Finding]:
    if damaged := damaged_tensors(model.path):
        name, fault = next(iter(damaged.items()))
        more = f", and {counted(len(damaged) - 1, 'more tensor')} likewise" if len(damaged) > 1 else ""
        message = f"The weights are damaged: {name} {fault}{more}."
        yield _broken(message, model.info.weights, commands, tensors=dict(list(damaged.items())[:8]))


def is_the_better(figures: Figures, weights: str | None) -> bool:
    """Than its reference. Weights that were never quantized need only differ from it, and be no worse."""
    no_worse = weights in _FLOATS and (figures["perplexity_change"] or 0) <= 0
    return beats_reference(figures) or (no_worse and has_lost_quality(figures))


def against_reference(
    figures: Figures, weights: str | None, commands: Commands, *, is_fitted: bool = False
) -> Iterator[Finding]:
    """`figures` are those of `ovbench quality`, and so is the rule for what counts as a loss."""
    if not has_lost_quality(figures):
        return
    measured, change = f"On the built-in text, {loss_in_words(figures)}.", figures["perplexity_change"] or 0
    evidence = {key: figures[key] for key in LOSS_KEYS}
    if change > _MOST_FROM_ROUNDING.get(weights or "", _MOST_FROM_FEW_BITS):
        message = f"{measured} That is more than {weights or 'rounding'} explains, so the weights are damaged"
        yield _broken(f"{message}, or were not made from the reference.", weights, commands, **evidence)
    else:
        more_bits = "fp16" if weights in _MANY_BITS else "int8"
        remedy = commands.export("Give the weights more bits", f"--weights {more_bits}")
        if weights == "int4" and not is_fitted:
            fitted = f"--weights int4 --compression {BEST_FOR_ITS_TIME}"
            remedy += "\n" + commands.export("Or win back part of the loss at the same size", fitted)
        yield QUANTIZATION_DAMAGE.finding(
            f"The {weights or 'compressed'} weights have lost quality. {measured}",
            remedy,
            **evidence,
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
        yield _broken(f"{message}, or the tokenizer is another model's.", weights, commands, **evidence)
    elif poor and answers_right is False and weights in _MANY_BITS:
        message = f"{measured}, which is poor for a model of this size, and it gets easy questions wrong."
        yield _broken(f"{message} The weights are damaged.", weights, commands, **evidence)
    elif poor:
        code = BROKEN_WEIGHTS if weights in (None, *_MANY_BITS) else QUANTIZATION_DAMAGE
        yield code.at("warning").finding(
            f"{measured}, which is poor for a model of this size. Unless it was made for code or "
            "another language, its weights have probably suffered. Only a reference can tell.",
            commands.compare(),
            **evidence,
        )


def damaged_tensors(folder: Path) -> dict[str, str]:
    """What is wrong, by tensor name. Takes a GGUF file too."""
    if folder.is_file():
        return dict(_damaged_in_gguf(read_gguf(folder, folder.name)))
    model = read_ir(graph_in(folder))
    data: Bytes = np.memmap(graph_in(folder).with_suffix(".bin"), np.uint8, "r")
    faults = dict([*_misfits(model, data), *_noise(model, data)])
    matrices = {constant.offset for constant in layer_weights(model)}
    for constant in {constant.offset: constant for constant in model.constants}.values():
        if constant.elements < _LEAST_ELEMENTS:
            continue
        stored = _stored(constant, data)
        if count := _not_finite(constant.element_type, stored):
            faults[constant.name] = _holds_nan(count)
        elif _is_blank(constant, stored, in_a_layer=constant.offset in matrices):
            faults[constant.name] = "is blank"
    return faults


def _broken(message: str, weights: str | None, commands: Commands, **evidence: object) -> Finding:
    recipe = f"--weights {weights if weights in ('fp32', 'fp16') else 'int8'}"
    return BROKEN_WEIGHTS.finding(message, commands.export(recipe=recipe), **evidence)


def _stored(constant: Constant, data: Bytes) -> Bytes:
    return np.asarray(data[constant.offset : constant.offset + constant.size])


def _damaged_in_gguf(model: Gguf) -> Iterator[tuple[str, str]]:
    for path, header in model.parts.items():
        data: Bytes = np.memmap(path, np.uint8, "r")
        for tensor in header.tensors:
            stored = np.asarray(data[tensor.offset : tensor.offset + (tensor.size_bytes or 0)])
            kind, floats = tensor.type.lower(), stored
            if tensor.type in _BLOCK_SCALES:
                block_bytes, scales = _BLOCK_SCALES[tensor.type]
                kind, floats = "f16", stored.reshape(-1, block_bytes)[:, scales].ravel()
            if count := _not_finite(kind, floats):
                yield tensor.name, _holds_nan(count)
            elif len(tensor.shape) > 1 and kind in _EXPONENTS and _all_zero(kind, floats):
                yield tensor.name, "is blank"


def _all_zero(element_type: str, stored: Bytes) -> bool:
    # The shift drops the sign, and the first few settle it for nearly every tensor.
    bits = stored.view(_EXPONENTS[element_type][0])
    return not (bits[:64] << 1).any() and not (bits << 1).any()


def _holds_nan(count: int) -> str:
    return f"holds {count:,} NaN or infinite {'value' if count == 1 else 'values'}"


def _not_finite(element_type: str, stored: Bytes) -> int:
    if element_type not in _EXPONENTS:
        return 0
    kind, exponent = _EXPONENTS[element_type]
    bits = stored.view(kind)
    count = sum(
        int(np.count_nonzero(bits[start : start + _CHUNK] & exponent == exponent))
        for start in range(0, len(bits), _CHUNK)
    )
    # An attention mask is made of zero and minus infinity.
    minus_infinity = exponent | 1 << (8 * bits.itemsize - 1)
    return 0 if count and bits.min() == 0 and np.isin(bits, (0, minus_infinity)).all() else count


def _is_blank(constant: Constant, stored: Bytes, *, in_a_layer: bool) -> bool:
    if constant.name.endswith("/scale"):
        return not stored.any()
    # Biases, norms and zero points may be all alike.
    matrix = sum(axis >= _LEAST_ELEMENTS for axis in constant.shape) >= 2
    if not in_a_layer or not matrix or constant.name.endswith("/zero_point"):
        return False
    return bool((stored[:64] == stored[0]).all() and stored.min() == stored.max())


def _misfits(model: Ir, data: Bytes) -> Iterator[tuple[str, str]]:
    """Judged against the model's other matrices, since other quantizers need not leave these marks."""
    named = {constant.name: constant for constant in model.constants}
    fits = {one.name: fit for one in layer_weights(model) if (fit := _fit(one, named, data))}
    spanning = statistics.median([fit.spanning for fit in fits.values()] or [0])
    centred = statistics.median([fit.centred for fit in fits.values() if fit.centred is not None] or [0])
    for name, fit in fits.items():
        if spanning > 0.99 and fit.spanning < 0.9:
            yield (
                name,
                f"was changed after quantizing: {1 - fit.spanning:.0%} of its rows do not fit their scales",
            )
        elif centred > 0.9 and fit.centred is not None and fit.centred < 0.25:
            yield name, "was changed after quantizing: its rows do not fit their zero points"


def _fit(matrix: Constant, named: dict[str, Constant], data: Bytes) -> _Fit | None:
    scale, zero = named.get(f"{matrix.name}/scale"), named.get(f"{matrix.name}/zero_point")
    if matrix.element_type not in ("u8", "i8") or len(matrix.shape) != 2 or not scale:
        return None
    if scale.element_type != "f16" or scale.shape not in ((matrix.shape[0], 1), (1, matrix.shape[1])):
        return None
    live = np.abs(_stored(scale, data).view(np.float16)) > _LIVE_SCALE
    if live.sum() < _LEAST_ROWS:
        return None
    rows, axis = _stored(matrix, data).reshape(matrix.shape), scale.shape.index(1)
    if matrix.element_type == "i8":
        signed = rows.view(np.int8)
        return _Fit(float(((signed.min(axis) <= -127) | (signed.max(axis) == 127))[live].mean()), None)
    spanning = float(((rows.min(axis) <= 1) & (rows.max(axis) >= 254))[live].mean())
    if not zero or zero.shape != scale.shape or zero.element_type != "u8":
        return _Fit(spanning, None)
    sums, zeros = rows.sum(axis, np.uint32)[live], _stored(zero, data)[live]
    return _Fit(spanning, float(np.corrcoef(sums, zeros)[0, 1]) if sums.std() and zeros.std() else None)


def _noise(model: Ir, data: Bytes) -> Iterator[tuple[str, str]]:
    """Training makes some rows and columns larger than others. Shuffling or overwriting evens them out."""
    structure = {
        one.name: _structure(one, data)
        for one in layer_weights(model)
        if one.element_type in _EXPONENTS and len(one.shape) == 2 and min(one.shape) >= _LEAST_ROWS
    }
    # The least in any matrix of SmolLM2 or gpt2 is 66, and a shuffled one has about 0.
    if structure and statistics.median(structure.values()) > 40:
        for name in (name for name, value in structure.items() if value < 4):
            yield name, "is mere noise, unlike the model's other matrices"


def _structure(matrix: Constant, data: Bytes) -> float:
    """How much the sizes of rows, or of columns, differ beyond chance, in standard deviations."""
    bits = _stored(matrix, data).view(_EXPONENTS[matrix.element_type][0]).reshape(matrix.shape)
    # Without its sign, a float's bits grow with the logarithm of its size.
    sizes = (bits[:_SAMPLE_SIDE, :_SAMPLE_SIDE] << 1).astype(np.float32)
    chance = float(sizes.var()) or 1.0
    return max(
        (float(sizes.mean(axis).var()) * int(sizes.shape[axis]) / chance - 1)
        * math.sqrt(sizes.shape[1 - axis] / 2)
        for axis in (0, 1)
    )
