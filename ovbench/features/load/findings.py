"""Levels and requests that failed, and answers that are broken."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ovbench.analysis.findings import CASE_FAILED, SERVER_REMEDIES
from ovbench.analysis.names import Values
from ovbench.features.load.analysis import Curve, curve_name, curves, levels_of, naming
from ovbench.features.load.distortions import DISTORTIONS
from ovbench.features.load.figures import samples_needed
from ovbench.pipelines.text.findings import BROKEN_OUTPUT, broken_output
from ovbench.schema.finding import Code, Finding
from ovbench.schema.load import Request
from ovbench.schema.record import Stored
from ovbench.schema.text import counted, excerpt, shell_line
from ovbench.schema.trial import Failure, Output

_MOST_REASONS = 4

OVERLOADED = Code(
    "overloaded",
    "warning",
    "serving",
    "Requests piled up in an open loop, so the latencies depend on how long it ran.",
    "Try a longer `--duration`, or a lower `--rate`.",
)
KV_CACHE_FULL = Code(
    "kv-cache-full",
    "warning",
    "serving",
    "The KV cache filled, so requests waited or were computed again.",
    "Raise `--kv-cache-tokens`, or the server's cache.",
)
SERVER_SLOTS_FULL = Code(
    "server-slots-full",
    "info",
    "serving",
    "There were more requests at once than llama-server has slots, so TTFT includes its queue.",
    "Start it with a higher `--parallel`.",
)
FEW_REQUESTS = Code(
    "few-requests",
    "info",
    "serving",
    "A percentile rests on one or two requests.",
    "Raise `--requests` or `--duration`.",
)
SLO_CAPACITY = Code(
    "slo-capacity",
    "info",
    "serving",
    "Names the highest load that met `--slo`.",
    "Measure between that level and the next.",
)
REQUESTS_FAILED = Code(
    "requests-failed",
    "error",
    "serving",
    "Requests met an error, a cut stream or `--timeout`. The latencies leave them out.",
    "See the server's words in the message.",
)
REQUESTS_DROPPED = Code(
    "requests-dropped",
    "warning",
    "serving",
    "Requests were turned away: 429 or 503, no room in the KV cache, or `--max-in-flight`. An error if a "
    "level completed none.",
    "Lower the load, or make room.",
)


def _lost_levels(curve: Curve) -> Iterator[Finding]:
    remedies = {
        "timeout": "Raise --timeout, or lower the load.",
        "crash": "Check that memory did not run out; --kv-cache-tokens makes the cache smaller.",
        "error": "Change what the message names.",
    }
    remedies |= SERVER_REMEDIES if curve.is_served else {}
    hit: dict[Failure, dict[str, Values]] = {}
    for row in curve.rows:
        for trial in curve.level(row).trials:
            if isinstance(trial.payload, Failure):
                hit.setdefault(trial.payload, {})[row["id"]] = row
    for failure, by_id in hit.items():
        rows = list(by_id.values())
        message = f"The level of {naming(rows)} failed at {failure.stage}: {failure.message}"
        evidence: dict[str, Any] = {"cause": failure.cause, "stage": failure.stage}
        yield curve.about(CASE_FAILED, rows, message, remedies[failure.cause], **evidence)


def _unanswered(curve: Curve) -> Iterator[Finding]:
    room = "the server's own limit" if curve.is_served else "--kv-cache-tokens"
    room += " or --max-in-flight" if curve.rows[0]["rate"] else ""
    kinds: list[tuple[str, tuple[str, ...], str]] = [
        ("failed", ("failed", "timeout"), "Change what the message names; for a timeout, raise --timeout."),
        ("dropped", ("dropped",), f"Lower the load, or raise {room}."),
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
        evidence = dict(reasons.most_common(_MOST_REASONS))
        code = REQUESTS_FAILED if key == "failed" else REQUESTS_DROPPED
        yield curve.about(code.at("error" if severe else "warning"), hit, message, remedy, reasons=evidence)


def _broken_answers(curve: Curve) -> Iterator[Finding]:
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
        named = naming(hit, lambda row: f"{len(faults[row['id']]):,} of {row['completed']:,} answers")
        message = f"These timings are of broken output at {named}, such as {faults[hit[0]['id']][0]}."
        remedy = "To find the cause:\n" + shell_line(["ovbench", "doctor", curve.case.model.source])
        yield curve.about(BROKEN_OUTPUT, hit, message, remedy)


FAULTS = (_lost_levels, _unanswered, _broken_answers)


def slo_text(slo: Mapping[str, float]) -> str:
    limits = [f"{key[:-3].upper()} within {value:,g} ms" for key, value in slo.items() if key != "attainment"]
    return f"{' and '.join(limits)} for {100 * slo['attainment']:g}% of the requests"


def _overloaded(curve: Curve) -> Iterator[Finding]:
    if hit := [row for row in curve.rows if row["overloaded"]]:
        named = naming(hit, lambda row: f"{row['completed_rps']:.3g} a second were served")
        message = (
            f"No steady state was reached at {named}. Requests piled up, so the latencies depend on how "
            "long the level ran."
        )
        remedy = "Try a longer --duration. If the latencies grow with it, this rate is beyond capacity."
        yield curve.about(
            OVERLOADED, hit, message, remedy, completed_rps=[row["completed_rps"] for row in hit]
        )


def _full_cache(curve: Curve) -> Iterator[Finding]:
    if hit := [row for row in curve.rows if row["kv_cache_peak_share"] == 1]:
        message = (
            f"The KV cache filled up at {naming(hit)}. Requests then wait, or are put back and computed "
            "again."
        )
        remedy = "To measure without that limit, " + (
            "give the server a larger cache." if curve.is_served else "raise --kv-cache-tokens."
        )
        yield curve.about(KV_CACHE_FULL, hit, message, remedy, kv_cache_tokens=hit[0]["kv_cache_tokens"])


def _full_slots(curve: Curve) -> Iterator[Finding]:
    if hit := [
        row
        for row in curve.rows
        if row["completed"]
        and (row["concurrency"] or row["mean_in_flight"]) > (row["server_slots"] or math.inf)
    ]:
        slots = hit[0]["server_slots"]
        message = (
            f"The server answers {slots} at a time, so at {naming(hit)} TTFT is partly a wait for a slot."
        )
        remedy = "To batch more, start it with a higher --parallel, and a --ctx-size for all of them."
        yield curve.about(SERVER_SLOTS_FULL, hit, message, remedy, server_slots=slots)


def _capacity(curve: Curve) -> Iterator[Finding]:
    rows = [row for row in curve.rows if row["meets_slo"] is not None]
    if not rows:
        return
    slo, best = slo_text(rows[0]["slo"]), next((row for row in rows if row["highest_within_slo"]), None)
    evidence = {key: best and best[key] for key in ("concurrency", "rate", "goodput_rps", "total_tok_s")}
    if not best:
        message = (
            f"No load that was tried meets the SLO of {slo}: "
            f"{naming(rows, lambda row: format(row['slo_attainment'], '.1%'))}."
        )
        yield curve.about(SLO_CAPACITY, rows, message, "Try a lighter load, or a wider --slo.", **evidence)
        return
    place = rows.index(best)
    message = (
        f"The highest load that meets the SLO of {slo} is {best['level']}, at {best['total_tok_s']:,.1f} "
        "tokens/s."
    )
    share = best["slo"]["attainment"]
    # With fewer, the share allows no miss, and a level that truly has some may well show none.
    if share < 1 and best["requests"] < (needed := round(1 / (1 - share))):
        seen = counted(best["requests"], "request")
        message += f" That rests on {seen}; to tell {100 * share:g}% takes {needed:,}."
    if missed := [row for row in rows[:place] if not row["meets_slo"]]:
        message += f" But a lighter one missed it: {naming(missed)}."
        remedy = "The levels disagree, so run them again with more --requests."
    elif best is rows[-1]:
        remedy = "It is the highest that was measured, so the limit may lie above it."
    else:
        remedy = f"The limit lies between that and {rows[place + 1]['level']}."
    yield curve.about(SLO_CAPACITY, [best], message, remedy, **evidence)


LIMITS = (_overloaded, _full_cache, _full_slots, _capacity)


def load_findings(stored: Stored, rows: list[Values]) -> list[Finding]:
    if not rows:
        return []
    levels = {level.id: level for level in levels_of(stored)}
    found = []
    for own in curves(rows):
        curve = Curve(own, levels, curve_name(own[0], rows))
        found += [finding for rule in (*FAULTS, *DISTORTIONS, *LIMITS) for finding in rule(curve)]
    return [*found, *_too_few(rows)]


def _too_few(rows: Sequence[Values]) -> Iterator[Finding]:
    if hit := [row for row in rows if row["too_few_samples"]]:
        fewest = counted(min(row["completed"] for row in hit), "completed request")
        yield FEW_REQUESTS.about(
            hit,
            f"With as few as {fewest}, the percentiles marked * rest on one or two of them. "
            f"A median takes {samples_needed(50)} at least, and a p99 {samples_needed(99)}.",
            "Raise --requests or --duration.",
            completed=[row["completed"] for row in hit],
        )
