"""The findings of a load test: the order of all its rules, and the rules about failures and the client.

A level is one amount of load, and has one row. Each rule looks at one curve, which is the rows of one case
from the lightest level to the heaviest, and yields findings about those that it concerns. A row with
`runs_in_worker` is of a local model, and any other is of a server. One with `concurrency` is of a closed
loop, where a number of users each ask again once they have their answer.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from ovbench.analysis.counters import disturbances, disturbances_in_words, with_server_as_own
from ovbench.analysis.findings import CASE_FAILED, SERVER_REMEDIES
from ovbench.analysis.noise import NOISY_MACHINE
from ovbench.features.load import answer_findings, limit_findings
from ovbench.features.load.analysis import LoadRow, curve_name, curves, level_names
from ovbench.features.load.figures import samples_needed
from ovbench.schema.address import parse_address
from ovbench.schema.finding import Code, Finding, Severity
from ovbench.schema.load import LoadTest
from ovbench.schema.text import counted, excerpt

_MOST_REASONS = 4
_LONGEST_REASON = 300
_SLOW_CONNECT_MS = 500.0
_BUSY_CLIENT_CPU_SHARE = 0.9
# A lag matters if it is both more than a timer's error and a visible part of what is measured.
_LEAST_LAG_MS = 5.0
_LAG_SHARE = 0.1
_FAILURE_REMEDIES = {
    "timeout": "Raise --timeout, or lower the load.",
    "crash": "Check that memory did not run out; --kv-cache-tokens makes the cache smaller.",
    "error": "Change what the message names.",
}

CLIENT_BEHIND = Code(
    "client-behind",
    severity="warning",
    symptom="serving",
    cause="ovbench itself was late in sending requests or reading tokens, and its delays are part of the "
    "figures.",
    cure="Give ovbench a core that nothing else uses, or another machine than the server's, or lower the "
    "load.",
)
SLOW_CONNECT = Code(
    "slow-connect",
    severity="warning",
    symptom="serving",
    cause="Connecting to the server took over 500 ms. With `--concurrency`, TTFT leaves that wait out.",
    cure="Lengthen the server's listen queue, or use `--rate`, where connecting is part of TTFT.",
)
FEW_REQUESTS = Code(
    "few-requests",
    severity="info",
    symptom="serving",
    cause="So few requests were completed that a percentile rests on one or two of them.",
    cure="Raise `--requests` or `--duration`.",
)
REQUESTS_FAILED = Code(
    "requests-failed",
    severity="error",
    symptom="serving",
    cause="Some requests ended in an error, a cut stream or a timeout. The latencies leave them out.",
    cure="Read the reason in the message. After a timeout, raise `--timeout`.",
)
REQUESTS_DROPPED = Code(
    "requests-dropped",
    severity="warning",
    symptom="serving",
    cause="Requests were turned away, by a server's 429 or 503, a full KV cache or `--max-in-flight`. This "
    "is an error if a level completed no request.",
    cure="Lower the load, or raise the limit that was reached.",
)


def load_findings(rows: Sequence[LoadRow]) -> Iterator[Finding]:
    """Apply every rule to each curve. Among several curves, a message starts with the name of its own."""
    rules = (
        # What went wrong.
        _failed_levels,
        _failed_requests,
        _dropped_requests,
        answer_findings.broken_answers,
        answer_findings.cut_answers,
        answer_findings.unfinished_thinking,
        # What the client and its machine added to the figures.
        _client_behind,
        _noisy_machine,
        _slow_connect,
        # How the answers differed from what was asked for.
        answer_findings.bursts,
        answer_findings.short_answers,
        answer_findings.lengths_unlike_the_trace,
        answer_findings.cache_hits,
        answer_findings.server_unknowns,
        # Where the limits lie.
        limit_findings.overloaded,
        limit_findings.full_cache,
        limit_findings.full_slots,
        limit_findings.slo_capacity,
    )
    for curve in curves(rows):
        name = curve_name(curve[0], rows)
        for rule in rules:
            for finding in rule(curve):
                if name:
                    yield finding.with_prefix(name)
                else:
                    yield finding
    yield from _too_few_samples(rows)


def _failed_levels(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Report the levels that failed as a whole, with one finding for each distinct failure."""
    remedies = dict(_FAILURE_REMEDIES)
    if not curve[0].runs_in_worker:
        remedies |= SERVER_REMEDIES
    failures = []
    for row in curve:
        failures += row.failures
    for failure in dict.fromkeys(failures):
        rows = [row for row in curve if failure in row.failures]
        message = f"The level of {level_names(rows)} failed at {failure.stage}: {failure.message}"
        remedy = remedies[failure.cause]
        yield CASE_FAILED.about(rows, message, remedy, cause=failure.cause, stage=failure.stage)


def _failed_requests(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    rows = [row for row in curve if row["failed"]]
    if not rows:
        return
    reasons = _count_reasons(rows, "failed", "timeout")
    message = f"Requests failed: {_counts_and_reason(rows, 'failed', reasons)}"
    yield REQUESTS_FAILED.about(rows, message, reasons=dict(reasons.most_common(_MOST_REASONS)))


def _dropped_requests(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Report the requests that were turned away. It is an error if a level completed none."""
    rows = [row for row in curve if row["dropped"]]
    if not rows:
        return
    reasons = _count_reasons(rows, "dropped")
    message = f"Requests were dropped: {_counts_and_reason(rows, 'dropped', reasons)}"
    limit = "--kv-cache-tokens" if curve[0].runs_in_worker else "the server's own limit"
    if not curve[0]["concurrency"]:
        limit += " or --max-in-flight"
    severity: Severity = "warning" if all(row["completed"] for row in rows) else "error"
    yield REQUESTS_DROPPED.with_severity(severity).about(
        rows, message, f"Lower the load, or raise {limit}.", reasons=dict(reasons.most_common(_MOST_REASONS))
    )


def _count_reasons(rows: Sequence[LoadRow], *outcomes: str) -> Counter[str]:
    """Count the error messages of the requests that ended with one of these outcomes."""
    reasons: Counter[str] = Counter()
    for row in rows:
        reasons.update(request.error or "" for request in row.requests(*outcomes))
    return reasons


def _counts_and_reason(rows: Sequence[LoadRow], key: str, reasons: Counter[str]) -> str:
    """Say how many requests each level has under `key`, "failed" or "dropped", and the commonest reason."""
    counts = ", ".join(f"{row[key]:,} of {row['requests']:,} at {row['level']}" for row in rows)
    commonest, _ = reasons.most_common(1)[0]
    lead_in = "Most often" if len(reasons) > 1 else "Why"
    return f"{counts}. The latencies leave them out. {lead_in}: {excerpt(commonest, _LONGEST_REASON)}"


def _client_behind(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Warn where our own load generator was so slow that it shows in the figures."""
    rows = [row for row in curve if row["completed"] and _signs_of_client_lag(row)]
    if not rows:
        return
    levels = level_names(rows, lambda row: "; ".join(_signs_of_client_lag(row)))
    message = (
        f"The load generator itself fell behind at {levels}. Its delays are part of these figures, so the "
        "tails and the throughput may look worse than they are."
    )
    evidence = {}
    for key in ("client_lag_p99_ms", "send_delay_p99_ms", "client_cpu_share"):
        evidence[key] = [row[key] for row in rows]
    yield CLIENT_BEHIND.about(rows, message, **evidence)


def _signs_of_client_lag(row: LoadRow) -> list[str]:
    """Give a phrase for each sign that the load generator fell behind at this level."""
    # Where the first token is unseen, a delay is a part of the first wait that is known.
    ttft_ms = row["ttft_p50_ms"] or row["first_answer_p50_ms"] or row["e2e_p50_ms"] or 0
    token_ms = row["tpot_p50_ms"] or ttft_ms
    lag_ms = row["client_lag_p99_ms"] or 0
    send_delay_ms = row["send_delay_p99_ms"] or 0
    cpu_share = row["client_cpu_share"] or 0
    signs = []
    if lag_ms > max(_LEAST_LAG_MS, _LAG_SHARE * token_ms):
        signs.append(f"tokens waited up to {lag_ms:,.0f} ms")
    if send_delay_ms > max(_LEAST_LAG_MS, _LAG_SHARE * ttft_ms):
        signs.append(f"requests left up to {send_delay_ms:,.0f} ms late")
    if cpu_share > _BUSY_CLIENT_CPU_SHARE:
        signs.append(f"it used {cpu_share:.0%} of a core")
    return signs


def _noisy_machine(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Warn of other work on this machine, unless the model is served from another one."""
    first = curve[0]
    if not first.runs_in_worker and not parse_address(first.case.model.source).is_loopback:
        return
    worst_by_kind: dict[str, float] = {}
    disturbed_rows = []
    for row in curve:
        amounts = list(_disturbances_of(row))
        if amounts:
            disturbed_rows.append(row)
        for kind, amount in amounts:
            worst_by_kind[kind] = max(amount, worst_by_kind.get(kind, 0))
    if disturbed_rows:
        cause = disturbances_in_words(worst_by_kind)
        message = f"At {level_names(disturbed_rows)}, {cause}. These timings may be far too slow."
        yield NOISY_MACHINE.about(disturbed_rows, message, **worst_by_kind)


def _disturbances_of(row: LoadRow) -> Iterator[tuple[str, float]]:
    """Yield the kind and the amount of each disturbance that the system's counters show in a round."""
    for trial in row.trials:
        counters = trial.contention
        if not counters or not isinstance(trial.payload, LoadTest):
            continue
        if not row.runs_in_worker:
            # The server's work is no disturbance.
            counters = with_server_as_own(counters, trial.payload.server_cpu_s)
        yield from disturbances([counters], row.host.logical_cores or 1).items()


def _slow_connect(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Warn of slow connections in a closed loop, whose TTFT leaves them out."""
    closed_loop_rows = [row for row in curve if row["concurrency"]]
    rows = [row for row in closed_loop_rows if (row["connect_p99_ms"] or 0) > _SLOW_CONNECT_MS]
    if rows:
        levels = level_names(rows, lambda row: f"up to {row['connect_p99_ms']:,.0f} ms")
        message = f"Connecting was slow at {levels}. TTFT starts after that, so users wait longer."
        yield SLOW_CONNECT.about(rows, message)


def _too_few_samples(all_rows: Sequence[LoadRow]) -> Iterator[Finding]:
    """Note, once for all curves, the percentiles that rest on too few requests."""
    rows = [row for row in all_rows if row["too_few_samples"]]
    if not rows:
        return
    completed = [row["completed"] for row in rows]
    fewest = counted(min(completed), "completed request")
    message = (
        f"With as few as {fewest}, the percentiles marked * rest on one or two of them. "
        f"A median takes {samples_needed(50)} at least, and a p99 {samples_needed(99)}."
    )
    is_trace = bool(rows[0]["speed"])
    remedy = "Replay more requests." if is_trace else FEW_REQUESTS.remedy
    yield FEW_REQUESTS.about(rows, message, remedy, completed=completed)
