"""How far a row is from what its machine can do: decode from its memory, prefill from its arithmetic."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.metrics import Metric
from ovbench.analysis.rows import SpeedRow, Values, varies
from ovbench.report.part import Part, Section
from ovbench.report.subject import Subject
from ovbench.report.tables import Table, host_and_case_columns, make_table, metric_column, text_column
from ovbench.schema.machine import Limits
from ovbench.schema.model import Footprint
from ovbench.schema.text import counted

_SHARE_KEYS = ("bandwidth_share", "compute_share")
_LEAST_PROMPT_TOKENS = 128
_ASSUMED_CACHE_BYTES = 64 * 2**20
_TIMES_THE_CACHE = 2
_MOST_PROBES = 6
_METRICS = (
    Metric(
        "weights_gb_s",
        "Weights read in decoding",
        "GB/s",
        "higher",
        meaning="The bytes that one decode step reads, times `decode_tok_s`. Those are the stored weights, "
        "less an embedding table that is not also the output head. A batch reads them once.",
    ),
    Metric(
        "prefill_gflop_s",
        "Arithmetic in prefill",
        "GFLOP/s",
        "higher",
        meaning="Two operations for each weight of the layers and each input token of the batch, divided by "
        "TTFT.",
    ),
    Metric(
        "bandwidth_share",
        "Share of the memory bandwidth",
        "share",
        "higher",
        meaning="`weights_gb_s` divided by the `bandwidth_gb_s` that was probed for the row's device and "
        "threads.",
    ),
    Metric(
        "compute_share",
        "Share of the arithmetic limit",
        "share",
        "higher",
        meaning="`prefill_gflop_s` divided by the probed `float_gflop_s`. For quantized weights, "
        "`quantized_gflop_s` is taken instead if it is higher.",
    ),
)


def _row_values(row: SpeedRow) -> Values:
    """Reasons for nulls are added only where the host was probed."""
    values: Values = dict.fromkeys(metric.key for metric in _METRICS)
    footprint, limits = row.case.model.footprint, _limits_for(row)
    if footprint and not footprint.has_experts:
        # A step reads the weights once, for the whole batch.
        if row["decode_tok_s"] and not row.case.speculation and not _is_converted(row):
            values["weights_gb_s"] = row["decode_tok_s"] * footprint.bytes_per_token / 1e9
        if row["prefill_tok_s"]:
            flop_per_token = 2 * footprint.layer_parameters * row["batch"]
            values["prefill_gflop_s"] = row["prefill_tok_s"] * flop_per_token / 1e9
    if not row.host.limits:
        return values
    reasons = dict(row["null_reasons"])
    if neither := _why_neither(row, limits):
        return values | {"null_reasons": reasons | dict.fromkeys(_SHARE_KEYS, neither)}
    assert limits
    assert footprint
    if why := _why_not_decode(row, footprint, limits):
        reasons["bandwidth_share"] = why
    elif values["weights_gb_s"]:
        values["bandwidth_share"] = values["weights_gb_s"] / limits.bandwidth_gb_s
    if not values["prefill_gflop_s"]:
        reasons["compute_share"] = "there is no prefill speed"
    elif row["input_tokens"] * row["batch"] < _LEAST_PROMPT_TOKENS:
        reasons["compute_share"] = (
            f"the prompt has under {_LEAST_PROMPT_TOKENS} tokens, too few for arithmetic to be the limit"
        )
    else:
        is_float = row.case.model.weights in ("fp32", "fp16", "bf16", "f32", "f16")
        most = max(limits.float_gflop_s, 0 if is_float else limits.quantized_gflop_s)
        values["compute_share"] = values["prefill_gflop_s"] / most
    return values | {"null_reasons": reasons}


def _sections(subject: Subject) -> Iterator[Section]:
    rows = subject.analysed.rows
    if limited := [row for row in rows if row.samples and row.host.limits and row.runs_in_worker]:
        yield Section("Distance from the limit", [_table(limited, rows)], _legend(limited))


def _limits_for(row: SpeedRow) -> Limits | None:
    device = row["execution_device"] or row["device"]
    # One GPU is listed as GPU, and a compiled model calls it GPU.0.
    alike = (one for one in row.host.limits if one.device in (device, str(device).removesuffix(".0")))
    return next((one for one in alike if one.threads in (None, row["threads"])), None)


def _is_converted(row: SpeedRow) -> bool:
    """GenAI widens a GGUF file's K-quants, and a device that infers in 16 bits narrows fp32."""
    weights = row.case.model.weights or ""
    infers_in = row.description.effective.get("INFERENCE_PRECISION_HINT") if row.description else None
    return "_k" in weights or (weights == "fp32" and infers_in in ("f16", "bf16"))


def _why_neither(row: SpeedRow, limits: Limits | None) -> str | None:
    if not (footprint := row.case.model.footprint):
        return "the model's weights are not known"
    if footprint.has_experts:
        return "a mixture of experts uses only some of its weights for a token"
    if limits:
        return "the probe ran on the runtime's own choice of cores" if row["core_type"] else None
    if (row["execution_device"] or row["device"]) == "CPU" and row["threads"]:
        return f"ovbench devices --probe --threads {row['threads']} has not been run"
    return "its device was not probed"


def _why_not_decode(row: SpeedRow, footprint: Footprint, limits: Limits) -> str | None:
    if _is_converted(row):
        return "the runtime converts these weights, so the bytes that it reads are not known"
    if row.case.speculation:
        return "with guessed tokens, one reading of the weights gives several"
    if footprint.bytes_per_token < _TIMES_THE_CACHE * (limits.cache_bytes or _ASSUMED_CACHE_BYTES):
        return "much of the model fits in the processor's cache"
    return None if row["decode_tok_s"] else "there is no decode speed"


def _table(rows: Sequence[SpeedRow], among: Sequence[SpeedRow]) -> Table:
    columns = [
        *host_and_case_columns(among),
        text_column("prompt", "workload"),
        text_column("mode", "mode"),
        metric_column("decode GB/s", "weights_gb_s"),
        metric_column("of bandwidth", "bandwidth_share"),
        metric_column("prefill GFLOP/s", "prefill_gflop_s"),
        metric_column("of compute", "compute_share"),
    ]
    return make_table(columns, rows)


def _legend(rows: Sequence[SpeedRow]) -> str:
    hosts = varies(rows, "host")
    probes = dict.fromkeys(
        f"{row.host.name} " * hosts + _probe_words(limits) for row in rows if (limits := _limits_for(row))
    )
    reasons = dict.fromkeys(
        filter(None, (row["null_reasons"].get(key) for row in rows for key in _SHARE_KEYS))
    )
    beyond = any((row[key] or 0) > 1 for row in rows for key in _SHARE_KEYS)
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


def _probe_words(limits: Limits) -> str:
    threads = f" with {counted(limits.threads, 'thread')}" if limits.threads else ""
    doubt = " That probe ran beside other work, so the shares may be too high." * limits.disturbed
    return (
        f"{limits.device}{threads} read {limits.bandwidth_gb_s:,.1f} GB/s and reached "
        f"{limits.float_gflop_s:,.0f} GFLOP/s, or {limits.quantized_gflop_s:,.0f} with int8 weights, on "
        f"{limits.measured_at[:10]}.{doubt}"
    )


PART = Part(metrics=_METRICS, row_values=_row_values, sections=_sections)
