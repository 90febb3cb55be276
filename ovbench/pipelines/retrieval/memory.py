"""Estimate the memory of an embedding model or a reranker.

The runtime computes all the texts of a call at once, each as long as the longest. A `Shape` is the size of
one call, and a `Demand` has the shapes of all the calls that a model will get.
"""

from collections.abc import Sequence

from ovbench.devices import kind_of
from ovbench.models.disk import size_text
from ovbench.pipelines.genai.memory import kv_bytes_per_token, room_bytes, why_model_does_not_fit, worker_need
from ovbench.schema.backend import Demand, MemoryNeed, Shape
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device
from ovbench.schema.text import counted

# The bytes of an activation and of a logit, by the bits that the device computes with.
# At 16 bits, some activations and all logits are also kept as f32.
_BYTES_PER_VALUE = {32: 4.0, 16: 2.4}
_BYTES_PER_LOGIT = {32: 4, 16: 6}
# An error message advises only this share of the batch that would just fit, as the estimate may be off.
_ADVISED_SHARE = 0.7


def memory_needs(case: Case, demand: Demand, devices: Sequence[Device] = ()) -> dict[str, MemoryNeed]:
    """Estimate the loaded model, and as `activation_bytes` the largest call, by the name of the device.

    Without `devices`, a CPU is taken to compute at f32.
    """
    bits = _compute_bits(case, devices)
    call_bytes = [shape.batch * _item_bytes(case, shape, bits) for shape in demand.shapes]
    call = MemoryNeed(activation_bytes=max(call_bytes, default=0))
    return {case.device: worker_need(case.model, case.device) + call}


def why_memory_is_short(
    case: Case, demand: Demand, devices: Sequence[Device], available_bytes: int, _lengths_fix: str
) -> InputError | None:
    """Return an error that says how many texts would fit, or None if the call fits as it is.

    The demand must have exactly one shape.
    """
    (shape,) = demand.shapes
    need = memory_needs(case, demand, devices)[case.device]
    room = room_bytes(case.device, devices, available_bytes)
    if need.least_bytes <= room:
        return None
    if error := why_model_does_not_fit(need, case.device, room):
        return error
    lack = f"but {case.device} has {size_text(room)} of memory available."
    noun = "document" if case.model.kind == "reranking" else "text"
    items = counted(shape.batch, noun)
    total = size_text(need.least_bytes)
    room_for_call = room - need.weights_bytes - need.runtime_bytes
    fitting = int(_ADVISED_SHARE * shape.batch * room_for_call / need.activation_bytes)
    return InputError(
        f"one call with {items} of up to {shape.input_tokens:,} tokens takes about {total}, {lack}",
        _remedy(case, fitting),
    )


def _remedy(case: Case, fitting: int) -> str:
    """Say what to do where only `fitting` texts or documents fit into one call."""
    if not fitting:
        return "Shorten the longest text, or free some memory."
    if case.model.kind == "reranking":
        return f"Give {counted(fitting, 'document')} at most, or shorten the longest: all are padded to it."
    return f"Lower --batch to {fitting} or less, or shorten the text."


def _item_bytes(case: Case, shape: Shape, bits: int) -> float:
    """Estimate the bytes that one text of a call takes, or 0 where the model's sizes are unknown."""
    activations = case.model.activations
    if activations is None:
        return 0
    # Attention needs room for each pair of tokens.
    values_per_token = activations.per_token + activations.per_token_pair * shape.input_tokens
    value_bytes = values_per_token * _BYTES_PER_VALUE[bits]
    logit_bytes = activations.logits_per_token * _BYTES_PER_LOGIT[bits]
    kv_cache_bytes = kv_bytes_per_token(case, case.model, case.device)
    return shape.input_tokens * (value_bytes + logit_bytes + kv_cache_bytes)


def _compute_bits(case: Case, devices: Sequence[Device]) -> int:
    """Return the width of the numbers that the device computes with: 16 or 32."""
    if hint := case.properties.get("INFERENCE_PRECISION_HINT"):
        return 32 if hint == "f32" else 16
    if case.properties.get("EXECUTION_MODE_HINT") == "ACCURACY":
        return 32
    if kind_of(case.device) in ("GPU", "NPU"):
        return 16
    for device in devices:
        if device.name == "CPU" and {"BF16", "FP16"} & set(device.capabilities):
            return 16
    return 32
