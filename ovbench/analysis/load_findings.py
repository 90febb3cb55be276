"""What a reader of load rows has to know."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ovbench.analysis.diagnosis.output import broken_output
from ovbench.analysis.load import Level, LoadRow, curve_name, curves, levels_of
from ovbench.analysis.load_figures import samples_needed
from ovbench.analysis.noise import beside_a_server, disturbances, told
from ovbench.analysis.servers import SERVER_REMEDIES
from ovbench.schema.address import parse_address
from ovbench.schema.finding import Finding, Severity
from ovbench.schema.load import Request
from ovbench.schema.record import Stored
from ovbench.schema.text import counted, excerpt, shell_line
from ovbench.schema.trial import Failure, Output

SLOW_CONNECT_MS = 500.0
BUSY_CLIENT = 0.9
BURST_GAP_MS = 0.25
# A lag matters if it is both more than a timer's error and a visible part of what is measured.
LEAST_LAG_MS = 5.0
LAG_SHARE = 0.1
_NAMED = 4


def load_findings(stored: Stored, rows: list[LoadRow]) -> list[Finding]:
    if not rows:
        return []
    levels = {level.id: level for level in levels_of(stored)}
    found = []
    for own in curves(rows):
        curve = _Curve(own, levels, curve_name(own[0], rows))
        found += [finding for rule in _RULES for finding in rule(curve)]
    return [*found, *_too_few(rows)]


def slo_text(slo: Mapping[str, float]) -> str:
    limits = [f"{key[:-3].upper()} within {value:,g} ms" for key, value in slo.items() if key != "attainment"]
    return f"{' and '.join(limits)} for {100 * slo['attainment']:g}% of the requests"


class _Curve:
    def __init__(self, rows: Sequence[LoadRow], levels: Mapping[str, Level], name: str) -> None:
        self.rows = rows
        self.case = levels[rows[0]["id"]].case
        self._levels = levels
        self._prefix = f"{name}: " if name else ""

    def level(self, row: LoadRow) -> Level:
        return self._levels[row["id"]]

    def about(
        self,
        rows: Sequence[LoadRow],
        code: str,
        severity: Severity,
        message: str,
        remedy: str,
        **evidence: Any,
    ) -> Finding:
        return Finding(
            code=code,
            severity=severity,
            message=self._prefix + message,
            remedy=remedy,
            evidence=evidence,
            rows=tuple(row["id"] for row in rows),
        )


def _naming(rows: Sequence[LoadRow], detail: Callable[[LoadRow], str] | None = None) -> str:
    names = [row["level"] + (f" ({detail(row)})" if detail else "") for row in rows[:_NAMED]]
    return ", ".join(names) + (f" and {len(rows) - _NAMED} more" if len(rows) > _NAMED else "")


def _lost_levels(curve: _Curve) -> Iterator[Finding]:
    remedies = {
        "timeout": "Raise --timeout, or lower the load.",
        "crash": "Check that memory did not run out; --kv-cache-tokens makes the cache smaller.",
        "error": "Change what the message names.",
    }
    remedies |= SERVER_REMEDIES if curve.level(curve.rows[0]).is_served else {}
    hit: dict[Failure, dict[str, LoadRow]] = {}
    for row in curve.rows:
        for trial in curve.level(row).trials:
            if isinstance(trial.payload, Failure):
                hit.setdefault(trial.payload, {})[row["id"]] = row
    for failure, by_id in hit.items():
        rows = list(by_id.values())
        message = f"The level of {_naming(rows)} failed at {failure.stage}: {failure.message}"
        evidence: dict[str, Any] = {"cause": failure.cause, "stage": failure.stage}
        yield curve.about(rows, "case-failed", "error", message, remedies[failure.cause], **evidence)


def _unanswered(curve: _Curve) -> Iterator[Finding]:
    kinds: list[tuple[str, tuple[str, ...], str]] = [
        ("failed", ("failed", "timeout"), "Change what the message names; for a timeout, raise --timeout."),
        (
            "dropped",
            ("dropped",),
            "Lower the load, or make room: --kv-cache-tokens, --max-in-flight or the server's own limit.",
        ),
    ]
    for key, outcomes, remedy in kinds:
        if not (hit := [row for row in curve.rows if row[key]]):
            continue
        reasons = Counter(each.error or "" for row in hit for each in curve.level(row).requests(*outcomes))
        counts = ", ".join(f"{row[key]:,} of {row['requests']:,} at {row['level']}" for row in hit)
        message = (
            f"Requests {'failed' if key == 'failed' else 'were dropped'}: {counts}. The latencies leave them "
            f"out. {'Most often' if len(reasons) > 1 else 'Why'}: "
            f"{excerpt(reasons.most_common(1)[0][0], 300)}"
        )
        severe = key == "failed" or not all(row["completed"] for row in hit)
        evidence = dict(reasons.most_common(_NAMED))
        yield curve.about(
            hit, f"requests-{key}", "error" if severe else "warning", message, remedy, reasons=evidence
        )


def _broken_answers(curve: _Curve) -> Iterator[Finding]:
    def fault(request: Request) -> str | None:
        output = Output(
            token_ids=request.token_ids,
            token_count=request.output_tokens or 0,
            finish_reason="length",
            end_token_at=request.end_token_at,
            text=request.answer,
            answer=request.answer,
        )
        return broken_output(output)

    faults = {
        row["id"]: list(filter(None, map(fault, curve.level(row).requests("completed"))))
        for row in curve.rows
    }
    if hit := [row for row in curve.rows if faults[row["id"]]]:
        named = _naming(hit, lambda row: f"{len(faults[row['id']]):,} of {row['completed']:,} answers")
        message = f"These timings are of broken output at {named}, such as {faults[hit[0]['id']][0]}."
        remedy = "To find the cause:\n" + shell_line(["ovbench", "doctor", curve.case.model.source])
        yield curve.about(hit, "broken-output", "error", message, remedy)


def _short_answers(curve: _Curve) -> Iterator[Finding]:
    if hit := [
        row
        for row in curve.rows
        if row["mode"] == "fixed"
        and row["completed"]
        and not row["counts_estimated"]
        and row["output_tokens"] < row["max_new_tokens"]
    ]:
        named = _naming(hit, lambda row: f"{row['output_tokens']:.1f} of {row['max_new_tokens']} tokens")
        message = f"Fixed mode came back short on average at {named}, so the load was lighter than asked."
        remedy = (
            "Lower --max-new-tokens, or give the server a larger context. Some servers cannot force a length."
        )
        yield curve.about(hit, "short-output", "warning", message, remedy)


def _cache_hits(curve: _Curve) -> Iterator[Finding]:
    if hit := [row for row in curve.rows if row["cache"] == "warm"]:
        message = (
            f"At {_naming(hit)}, repeated prompts met the prefix cache, so TTFT leaves out reading them."
        )
        remedy = "Compare this TTFT only with other warm ones."
        yield curve.about(
            hit, "prefix-cache-hit", "info" if curve.case.prefix_cache else "warning", message, remedy
        )


def _unknown_cache(curve: _Curve) -> Iterator[Finding]:
    if hit := [
        row for row in curve.rows if row["completed"] and not row["cache"] and not row["prefix_cache"]
    ]:
        message = (
            "This server has no way to turn its prompt cache off for a request, and does not report hits. "
            "The prompts repeat, so if it has such a cache, TTFT is far too low and throughput too high."
        )
        remedy = "Turn its prompt cache off. If you have done so, the figures hold."
        yield curve.about(hit, "prefix-cache-unknown", "warning", message, remedy)


def _estimates(curve: _Curve) -> Iterator[Finding]:
    if hit := [row for row in curve.rows if row["counts_estimated"]]:
        message = (
            f"The server sent no usage at {_naming(hit)}, so tokens/s and TPOT are guessed from the text."
        )
        remedy = "Trust only TTFT, the whole time and requests/s, or use a server that reports usage."
        yield curve.about(hit, "estimated-tokens", "warning", message, remedy)


def _noisy_machine(curve: _Curve) -> Iterator[Finding]:
    worst: dict[str, float] = {}
    hit = {}
    for row in curve.rows:
        level = curve.level(row)
        if level.is_served and not parse_address(level.case.model.source).is_loopback:
            return
        for reading in filter(None, (trial.contention for trial in level.trials)):
            ours = beside_a_server(reading, None) if level.is_served else reading
            for kind, value in disturbances([ours], level.host.logical_cores or 1).items():
                worst[kind], hit[row["id"]] = max(value, worst.get(kind, 0)), row
    if rows := list(hit.values()):
        message = f"At {_naming(rows)}, {told(worst)}. These timings may be far too slow."
        yield curve.about(
            rows, "noisy-machine", "warning", message, "Stop other work, plug in, and run again.", **worst
        )


def _client_behind(curve: _Curve) -> Iterator[Finding]:
    def causes(row: LoadRow) -> list[str]:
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
            f"The load generator itself fell behind at {_naming(hit, lambda row: '; '.join(causes(row)))}. "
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
        yield curve.about(hit, "client-behind", "warning", message, remedy, **evidence)


def _slow_connect(curve: _Curve) -> Iterator[Finding]:
    if hit := [row for row in curve.rows if row["concurrency"] and (row["connect_p99_ms"] or 0) > SLOW_CONNECT_MS]:
        named = _naming(hit, lambda row: f"up to {row['connect_p99_ms']:,.0f} ms")
        message = f"Connecting was slow at {named}. A closed loop's TTFT starts after that, so users wait longer."
        remedy = "The server's listen queue may be full. With --rate, connecting is part of TTFT."
        yield curve.about(hit, "slow-connect", "warning", message, remedy)


def _bursts(curve: _Curve) -> Iterator[Finding]:
    if hit := [
        row
        for row in curve.rows
        if row["clock"] == "client" and row["itl_p50_ms"] is not None and row["itl_p50_ms"] < BURST_GAP_MS
        and "itl_p90_ms" not in row["too_few_samples"]
    ]:
        message = f"At {_naming(hit)}, tokens came in bursts, so TTFT may be too high and TPOT too low."
        remedy = "Turn off buffering in any proxy. Speculative decoding, and a client that is behind, do this too."
        yield curve.about(hit, "buffered-stream", "warning", message, remedy)


def _overloaded(curve: _Curve) -> Iterator[Finding]:
    if hit := [row for row in curve.rows if row["overloaded"]]:
        named = _naming(hit, lambda row: f"{row['completed_rps']:.3g} a second were served")
        message = (
            f"No steady state was reached at {named}. Requests piled up, so the latencies depend on how "
            "long the level ran."
        )
        remedy = "Try a longer --duration. If the latencies grow with it, this rate is beyond capacity."
        yield curve.about(
            hit, "overloaded", "warning", message, remedy, completed_rps=[row["completed_rps"] for row in hit]
        )


def _full_cache(curve: _Curve) -> Iterator[Finding]:
    if hit := [row for row in curve.rows if row["kv_cache_peak"] == 1]:
        message = (
            f"The KV cache filled up at {_naming(hit)}. Requests then wait, or are put back and computed "
            "again."
        )
        remedy = "To measure without that limit, raise --kv-cache-tokens."
        yield curve.about(
            hit, "kv-cache-full", "warning", message, remedy, kv_cache_tokens=hit[0]["kv_cache_tokens"]
        )


def _capacity(curve: _Curve) -> Iterator[Finding]:
    rows = [row for row in curve.rows if row["meets_slo"] is not None]
    if not rows:
        return
    slo, best = slo_text(rows[0]["slo"]), next((row for row in rows if row["highest_within_slo"]), None)
    evidence = {key: best and best[key] for key in ("concurrency", "rate", "goodput_rps", "total_tok_s")}
    if not best:
        message = (
            f"No load that was tried meets the SLO of {slo}: "
            f"{_naming(rows, lambda row: format(row['slo_attainment'], '.1%'))}."
        )
        yield curve.about(
            rows, "slo-capacity", "info", message, "Try a lighter load, or a wider --slo.", **evidence
        )
        return
    place = rows.index(best)
    message = (
        f"The highest load that meets the SLO of {slo} is {best['level']}, at {best['total_tok_s']:,.1f} "
        "tokens/s."
    )
    if missed := [row for row in rows[:place] if not row["meets_slo"]]:
        message += f" But a lighter one missed it: {_naming(missed)}."
        remedy = "The levels disagree, so run them again with more --requests."
    elif best is rows[-1]:
        remedy = "It is the highest that was measured, so the limit may lie above it."
    else:
        remedy = f"The limit lies between that and {rows[place + 1]['level']}."
    yield curve.about([best], "slo-capacity", "info", message, remedy, **evidence)


def _too_few(rows: Sequence[LoadRow]) -> Iterator[Finding]:
    if hit := [row for row in rows if row["too_few_samples"]]:
        fewest = counted(min(row["completed"] for row in hit), "completed request")
        yield Finding(
            code="few-requests",
            severity="info",
            message=f"With as few as {fewest}, the percentiles marked * rest on one or two of them. "
            f"A median takes {samples_needed(50)} at least, and a p99 {samples_needed(99)}.",
            evidence={"completed": [row["completed"] for row in hit]},
            remedy="Raise --requests or --duration.",
            rows=tuple(row["id"] for row in hit),
        )


_RULES = (
    _lost_levels,
    _unanswered,
    _broken_answers,
    _client_behind,
    _noisy_machine,
    _slow_connect,
    _bursts,
    _overloaded,
    _full_cache,
    _short_answers,
    _cache_hits,
    _unknown_cache,
    _estimates,
    _capacity,
)
