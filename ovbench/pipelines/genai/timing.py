"""The times that the runtime reports of a call."""

from typing import Any

TIME_DIGITS = 4


def step_times_ms(metrics: Any) -> tuple[float, ...]:
    """The runtime stamps each step on its own clock, and its TTFT ties that clock to the start."""
    stamps = metrics.raw_metrics.m_new_token_times
    ttft_ms = metrics.get_ttft().mean
    return tuple(round(ttft_ms + (stamp - stamps[0]), TIME_DIGITS) for stamp in stamps)
