"""What a server did, or did not tell, that bears on its rows."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.about import about, naming
from ovbench.analysis.metrics import came_in_bursts, hides_its_end
from ovbench.analysis.rows import Row, group_rows
from ovbench.schema.finding import Finding
from ovbench.schema.text import excerpt

SERVER_REMEDIES = {
    "timeout": "The server stalled, or is this slow. See its log, or raise --timeout.",
    "error": "See the server's log. Nothing was retried.",
}
UNKNOWN_CACHE = (
    "The server was free to use its prompt cache, but does not report whether it did.",
    "Take this TTFT as warm. vLLM reports hits with --enable-prompt-tokens-details.",
)
VARIED_PROMPTS = (
    "No request can turn this server's prompt cache off, so each timed prompt started with a new number, "
    "which its input length includes."
)
_CACHE_SWITCHES = {
    "model-server": "Start it with --enable_prefix_caching false; it is on by default.",
    "vllm": "Start it with --no-enable-prefix-caching.",
    "llama-server": "Start it with --no-cache-prompt and --cache-ram 0.",
}


def server_findings(rows: Sequence[Row]) -> Iterator[Finding]:
    for own in group_rows((row for row in rows if row.is_served), "host", "case"):
        for rule in (
            _cache_hits,
            _unknown_cache,
            _varied_prompts,
            _other_length,
            _bursts,
            _estimates,
            _forced,
        ):
            yield from rule(own)


def _cache_hits(rows: Sequence[Row]) -> Iterator[Finding]:
    """A later turn may reuse the turn before it, but not its own self from an earlier repeat."""
    held = {(row.workload_id, row["turn"] + 1): row["input_tokens"] + row["output_tokens"] for row in rows}

    def cached(row: Row) -> int:
        return max(
            (each.generation.exchange and each.generation.exchange.cached_tokens) or 0 for each in row.samples
        )

    hit = [
        row
        for row in rows
        if not row.case.prefix_cache
        and not row.workload.interactive
        and cached(row) > held.get((row.workload_id, row["turn"]), 0)
    ]
    if hit:
        listed = naming(hit, lambda row: f"{cached(row):,} of {row['input_tokens']:,} tokens")
        message = f"The server took {listed} from its prompt cache, so TTFT does not include reading them."
        switch = _CACHE_SWITCHES.get(hit[0]["server"], "Turn its prompt cache off.")
        remedy = f"Compare this TTFT only with other warm ones. {switch}"
        yield about(hit, "prefix-cache-hit", "warning", message, remedy, cached_tokens=[*map(cached, hit)])


def _unknown_cache(rows: Sequence[Row]) -> Iterator[Finding]:
    unknown = [
        row for row in rows if row["cache"] is None and row["turn"] == 1 and not row.workload.interactive
    ]
    if unknown:
        wanted = unknown[0].case.prefix_cache
        yield about(unknown, "prefix-cache-unknown", "info" if wanted else "warning", *UNKNOWN_CACHE)


def _varied_prompts(rows: Sequence[Row]) -> Iterator[Finding]:
    if varied := [row for row in rows if row.as_written]:
        remedy = "The text shown answers the prompt as written. To time cache hits, use --prefix-cache."
        yield about(varied, "setting-changed", "info", VARIED_PROMPTS, remedy, key="prompt")


def _other_length(rows: Sequence[Row]) -> Iterator[Finding]:
    def asked(row: Row) -> int:
        return (row.workload.input_tokens or 0) + row.workload.depth

    if other := [row for row in rows if row.workload.input_tokens and row["input_tokens"] != asked(row)]:
        listed = naming(other, lambda row: f"{row['input_tokens']:,}, not {asked(row):,}")
        message = f"The server counted another prompt length than was asked for: {listed}."
        remedy = "The rows hold its count. If that is far lower, it cuts long prompts: raise its context."
        yield about(other, "setting-changed", "warning", message, remedy, key="input_tokens")


def _bursts(rows: Sequence[Row]) -> Iterator[Finding]:
    if held := [row for row in rows if any(came_in_bursts(sample.generation) for sample in row.samples)]:
        yield about(
            held,
            "buffered-stream",
            "warning",
            f"The chunks of {naming(held)} came in bursts, so TTFT may be too high and decoding too fast.",
            "Turn off buffering in any proxy, or go round it. Speculative decoding does this too.",
        )


def _estimates(rows: Sequence[Row]) -> Iterator[Finding]:
    if uncounted := [row for row in rows if "output_tokens" in row["estimates"]]:
        yield about(
            uncounted,
            "estimated-tokens",
            "info" if all(row["finish_reason"] == "cancelled" for row in uncounted) else "warning",
            f"The server sent no usage for {naming(uncounted)}, so token counts, and the speeds that rest on "
            "them, are guessed from the text.",
            "Trust only TTFT and the whole call's time, or use a server that reports usage.",
        )


def _forced(rows: Sequence[Row]) -> Iterator[Finding]:
    natural = {(row["workload"], row["turn"]): row for row in rows if row["mode"] == "eos"}

    def twin(row: Row) -> Row | None:
        return natural.get((row["workload"], row["turn"]))

    def parting(row: Row) -> str:
        if not (other := twin(row)):
            return "end unknown"
        ended = f"ended at token {other.shown.outputs[0].token_count} in eos mode"
        rest = row["text"].removeprefix(other["text"])
        return ended if rest == row["text"] else f'{ended}, and here goes on with "{excerpt(rest, 24)}"'

    forced = [
        row
        for row in rows
        if hides_its_end(row.samples[0].generation)
        and (not (other := twin(row)) or other.shown.outputs[0].finish_reason == "stop")
    ]
    if forced:
        how = (
            "The server reaches the fixed length by forbidding end tokens, so from the first of them on its "
            "text differs from a local model's"
            if forced[0]["length_forced_by"] == "masked_eos"
            else "The server ran on past any end token, without telling where that came"
        )
        message = (
            f"{how}: {naming(forced, parting)}. What follows an answer is made up and may repeat. "
            "That is no fault of the model, and the timings hold."
        )
        remedy = "Judge the text by the eos rows, or run with --mode eos."
        yield about(forced, "forced-length", "info", message, remedy, by=forced[0]["length_forced_by"])
