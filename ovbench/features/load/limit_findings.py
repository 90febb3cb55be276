"""Findings about the limits that a load test reached: overload, a full cache or server, and the SLO.

A level is one amount of load, and has one row. Each rule looks at one curve, which is the rows of one case
from the lightest level to the heaviest. The SLO is the user's limits on latency, and its attainment is the
share of requests that must stay within them.
"""

from collections.abc import Iterator, Sequence

from ovbench.analysis.catalogue import metric_of
from ovbench.features.load.analysis import LoadRow, level_names, slo_text
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import counted

_CAPACITY_EVIDENCE = ("concurrency", "rate", "speed", "goodput_rps", "total_tok_s")

OVERLOADED = Code(
    "overloaded",
    severity="warning",
    symptom="serving",
    cause="Requests arrived faster than they were answered, so the latencies depend on how long the level "
    "ran.",
    cure="Try a longer `--duration`. If the latencies grow with it, the load is beyond capacity, so lower "
    "it.",
)
KV_CACHE_FULL = Code(
    "kv-cache-full",
    severity="warning",
    symptom="serving",
    cause="The KV cache filled up, so requests waited or were computed again.",
    cure="To measure without that limit, raise `--kv-cache-tokens`, or start a server with a larger cache.",
)
SERVER_SLOTS_FULL = Code(
    "server-slots-full",
    severity="info",
    symptom="serving",
    cause="llama-server got more requests at once than it has slots, so TTFT includes a wait for a slot.",
    cure="To batch more, start the server with a higher `--parallel`, and a `--ctx-size` for all of its "
    "slots.",
)
SLO_CAPACITY = Code(
    "slo-capacity",
    severity="info",
    symptom="serving",
    cause="This names the highest load that met the limits of `--slo`, or says that none did.",
    cure="To find the limit more exactly, measure between that level and the next.",
)


def overloaded(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    rows = [row for row in curve if row["overloaded"]]
    if not rows:
        return
    levels = level_names(rows, lambda row: f"{row['completed_rps']:.3g} a second were served")
    message = (
        f"No steady state was reached at {levels}. Requests piled up, so the latencies depend on how "
        "long the level ran."
    )
    yield OVERLOADED.about(rows, message, completed_rps=[row["completed_rps"] for row in rows])


def full_cache(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    rows = [row for row in curve if row["kv_cache_peak_share"] == 1]
    if not rows:
        return
    message = (
        f"The KV cache filled up at {level_names(rows)}. Requests then wait, or are put back and "
        "computed again."
    )
    yield KV_CACHE_FULL.about(rows, message, kv_cache_tokens=rows[0]["kv_cache_tokens"])


def full_slots(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Note the levels that had more requests in flight than the server answers at a time."""
    rows = [row for row in curve if _exceeds_slots(row)]
    if not rows:
        return
    slots = rows[0]["server_slots"]
    message = (
        f"The server answers {slots} at a time, so at {level_names(rows)} TTFT is partly a wait for a slot."
    )
    yield SERVER_SLOTS_FULL.about(rows, message, server_slots=slots)


def _exceeds_slots(row: LoadRow) -> bool:
    if not row["completed"] or not row["server_slots"]:
        return False
    in_flight = row["concurrency"] or row["mean_in_flight"]
    return bool(in_flight > row["server_slots"])


def slo_capacity(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Name the highest load that met the SLO, or say that none did."""
    judged_rows = [row for row in curve if row["meets_slo"] is not None]
    if not judged_rows:
        return
    for row in judged_rows:
        if row["highest_within_slo"]:
            yield _highest_load_within_slo(row, judged_rows)
            return
    slo = slo_text(judged_rows[0]["slo"])
    levels = level_names(judged_rows, lambda row: f"{row['slo_attainment']:.1%}")
    yield SLO_CAPACITY.about(
        judged_rows,
        f"No load that was tried meets the SLO of {slo}: {levels}.",
        "Try a lighter load, or a wider --slo.",
        **dict.fromkeys(_CAPACITY_EVIDENCE),
    )


def _highest_load_within_slo(best: LoadRow, curve: Sequence[LoadRow]) -> Finding:
    """Describe the heaviest level that met the SLO, and say what the other levels tell about the limit."""
    slo = slo_text(best["slo"])
    throughput = metric_of("total_tok_s").show(best["total_tok_s"])
    message = f"The highest load that meets the SLO of {slo} is {best['level']}, at {throughput} tokens/s."
    attainment = best["slo"]["attainment"]
    if attainment < 1:
        # With fewer requests, the attainment allows no miss, and a level that misses too often may show none.
        needed = round(1 / (1 - attainment))
        if best["requests"] < needed:
            requests = counted(best["requests"], "request")
            message += f" That rests on {requests}; to tell {100 * attainment:g}% takes {needed:,}."

    index = curve.index(best)
    lighter_misses = [row for row in curve[:index] if not row["meets_slo"]]
    if lighter_misses:
        message += f" But a lighter one missed it: {level_names(lighter_misses)}."
        remedy = "The levels disagree, so run them again with more --requests."
    elif best is curve[-1]:
        remedy = "It is the highest that was measured, so the limit may lie above it."
    else:
        remedy = f"The limit lies between that and {curve[index + 1]['level']}."
    evidence = {key: best[key] for key in _CAPACITY_EVIDENCE}
    return SLO_CAPACITY.about([best], message, remedy, **evidence)
