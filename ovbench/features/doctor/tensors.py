"""Find damaged tensors by reading a model's weight file, without running the model.

An OpenVINO IR has a graph whose `Constant`s give each tensor's type, shape and offset in the .bin file.
`data` is such a file mapped into memory, and `stored` is the raw bytes of one tensor. Floats are read as
unsigned integers, because NumPy has no bf16 and is slow on f16.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ovbench.models.gguf.model import Gguf, read_gguf
from ovbench.models.inspect import layer_weights
from ovbench.models.ir import Constant, Ir, read_ir
from ovbench.models.source import graph_in

Bytes = NDArray[np.uint8]


class _FloatLayout(NamedTuple):
    unsigned_type: type[np.unsignedinteger[Any]]
    exponent_mask: int
    """A float is not finite when all of these bits are set."""


class _BlockLayout(NamedTuple):
    """One block of a quantized GGUF tensor."""

    size_bytes: int
    scale_bytes: slice
    """The bytes of the block that are f16 scales and offsets."""


_FLOAT_LAYOUTS = {
    "f32": _FloatLayout(np.uint32, 0x7F800000),
    "f16": _FloatLayout(np.uint16, 0x7C00),
    "bf16": _FloatLayout(np.uint16, 0x7F80),
}
_GGUF_BLOCK_LAYOUTS = {
    "Q8_0": _BlockLayout(34, slice(2)),
    "Q4_0": _BlockLayout(18, slice(2)),
    "Q4_1": _BlockLayout(20, slice(4)),
    "Q2_K": _BlockLayout(84, slice(80, 84)),
    "Q4_K": _BlockLayout(144, slice(4)),
    "Q6_K": _BlockLayout(210, slice(208, 210)),
}
_CHUNK_ELEMENTS = 1 << 22
# The first few elements show for nearly every tensor that it is not blank.
_QUICK_LOOK_ELEMENTS = 64
# Smaller constants are operands of the graph's arithmetic rather than weights, and may rightly be infinite.
_LEAST_ELEMENTS = 32
# A matrix with fewer rows is not judged by statistics over its rows.
_LEAST_ROWS = 128
# A row is live if its scale is above this. NNCF gives a row of near-zero weights a minimum scale, so such a
# row does not span the integer range even when it is sound.
_LEAST_LIVE_SCALE = 1e-6
# Structure is measured on this many rows and columns at most.
_SAMPLE_SIDE = 2048
# Limits for `_structure`. Its least in any matrix of SmolLM2 or gpt2 is 66, and a shuffled one has about 0.
_TRAINED_STRUCTURE = 40
_NOISE_STRUCTURE = 4


@dataclass(frozen=True)
class _Int8Fit:
    """How well an int8 matrix agrees with the way that it was quantized. A sound one has figures near 1."""

    spanning_share: float
    """The share of rows that reach the end of the range. Scales are chosen so that every row does."""
    zero_point_correlation: float | None = None
    """How closely a row's mean follows its zero point, as it must since weights average about zero.

    It is None if the matrix has no zero points, or nothing varies.
    """


def damaged_tensors(path: Path) -> dict[str, str]:
    """Return what is wrong with each damaged tensor of an IR folder or a GGUF file, by the tensor's name."""
    if path.is_file():
        return _damaged_in_gguf(read_gguf(path, path.name))
    return _damaged_in_ir(graph_in(path))


def _damaged_in_ir(graph_file: Path) -> dict[str, str]:
    model = read_ir(graph_file)
    data: Bytes = np.memmap(graph_file.with_suffix(".bin"), np.uint8, "r")
    faults = _changed_after_quantizing(model, data) | _mere_noise(model, data)

    layer_offsets = {constant.offset for constant in layer_weights(model)}
    # Constants can share their bytes, which are then read once.
    constant_by_offset = {constant.offset: constant for constant in model.constants}
    for constant in constant_by_offset.values():
        if constant.elements < _LEAST_ELEMENTS:
            continue
        stored = _stored_bytes(constant, data)
        if count := _count_not_finite(constant.element_type, stored):
            faults[constant.name] = _not_finite_in_words(count)
        elif _is_blank(constant, stored, in_a_layer=constant.offset in layer_offsets):
            faults[constant.name] = "is blank"
    return faults


def _damaged_in_gguf(model: Gguf) -> dict[str, str]:
    """Look for values that are not finite, and for blank matrices. Of a quantized tensor, read the scales."""
    faults = {}
    for path, header in model.parts.items():
        data: Bytes = np.memmap(path, np.uint8, "r")
        for tensor in header.tensors:
            end = tensor.offset + (tensor.size_bytes or 0)
            stored = np.asarray(data[tensor.offset : end])
            element_type = tensor.type.lower()
            if layout := _GGUF_BLOCK_LAYOUTS.get(tensor.type):
                blocks = stored.reshape(-1, layout.size_bytes)
                stored = blocks[:, layout.scale_bytes].ravel()
                element_type = "f16"
            if element_type not in _FLOAT_LAYOUTS:
                continue
            if count := _count_not_finite(element_type, stored):
                faults[tensor.name] = _not_finite_in_words(count)
            elif len(tensor.shape) > 1 and _is_all_zero(element_type, stored):
                faults[tensor.name] = "is blank"
    return faults


def _stored_bytes(constant: Constant, data: Bytes) -> Bytes:
    return np.asarray(data[constant.offset : constant.offset + constant.size])


def _float_bits(element_type: str, stored: Bytes) -> NDArray[Any]:
    return stored.view(_FLOAT_LAYOUTS[element_type].unsigned_type)


def _is_all_zero(element_type: str, stored: Bytes) -> bool:
    bits = _float_bits(element_type, stored)
    # The shift drops the sign, so that -0.0 counts too.
    if (bits[:_QUICK_LOOK_ELEMENTS] << 1).any():
        return False
    return not (bits << 1).any()


def _count_not_finite(element_type: str, stored: Bytes) -> int:
    """Count a tensor's NaNs and infinities. Integers have none, and an attention mask's do not count."""
    if element_type not in _FLOAT_LAYOUTS:
        return 0
    exponent_mask = _FLOAT_LAYOUTS[element_type].exponent_mask
    bits = _float_bits(element_type, stored)
    count = 0
    for start in range(0, len(bits), _CHUNK_ELEMENTS):
        exponents = bits[start : start + _CHUNK_ELEMENTS] & exponent_mask
        count += int(np.count_nonzero(exponents == exponent_mask))
    if count and _is_attention_mask(bits, exponent_mask):
        return 0
    return count


def _is_attention_mask(bits: NDArray[Any], exponent_mask: int) -> bool:
    """Tell whether a tensor has zeros, and nothing else but minus infinity."""
    sign_bit = 1 << (8 * bits.itemsize - 1)
    minus_infinity = sign_bit | exponent_mask
    return bool(bits.min() == 0 and np.isin(bits, (0, minus_infinity)).all())


def _not_finite_in_words(count: int) -> str:
    noun = "value" if count == 1 else "values"
    return f"holds {count:,} NaN or infinite {noun}"


def _is_blank(constant: Constant, stored: Bytes, *, in_a_layer: bool) -> bool:
    """Tell whether a tensor is scales that are all zero, or a layer's matrix whose bytes are all alike."""
    if constant.name.endswith("/scale"):
        return not stored.any()
    # Biases, norms and zero points may be all alike.
    long_axes = [length for length in constant.shape if length >= _LEAST_ELEMENTS]
    is_matrix = len(long_axes) >= 2
    if not in_a_layer or not is_matrix or constant.name.endswith("/zero_point"):
        return False
    if (stored[:_QUICK_LOOK_ELEMENTS] != stored[0]).any():
        return False
    return bool(stored.min() == stored.max())


def _changed_after_quantizing(model: Ir, data: Bytes) -> dict[str, str]:
    """Describe, by name, each int8 matrix that no longer fits its scales or its zero points.

    A matrix counts only if the model's typical one fits, since other quantizers need not leave these marks.
    """
    constant_by_name = {constant.name: constant for constant in model.constants}
    fits = {}
    for matrix in layer_weights(model):
        if fit := _int8_fit(matrix, constant_by_name, data):
            fits[matrix.name] = fit
    spanning_shares = [fit.spanning_share for fit in fits.values()]
    correlations = [fit.zero_point_correlation for fit in fits.values()]
    rows_usually_span = _median_of_known(spanning_shares) > 0.99
    rows_usually_follow_zero_points = _median_of_known(correlations) > 0.9

    faults = {}
    for name, fit in fits.items():
        correlation = fit.zero_point_correlation
        if rows_usually_span and fit.spanning_share < 0.9:
            short_share = 1 - fit.spanning_share
            faults[name] = (
                f"was changed after quantizing: {short_share:.0%} of its rows do not fit their scales"
            )
        elif rows_usually_follow_zero_points and correlation is not None and correlation < 0.25:
            faults[name] = "was changed after quantizing: its rows do not fit their zero points"
    return faults


def _median_of_known(values: Sequence[float | None]) -> float:
    """Return the median of the values that are not None, or 0 if there are none."""
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else 0


def _int8_fit(matrix: Constant, constant_by_name: dict[str, Constant], data: Bytes) -> _Int8Fit | None:
    """Measure an 8-bit matrix that has one f16 scale for each row, or for each column.

    Return None for any other tensor, and for one that has too few rows with more than near-zero weights.
    """
    scale = constant_by_name.get(f"{matrix.name}/scale")
    if matrix.element_type not in ("u8", "i8") or len(matrix.shape) != 2 or not scale:
        return None
    height, width = matrix.shape
    if scale.element_type != "f16" or scale.shape not in ((height, 1), (1, width)):
        return None
    scales = _stored_bytes(scale, data).view(np.float16)
    is_live = np.abs(scales) > _LEAST_LIVE_SCALE
    if is_live.sum() < _LEAST_ROWS:
        return None

    values = _stored_bytes(matrix, data).reshape(matrix.shape)
    # The values along this axis share a scale, and are called a row here.
    axis = scale.shape.index(1)
    if matrix.element_type == "i8":
        signed = values.view(np.int8)
        reaches_an_end = (signed.min(axis) <= -127) | (signed.max(axis) == 127)
        return _Int8Fit(float(reaches_an_end[is_live].mean()))

    reaches_both_ends = (values.min(axis) <= 1) & (values.max(axis) >= 254)
    spanning_share = float(reaches_both_ends[is_live].mean())
    zero_point = constant_by_name.get(f"{matrix.name}/zero_point")
    if not zero_point or zero_point.shape != scale.shape or zero_point.element_type != "u8":
        return _Int8Fit(spanning_share)
    row_sums = values.sum(axis, np.uint32)[is_live]
    zero_points = _stored_bytes(zero_point, data)[is_live]
    if not row_sums.std() or not zero_points.std():
        return _Int8Fit(spanning_share)
    correlation = float(np.corrcoef(row_sums, zero_points)[0, 1])
    return _Int8Fit(spanning_share, correlation)


def _mere_noise(model: Ir, data: Bytes) -> dict[str, str]:
    """Describe, by name, each float matrix that has no structure although the model's typical one has.

    Training makes some rows and columns larger than others. Shuffling or overwriting evens them out.
    """
    structure_by_name = {}
    for matrix in layer_weights(model):
        is_float_matrix = matrix.element_type in _FLOAT_LAYOUTS and len(matrix.shape) == 2
        if is_float_matrix and min(matrix.shape) >= _LEAST_ROWS:
            structure_by_name[matrix.name] = _structure(matrix, data)

    faults = {}
    if structure_by_name and statistics.median(structure_by_name.values()) > _TRAINED_STRUCTURE:
        for name, structure in structure_by_name.items():
            if structure < _NOISE_STRUCTURE:
                faults[name] = "is mere noise, unlike the model's other matrices"
    return faults


def _structure(matrix: Constant, data: Bytes) -> float:
    """Return how much the magnitudes of rows, or of columns, differ beyond chance, in standard deviations."""
    bits = _float_bits(matrix.element_type, _stored_bytes(matrix, data)).reshape(matrix.shape)
    # Without its sign, a float's bits grow with the logarithm of its magnitude.
    magnitudes = (bits[:_SAMPLE_SIDE, :_SAMPLE_SIDE] << 1).astype(np.float32)
    element_variance = float(magnitudes.var()) or 1.0
    z_scores = []
    for axis in (0, 1):
        line_length = int(magnitudes.shape[axis])
        line_count = magnitudes.shape[1 - axis]
        variance_of_means = float(magnitudes.mean(axis).var())
        # By chance alone this ratio is 1, with a standard deviation of sqrt(2 / line_count).
        ratio = variance_of_means * line_length / element_variance
        z_scores.append((ratio - 1) * math.sqrt(line_count / 2))
    return max(z_scores)
