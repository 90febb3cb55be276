"""Where a curve meets its limits: the rate, the KV cache and the SLO."""

import math
from collections.abc import Iterator, Mapping

from ovbench.analysis.load.curve import Curve, naming
from ovbench.schema.finding import Finding
from ovbench.schema.text import counted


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
            hit, "overloaded", "warning", message, remedy, completed_rps=[row["completed_rps"] for row in hit]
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
        yield curve.about(
            hit, "kv-cache-full", "warning", message, remedy, kv_cache_tokens=hit[0]["kv_cache_tokens"]
        )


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
        yield curve.about(hit, "server-slots-full", "info", message, remedy, server_slots=slots)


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
        yield curve.about(
            rows, "slo-capacity", "info", message, "Try a lighter load, or a wider --slo.", **evidence
        )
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
    yield curve.about([best], "slo-capacity", "info", message, remedy, **evidence)


LIMITS = (_overloaded, _full_cache, _full_slots, _capacity)
