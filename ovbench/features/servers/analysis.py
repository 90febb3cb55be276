"""Findings about what a server did or did not report, and the reasons why its rows lack some figures.

The public functions that make a single finding also serve the rows of a load test. Their `named` is the text
that names those rows in the message. A row with `runs_in_worker` is of a local model, not of a server.
Fixed mode forces an answer to its full length, and eos mode lets it stop at an end token.
"""

from collections.abc import Iterator, Sequence

from ovbench.analysis.findings import SETTING_CHANGED
from ovbench.analysis.metrics import PROCESS_METRICS
from ovbench.analysis.part import AnalysisPart
from ovbench.analysis.row_names import rows_in_words
from ovbench.analysis.rows import Row, SpeedRow, Values, group_rows
from ovbench.pipelines.text.analysis import null_reasons
from ovbench.pipelines.text.cache_findings import PREFIX_CACHE_HIT
from ovbench.pipelines.text.checks.tokens import END_TOKEN_NOT_STOP
from ovbench.pipelines.text.findings import FORCED_LENGTH
from ovbench.pipelines.text.streams import came_in_bursts, gaps_ms, hides_its_end
from ovbench.schema.finding import Code, Finding, Severity
from ovbench.schema.text import excerpt, shell_line
from ovbench.schema.trial import Exchange

_CACHE_SWITCHES = {
    "model-server": "Start it with --enable_prefix_caching false; it is on by default.",
    "vllm": "Start it with --no-enable-prefix-caching.",
    "llama-server": "Start it with --no-cache-prompt and --cache-ram 0.",
}

PREFIX_CACHE_UNKNOWN = Code(
    "prefix-cache-unknown",
    severity="info",
    symptom="serving",
    cause="The server was free to use its prompt cache, but does not report whether it did. This is a "
    "warning if you did not ask for `--prefix-cache`.",
    cure="Assume that the prompt was cached, and compare the TTFT only with other warm ones.",
)
BUFFERED_STREAM = Code(
    "buffered-stream",
    severity="warning",
    symptom="serving",
    cause="The server's answer arrived in bursts, so TTFT may be too high and TPOT too low.",
    cure="Turn off buffering in any proxy between ovbench and the server.",
)
ESTIMATED_TOKENS = Code(
    "estimated-tokens",
    severity="warning",
    symptom="serving",
    cause="The server sent no `usage`, or one that covers only part of its stream, so the token counts are "
    "estimated.",
    cure="Trust only TTFT and the time of the whole request.",
)
REPETITION_CUT = Code(
    "repetition-cut",
    severity="warning",
    symptom="repeats",
    cause="The model repeated one token until the server ended the answer, as Ollama does. The timings "
    "cover the tokens that came.",
    cure="Run `ovbench doctor URL`, or try `--repetition-penalty 1.2`.",
    spoils_output=True,
)
# A line break and the model's own end token may follow the end of a turn.
_MOST_CLOSING_TOKENS = 2


def server_findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Yield the findings about each case that is on a server."""
    server_rows = [row for row in rows if not row.runs_in_worker]
    for case_rows in group_rows(server_rows, "host", "case"):
        yield from _cache_hits(case_rows)
        yield from _uncontrolled_cache(case_rows)
        yield from _other_prompt_length(case_rows)
        yield from _stream_faults(case_rows)
        yield from _forced_length(case_rows)
        yield from _missed_turn_end(case_rows)


def unknown_cache(rows: Sequence[Row]) -> Finding:
    """Say that the prompt may have been cached. It is a warning unless the user asked for the cache."""
    severity: Severity = "info" if rows[0].case.prefix_cache else "warning"
    return PREFIX_CACHE_UNKNOWN.with_severity(severity).about(
        rows,
        "The server was free to use its prompt cache, but does not report whether it did.",
        f"{PREFIX_CACHE_UNKNOWN.remedy} vLLM reports hits with --enable-prompt-tokens-details.",
    )


def varied_prompts(rows: Sequence[Row], note: str = "") -> Finding:
    """Say that a number was put before each prompt to defeat the cache. `note` goes before the remedy."""
    message = (
        "No request can turn this server's prompt cache off, so each timed prompt started with a new number, "
        "which its input length includes."
    )
    remedy = f"{note}To time cache hits, use --prefix-cache."
    return SETTING_CHANGED.with_severity("info").about(rows, message, remedy, key="prompt")


def buffered_stream(rows: Sequence[Row], named: str) -> Finding:
    return BUFFERED_STREAM.about(
        rows,
        f"The chunks of {named} came in bursts, so TTFT may be too high and decoding too fast.",
        f"{BUFFERED_STREAM.remedy} Speculative decoding and a slow client cause bursts too.",
    )


def estimated_tokens(rows: Sequence[Row], named: str, severity: Severity = "warning") -> Finding:
    return ESTIMATED_TOKENS.with_severity(severity).about(
        rows,
        f"The server sent no usage for {named}, or one that covers only part of its stream. The token "
        "counts, and the speeds that rest on them, are estimated from what came.",
        f"{ESTIMATED_TOKENS.remedy} For exact counts, use a server that reports all of them.",
    )


def repetition_cut(rows: Sequence[Row], named: str, text: str) -> Finding:
    """Say that the server cut answers for repeating a token. `text` is one such answer."""
    doctor_command = shell_line(["ovbench", "doctor", rows[0].case.model.source])
    return REPETITION_CUT.about(
        rows,
        f"The model repeated one token until the server cut its answer: {named}. The timings cover the "
        "tokens that came.",
        f"A repetition penalty may end it. To find the cause:\n{doctor_command}",
        text=excerpt(text, 200),
    )


def _cache_hits(case_rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Warn where the server says that it took a prompt from its cache, although the user did not ask for it.

    A later turn may reuse the tokens of the turn before it. Any more must come from an earlier repeat.
    """
    reusable_tokens = {}
    for row in case_rows:
        # Without --prefix-cache, each turn of a replay is meant to be read whole.
        if row.workload.is_replay:
            continue
        next_turn = (row.workload_id, row["turn"] + 1)
        reusable_tokens[next_turn] = row["input_tokens"] + row["output_tokens"]
    rows = []
    for row in case_rows:
        if row.case.prefix_cache or row.workload.interactive:
            continue
        if _most_cached_tokens(row) > reusable_tokens.get((row.workload_id, row["turn"]), 0):
            rows.append(row)
    if not rows:
        return
    named = rows_in_words(rows, lambda row: f"{_most_cached_tokens(row):,} of {row['input_tokens']:,} tokens")
    message = f"The server took {named} from its prompt cache, so TTFT does not include reading them."
    switch = _CACHE_SWITCHES.get(rows[0]["server"], "Turn its prompt cache off.")
    remedy = f"{PREFIX_CACHE_HIT.remedy} {switch}"
    cached_tokens = [_most_cached_tokens(row) for row in rows]
    yield PREFIX_CACHE_HIT.about(rows, message, remedy, cached_tokens=cached_tokens)


def _exchanges(row: SpeedRow) -> list[Exchange]:
    """Return what was recorded about the request behind each of the row's samples."""
    return [sample.generation.exchange for sample in row.samples if sample.generation.exchange]


def _most_cached_tokens(row: SpeedRow) -> int:
    return max((exchange.cached_tokens or 0 for exchange in _exchanges(row)), default=0)


def _uncontrolled_cache(case_rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Say where the cache's use is unknown, and where prompts had to be varied to defeat it."""
    first_turns = [row for row in case_rows if row["turn"] == 1 and not row.workload.interactive]
    unknown = [row for row in first_turns if row["cache"] is None]
    if unknown:
        yield unknown_cache(unknown)
    # A row has an answer to the prompt `as_written` only if its timed prompts were varied.
    varied = [row for row in case_rows if row.as_written]
    if varied:
        yield varied_prompts(varied, "The text shown answers the prompt as written. ")


def _other_prompt_length(case_rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Say where the server counted another length than --input-tokens and --depth asked for."""

    def asked_tokens(row: SpeedRow) -> int:
        return (row.workload.input_tokens or 0) + row.workload.depth

    sized_rows = [row for row in case_rows if row.workload.input_tokens]
    rows = [row for row in sized_rows if row["input_tokens"] != asked_tokens(row)]
    if rows:
        named = rows_in_words(rows, lambda row: f"{row['input_tokens']:,}, not {asked_tokens(row):,}")
        message = f"The server counted another prompt length than was asked for: {named}."
        remedy = "The rows hold its count. If that is far lower, it cuts long prompts: raise its context."
        yield SETTING_CHANGED.about(rows, message, remedy, key="input_tokens")


def _stream_faults(case_rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Report streams that came in bursts, were cut for repeating, or had no count of their tokens."""
    buffered = [row for row in case_rows if _has_bursts(row)]
    if buffered:
        yield buffered_stream(buffered, rows_in_words(buffered))
    cut = [row for row in case_rows if _repeating_text(row) is not None]
    if cut:
        yield repetition_cut(cut, rows_in_words(cut), _repeating_text(cut[0]) or "")
    uncounted = [row for row in case_rows if "output_tokens" in row["estimates"] and row not in cut]
    if uncounted:
        # A stream that we cancelled cannot have sent its usage.
        all_cancelled = all(row["finish_reason"] == "cancelled" for row in uncounted)
        severity: Severity = "info" if all_cancelled else "warning"
        yield estimated_tokens(uncounted, rows_in_words(uncounted), severity)


def _has_bursts(row: SpeedRow) -> bool:
    return any(came_in_bursts(sample.generation) for sample in row.samples)


def _repeating_text(row: SpeedRow) -> str | None:
    """Return the text of an output that the server cut for repeating, if the row has one."""
    generations = [sample.generation for sample in row.samples]
    if row.as_written:
        generations.insert(0, row.as_written)
    for generation in generations:
        if generation.outputs[0].finish_reason == "repetition":
            return generation.outputs[0].text
    return None


def _forced_length(case_rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Explain the text of fixed mode, where the server does not show at which token the answer ended.

    A row needs no explanation if its twin in eos mode shows that the answer did not end within the length.
    """
    eos_twins = {(row["workload"], row["turn"]): row for row in case_rows if row["mode"] == "eos"}
    ends_by_row = {}
    for row in case_rows:
        if not hides_its_end(row.samples[0].generation):
            continue
        twin = eos_twins.get((row["workload"], row["turn"]))
        if twin is None:
            ends_by_row[row] = "end unknown"
        elif twin.shown.outputs[0].finish_reason == "stop":
            ends_by_row[row] = _end_in_eos_mode(row, twin)
    if not ends_by_row:
        return
    rows = list(ends_by_row)
    forced_by = rows[0]["length_forced_by"]
    if forced_by == "masked_eos":
        how = (
            "The server reaches the fixed length by forbidding end tokens, so from the first of them on its "
            "text differs from a local model's"
        )
    else:
        how = "The server ran on past any end token, without telling where that came"
    named = rows_in_words(rows, lambda row: ends_by_row[row])
    message = (
        f"{how}: {named}. What follows an answer is made up and may repeat. "
        "That is no fault of the model, and the timings hold."
    )
    yield FORCED_LENGTH.about(rows, message, by=forced_by)


def _end_in_eos_mode(row: SpeedRow, eos_twin: SpeedRow) -> str:
    """Say where a forced row's answer ended in eos mode, and how its own text goes on from there."""
    ended = f"ended at token {eos_twin.shown.outputs[0].token_count} in eos mode"
    tail = row["text"].removeprefix(eos_twin["text"])
    if tail == row["text"]:
        return ended
    return f'{ended}, and here goes on with "{excerpt(tail, 24)}"'


def _missed_turn_end(case_rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Warn where the model wrote its template's end-of-turn token, and the server let it go on."""
    description = case_rows[0].description
    served = description.server if description else None
    if not served or served.turn_end_token_id is None:
        return
    token_id = served.turn_end_token_id
    rows = [row for row in case_rows if _overrun_turn_end(row, token_id)]
    if not rows:
        return
    marker = served.turn_end_token or ""
    named = rows_in_words(rows, lambda row: f"at token {_overrun_turn_end(row, token_id)}")
    yield END_TOKEN_NOT_STOP.about(
        rows,
        f'The model ended its turn with "{excerpt(marker)}" (id {token_id}), but the '
        f"server does not stop there: {named}. The model runs on, and repeats or talks to itself.",
        "Add that id to eos_token_id in the served model's generation_config.json, or add this to the "
        f"command: {shell_line(['--stop-token', marker])}",
        end_token=marker,
        end_token_id=token_id,
    )


def _overrun_turn_end(row: SpeedRow, token_id: int) -> int | None:
    """Return the position, from 1, of an end-of-turn token that the answer ran well past.

    Return None if there is none, if the prompt had no template, or if the answer's end is unknown.
    """
    generation = row.shown
    output = generation.outputs[0]
    if not generation.templated or hides_its_end(generation):
        return None
    answer_ids = (output.token_ids or ())[: output.end_token_at]
    if token_id not in answer_ids:
        return None
    position = answer_ids.index(token_id) + 1
    tokens_after = len(answer_ids) - position
    return position if tokens_after > _MOST_CLOSING_TOKENS else None


def _row_values(row: SpeedRow) -> Values:
    """Give a server's row its `null_reasons`, which say for each missing figure why it is missing."""
    if row.runs_in_worker:
        return {}
    local_keys = ["generation_peak_rss_mb", "device_memory_mb", "joules_per_token"]
    local_keys += [metric.key for metric in PROCESS_METRICS]
    reasons = dict.fromkeys(local_keys, "a server does not report it")
    reasons["tokenize_ms"] = "the server does it, within the time to first token"
    unseen = [exchange for exchange in _exchanges(row) if exchange.first_token_time == "unseen"]
    if unseen:
        reason = "the server does not tell when the first token came"
        if unseen[0].hidden_tokens:
            reason = "the server hides the thought, and with it the first token"
        reasons |= dict.fromkeys(("ttft_ms", "prefill_tok_s", "tpot_ms", "decode_tok_s"), reason)
    has_gaps = all(gaps_ms(sample.generation) for sample in row.samples)
    has_steps = all(sample.generation.step_times_ms for sample in row.samples)
    if has_steps and not has_gaps and (row["output_tokens"] or 0) > 1:
        reasons |= dict.fromkeys(("itl_p50_ms", "itl_p99_ms"), "the server's chunks were not single tokens")
    return {"null_reasons": null_reasons(row, reasons)}


PART = AnalysisPart(row_values=_row_values, findings=server_findings)
