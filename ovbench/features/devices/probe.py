"""A device's limits, by the kernels and threads that inference uses: one large matrix, multiplied."""

import contextlib
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.devices import kind_of
from ovbench.host.memory import available_bytes
from ovbench.pipelines.genai.loading import core
from ovbench.schema.errors import OvbenchError
from ovbench.schema.machine import Limits

_WIDTH = 2048
_TOKENS = 512
_LEAST_BYTES, _TIMES_THE_CACHE = 2**29, 8
# The array, OpenVINO's constant, and its repacked copy.
_COPIES = 3
_TURNS, _TURN_S = 12, 0.2
# With it, a product is about as large as its input, so that a chain of them stays finite in 16 bits.
_SCALE = 1 / (74 * _WIDTH**0.5)
# A discrete GPU takes about a millisecond to get a call's input and return its output.
_SHORTEST_CALL_S, _DEEPEST = 0.03, 1024


def measure_limits(device: str, threads: int | None) -> Limits:
    on_cpu = kind_of(device) == "CPU"
    cache_bytes = last_level_cache_bytes() if on_cpu else None
    size_bytes = max(_LEAST_BYTES, _TIMES_THE_CACHE * (cache_bytes or 0))
    if _COPIES * size_bytes > available_bytes():
        raise OvbenchError(
            f"the probe needs {_COPIES * size_bytes / 2**30:.1f} GiB of free memory.", "Close other programs."
        )
    settings: dict[str, object] = {"INFERENCE_NUM_THREADS": threads} if threads else {}
    square = np.random.default_rng(0).integers(0, 256, (_WIDTH, _WIDTH), dtype=np.uint8)
    floats = (square.astype(np.float32) - 127) * _SCALE
    depth = _depth(floats, device, settings)

    # One token through a matrix that no cache holds. In f32, or the device might store it in half the bytes.
    tall = np.tile(floats, (-(-size_bytes // floats.nbytes), 1))
    requests = [
        _product(ops.constant(tall), 1, device, settings | {"INFERENCE_PRECISION_HINT": "f32"}),
        _product(ops.constant(floats), _TOKENS, device, settings, depth),
        _product(_compressed(square), _TOKENS, device, settings, depth),
    ]
    # In turns, so that a slow spell of the machine cannot cover all calls of one kind.
    turns = [list(map(_shortest_s, requests)) for _ in range(_TURNS)]
    read_s, float_s, quantized_s = map(min, zip(*turns, strict=True))
    compiled = requests[1].get_compiled_model()
    gflop = depth * 2 * _TOKENS * square.size / 1e9
    return Limits(
        device=device,
        threads=int(compiled.get_property("INFERENCE_NUM_THREADS")) if on_cpu else None,
        bandwidth_gb_s=round(tall.nbytes / 1e9 / read_s, 2),
        float_gflop_s=round(gflop / float_s, 2),
        quantized_gflop_s=round(gflop / quantized_s, 2),
        cache_bytes=cache_bytes,
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _depth(weights: Any, device: str, settings: dict[str, object]) -> int:
    """How many products in a row make a call so long that its copies do not count."""
    depth = 1
    while (
        depth < _DEEPEST
        and _shortest_s(_product(ops.constant(weights), _TOKENS, device, settings, depth)) < _SHORTEST_CALL_S
    ):
        depth *= 4
    return depth


def _compressed(weights: Any) -> Any:
    """As an int8 export holds them."""

    def column(value: float, kind: type) -> Any:
        return ops.constant(np.full((len(weights), 1), value, kind))

    widened, zero = (ops.convert(node, "f16") for node in (ops.constant(weights), column(127, np.uint8)))
    return ops.convert(ops.multiply(ops.subtract(widened, zero), column(_SCALE, np.float16)), "f32")


def _product(weights: Any, tokens: int, device: str, settings: dict[str, object], depth: int = 1) -> Any:
    given = result = ops.parameter([1, tokens, _WIDTH], np.float32)
    for _ in range(depth):
        result = ops.matmul(result, weights, False, True)
    model = ov.Model([result], [given])
    compiled = core().compile_model(model, device, {"PERFORMANCE_HINT": "LATENCY", **settings})
    request = compiled.create_infer_request()
    request.get_input_tensor().data[:] = np.random.default_rng(1).random((tokens, _WIDTH), np.float32)
    return request


def _shortest_s(request: Any) -> float:
    """A limit is the best that was seen, so disturbances do not count."""
    lengths_s: list[float] = []
    while sum(lengths_s) < _TURN_S:
        started = time.perf_counter()
        request.infer(share_outputs=True)
        lengths_s.append(time.perf_counter() - started)
    return min(lengths_s)


def last_level_cache_bytes() -> int | None:
    """Of all the processor's caches of that level together. Only Linux is asked."""
    caches = {}
    for folder in Path("/sys/devices/system/cpu").glob("cpu*/cache/index*"):
        with contextlib.suppress(OSError, ValueError):
            level, users, size = (
                (folder / name).read_text().strip() for name in ("level", "shared_cpu_list", "size")
            )
            caches[int(level), users] = 1024 * int(size.removesuffix("K"))
    return sum(size for (level, _), size in caches.items() if level == max(caches)[0]) or None
