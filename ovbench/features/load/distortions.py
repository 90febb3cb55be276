"""What makes the figures of answered requests other than they seem."""

from collections.abc import Iterator
from typing import Any

from ovbench.analysis.findings import SETTING_CHANGED
from ovbench.analysis.names import Values
from ovbench.analysis.noise import NOISY_MACHINE, beside_a_server, disturbances, told
from ovbench.features.load.analysis import Curve, naming
from ovbench.features.servers.analysis import (
    BUFFERED_STREAM,
    ESTIMATED_TOKENS,
    PREFIX_CACHE_UNKNOWN,
    UNKNOWN_CACHE,
    VARIED_PROMPTS,
)
from ovbench.pipelines.text.findings import PREFIX_CACHE_HIT, SHORT_OUTPUT
from ovbench.schema.address import parse_address
from ovbench.schema.finding import Code, Finding
from ovbench.schema.load import LoadTest

SLOW_CONNECT_MS = 500.0
BUSY_CLIENT = 0.9
BURST_GAP_MS = 0.25
# A lag matters if it is both more than a timer's error and a visible part of what is measured.
LEAST_LAG_MS = 5.0
LAG_SHARE = 0.1

CLIENT_BEHIND = Code(
    "client-behind",
    "warning",
    "serving",
    "The load generator itself was late, and its delays are in the figures.",
    "Give it a core or a machine of its own.",
)
SLOW_CONNECT = Code(
    "slow-connect",
    "warning",
    "serving",
    "Connecting took over 500 ms, which a closed loop's TTFT leaves out.",
    "Lengthen the server's listen queue, or use `--rate`.",
)


def _client_behind(curve: Curve) -> Iterator[Finding]:
    def causes(row: Values) -> list[str]:
        lag_ms, late_ms, cpu = (
            row[key] or 0 for key in ("client_lag_p99_ms", "send_delay_p99_ms", "client_cpu_share")
        )
        token_ms, first_ms = row["tpot_p50_ms"] or row["ttft_p50_ms"] or 0, row["ttft_p50_ms"] or 0
        signs = [
            (lag_ms > max(LEAST_LAG_MS, LAG_SHARE * token_ms), f"tokens waited up to {lag_ms:,.0f} ms"),
            (
                late_ms > max(LEAST_LAG_MS, LAG_SHARE * first_ms),
                f"requests left up to {late_ms:,.0f} ms late",
            ),
            (cpu > BUSY_CLIENT, f"it used {cpu:.0%} of a core"),
        ]
        return [text for true, text in signs if true]

    if hit := [row for row in curve.rows if row["completed"] and causes(row)]:
        message = (
            f"The load generator itself fell behind at {naming(hit, lambda row: '; '.join(causes(row)))}. "
            "Its delays are part of these figures, so the tails and the throughput may look worse than "
            "they are."
        )
        remedy = (
            "Give ovbench a core that nothing else uses, or another machine than the server's, or lower "
            "the load."
        )
        evidence: dict[str, Any] = {
            key: [row[key] for row in hit]
            for key in ("client_lag_p99_ms", "send_delay_p99_ms", "client_cpu_share")
        }
        yield curve.about(CLIENT_BEHIND, hit, message, remedy, **evidence)


def _noisy_machine(curve: Curve) -> Iterator[Finding]:
    worst: dict[str, float] = {}
    hit = {}
    for row in curve.rows:
        level = curve.level(row)
        if level.is_served and not parse_address(level.case.model.source).is_loopback:
            return
        for trial in level.trials:
            if not (ours := trial.contention) or not isinstance(trial.payload, LoadTest):
                continue
            ours = beside_a_server(ours, trial.payload.server_cpu_s) if level.is_served else ours
            for kind, value in disturbances([ours], level.host.logical_cores or 1).items():
                worst[kind], hit[row["id"]] = max(value, worst.get(kind, 0)), row
    if rows := list(hit.values()):
        message = f"At {naming(rows)}, {told(worst)}. These timings may be far too slow."
        yield curve.about(NOISY_MACHINE, rows, message, "Stop other work, plug in, and run again.", **worst)


def _slow_connect(curve: Curve) -> Iterator[Finding]:
    if hit := [
        row for row in curve.rows if row["concurrency"] and (row["connect_p99_ms"] or 0) > SLOW_CONNECT_MS
    ]:
        named = naming(hit, lambda row: f"up to {row['connect_p99_ms']:,.0f} ms")
        message = f"Connecting was slow at {named}. TTFT starts after that, so users wait longer."
        remedy = "The server's listen queue may be full. With --rate, connecting is part of TTFT."
        yield curve.about(SLOW_CONNECT, hit, message, remedy)


def _bursts(curve: Curve) -> Iterator[Finding]:
    if hit := [
        row
        for row in curve.rows
        if row["clock"] == "client"
        and row["itl_p50_ms"] is not None
        and row["itl_p50_ms"] < BURST_GAP_MS
        and "itl_p90_ms" not in row["too_few_samples"]
    ]:
        message = f"At {naming(hit)}, tokens came in bursts, so TTFT may be too high and TPOT too low."
        remedy = "Turn off buffering in any proxy. Speculative decoding and a slow client do this too."
        yield curve.about(BUFFERED_STREAM, hit, message, remedy)


def _short_answers(curve: Curve) -> Iterator[Finding]:
    if hit := [
        row
        for row in curve.rows
        if row["mode"] == "fixed"
        and row["completed"]
        and not row["counts_estimated"]
        and row["output_tokens"] < row["max_new_tokens"]
    ]:
        named = naming(hit, lambda row: f"{row['output_tokens']:.1f} of {row['max_new_tokens']} tokens")
        message = f"Fixed mode came back short on average at {named}, so the load was lighter than asked."
        remedy = (
            "Lower --max-new-tokens, or give the server a larger context. Some servers cannot force a length."
        )
        yield curve.about(SHORT_OUTPUT, hit, message, remedy)


def _cache_hits(curve: Curve) -> Iterator[Finding]:
    if hit := [row for row in curve.rows if row["cache"] == "warm"]:
        message = f"At {naming(hit)}, repeated prompts met the prefix cache, so TTFT leaves out reading them."
        remedy = "Compare this TTFT only with other warm ones."
        yield curve.about(
            PREFIX_CACHE_HIT.at("info" if curve.case.prefix_cache else "warning"), hit, message, remedy
        )


def _unknown_cache(curve: Curve) -> Iterator[Finding]:
    if hit := [row for row in curve.rows if row["completed"] and not row["cache"]]:
        yield curve.about(
            PREFIX_CACHE_UNKNOWN.at("info" if curve.case.prefix_cache else "warning"), hit, *UNKNOWN_CACHE
        )


def _varied_prompts(curve: Curve) -> Iterator[Finding]:
    if hit := [
        row
        for row in curve.rows
        if any(each.prompt_prefix for each in curve.level(row).requests("completed"))
    ]:
        remedy = "To time cache hits, use --prefix-cache."
        yield curve.about(SETTING_CHANGED.at("info"), hit, VARIED_PROMPTS, remedy, key="prompt")


def _estimates(curve: Curve) -> Iterator[Finding]:
    if hit := [row for row in curve.rows if row["counts_estimated"]]:
        message = (
            f"The server sent no usage at {naming(hit)}, so tokens/s and TPOT are guessed from the text."
        )
        remedy = "Trust only TTFT, the whole time and requests/s, or use a server that reports usage."
        yield curve.about(ESTIMATED_TOKENS, hit, message, remedy)


DISTORTIONS = (
    _client_behind,
    _noisy_machine,
    _slow_connect,
    _bursts,
    _short_answers,
    _cache_hits,
    _unknown_cache,
    _varied_prompts,
    _estimates,
)
