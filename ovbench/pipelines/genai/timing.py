"""Read the times that OpenVINO GenAI reports of a call."""

from typing import Any

TIME_DIGITS = 4
"""The decimals with which a time in milliseconds is stored."""


def step_times_ms(metrics: Any, left_out_ms: float = 0) -> tuple[float, ...]:
    """Return when each step of a generation ended, counted from the start of the call.

    `metrics` is GenAI's PerfMetrics. The runtime stamps each step on its own clock, and its time to first
    token (TTFT) ties that clock to the start. `left_out_ms` of the first step do not count.
    """
    stamps = metrics.raw_metrics.m_new_token_times
    ttft_ms = metrics.get_ttft().mean - left_out_ms
    return tuple(round(ttft_ms + (stamp - stamps[0]), TIME_DIGITS) for stamp in stamps)
