"""What a reader has to know about figures that another tool measured, or measured in its way."""

import statistics
from collections.abc import Iterator, Sequence

from ovbench.analysis.about import about, naming
from ovbench.analysis.rows import Row, group_rows
from ovbench.schema.finding import Finding
from ovbench.schema.imported import Imported

_LACKS = {
    "llm_bench": ("the machine", "versions", "load settings", "prompts", "output text", "per-token times"),
    "llama-bench": ("the machine's name", "output text", "per-token times", "load time", "memory"),
}
_METHODS = {
    "llm_bench": "By default it applies no chat template and overwrites a token of the prompt, and its "
    "memory figures include PyTorch.",
    "llama-bench": "It feeds random token ids and leaves out sampling, so it is a little quicker than real "
    "generation. A pp test gives TTFT, a tg test decode speed, and a pp+tg test only the whole call.",
}


def imported_findings(rows: Sequence[Row]) -> Iterator[Finding]:
    foreign = [row for row in rows if _payloads(row)]
    for own in group_rows(foreign, "source"):
        yield _source(own)
    yield from _false_throughput(foreign)
    yield from _maybe_cached(foreign)
    yield from _warm_up_only(rows)


def _payloads(row: Row) -> list[Imported]:
    return [each.trial.payload for each in row.readings if isinstance(each.trial.payload, Imported)]


def _source(rows: Sequence[Row]) -> Finding:
    source = rows[0]["source"]
    *most, last = lacks = _LACKS[source]
    return about(
        rows,
        "imported-result",
        "info",
        f"These figures come from a report of {source}, converted to our definitions. It does not hold "
        f"{', '.join(most)} or {last}, so neither the output nor the machine's noise was checked. "
        + _METHODS[source],
        "For figures that were checked, measure again with `ovbench run`.",
        source=source,
        lacks=list(lacks),
    )


def _false_throughput(rows: Sequence[Row]) -> Iterator[Finding]:
    def claimed(row: Row) -> float | None:
        rates = [each.claimed_tok_s for each in _payloads(row) if each.claimed_tok_s]
        return statistics.median(rates) if rates and row["total_tok_s"] else None

    if wrong := [row for row in rows if claimed(row)]:
        yield about(
            wrong,
            "imported-figure-corrected",
            "info",
            "llm_bench's second-token latency and throughput are wrong where it counts a batch twice, or "
            "takes a step of prompt lookup for one token: "
            + naming(wrong, lambda row: f"it says {claimed(row):,.0f} tokens/s for {row['total_tok_s']:,.0f}")
            + ". The figures here agree with its own generation time.",
            "Quote these figures, and not those of the file.",
            claimed_tok_s=[claimed(row) for row in wrong],
        )


def _maybe_cached(rows: Sequence[Row]) -> Iterator[Finding]:
    if cached := [
        row for row in rows if row["turn"] == 1 and any(one.maybe_cached for one in _payloads(row))
    ]:
        yield about(
            cached,
            "imported-prompt-cached",
            "warning",
            f"The prompt of {naming(cached)} may have come from the prefix cache, as with llm_bench's "
            "--disable_prompt_permutation: the output never changed, and the first token took less than half "
            "as long as in the warm-up. Then TTFT and prefill speed are far too good. Decode speed holds.",
            "Measure again with `ovbench llm-bench` and the same flags.",
        )


def _warm_up_only(rows: Sequence[Row]) -> Iterator[Finding]:
    if cold := [row for row in rows if row.readings and row.readings[0].trial.phase == "warm-up"]:
        yield about(
            cold,
            "warm-up-only",
            "warning",
            "Only the warm-up was run, so these figures are of one first call each. Its first token can take "
            "many times as long as later ones.",
            "Give llm-bench -n 3 or more.",
        )
