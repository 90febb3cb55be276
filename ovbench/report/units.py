"""The title and the unit of any key of a row."""

from dataclasses import replace

from ovbench.analysis.metrics import METRICS, Metric
from ovbench.analysis.quality_metrics import QUALITY_METRICS

_SETTINGS = (
    Metric("threads", "Threads", digits=0),
    Metric("batch", "Batch size", digits=0),
    Metric("depth", "Context before the prompt", "tokens", digits=0),
    Metric("max_new_tokens", "Output limit", "tokens", digits=0),
    Metric("assistant_tokens", "Guess length", "tokens", digits=0),
    Metric("prompt_id", "Prompt"),
    Metric("label", "Model"),
    Metric("lora", "LoRA adapter"),
    Metric("kv_precision", "KV cache precision"),
    Metric("group_size", "Group size", "weights", digits=0),
    Metric("ratio", "Ratio of int4 weights", digits=2),
    Metric("cache_size", "KV cache size", "GB", digits=0),
    Metric("kv_cache_tokens", "KV cache size", "tokens", digits=0),
    Metric("window", "Scoring window", "tokens", digits=0),
    Metric("stride", "Scoring stride", "tokens", digits=0),
    Metric("rate", "Arrival rate", "requests/s", digits=2),
)
_DISTANCE_FROM_LIMITS = (
    Metric("weights_gb_s", "Weights read in decoding", "GB/s", "higher"),
    Metric("prefill_gflop_s", "Arithmetic in prefill", "GFLOP/s", "higher"),
    Metric("bandwidth_share", "Share of the memory bandwidth", "share", "higher"),
    Metric("compute_share", "Share of the arithmetic limit", "share", "higher"),
)
_LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Gap between steps",
    "e2e": "Whole request",
}
_STATISTICS = {
    "p50": "median",
    "p90": "90th percentile",
    "p99": "99th percentile",
    "mean": "mean",
    "max": "longest",
}
_UNDER_LOAD = (
    *(
        Metric(f"{latency}_{statistic}_ms", f"{title}, {word}", "ms", "lower", digits=2)
        for latency, title in _LATENCIES.items()
        for statistic, word in _STATISTICS.items()
    ),
    Metric("wall_s", "Duration", "s"),
    Metric("completed_rps", "Completed requests", "requests/s", "higher", digits=2),
    Metric("goodput_rps", "Requests within the SLO", "requests/s", "higher", digits=2),
    Metric("slo_attainment", "Share of requests within the SLO", "share", "higher"),
    Metric("kv_cache_peak_share", "KV cache in use, peak", "share"),
    Metric("kv_cache_mean_share", "KV cache in use, mean", "share"),
    Metric("client_cpu_share", "Client's use of one core", "share"),
)
_KNOWN = (
    {one.key: one for one in (*_SETTINGS, *_DISTANCE_FROM_LIMITS, *_UNDER_LOAD)} | QUALITY_METRICS | METRICS
)
# Not _s, which may be seconds or anything per second.
_SUFFIXES = {"_ms": "ms", "_mb": "MiB", "_tokens": "tokens"}


def metric_of(key: str) -> Metric:
    if key in _KNOWN:
        return _KNOWN[key]
    figure, _, end = key.rpartition("_")
    if end in ("low", "high") and figure in _KNOWN:
        return replace(_KNOWN[figure], key=key, title=f"{_KNOWN[figure].title}, {end} end of its interval")
    suffix = next((suffix for suffix in _SUFFIXES if key.endswith(suffix)), "")
    words = key.removesuffix(suffix).replace("_", " ").capitalize()
    return Metric(key, key if key.isupper() else words, _SUFFIXES.get(suffix, ""), digits=2)
