"""Findings about the answers of a load test: broken, of the wrong length, cached, or badly streamed.

A level is one amount of load, and has one row. Each rule looks at one curve, which is the rows of one case
from the lightest level to the heaviest. A row has a `speed` if it replays a trace of real traffic. In
fixed mode, every answer is to have exactly the length that was asked for.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean

from ovbench.analysis.findings import SETTING_CHANGED
from ovbench.features.load.analysis import LoadRow, level_names
from ovbench.features.servers.analysis import (
    buffered_stream,
    estimated_tokens,
    repetition_cut,
    unknown_cache,
    varied_prompts,
)
from ovbench.pipelines.text.broken import broken_output
from ovbench.pipelines.text.cache_findings import PREFIX_CACHE_HIT
from ovbench.pipelines.text.findings import BROKEN_OUTPUT, SCHEMA_REMEDY, SHORT_OUTPUT
from ovbench.pipelines.text.streams import BURST_GAP_MS
from ovbench.pipelines.text.thinking_findings import UNFINISHED_THINKING
from ovbench.schema.finding import Finding, Severity
from ovbench.schema.load import Request
from ovbench.schema.text import shell_line
from ovbench.schema.trial import Output


def broken_answers(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Report the levels that timed broken output."""
    faults = {row: _answer_faults(row) for row in curve}
    rows = []
    for row in curve:
        # A trace's prompts are filler with no question, so a sound model may leave some answers empty.
        tolerated = row["completed"] / 2 if row["speed"] else 0
        if len(faults[row]) > tolerated:
            rows.append(row)
    if not rows:
        return
    levels = level_names(rows, lambda row: f"{len(faults[row]):,} of {row['completed']:,} answers")
    example = faults[rows[0]][0]
    message = f"These timings are of broken output at {levels}, such as {example}."
    remedy = "To find the cause:\n" + shell_line(["ovbench", "doctor", curve[0].case.model.source])
    yield BROKEN_OUTPUT.about(rows, message, remedy)


def _answer_faults(row: LoadRow) -> list[str]:
    """Say for each broken answer of a level what is wrong with it."""
    faults = []
    for request in row.requests("completed"):
        output = Output(
            token_ids=request.token_ids,
            token_count=request.output_tokens or 0,
            finish_reason="length",
            end_token_at=request.end_token_at,
            text=request.thought + request.answer,
            answer=request.answer,
            thought=request.thought,
            thinking_tokens=request.thinking_tokens,
        )
        if fault := broken_output(output):
            faults.append(fault)
    return faults


def unfinished_thinking(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Report the requests that brought thought and no answer. In fixed mode that is to be expected."""
    rows = [row for row in curve if row.unanswered]
    if not rows:
        return
    levels = level_names(rows, lambda row: f"{len(row.unanswered):,} of {row['completed']:,} requests")
    message = f"The model only thought, and gave no answer, at {levels}. The wait for the answer omits those."
    if rows[0]["mode"] == "eos":
        yield UNFINISHED_THINKING.about(rows, message)
        return
    slo = rows[0].load.slo
    severity: Severity = "warning" if slo and slo.first_answer_ms else "info"
    remedy = "To measure the wait for the answer, use --mode eos."
    if rows[0]["speed"]:
        remedy = "The trace sets the lengths, so trust TTFT and TPOT, and set no limit on first_answer."
    yield UNFINISHED_THINKING.with_severity(severity).about(rows, message, remedy)


def cut_answers(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Report the answers that a server ended because one token kept repeating."""
    rows = [row for row in curve if _cut_requests(row)]
    if not rows:
        return
    levels = level_names(rows, lambda row: f"{len(_cut_requests(row)):,} of {row['completed']:,} answers")
    example = _cut_requests(rows[0])[0]
    yield repetition_cut(rows, levels, example.answer or example.thought)


def _cut_requests(row: LoadRow) -> list[Request]:
    return [request for request in row.requests("completed") if request.cut_for_repeating]


def bursts(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Warn where most of a server's chunks came with next to no gap, which points to a buffer."""
    rows = [row for row in curve if _came_in_bursts(row)]
    if rows:
        yield buffered_stream(rows, level_names(rows))


def _came_in_bursts(row: LoadRow) -> bool:
    median_gap_ms: float | None = row["itl_p50_ms"]
    if row["clock"] != "client" or median_gap_ms is None:
        return False
    has_enough_gaps = "itl_p90_ms" not in row["too_few_samples"]
    return has_enough_gaps and median_gap_ms < BURST_GAP_MS


def short_answers(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Warn where fixed mode gave fewer tokens than were asked for. Traces have a rule of their own."""
    rows = [row for row in curve if _came_back_short(row)]
    if not rows:
        return
    levels = level_names(rows, _length_against_asked)
    message = f"Fixed mode came back short on average at {levels}, so the load was lighter than asked."
    has_schema = any(workload.prompt.json_schema for workload in rows[0].workloads)
    if has_schema and not rows[0].runs_in_worker:
        remedy = SCHEMA_REMEDY
    else:
        remedy = (
            "Lower --max-new-tokens, or give the server a larger context. Some servers cannot force a length."
        )
    yield SHORT_OUTPUT.about(rows, message, remedy)


def _came_back_short(row: LoadRow) -> bool:
    if row["mode"] != "fixed" or row["speed"]:
        return False
    if not row["completed"] or row["counts_estimated"]:
        return False
    return bool(row["output_tokens"] < _mean_asked_length(row))


def _mean_asked_length(row: LoadRow) -> float:
    """Average the lengths that the completed requests asked for, since each prompt may have its own."""
    completed = row.requests("completed")
    return fmean(row.workloads[request.workload].max_new_tokens for request in completed)


def _length_against_asked(row: LoadRow) -> str:
    asked_tokens = round(_mean_asked_length(row), 1)
    return f"{row['output_tokens']:.1f} of {asked_tokens:.10g} tokens"


def lengths_unlike_the_trace(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Warn where a replayed request's input or output was not as long as its trace says."""
    rows = [row for row in curve if _differs_from_trace(row, "input_tokens")]
    if rows:
        levels = level_names(rows, lambda row: _totals_against_trace(row, "input_tokens"))
        message = f"The inputs that were counted differ from the trace's at {levels}."
        remedy = "Only token ids give exact lengths, and text had to be sent. The rows hold the true counts."
        yield SETTING_CHANGED.about(rows, message, remedy, key="input_tokens")

    rows = [row for row in curve if _differs_from_trace(row, "output_tokens")]
    if rows:
        levels = level_names(rows, lambda row: _totals_against_trace(row, "output_tokens"))
        message = f"The answers were not as long as the trace's at {levels}, so this was another load."
        remedy = "Give the server a larger context. Some cannot force a length."
        yield SHORT_OUTPUT.about(rows, message, remedy)


def _differs_from_trace(row: LoadRow, field: str) -> bool:
    """Tell whether any request differs from its entry in the trace, in a token count that both have."""
    return any(getattr(request, field) != getattr(arrival, field) for arrival, request in row.replayed)


def _totals_against_trace(row: LoadRow, field: str) -> str:
    counted_tokens = 0
    trace_tokens = 0
    for arrival, request in row.replayed:
        counted_tokens += getattr(request, field)
        trace_tokens += getattr(arrival, field)
    return f"{counted_tokens:,} tokens for {trace_tokens:,}"


def cache_hits(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Say where prompts came from the prefix cache. It is a warning unless the user asked for that."""
    rows = [row for row in curve if row["cache"] == "warm"]
    if not rows:
        return
    if rows[0]["speed"]:
        levels = level_names(rows, lambda row: f"{row['shared_input_share']:.0%} of the input")
        message = f"TTFT leaves out what the prefix cache held of the blocks that repeat at {levels}."
    else:
        levels = level_names(rows)
        message = f"At {levels}, repeated prompts met the prefix cache, so TTFT leaves out reading them."
    severity: Severity = "info" if curve[0].case.prefix_cache else "warning"
    yield PREFIX_CACHE_HIT.with_severity(severity).about(rows, message)


def server_unknowns(curve: Sequence[LoadRow]) -> Iterator[Finding]:
    """Say where a server did not report its cache's use, could not turn it off, or sent no token counts."""
    rows = [row for row in curve if row["completed"] and not row["cache"]]
    if rows:
        yield unknown_cache(rows)
    rows = [row for row in curve if _has_prefixed_prompts(row)]
    if rows:
        yield varied_prompts(rows)
    rows = [row for row in curve if _lacks_usage(row)]
    if rows:
        yield estimated_tokens(rows, level_names(rows))


def _has_prefixed_prompts(row: LoadRow) -> bool:
    """Tell whether a number was put before the prompts, to keep them out of the server's cache."""
    return any(request.prompt_prefix for request in row.requests("completed"))


def _lacks_usage(row: LoadRow) -> bool:
    """Tell whether token counts had to be estimated, apart from answers that were cut for repeating."""
    completed = row.requests("completed")
    return any(request.counts_estimated and not request.cut_for_repeating for request in completed)
