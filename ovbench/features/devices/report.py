"""Show how far a row is from its machine's limits: decode from the bandwidth, prefill from the arithmetic.

The limits of a host are those that `ovbench devices --probe` has measured, for each device and thread count.
A share is a row's rate over such a limit. A model's `Footprint` says how many bytes a decode step reads, and
how many weights its layers have.
"""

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
# A smaller model than this many times the processor's cache is not limited by the memory's bandwidth.
_TIMES_THE_CACHE = 2
_MOST_PROBES_DESCRIBED = 6
_FLOAT_WEIGHTS = ("fp32", "fp16", "bf16", "f32", "f16")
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
    """Return a row's two rates and two shares. On a probed host, also say why a share is null."""
    weights_gb_s = _weights_gb_s(row)
    prefill_gflop_s = _prefill_gflop_s(row)
    values: Values = {
        "weights_gb_s": weights_gb_s,
        "prefill_gflop_s": prefill_gflop_s,
        "bandwidth_share": None,
        "compute_share": None,
    }
    if not row.host.limits:
        return values
    null_reasons = dict(row["null_reasons"])
    values["null_reasons"] = null_reasons

    limits = _limits_for(row)
    if reason := _why_no_shares(row, limits):
        null_reasons.update(dict.fromkeys(_SHARE_KEYS, reason))
        return values
    footprint = row.case.model.footprint
    assert limits
    assert footprint

    if reason := _why_no_bandwidth_share(row, footprint, limits):
        null_reasons["bandwidth_share"] = reason
    elif weights_gb_s:
        values["bandwidth_share"] = weights_gb_s / limits.bandwidth_gb_s

    if not prefill_gflop_s:
        null_reasons["compute_share"] = "there is no prefill speed"
    elif (row["input_tokens"] - (row["cached_depth"] or 0)) * row["batch"] < _LEAST_PROMPT_TOKENS:
        null_reasons["compute_share"] = (
            f"the prompt has under {_LEAST_PROMPT_TOKENS} tokens, too few for arithmetic to be the limit"
        )
    else:
        values["compute_share"] = prefill_gflop_s / _gflop_s_limit(row, limits)
    return values


def _weights_gb_s(row: SpeedRow) -> float | None:
    """Return the rate at which decoding reads the weights, or None if the bytes that it reads are unknown."""
    footprint = row.case.model.footprint
    if not footprint or footprint.has_experts or not row["decode_tok_s"]:
        return None
    if row.case.speculation or _runtime_converts_weights(row):
        return None
    # A step reads the weights once, for the whole batch.
    return float(row["decode_tok_s"] * footprint.bytes_per_token / 1e9)


def _prefill_gflop_s(row: SpeedRow) -> float | None:
    """Return the rate of arithmetic in prefill, or None if the weights that it uses are unknown."""
    footprint = row.case.model.footprint
    if not footprint or footprint.has_experts or not row["prefill_tok_s"]:
        return None
    flop_per_token = 2 * footprint.layer_parameters * row["batch"]
    return float(row["prefill_tok_s"] * flop_per_token / 1e9)


def _gflop_s_limit(row: SpeedRow, limits: Limits) -> float:
    """Return the limit of arithmetic for the row's weights.

    Quantized weights may run through the float or the quantized kernels, so they get the higher limit.
    """
    if row.case.model.weights in _FLOAT_WEIGHTS:
        return limits.float_gflop_s
    return max(limits.float_gflop_s, limits.quantized_gflop_s)


def _limits_for(row: SpeedRow) -> Limits | None:
    """Return the limits that were probed with the row's device and threads, or None if there are none."""
    device = str(row["execution_device"] or row["device"])
    # One GPU is listed as GPU, and a compiled model calls it GPU.0.
    device_names = (device, device.removesuffix(".0"))
    for limits in row.host.limits:
        if limits.device in device_names and limits.threads in (None, row["threads"]):
            return limits
    return None


def _runtime_converts_weights(row: SpeedRow) -> bool:
    """Tell whether the weights have another size in memory than in their file.

    GenAI widens a GGUF file's K-quants, and a device that infers in 16 bits narrows fp32.
    """
    weights = row.case.model.weights or ""
    if "_k" in weights:
        return True
    if weights != "fp32" or not row.description:
        return False
    return row.description.effective.get("INFERENCE_PRECISION_HINT") in ("f16", "bf16")


def _why_no_shares(row: SpeedRow, limits: Limits | None) -> str | None:
    """Say why a row can have neither share. Return None if it has a footprint, and limits that apply."""
    footprint = row.case.model.footprint
    if not footprint:
        return "the model's weights are not known"
    if footprint.has_experts:
        return "a mixture of experts uses only some of its weights for a token"
    if not limits:
        if row.ran_on_cpu and row["threads"]:
            return f"ovbench devices --probe --threads {row['threads']} has not been run"
        return "its device was not probed"
    if row["core_type"]:  # The user chose the kind of cores with --core-type.
        return "the probe ran on the runtime's own choice of cores"
    return None


def _why_no_bandwidth_share(row: SpeedRow, footprint: Footprint, limits: Limits) -> str | None:
    """Say why a row's decoding cannot be set against the memory bandwidth, or return None if it can."""
    if _runtime_converts_weights(row):
        return "the runtime converts these weights, so the bytes that it reads are not known"
    if row.case.speculation:
        return "with speculative decoding, one reading of the weights gives several tokens"
    cache_bytes = limits.cache_bytes or _ASSUMED_CACHE_BYTES
    if footprint.bytes_per_token < _TIMES_THE_CACHE * cache_bytes:
        return "much of the model fits in the processor's cache"
    if not row["decode_tok_s"]:
        return "there is no decode speed"
    return None


def _sections(subject: Subject) -> Iterator[Section]:
    """Yield a section of the report on the rows that ovbench generated itself on a probed host, if any.

    Imported rows, which have no `samples`, and the rows of a server are left out.
    """
    all_rows = subject.analysed.rows
    rows = [row for row in all_rows if row.samples and row.host.limits and row.runs_in_worker]
    if rows:
        yield Section("Distance from the limit", [_table(rows, all_rows)], _legend(rows))


def _table(rows: Sequence[SpeedRow], all_rows: Sequence[SpeedRow]) -> Table:
    """Tabulate the rates and shares of `rows`. Their hosts and cases are named as among `all_rows`."""
    columns = [
        *host_and_case_columns(all_rows),
        text_column("prompt", "workload"),
        text_column("mode", "mode"),
        metric_column("decode GB/s", "weights_gb_s"),
        metric_column("of bandwidth", "bandwidth_share"),
        metric_column("prefill GFLOP/s", "prefill_gflop_s"),
        metric_column("of compute", "compute_share"),
    ]
    return make_table(columns, rows)


def _legend(rows: Sequence[SpeedRow]) -> str:
    """Explain the table: the method, the probes, why a share is missing, and why one is over 100%."""
    sentences = [
        "Distance from the probed limits. Decode reads the stored weights once a step, and prefill takes two "
        "operations a weight and token. That leaves out attention and the KV cache, and does not hold for a "
        "mixture of experts or a model that fits in cache."
    ]
    sentences += _probe_descriptions(rows)[:_MOST_PROBES_DESCRIBED]

    reasons = []
    largest_share = 0.0
    for row in rows:
        for key in _SHARE_KEYS:
            reason = row["null_reasons"].get(key)
            if reason and reason not in reasons:
                reasons.append(reason)
            largest_share = max(largest_share, row[key] or 0)
    if reasons:
        sentences.append(f"No share where {'; or where '.join(reasons)}.")
    if largest_share > 1:
        sentences.append(
            "Over 100%: the probe was disturbed, or the runtime holds the weights in fewer bits."
        )
    return " ".join(sentences)


def _probe_descriptions(rows: Sequence[SpeedRow]) -> list[str]:
    """Describe each probe that these rows use, once, and name its host if there are several."""
    has_several_hosts = varies(rows, "host")
    descriptions = []
    for row in rows:
        limits = _limits_for(row)
        if not limits:
            continue
        description = _describe_probe(limits)
        if has_several_hosts:
            description = f"{row.host.name} {description}"
        descriptions.append(description)
    return list(dict.fromkeys(descriptions))


def _describe_probe(limits: Limits) -> str:
    device = limits.device
    if limits.threads:
        device += f" with {counted(limits.threads, 'thread')}"
    date = limits.measured_at[: len("YYYY-MM-DD")]
    text = (
        f"{device} read {limits.bandwidth_gb_s:,.1f} GB/s and reached {limits.float_gflop_s:,.0f} GFLOP/s, "
        f"or {limits.quantized_gflop_s:,.0f} with int8 weights, on {date}."
    )
    if limits.disturbed:
        text += " That probe ran beside other work, so the shares may be too high."
    return text


PART = Part(metrics=_METRICS, row_values=_row_values, sections=_sections)
