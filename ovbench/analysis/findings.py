"""What the rows themselves show that a reader of their figures has to know."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ovbench.analysis.rows import Row, group_rows, varies
from ovbench.schema.finding import Finding, Severity, most_important_first
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted, excerpt

_NAMED_ROWS = 4


def all_findings(record: RunRecord, rows: Sequence[Row]) -> list[Finding]:
    found = [*record.findings, *_unfinished(record)]
    several_cases = varies(rows, "case")
    for own in group_rows(rows, "host", "case"):
        measured = [row for row in own if row.samples]
        for finding in (*_failures(own), *(one for rule in _RULES for one in rule(measured))):
            prefix = f"{own[0]['case']}: " if several_cases else ""
            found.append(finding.model_copy(update={"message": prefix + finding.message}))
    return most_important_first(found)


def about(
    rows: Sequence[Row], code: str, severity: Severity, message: str, remedy: str, **evidence: Any
) -> Finding:
    ids = tuple(row["id"] for row in rows)
    return Finding(code=code, severity=severity, message=message, remedy=remedy, evidence=evidence, rows=ids)


def naming(rows: Sequence[Row], detail: Callable[[Row], str] | None = None) -> str:
    names = [f'"{row["workload"]}"' + (f" ({detail(row)})" if detail else "") for row in rows]
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _NAMED_ROWS} more" if len(names) > _NAMED_ROWS else ""
    return ", ".join(names[:_NAMED_ROWS]) + more


def _unfinished(record: RunRecord) -> Iterator[Finding]:
    if record.status in ("running", "interrupted"):
        yield Finding(
            code="incomplete-run",
            severity="warning",
            message="This run did not finish, so rows may be missing or rest on fewer trials than planned.",
            evidence={"status": record.status},
            remedy="Run the command again.",
        )


def _failures(rows: Sequence[Row]) -> Iterator[Finding]:
    remedies = {
        "timeout": "Raise --timeout, or ask for fewer tokens.",
        "crash": "Check free memory and the device's driver, and try --device CPU.",
        "error": "Change the setting that the message names, or try --device CPU.",
    }
    for failure in dict.fromkeys(failure for row in rows for failure in row.failures):
        hit = [row for row in rows if failure in row.failures]
        count = sum(row.failures.count(failure) for row in hit)
        message = f"{counted(count, 'trial')} of {naming(hit)} failed at {failure.stage}: {failure.message}"
        evidence = {"cause": failure.cause, "stage": failure.stage, "trials": count}
        yield about(hit, "case-failed", "error", message, remedies[failure.cause], **evidence)


def _forced_length(rows: Sequence[Row]) -> Iterator[Finding]:
    forced = [row for row in rows if row["end_token_at"] and row["end_token_at"] < row["output_tokens"]]
    if not forced:
        return
    yield about(
        forced,
        "forced-length",
        "info",
        "Fixed mode ran on after the model had ended its answer: "
        + naming(forced, lambda row: f"ended at token {row['end_token_at']} of {row['output_tokens']}")
        + ". What follows an end token is made up and may repeat. That is no fault of the model, "
        "and the timings hold.",
        "Judge the text by the eos rows, or run with --mode eos.",
        tails=[
            {
                **{
                    key: row[key]
                    for key in ("prompt_id", "end_token_at", "output_tokens", "tail_repeat_4gram")
                },
                "tail": excerpt(row.samples[0].generation.outputs[0].tail or "", 120),
            }
            for row in forced
        ],
    )


def _short_output(rows: Sequence[Row]) -> Iterator[Finding]:
    def shortest(row: Row) -> int:
        return min(output.token_count for sample in row.samples for output in sample.generation.outputs)

    short = [
        row
        for row in rows
        if row["mode"] == "fixed"
        and row["finish_reason"] != "cancelled"
        and shortest(row) < row["max_new_tokens"]
    ]
    if short:
        yield about(
            short,
            "short-output",
            "warning",
            "Fixed mode came back short: "
            + naming(short, lambda row: f"{shortest(row)} of {row['max_new_tokens']} tokens")
            + ". These timings cover fewer tokens than were asked for.",
            "The device has probably reached its length limit. Raise that, or lower --max-new-tokens.",
            output_tokens=[shortest(row) for row in short],
        )


def _looping_answer(rows: Sequence[Row]) -> Iterator[Finding]:
    looping = [row for row in rows if row["answer_loop_period"] and row.workload.sampling.temperature == 0]
    if looping:
        yield about(
            looping,
            "greedy-loop",
            "info",
            "The answer itself loops, before any end token: "
            + naming(looping, lambda row: f"every {counted(row['answer_loop_period'], 'token')}")
            + ". Small and base models do this under greedy decoding, and so do damaged ones.",
            "Try --repetition-penalty 1.2 or --temperature 0.7.",
            text=excerpt(looping[0]["answer"], 200),
        )


def _nondeterministic(rows: Sequence[Row]) -> Iterator[Finding]:
    def variants(row: Row) -> int:
        return len(
            {
                (sample.generation.outputs[0].token_ids, sample.generation.outputs[0].text)
                for sample in row.samples
            }
        )

    changing = [row for row in rows if row.workload.sampling.temperature == 0 and variants(row) > 1]
    if changing:
        yield about(
            changing,
            "nondeterministic-output",
            "warning",
            "Greedy decoding gave different outputs for the same input: "
            + naming(changing, lambda row: f"{variants(row)} in {row['trials']} trials")
            + ". The text shown is the first trial's.",
            "Compare with --device CPU --set INFERENCE_PRECISION_HINT=f32; trials.jsonl has every output.",
            distinct_outputs=[variants(row) for row in changing],
        )


def _cache_hits(rows: Sequence[Row]) -> Iterator[Finding]:
    warm = [row for row in rows if row["cache"] == "warm" and row["turn"] == 1]
    if warm:
        yield about(
            warm,
            "prefix-cache-hit",
            "info" if warm[0].case.prefix_cache else "warning",
            f"The prompt of {naming(warm)} came from the prefix cache, so TTFT does not include reading it.",
            "Compare this TTFT only with other warm ones. Without --prefix-cache it is the cold figure.",
        )


def _changed_settings(rows: Sequence[Row]) -> Iterator[Finding]:
    if not rows or not (ran := rows[0].description):
        return
    if ran.fallback_reason:
        yield about(
            rows,
            "attention-fallback",
            "warning",
            f"PagedAttention did not load, so {ran.attention} ran: {excerpt(ran.fallback_reason, 300)}",
            f"Compare only with other {ran.attention} rows. To ask for it: --attention SDPA.",
            reason=ran.fallback_reason,
        )
    asked = rows[0].case.threads
    if asked and ran.threads and ran.threads != asked:
        yield about(
            rows,
            "setting-changed",
            "warning",
            f"{counted(asked, 'thread')} were asked for, but the runtime used {ran.threads}.",
            f"Read these rows as {counted(ran.threads, 'thread')}. Where cores have two hardware threads, "
            "--set ENABLE_HYPER_THREADING=YES allows more.",
            asked=asked,
            used=ran.threads,
        )


_RULES = (_short_output, _nondeterministic, _changed_settings, _cache_hits, _forced_length, _looping_answer)
