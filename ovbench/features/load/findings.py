"""Findings under load: what failed, what distorts the figures, and where the limits lie."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.counters import beside_a_server, disturbances, told
from ovbench.analysis.findings import CASE_FAILED, SERVER_REMEDIES, SETTING_CHANGED
from ovbench.analysis.noise import NOISY_MACHINE
from ovbench.features.load.analysis import LoadRow, curve_name, curves
from ovbench.features.load.figures import samples_needed
from ovbench.features.servers.analysis import (
    buffered_stream,
    estimated_tokens,
    repetition_cut,
    unknown_cache,
    varied_prompts,
)
from ovbench.pipelines.text.broken import broken_output
from ovbench.pipelines.text.findings import (
    BROKEN_OUTPUT,
    PREFIX_CACHE_HIT,
    SCHEMA_REMEDY,
    SHORT_OUTPUT,
)
from ovbench.schema.address import parse_address
from ovbench.schema.finding import Code, Finding
from ovbench.schema.load import LoadTest, Request
from ovbench.schema.text import counted, excerpt, listed, shell_line
from ovbench.schema.trial import Output

_MOST_REASONS = 4
_SLOW_CONNECT_MS = 500.0
_BUSY_CLIENT = 0.9
_BURST_GAP_MS = 0.25
# A lag matters if it is both more than a timer's error and a visible part of what is measured.
_LEAST_LAG_MS = 5.0
_LAG_SHARE = 0.1

CLIENT_BEHIND = Code(
    "client-behind",
    "warning",
    "serving",
    "ovbench itself was late in sending requests or reading tokens, and its delays are part of the figures.",
    "Give ovbench a core that nothing else uses, or another machine than the server's, or lower the load.",
)
SLOW_CONNECT = Code(
    "slow-connect",
    "warning",
    "serving",
    "Connecting to the server took over 500 ms. With `--concurrency`, TTFT leaves that wait out.",
    "Lengthen the server's listen queue, or use `--rate`, where connecting is part of TTFT.",
)
OVERLOADED = Code(
    "overloaded",
    "warning",
    "serving",
    "Requests arrived faster than they were answered, so the latencies depend on how long the level ran.",
    "Try a longer `--duration`. If the latencies grow with it, the load is beyond capacity, so lower it.",
)
KV_CACHE_FULL = Code(
    "kv-cache-full",
    "warning",
    "serving",
    "The KV cache filled up, so requests waited or were computed again.",
    "To measure without that limit, raise `--kv-cache-tokens`, or start a server with a larger cache.",
)
SERVER_SLOTS_FULL = Code(
    "server-slots-full",
    "info",
    "serving",
    "llama-server got more requests at once than it has slots, so TTFT includes a wait for a slot.",
    "To batch more, start the server with a higher `--parallel`, and a `--ctx-size` for all of its slots.",
)
FEW_REQUESTS = Code(
    "few-requests",
    "info",
    "serving",
    "So few requests were completed that a percentile rests on one or two of them.",
    "Raise `--requests` or `--duration`.",
)
SLO_CAPACITY = Code(
    "slo-capacity",
    "info",
    "serving",
    "This names the highest load that met the limits of `--slo`, or says that none did.",
    "To find the limit more exactly, measure between that level and the next.",
)
REQUESTS_FAILED = Code(
    "requests-failed",
    "error",
    "serving",
    "Some requests ended in an error, a cut stream or a timeout. The latencies leave them out.",
    "Read the reason in the message. After a timeout, raise `--timeout`.",
)
REQUESTS_DROPPED = Code(
    "requests-dropped",
    "warning",
    "serving",
    "Requests were turned away, by a server's 429 or 503, a full KV cache or `--max-in-flight`. This is an "
    "error if a level completed no request.",
    "Lower the load, or raise the limit that was reached.",
)


def load_findings(levels: Sequence[LoadRow]) -> Iterator[Finding]:
    faults = (_failed_levels, _unanswered, _broken_answers, _cut_answers)
    of_the_client = (_client_behind, _noisy_machine, _slow_connect)
    of_the_answers = (_bursts, _short_answers, _other_lengths, _cache_hits, _server_unknowns)
    limits = (_overloaded, _full_cache, _full_slots, _capacity)
    for curve in curves(levels):
        name = curve_name(curve[0], levels)
        for rule in (*faults, *of_the_client, *of_the_answers, *limits):
            for found in rule(curve):
                yield found.model_copy(update={"message": f"{name}: {found.message}"}) if name else found
    yield from _too_few(levels)


def slo_text(slo: Mapping[str, float]) -> str:
    limits = [f"{key[:-3].upper()} within {value:,g} ms" for key, value in slo.items() if key != "attainment"]
    return f"{' and '.join(limits)} for {100 * slo['attainment']:g}% of the requests"


def _failed_levels(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    remedies = {
        "timeout": "Raise --timeout, or lower the load.",
        "crash": "Check that memory did not run out; --kv-cache-tokens makes the cache smaller.",
        "error": "Change what the message names.",
    }
    remedies |= SERVER_REMEDIES if not curve[0].runs_in_worker else {}
    for failure in dict.fromkeys(failure for row in curve for failure in row.failures):
        hit = [row for row in curve if failure in row.failures]
        message = f"The level of {_level_names(hit)} failed at {failure.stage}: {failure.message}"
        yield CASE_FAILED.about(
            hit, message, remedies[failure.cause], cause=failure.cause, stage=failure.stage
        )


def _unanswered(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    room = "the server's own limit" if not curve[0].runs_in_worker else "--kv-cache-tokens"
    room += "" if curve[0]["concurrency"] else " or --max-in-flight"
    kinds: list[tuple[str, tuple[str, ...], str | None]] = [
        ("failed", ("failed", "timeout"), None),
        ("dropped", ("dropped",), f"Lower the load, or raise {room}."),
    ]
    for key, outcomes, remedy in kinds:
        if not (hit := [row for row in curve if row[key]]):
            continue
        reasons = Counter(each.error or "" for row in hit for each in row.requests(*outcomes))
        counts = ", ".join(f"{row[key]:,} of {row['requests']:,} at {row['level']}" for row in hit)
        message = (
            f"Requests {'failed' if key == 'failed' else 'were dropped'}: {counts}. The latencies leave them "
            f"out. {'Most often' if len(reasons) > 1 else 'Why'}: "
            f"{excerpt(reasons.most_common(1)[0][0], 300)}"
        )
        severe = key == "failed" or not all(row["completed"] for row in hit)
        evidence = dict(reasons.most_common(_MOST_REASONS))
        code = REQUESTS_FAILED if key == "failed" else REQUESTS_DROPPED
        yield code.at("error" if severe else "warning").about(hit, message, remedy, reasons=evidence)


def _broken_answers(curve: Sequence[LoadRow]) -> Iterator[Finding]:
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

    faults = {row: list(filter(None, map(fault, row.requests("completed")))) for row in curve}
    # A trace's prompts ask for nothing, so a sound model may answer some with nothing.
    if hit := [row for row in curve if len(faults[row]) > (row["completed"] / 2 if row["speed"] else 0)]:
        named = _level_names(hit, lambda row: f"{len(faults[row]):,} of {row['completed']:,} answers")
        message = f"These timings are of broken output at {named}, such as {faults[hit[0]][0]}."
        remedy = "To find the cause:\n" + shell_line(["ovbench", "doctor", curve[0].case.model.source])
        yield BROKEN_OUTPUT.about(hit, message, remedy)


def _cut_answers(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    def cut(row: LoadRow) -> list[Request]:
        return [request for request in row.requests("completed") if request.cut_for_repeating]

    if hit := [row for row in curve if cut(row)]:
        named = _level_names(hit, lambda row: f"{len(cut(row)):,} of {row['completed']:,} answers")
        yield repetition_cut(hit, named, cut(hit[0])[0].answer)


def _client_behind(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    keys = ("client_lag_p99_ms", "send_delay_p99_ms", "client_cpu_share")

    def causes(row: LoadRow) -> list[str]:
        lag_ms, late_ms, cpu = (row[key] or 0 for key in keys)
        token_ms, first_ms = row["tpot_p50_ms"] or row["ttft_p50_ms"] or 0, row["ttft_p50_ms"] or 0
        signs = [
            (lag_ms > max(_LEAST_LAG_MS, _LAG_SHARE * token_ms), f"tokens waited up to {lag_ms:,.0f} ms"),
            (
                late_ms > max(_LEAST_LAG_MS, _LAG_SHARE * first_ms),
                f"requests left up to {late_ms:,.0f} ms late",
            ),
            (cpu > _BUSY_CLIENT, f"it used {cpu:.0%} of a core"),
        ]
        return [text for true, text in signs if true]

    if hit := [row for row in curve if row["completed"] and causes(row)]:
        named = _level_names(hit, lambda row: "; ".join(causes(row)))
        message = (
            f"The load generator itself fell behind at {named}. Its delays are part of these figures, so the "
            "tails and the throughput may look worse than they are."
        )
        yield CLIENT_BEHIND.about(hit, message, **{key: [row[key] for row in hit] for key in keys})


def _noisy_machine(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    if not curve[0].runs_in_worker and not parse_address(curve[0].case.model.source).is_loopback:
        return
    worst: dict[str, float] = {}
    hit = {}
    for row in curve:
        for trial in row.trials:
            if not (ours := trial.contention) or not isinstance(trial.payload, LoadTest):
                continue
            ours = beside_a_server(ours, trial.payload.server_cpu_s) if not row.runs_in_worker else ours
            for kind, value in disturbances([ours], row.host.logical_cores or 1).items():
                worst[kind], hit[row["id"]] = max(value, worst.get(kind, 0)), row
    if rows := list(hit.values()):
        message = f"At {_level_names(rows)}, {told(worst)}. These timings may be far too slow."
        yield NOISY_MACHINE.about(rows, message, **worst)


def _slow_connect(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    if hit := [
        row for row in curve if row["concurrency"] and (row["connect_p99_ms"] or 0) > _SLOW_CONNECT_MS
    ]:
        named = _level_names(hit, lambda row: f"up to {row['connect_p99_ms']:,.0f} ms")
        message = f"Connecting was slow at {named}. TTFT starts after that, so users wait longer."
        yield SLOW_CONNECT.about(hit, message)


def _bursts(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    if hit := [
        row
        for row in curve
        if row["clock"] == "client"
        and row["itl_p50_ms"] is not None
        and row["itl_p50_ms"] < _BURST_GAP_MS
        and "itl_p90_ms" not in row["too_few_samples"]
    ]:
        yield buffered_stream(hit, _level_names(hit))


def _mean_asked_length(level: LoadRow) -> float:
    """Average the lengths that the completed requests asked for, since each prompt may have its own."""
    completed = level.requests("completed")
    return fmean(level.workloads[request.workload].max_new_tokens for request in completed)


def _shortfall(level: LoadRow) -> str:
    return f"{level['output_tokens']:.1f} of {round(_mean_asked_length(level), 1):.10g} tokens"


def _short_answers(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    if hit := [
        row
        for row in curve
        if row["mode"] == "fixed"
        and not row["speed"]
        and row["completed"]
        and not row["counts_estimated"]
        and row["output_tokens"] < _mean_asked_length(row)
    ]:
        named = _level_names(hit, _shortfall)
        message = f"Fixed mode came back short on average at {named}, so the load was lighter than asked."
        remedy = (
            "Lower --max-new-tokens, or give the server a larger context. Some servers cannot force a length."
        )
        if not hit[0].runs_in_worker and any(one.prompt.json_schema for one in hit[0].workloads):
            remedy = SCHEMA_REMEDY
        yield SHORT_OUTPUT.about(hit, message, remedy)


def _other_lengths(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    def differing(key: str) -> tuple[list[LoadRow], str]:
        pairs = {
            row: [(getattr(got, key), getattr(asked, key)) for asked, got in row.replayed] for row in curve
        }
        hit = [row for row in curve if any(got != asked for got, asked in pairs[row])]
        totals = {row: map(sum, zip(*pairs[row], strict=True)) for row in hit}
        return hit, _level_names(hit, lambda row: "{:,} tokens for {:,}".format(*totals[row]))

    hit, named = differing("input_tokens")
    if hit:
        message = f"The inputs that were counted differ from the trace's at {named}."
        remedy = "Only token ids give exact lengths, and text had to be sent. The rows hold the true counts."
        yield SETTING_CHANGED.about(hit, message, remedy, key="input_tokens")
    hit, named = differing("output_tokens")
    if hit:
        message = f"The answers were not as long as the trace's at {named}, so this was another load."
        yield SHORT_OUTPUT.about(
            hit, message, "Give the server a larger context. Some cannot force a length."
        )


def _cache_hits(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    if hit := [row for row in curve if row["cache"] == "warm"]:
        message = (
            f"At {_level_names(hit)}, repeated prompts met the prefix cache, so TTFT leaves out reading them."
        )
        if hit[0]["speed"]:
            named = _level_names(hit, lambda row: f"{row['shared_input_share']:.0%} of the input")
            message = f"TTFT leaves out what the prefix cache held of the blocks that repeat at {named}."
        code = PREFIX_CACHE_HIT.at("info" if curve[0].case.prefix_cache else "warning")
        yield code.about(hit, message)


def _server_unknowns(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    if hit := [row for row in curve if row["completed"] and not row["cache"]]:
        yield unknown_cache(hit)
    if hit := [row for row in curve if any(each.prompt_prefix for each in row.requests("completed"))]:
        yield varied_prompts(hit)
    if hit := [row for row in curve if any(map(_lacks_usage, row.requests("completed")))]:
        yield estimated_tokens(hit, _level_names(hit))


def _lacks_usage(request: Request) -> bool:
    return request.counts_estimated and not request.cut_for_repeating


def _overloaded(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    if hit := [row for row in curve if row["overloaded"]]:
        named = _level_names(hit, lambda row: f"{row['completed_rps']:.3g} a second were served")
        message = (
            f"No steady state was reached at {named}. Requests piled up, so the latencies depend on how "
            "long the level ran."
        )
        yield OVERLOADED.about(hit, message, completed_rps=[row["completed_rps"] for row in hit])


def _full_cache(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    if hit := [row for row in curve if row["kv_cache_peak_share"] == 1]:
        message = (
            f"The KV cache filled up at {_level_names(hit)}. Requests then wait, or are put back and "
            "computed again."
        )
        yield KV_CACHE_FULL.about(hit, message, kv_cache_tokens=hit[0]["kv_cache_tokens"])


def _full_slots(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    if hit := [
        row
        for row in curve
        if row["completed"]
        and (row["concurrency"] or row["mean_in_flight"]) > (row["server_slots"] or math.inf)
    ]:
        slots, named = hit[0]["server_slots"], _level_names(hit)
        message = f"The server answers {slots} at a time, so at {named} TTFT is partly a wait for a slot."
        yield SERVER_SLOTS_FULL.about(hit, message, server_slots=slots)


def _capacity(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    rows = [row for row in curve if row["meets_slo"] is not None]
    if not rows:
        return
    slo, best = slo_text(rows[0]["slo"]), next((row for row in rows if row["highest_within_slo"]), None)
    evidence = {
        key: best and best[key] for key in ("concurrency", "rate", "speed", "goodput_rps", "total_tok_s")
    }
    if not best:
        message = (
            f"No load that was tried meets the SLO of {slo}: "
            f"{_level_names(rows, lambda row: format(row['slo_attainment'], '.1%'))}."
        )
        yield SLO_CAPACITY.about(rows, message, "Try a lighter load, or a wider --slo.", **evidence)
        return
    place = rows.index(best)
    throughput = metric_of("total_tok_s").show(best["total_tok_s"])
    message = f"The highest load that meets the SLO of {slo} is {best['level']}, at {throughput} tokens/s."
    share = best["slo"]["attainment"]
    # With fewer, the share allows no miss, and a level that truly has some may well show none.
    if share < 1 and best["requests"] < (needed := round(1 / (1 - share))):
        seen = counted(best["requests"], "request")
        message += f" That rests on {seen}; to tell {100 * share:g}% takes {needed:,}."
    if missed := [row for row in rows[:place] if not row["meets_slo"]]:
        message += f" But a lighter one missed it: {_level_names(missed)}."
        remedy = "The levels disagree, so run them again with more --requests."
    elif best is rows[-1]:
        remedy = "It is the highest that was measured, so the limit may lie above it."
    else:
        remedy = f"The limit lies between that and {rows[place + 1]['level']}."
    yield SLO_CAPACITY.about([best], message, remedy, **evidence)


def _too_few(rows: Sequence[LoadRow]) -> Iterator[Finding]:
    if hit := [row for row in rows if row["too_few_samples"]]:
        fewest = counted(min(row["completed"] for row in hit), "completed request")
        yield FEW_REQUESTS.about(
            hit,
            f"With as few as {fewest}, the percentiles marked * rest on one or two of them. "
            f"A median takes {samples_needed(50)} at least, and a p99 {samples_needed(99)}.",
            "Replay more requests." if hit[0]["speed"] else None,
            completed=[row["completed"] for row in hit],
        )


def _level_names(rows: Sequence[LoadRow], detail: Callable[[LoadRow], str] | None = None) -> str:
    return listed([row["level"] + (f" ({detail(row)})" if detail else "") for row in rows])
