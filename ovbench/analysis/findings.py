"""What the rows themselves show that a reader of their figures has to know."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.about import about, naming
from ovbench.analysis.changed_text import guessing_changed_output
from ovbench.analysis.conditions import case_namer
from ovbench.analysis.diagnosis.output import broken_output
from ovbench.analysis.imported import imported_findings
from ovbench.analysis.noise import missed_precision, noisy_machine, unstable_timing
from ovbench.analysis.rows import Row, group_rows, varies
from ovbench.analysis.servers import SERVER_REMEDIES, server_findings
from ovbench.analysis.traits import spelling
from ovbench.schema.finding import Finding, most_important_first
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted, excerpt, shell_line

_MOST_EVIDENCE = 50


def all_findings(record: RunRecord, rows: Sequence[Row]) -> list[Finding]:
    found = [
        *record.findings,
        *missed_precision(record, rows),
        *imported_findings(rows),
    ]
    several_cases = varies(rows, "case")
    # Where only quality was scored, they are told of its rows instead.
    for each in () if record.exams and not record.workloads else record.model_findings:
        hit = [row for row in rows if row.case_id in each.case_ids]
        found.append(each.finding.model_copy(update={"rows": tuple(row["id"] for row in hit)}))
        if several_cases and len({row.case_id for row in hit}) > 1:
            found[-1] = _saying_whose(found[-1], {", ".join(dict.fromkeys(row.case.label for row in hit))})
    for own in group_rows(rows, "host", "case"):
        measured = [row for row in own if row.samples]
        found += [*_failures(own), *_changed_settings(measured)]
    for own in group_rows((row for row in rows if row.samples), "model", "weights", "device"):
        found += _broken_output(own)
    found += [finding for rule in _RULES for finding in rule([row for row in rows if row.samples])]
    if several_cases or varies(rows, "host"):
        name = case_namer(row.values for row in rows)
        case_of = {row["id"]: name(row.values) for row in rows}
        found = [_saying_whose(finding, {case_of[row_id] for row_id in finding.rows}) for finding in found]
    return most_important_first(found)


def _saying_whose(finding: Finding, cases: set[str]) -> Finding:
    """One that spans several cases names them itself."""
    if len(cases) != 1:
        return finding
    return finding.model_copy(update={"message": f"{min(cases)}: {finding.message}"})


def _failures(rows: Sequence[Row]) -> Iterator[Finding]:
    elsewhere = "" if rows[0].case.device == "CPU" else " Check the device's driver, and try --device CPU."
    remedies = {
        "timeout": "Raise --timeout, or ask for fewer tokens.",
        "crash": f"Check that memory did not run out.{elsewhere}",
        "error": f"Change what the message names.{elsewhere}",
    }
    remedies |= SERVER_REMEDIES if rows[0].is_served else {}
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
        + naming(
            [own[0] for own in group_rows(forced, "prompt_id", "end_token_at")],
            lambda row: f"ended at token {row['end_token_at']} of {row['output_tokens']}",
        )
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
            for row in forced[:_MOST_EVIDENCE]
        ],
    )


def _short_output(rows: Sequence[Row]) -> Iterator[Finding]:
    def shortest(row: Row) -> int:
        return min(output.token_count for sample in row.samples for output in sample.generation.outputs)

    by_remedy: dict[str, list[Row]] = {}
    for row in rows:
        forced = row["mode"] == "fixed" and row["finish_reason"] != "cancelled"
        if forced and shortest(row) < row["max_new_tokens"]:
            by_remedy.setdefault(_why_short(row), []).append(row)
    for remedy, short in by_remedy.items():
        listed = naming(short, lambda row: f"{shortest(row)} of {row['max_new_tokens']} tokens")
        message = (
            f"Fixed mode came back short: {listed}. These timings cover fewer tokens than were asked for."
        )
        yield about(short, "short-output", "warning", message, remedy, output_tokens=[*map(shortest, short)])


def _why_short(row: Row) -> str:
    if row["length_forced_by"] == "none":
        return "This server cannot force a length. Ask for a long answer, or lower --max-new-tokens."
    if row.is_served:
        return "The server ignored ignore_eos, or reached its context or token limit. Raise that."
    if row["beams"] > 1:
        return "Beam search always stops at an end token, so use --mode eos with it."
    return "The device has probably reached its length limit. Raise that, or lower --max-new-tokens."


def _broken_output(rows: Sequence[Row]) -> Iterator[Finding]:
    firsts = {row["id"]: row.shown for row in rows}
    faults = {
        key: broken_output(first.outputs[0], templated=first.templated) for key, first in firsts.items()
    }
    if broken := [row for row in rows if faults[row["id"]] and not _only_lacked_its_template(row)]:
        case = broken[0].case
        options = [] if broken[0].is_served else ["--device", case.device]
        options += ["--weights", case.model.recipe.weights] if case.model.recipe else []
        lead = "To find the cause:\n"
        if all(row.workload.formatting.raw and not row["answer"].strip() for row in broken):
            lead = "A sound chat model may end at once on a prompt without its template. If that is not it:\n"
        yield about(
            broken,
            "broken-output",
            "error",
            f"These timings are of broken output: {naming(broken, lambda row: str(faults[row['id']]))}.",
            lead + shell_line(["ovbench", "doctor", case.model.source, *options]),
            text=excerpt(broken[0]["answer"], 200),
        )


def _only_lacked_its_template(row: Row) -> bool:
    """It ended at once on bare text, as a chat model may, and what was forced after that is text."""
    is_chat_model = bool(row.description and row.description.chat_template)
    ended_at_once = row.workload.formatting.raw and not row["answer"].strip() and row["end_token_at"]
    return bool(is_chat_model and ended_at_once and row["text"].strip())


def _looping_answer(rows: Sequence[Row]) -> Iterator[Finding]:
    looping = [row for row in rows if row["answer_loop_period"] and row.workload.sampling.temperature == 0]
    if looping:
        yield about(
            looping,
            "greedy-loop",
            "info",
            "The answer itself loops, before any end token: "
            + naming(looping, lambda row: f"every {counted(row['answer_loop_period'], row.repetition_unit)}")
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

    same_input = [row for row in rows if not row.as_written]
    changing = [row for row in same_input if row.workload.sampling.temperature == 0 and variants(row) > 1]
    if changing:
        yield about(
            changing,
            "nondeterministic-output",
            "warning",
            "Greedy decoding gave different outputs for the same input: "
            + naming(changing, lambda row: f"{variants(row)} in {row['trials']} trials")
            + ". The text shown is the first trial's.",
            "A server's answers vary with its cache and its other requests. trials.jsonl has each."
            if all(row.is_served for row in changing)
            else "Compare with --device CPU --set INFERENCE_PRECISION_HINT=f32; trials.jsonl has each.",
            distinct_outputs=[variants(row) for row in changing],
        )


def _cache_hits(rows: Sequence[Row]) -> Iterator[Finding]:
    warm = [
        row
        for row in rows
        if row["cache"] == "warm"
        and row["turn"] == 1
        and not row.workload.interactive
        and (row.case.prefix_cache or not row.is_served)
    ]
    if warm:
        yield about(
            warm,
            "prefix-cache-hit",
            "info" if all(row.case.prefix_cache for row in warm) else "warning",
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
    case = rows[0].case
    for key, asked in {"INFERENCE_NUM_THREADS": case.threads, **case.properties}.items():
        used = ran.threads if key == "INFERENCE_NUM_THREADS" else ran.effective.get(key)
        if asked is not None and used is not None and spelling(asked) != spelling(used):
            message = f"{key}={asked} was asked for, but the runtime used {used}."
            remedy = f"Read these rows as {key}={used}. The device or the machine does not offer the other."
            yield about(rows, "setting-changed", "warning", message, remedy, key=key, asked=asked, used=used)
    if case.borrows_tokenizer:
        message = (
            "This OpenVINO is older than the model's tokenizer, which ours ran for it. Speeds are its own."
        )
        remedy = "Its load time and memory lack the tokenizer, unless the older release exports the model."
        yield about(rows, "setting-changed", "info", message, remedy, key="tokenizer")
    if case.compile_cache == "warm" and ran.compile_cache_hit is False:
        message = (
            "The compile cache was full, but the runtime compiled the model again, so the load time is cold."
        )
        remedy = "--attention SDPA can use the cache."
        yield about(
            rows,
            "setting-changed",
            "warning",
            message,
            remedy,
            key="compile_cache",
            asked="warm",
            used="cold",
        )


_RULES = (
    noisy_machine,
    unstable_timing,
    _short_output,
    _nondeterministic,
    guessing_changed_output,
    _cache_hits,
    server_findings,
    _forced_length,
    _looping_answer,
)
