"""What a server did, or did not tell, that bears on its rows."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.findings import SETTING_CHANGED
from ovbench.analysis.metrics import PROCESS_METRICS
from ovbench.analysis.part import AnalysisPart
from ovbench.analysis.row_names import naming
from ovbench.analysis.rows import Row, SpeedRow, Values, group_rows
from ovbench.pipelines.text.analysis import null_reasons
from ovbench.pipelines.text.checks.tokens import END_TOKEN_NOT_STOP
from ovbench.pipelines.text.findings import FORCED_LENGTH, PREFIX_CACHE_HIT
from ovbench.pipelines.text.metrics import came_in_bursts, gaps_ms, hides_its_end
from ovbench.schema.finding import Code, Finding, Severity
from ovbench.schema.text import excerpt, shell_line

_CACHE_SWITCHES = {
    "model-server": "Start it with --enable_prefix_caching false; it is on by default.",
    "vllm": "Start it with --no-enable-prefix-caching.",
    "llama-server": "Start it with --no-cache-prompt and --cache-ram 0.",
}

PREFIX_CACHE_UNKNOWN = Code(
    "prefix-cache-unknown",
    "info",
    "serving",
    "The server was free to use its prompt cache, but does not report whether it did. This is a warning if "
    "you did not ask for `--prefix-cache`.",
    "Assume that the prompt was cached, and compare the TTFT only with other warm ones.",
)
BUFFERED_STREAM = Code(
    "buffered-stream",
    "warning",
    "serving",
    "The server's answer arrived in bursts, so TTFT may be too high and TPOT too low.",
    "Turn off buffering in any proxy between ovbench and the server.",
)
ESTIMATED_TOKENS = Code(
    "estimated-tokens",
    "warning",
    "serving",
    "The server sent no `usage`, or one that covers only part of its stream, so the token counts are "
    "estimated.",
    "Trust only TTFT and the time of the whole request.",
)
REPETITION_CUT = Code(
    "repetition-cut",
    "warning",
    "repeats",
    "The model repeated one token until the server ended the answer, as Ollama does. The timings "
    "cover the tokens that came.",
    "Run `ovbench doctor URL`, or try `--repetition-penalty 1.2`.",
    spoils_output=True,
)
# A line break and the model's own end token may follow the end of a turn.
_MOST_CLOSING_TOKENS = 2


def server_findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    for own in group_rows((row for row in rows if not row.runs_in_worker), "host", "case"):
        yield from _cache_hits(own)
        first_turns = [row for row in own if row["turn"] == 1 and not row.workload.interactive]
        if unknown := [row for row in first_turns if row["cache"] is None]:
            yield unknown_cache(unknown)
        if varied := [row for row in own if row.as_written]:
            yield varied_prompts(varied, "The text shown answers the prompt as written. ")
        yield from _other_length(own)
        if held := [row for row in own if any(came_in_bursts(each.generation) for each in row.samples)]:
            yield buffered_stream(held, naming(held))
        cut = [row for row in own if _repeating_text(row) is not None]
        if cut:
            yield repetition_cut(cut, naming(cut), _repeating_text(cut[0]) or "")
        if uncounted := [row for row in own if "output_tokens" in row["estimates"] and row not in cut]:
            cancelled = all(row["finish_reason"] == "cancelled" for row in uncounted)
            yield estimated_tokens(uncounted, naming(uncounted), "info" if cancelled else "warning")
        yield from _forced(own)
        yield from _missed_end(own)


def unknown_cache(rows: Sequence[Row]) -> Finding:
    """This and the next four are also about the rows of a load test."""
    return PREFIX_CACHE_UNKNOWN.at("info" if rows[0].case.prefix_cache else "warning").about(
        rows,
        "The server was free to use its prompt cache, but does not report whether it did.",
        f"{PREFIX_CACHE_UNKNOWN.remedy} vLLM reports hits with --enable-prompt-tokens-details.",
    )


def varied_prompts(rows: Sequence[Row], note: str = "") -> Finding:
    message = (
        "No request can turn this server's prompt cache off, so each timed prompt started with a new number, "
        "which its input length includes."
    )
    remedy = f"{note}To time cache hits, use --prefix-cache."
    return SETTING_CHANGED.at("info").about(rows, message, remedy, key="prompt")


def buffered_stream(rows: Sequence[Row], named: str) -> Finding:
    return BUFFERED_STREAM.about(
        rows,
        f"The chunks of {named} came in bursts, so TTFT may be too high and decoding too fast.",
        f"{BUFFERED_STREAM.remedy} Speculative decoding and a slow client cause bursts too.",
    )


def estimated_tokens(rows: Sequence[Row], named: str, severity: Severity = "warning") -> Finding:
    return ESTIMATED_TOKENS.at(severity).about(
        rows,
        f"The server sent no usage for {named}, or one that covers only part of its stream. The token "
        "counts, and the speeds that rest on them, are estimated from what came.",
        f"{ESTIMATED_TOKENS.remedy} For exact counts, use a server that reports all of them.",
    )


def repetition_cut(rows: Sequence[Row], named: str, text: str) -> Finding:
    return REPETITION_CUT.about(
        rows,
        f"The model repeated one token until the server cut its answer: {named}. The timings cover the "
        "tokens that came.",
        "A repetition penalty may end it. To find the cause:\n"
        + shell_line(["ovbench", "doctor", rows[0].case.model.source]),
        text=excerpt(text, 200),
    )


def _repeating_text(row: SpeedRow) -> str | None:
    """Return the text of an output that the server cut for repeating, if the row has one."""
    for generation in (row.as_written, *(sample.generation for sample in row.samples)):
        if generation and generation.outputs[0].finish_reason == "repetition":
            return generation.outputs[0].text
    return None


def _missed_end(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    served = rows[0].description and rows[0].description.server
    if not served or served.turn_end_token_id is None:
        return

    def turn_ends_at(row: SpeedRow) -> int | None:
        generation = row.shown
        output = generation.outputs[0]
        if not generation.templated or hides_its_end(generation):
            return None
        answer_ids = (output.token_ids or ())[: output.end_token_at]
        if served.turn_end_token_id not in answer_ids:
            return None
        position = answer_ids.index(served.turn_end_token_id) + 1
        return position if len(answer_ids) - position > _MOST_CLOSING_TOKENS else None

    if missed := [row for row in rows if turn_ends_at(row)]:
        marker = served.turn_end_token or ""
        listed = naming(missed, lambda row: f"at token {turn_ends_at(row)}")
        yield END_TOKEN_NOT_STOP.about(
            missed,
            f'The model ended its turn with "{excerpt(marker)}" (id {served.turn_end_token_id}), but the '
            f"server does not stop there: {listed}. The model runs on, and repeats or talks to itself.",
            "Add that id to eos_token_id in the served model's generation_config.json, or add this to the "
            f"command: {shell_line(['--stop-token', marker])}",
            end_token=marker,
            end_token_id=served.turn_end_token_id,
        )


def _cache_hits(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """A later turn may reuse the turn before it, but not its own self from an earlier repeat."""
    held = {(row.workload_id, row["turn"] + 1): row["input_tokens"] + row["output_tokens"] for row in rows}

    def cached(row: SpeedRow) -> int:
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
        remedy = f"{PREFIX_CACHE_HIT.remedy} {switch}"
        yield PREFIX_CACHE_HIT.about(hit, message, remedy, cached_tokens=[*map(cached, hit)])


def _other_length(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    def asked(row: SpeedRow) -> int:
        return (row.workload.input_tokens or 0) + row.workload.depth

    if other := [row for row in rows if row.workload.input_tokens and row["input_tokens"] != asked(row)]:
        listed = naming(other, lambda row: f"{row['input_tokens']:,}, not {asked(row):,}")
        message = f"The server counted another prompt length than was asked for: {listed}."
        remedy = "The rows hold its count. If that is far lower, it cuts long prompts: raise its context."
        yield SETTING_CHANGED.about(other, message, remedy, key="input_tokens")


def _forced(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    natural = {(row["workload"], row["turn"]): row for row in rows if row["mode"] == "eos"}

    def twin(row: SpeedRow) -> SpeedRow | None:
        return natural.get((row["workload"], row["turn"]))

    def parting(row: SpeedRow) -> str:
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
        yield FORCED_LENGTH.about(forced, message, by=forced[0]["length_forced_by"])


def _row_values(row: SpeedRow) -> Values:
    if row.runs_in_worker:
        return {}
    of_the_worker = ("generation_peak_rss_mb", "device_memory_mb", "joules_per_token")
    reasons = dict.fromkeys(
        (*of_the_worker, *(metric.key for metric in PROCESS_METRICS)), "a server does not report it"
    )
    reasons["tokenize_ms"] = "the server does it, within the time to first token"
    exchanges = [each.generation.exchange for each in row.samples if each.generation.exchange]
    if any(each.first_token_time == "unseen" for each in exchanges):
        reasons |= dict.fromkeys(("ttft_ms", "tpot_ms"), "the server does not tell when the first token came")
    if not all(gaps_ms(each.generation) for each in row.samples) and (row["output_tokens"] or 0) > 1:
        reasons |= dict.fromkeys(("itl_p50_ms", "itl_p99_ms"), "the server's chunks were not single tokens")
    return {"null_reasons": null_reasons(row, reasons)}


PART = AnalysisPart(row_values=_row_values, findings=server_findings)
