"""How far a row is from what its machine can do: decode from its memory, prefill from its arithmetic."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ovbench.analysis.metrics import Metric
from ovbench.analysis.names import Values
from ovbench.analysis.rows import Row, varies
from ovbench.part import Part
from ovbench.report.contents import Report, Section
from ovbench.report.tables import Column, Table, case_column, make_table, text_column
from ovbench.schema.case import Case
from ovbench.schema.machine import Host, Limits
from ovbench.schema.text import counted

SHARE_KEYS = ("bandwidth_share", "compute_share")
LEAST_PROMPT_TOKENS = 128
_ASSUMED_CACHE_BYTES = 64 * 2**20
_TIMES_THE_CACHE = 2
_CONVERTED = "the runtime converts these weights, so the bytes that it reads are not known"
_MOST_PROBES = 6
_DISTANCE_FROM_LIMITS = (
    Metric("weights_gb_s", "Weights read in decoding", "GB/s", "higher"),
    Metric("prefill_gflop_s", "Arithmetic in prefill", "GFLOP/s", "higher"),
    Metric("bandwidth_share", "Share of the memory bandwidth", "share", "higher"),
    Metric("compute_share", "Share of the arithmetic limit", "share", "higher"),
)


def limits_for(values: Mapping[str, Any], host: Host) -> Limits | None:
    device = values["execution_device"] or values["device"]
    # One GPU is listed as GPU, and a compiled model calls it GPU.0.
    alike = (one for one in host.limits if one.device in (device, str(device).removesuffix(".0")))
    return next((one for one in alike if one.threads in (None, values["threads"])), None)


def distance_from_limits(
    values: Mapping[str, Any], case: Case, host: Host, infers_in: str | None
) -> dict[str, Any]:
    """More values for a row. Reasons for nulls are added only where the host was probed."""
    footprint, limits = case.model.footprint, limits_for(values, host)
    found: dict[str, float | None] = dict.fromkeys(("weights_gb_s", "prefill_gflop_s", *SHARE_KEYS))
    weights = case.model.weights or ""
    # GenAI widens a GGUF file's K-quants, and a device that infers in 16 bits narrows fp32.
    converted = "_k" in weights or (weights == "fp32" and infers_in in ("f16", "bf16"))
    if footprint and not footprint.has_experts:
        # A step reads the weights once, for the whole batch.
        if values["decode_tok_s"] and not case.speculation and not converted:
            found["weights_gb_s"] = values["decode_tok_s"] * footprint.bytes_per_token / 1e9
        if values["prefill_tok_s"]:
            flop_per_token = 2 * footprint.layer_parameters * values["batch"]
            found["prefill_gflop_s"] = values["prefill_tok_s"] * flop_per_token / 1e9
    if not host.limits:
        return found
    neither = _why_neither(values, case, limits)
    reasons = {
        "bandwidth_share": neither
        or (_CONVERTED if converted else None)
        or _why_not_decode(found["weights_gb_s"], case, limits),
        "compute_share": neither or _why_not_prefill(found["prefill_gflop_s"], values),
    }
    if limits and found["weights_gb_s"] and not reasons["bandwidth_share"]:
        found["bandwidth_share"] = found["weights_gb_s"] / limits.bandwidth_gb_s
    if limits and found["prefill_gflop_s"] and not reasons["compute_share"]:
        is_float = case.model.weights in ("fp32", "fp16", "bf16", "f32", "f16")
        most = max(limits.float_gflop_s, 0 if is_float else limits.quantized_gflop_s)
        found["compute_share"] = found["prefill_gflop_s"] / most
    return {
        **found,
        "null_reasons": values["null_reasons"] | {key: why for key, why in reasons.items() if why},
    }


def _why_neither(values: Mapping[str, Any], case: Case, limits: Limits | None) -> str | None:
    if not case.model.footprint:
        return "the model's weights are not known"
    if case.model.footprint.has_experts:
        return "a mixture of experts uses only some of its weights for a token"
    if not limits:
        on_cpu = (values["execution_device"] or values["device"]) == "CPU" and values["threads"]
        return (
            f"`ovbench devices --probe --threads {values['threads']}` has not been run"
            if on_cpu
            else "its device was not probed"
        )
    return "the probe ran on the runtime's own choice of cores" if values["core_type"] else None


def _why_not_decode(rate: float | None, case: Case, limits: Limits | None) -> str | None:
    if case.speculation:
        return "with guessed tokens, one reading of the weights gives several"
    cache_bytes = (limits and limits.cache_bytes) or _ASSUMED_CACHE_BYTES
    if case.model.footprint and case.model.footprint.bytes_per_token < _TIMES_THE_CACHE * cache_bytes:
        return "much of the model fits in the processor's cache"
    return None if rate else "there is no decode speed"


def _why_not_prefill(rate: float | None, values: Mapping[str, Any]) -> str | None:
    if not rate:
        return "there is no prefill speed"
    too_short = values["input_tokens"] * values["batch"] < LEAST_PROMPT_TOKENS
    return (
        f"the prompt has under {LEAST_PROMPT_TOKENS} tokens, too few for arithmetic to be the limit"
        if too_short
        else None
    )


def limits_table(rows: Sequence[Row], among: Sequence[Row]) -> Table:
    def figure(heading: str, key: str, style: str) -> Column:
        return Column(heading, lambda row: "-" if row[key] is None else format(row[key], style))

    columns = [
        *([text_column("host", "host")] if varies(among, "host") else []),
        *([case_column(among)] if varies(among, "case") else []),
        text_column("prompt", "workload"),
        text_column("mode", "mode"),
        figure("decode GB/s", "weights_gb_s", ",.1f"),
        figure("of bandwidth", "bandwidth_share", ".0%"),
        figure("prefill GFLOP/s", "prefill_gflop_s", ",.1f"),
        figure("of compute", "compute_share", ".0%"),
    ]
    return make_table(columns, rows)


def limits_legend(rows: Sequence[Row]) -> str:
    probes = dict.fromkeys(
        f"{row.host.name} "
        * varies(rows, "host")
        + f"{limits.device}{' with ' + counted(limits.threads, 'thread') if limits.threads else ''} read "
        f"{limits.bandwidth_gb_s:,.1f} GB/s and reached {limits.float_gflop_s:,.0f} GFLOP/s, or "
        f"{limits.quantized_gflop_s:,.0f} with int8 weights, on {limits.measured_at[:10]}."
        + " That probe ran beside other work, so the shares may be too high."
        * limits.disturbed
        for row in rows
        if (limits := limits_for(row.values, row.host))
    )
    reasons = dict.fromkeys(
        filter(None, (row["null_reasons"].get(key) for row in rows for key in SHARE_KEYS))
    )
    beyond = any((row[key] or 0) > 1 for row in rows for key in SHARE_KEYS)
    parts = [
        "Distance from the probed limits. Decode reads the stored weights once a step, and prefill takes two "
        "operations a weight and token. That leaves out attention and the KV cache, and does not hold for a "
        "mixture of experts or a model that fits in cache.",
        *list(probes)[:_MOST_PROBES],
        f"No share where {'; or where '.join(reasons)}." if reasons else "",
        "Over 100%: the probe was disturbed, or the runtime holds the weights in fewer bits."
        if beyond
        else "",
    ]
    return " ".join(filter(None, parts))


def _row_values(row: Row) -> Values:
    infers_in = row.description.effective.get("INFERENCE_PRECISION_HINT") if row.description else None
    return distance_from_limits(row.values, row.case, row.host, infers_in)


def _sections(report: Report) -> Iterator[Section]:
    rows = report.analysed.rows
    if limited := [row for row in rows if row.samples and row.host.limits and not row.is_served]:
        yield Section("Distance from the limit", [limits_table(limited, rows)], limits_legend(limited))


PART = Part(metrics=_DISTANCE_FROM_LIMITS, row_values=_row_values, sections=_sections)
