"""Measure a device's memory bandwidth and its arithmetic throughput. This runs in the worker process.

Both come from multiplying with a large matrix in OpenVINO, and so with the kernels and threads that inference
uses. One token through a huge matrix is limited by memory, like decoding. Many tokens through a small one are
limited by arithmetic, like prefill.
"""

import math
import time
from datetime import UTC, datetime
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.devices import kind_of
from ovbench.host.memory import available_bytes, last_level_cache_bytes
from ovbench.pipelines.genai.loading import core
from ovbench.schema.errors import OvbenchError
from ovbench.schema.machine import Limits

# The arithmetic is measured with this many tokens through a square matrix of this width.
_WIDTH = 2048
_TOKENS = 512
# The matrix for the bandwidth has at least this many bytes, and is this many times the processor's cache.
_LEAST_BYTES = 2**29
_TIMES_THE_CACHE = 8
# That matrix is in memory three times: as our array, as OpenVINO's constant, and repacked for the kernel.
_MATRIX_COPIES = 3
# Each of the three measurements gets this many turns, and a turn lasts at least this long.
_TURNS = 12
_TURN_S = 0.2
_ZERO_POINT = 127
# Weights with this scale give outputs about as large as their inputs, so a chain of multiplications stays
# finite in 16 bits. 74 is the standard deviation of random bytes, and each output sums _WIDTH terms.
_SCALE = 1 / (74 * _WIDTH**0.5)
# A discrete GPU takes about 1 ms to receive a call's input and return its output, which is 3% of this.
_LONG_ENOUGH_S = 0.03
_LONGEST_CHAIN = 1024


def measure_limits(device: str, threads: int | None) -> Limits:
    """Measure the bandwidth, and the GFLOP/s with float and with int8 weights.

    With `threads` None, the runtime chooses their number.
    """
    is_cpu = kind_of(device) == "CPU"
    cache_bytes = last_level_cache_bytes() if is_cpu else None
    matrix_bytes = max(_LEAST_BYTES, _TIMES_THE_CACHE * (cache_bytes or 0))
    needed_bytes = _MATRIX_COPIES * matrix_bytes
    if needed_bytes > available_bytes():
        raise OvbenchError(
            f"the probe needs {needed_bytes / 2**30:.1f} GiB of free memory.", "Close other programs."
        )
    settings: dict[str, object] = {"INFERENCE_NUM_THREADS": threads} if threads else {}
    byte_weights = np.random.default_rng(0).integers(0, 256, (_WIDTH, _WIDTH), dtype=np.uint8)
    float_weights = (byte_weights.astype(np.float32) - _ZERO_POINT) * _SCALE
    chain_length = _choose_chain_length(float_weights, device, settings)

    # One token through a matrix that no cache holds. In f32, or the device might store it in half the bytes.
    huge_weights = np.tile(float_weights, (math.ceil(matrix_bytes / float_weights.nbytes), 1))
    f32_settings = settings | {"INFERENCE_PRECISION_HINT": "f32"}
    memory_request = _matmul_request(ops.constant(huge_weights), 1, device, f32_settings)
    float_request = _matmul_request(ops.constant(float_weights), _TOKENS, device, settings, chain_length)
    int8_request = _matmul_request(_dequantized(byte_weights), _TOKENS, device, settings, chain_length)

    # The three requests take turns, so that a slow spell of the machine cannot cover all calls of one kind.
    memory_s = float_s = int8_s = math.inf
    for _ in range(_TURNS):
        memory_s = min(memory_s, _shortest_call_s(memory_request))
        float_s = min(float_s, _shortest_call_s(float_request))
        int8_s = min(int8_s, _shortest_call_s(int8_request))

    used_threads = None
    if is_cpu:
        used_threads = int(float_request.get_compiled_model().get_property("INFERENCE_NUM_THREADS"))
    # Each weight is multiplied and added once for each token.
    gflop = chain_length * 2 * _TOKENS * byte_weights.size / 1e9
    return Limits(
        device=device,
        threads=used_threads,
        bandwidth_gb_s=round(huge_weights.nbytes / 1e9 / memory_s, 2),
        float_gflop_s=round(gflop / float_s, 2),
        quantized_gflop_s=round(gflop / int8_s, 2),
        cache_bytes=cache_bytes,
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _choose_chain_length(float_weights: Any, device: str, settings: dict[str, object]) -> int:
    """Find how many multiplications in a row make a call so long that moving its input and output is minor.

    `float_weights` is a numpy array. On a device that is too fast for that, return _LONGEST_CHAIN.
    """
    chain_length = 1
    while chain_length < _LONGEST_CHAIN:
        request = _matmul_request(ops.constant(float_weights), _TOKENS, device, settings, chain_length)
        if _shortest_call_s(request) >= _LONG_ENOUGH_S:
            break
        del request  # Free this model before the next is compiled.
        chain_length *= 4
    return chain_length


def _dequantized(byte_weights: Any) -> Any:
    """Return a graph node that turns 8-bit weights into floats, in the way that an int8 export does."""
    column_shape = (len(byte_weights), 1)
    weights = ops.convert(ops.constant(byte_weights), "f16")
    zero_points = ops.convert(ops.constant(np.full(column_shape, _ZERO_POINT, np.uint8)), "f16")
    centred_weights = ops.subtract(weights, zero_points)
    scales = ops.constant(np.full(column_shape, _SCALE, np.float16))
    return ops.convert(ops.multiply(centred_weights, scales), "f32")


def _matmul_request(
    weights_node: Any, tokens: int, device: str, settings: dict[str, object], chain_length: int = 1
) -> Any:
    """Compile a model that multiplies its input with `weights_node`, `chain_length` times in a row.

    Return an inference request for it, whose input is filled with a random vector for each token.
    """
    parameter = ops.parameter([1, tokens, _WIDTH], np.float32)
    result = parameter
    for _ in range(chain_length):
        result = ops.matmul(result, weights_node, transpose_a=False, transpose_b=True)
    model = ov.Model([result], [parameter])
    compiled = core().compile_model(model, device, {"PERFORMANCE_HINT": "LATENCY", **settings})
    request = compiled.create_infer_request()
    request.get_input_tensor().data[:] = np.random.default_rng(1).random((tokens, _WIDTH), np.float32)
    return request


def _shortest_call_s(request: Any) -> float:
    """Run a request over and over for one turn, and return its best time, as the least disturbed one."""
    call_times_s: list[float] = []
    while sum(call_times_s) < _TURN_S:
        started = time.perf_counter()
        request.infer(share_outputs=True)
        call_times_s.append(time.perf_counter() - started)
    return min(call_times_s)
