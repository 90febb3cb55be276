"""Find tensors that no exporter writes: not finite, blank, mere noise, or at odds with their scales."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ovbench.models.gguf.model import Gguf, read_gguf
from ovbench.models.inspect import layer_weights
from ovbench.models.ir import Constant, Ir, read_ir
from ovbench.models.source import MODEL_XML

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
class _Fit:
    """How well an int8 matrix agrees with the way that it was quantized, each from 0 to 1."""

    spanning: float
    """Scales are chosen so that every row reaches the end of the range."""
    centred: float | None
    """Weights average about zero, so a row's mean follows its zero point."""


def damaged_tensors(folder: Path) -> dict[str, str]:
    """What is wrong, by tensor name. Takes a GGUF file too."""
    if folder.is_file():
        return dict(_damaged_in_gguf(read_gguf(folder, folder.name)))
    model = read_ir(folder / MODEL_XML)
    data: Bytes = np.memmap(folder / "openvino_model.bin", np.uint8, "r")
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
