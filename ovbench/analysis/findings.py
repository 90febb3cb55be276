"""The findings that any kind of model can have, and their order."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.noise import missed_precision, noisy_machine, unstable_timing
from ovbench.analysis.part import AnalysisPart
from ovbench.analysis.row_names import case_namer, naming
from ovbench.analysis.rows import SpeedRow, group_rows, varies
from ovbench.schema.axes import comparable_text
from ovbench.schema.finding import Code, Finding
from ovbench.schema.record import Stored
from ovbench.schema.text import counted, excerpt

SERVER_REMEDIES = {
    "timeout": "The server stalled, or is this slow. See its log, or raise --timeout.",
    "error": "See the server's log. Nothing was retried.",
}

CASE_FAILED = Code(
    "case-failed",
    "error",
    "fails",
    "Loading or generating raised an error, crashed or ran out of time.",
    "Read the message. Try `--device CPU`, or a longer `--timeout`.",
    check="answers",
)
INCOMPLETE_RUN = Code(
    "incomplete-run",
    "warning",
    "fails",
    "The run was interrupted, or its `trials.jsonl` has lost trials. Rows are missing, or rest on fewer "
    "trials than planned.",
    "Restore that file, or give the command again with `--resume`.",
)
ATTENTION_FALLBACK = Code(
    "attention-fallback",
    "warning",
    "figures",
    "PagedAttention cannot take the model, so SDPA ran instead. `doctor` reports it when the graph has no "
    "fused attention.",
    "Compare these rows only with other SDPA rows.",
    check="files",
)
SETTING_CHANGED = Code(
    "setting-changed",
    "warning",
    "figures",
    "The runtime used another value than was asked for, such as fewer threads, or it did not use a warm "
    "compile cache. It is only info where an f16 KV cache became bf16, where an older OpenVINO borrows the "
    "newer tokenizer, or where a server's prompts "
    "[start with a number](servers.md#prompts-that-start-with-a-number).",
    "Read the rows by the value that was used.",
)


def all_findings(stored: Stored, rows: Sequence[SpeedRow], parts: Sequence[AnalysisPart]) -> list[Finding]:
    record, several_cases = stored.record, varies(rows, "case")
    found = [*_incomplete(stored), *record.findings, *missed_precision(record, rows)]
    # A run without workloads has no rows of speed. The feature that makes its rows tells of them.
    for each in record.model_findings if record.workloads else ():
        hit = [row for row in rows if row.case_id in each.case_ids]
        found.append(each.finding.model_copy(update={"rows": tuple(row["id"] for row in hit)}))
        if several_cases and len({row.case_id for row in hit}) > 1:
            found[-1] = _saying_whose(found[-1], {", ".join(dict.fromkeys(row.case.label for row in hit))})
    for own in group_rows(rows, "host", "case"):
        found += [*_failures(own), *_changed_settings([row for row in own if row.measured])]
    sampled = [row for row in rows if row.measured]
    found += [*noisy_machine(sampled), *unstable_timing(sampled)]
    found += [finding for part in parts for finding in part.findings([row for row in rows if row.readings])]
    if several_cases or varies(rows, "host"):
        name = case_namer(rows)
        case_of = {row["id"]: name(row) for row in rows}
        found = [_saying_whose(finding, {case_of[row_id] for row_id in finding.rows}) for finding in found]
    return found


def _saying_whose(finding: Finding, cases: set[str]) -> Finding:
    """One that spans several cases names them itself."""
    if len(cases) != 1:
        return finding
    return finding.model_copy(update={"message": f"{min(cases)}: {finding.message}"})


def _failures(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    elsewhere = "" if rows[0].case.device == "CPU" else " Check the device's driver, and try --device CPU."
    remedies = {
        "timeout": "Raise --timeout, or ask for fewer tokens.",
        "crash": f"Check that memory did not run out.{elsewhere}",
        "error": f"Change what the message names.{elsewhere}",
    }
    if not rows[0].runs_in_worker:
        remedies |= SERVER_REMEDIES
    for failure in dict.fromkeys(failure for row in rows for failure in row.failures):
        hit = [row for row in rows if failure in row.failures]
        count = sum(row.failures.count(failure) for row in hit)
        message = f"{counted(count, 'trial')} of {naming(hit)} failed at {failure.stage}: {failure.message}"
        evidence = {"cause": failure.cause, "stage": failure.stage, "trials": count}
        yield CASE_FAILED.about(hit, message, remedies[failure.cause], **evidence)


def _changed_settings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    if not rows or not (ran := rows[0].description):
        return
    if ran.fallback_reason:
        yield ATTENTION_FALLBACK.about(
            rows,
            f"PagedAttention did not load, so {ran.attention} ran: {excerpt(ran.fallback_reason, 300)}",
            f"{ATTENTION_FALLBACK.remedy} To ask for it: --attention SDPA.",
            reason=ran.fallback_reason,
        )
    case = rows[0].case
    for key, asked in {"INFERENCE_NUM_THREADS": case.threads, **case.properties}.items():
        used = ran.threads if key == "INFERENCE_NUM_THREADS" else ran.used(key)
        if asked is not None and used is not None and comparable_text(asked) != comparable_text(used):
            message = f"{key}={asked} was asked for, but the runtime used {used}."
            remedy = f"Read these rows as {key}={used}. The device or the machine does not offer the other."
            is_as_large = key.endswith("_CACHE_PRECISION") and (asked, used) == ("f16", "bf16")
            code = SETTING_CHANGED.at("info") if is_as_large else SETTING_CHANGED
            yield code.about(rows, message, remedy, key=key, asked=asked, used=used)
    if case.model.recipe and case.model.recipe.preset and case.model.weights != "int4":
        message = f"int4 was asked for, but optimum-cli's recipe left most weights as {case.model.weights}."
        remedy = "Read these rows as that format. --compression plain chooses groups that fit every layer."
        yield SETTING_CHANGED.about(
            rows, message, remedy, key="weights", asked="int4", used=case.model.weights
        )
    if case.borrows_tokenizer:
        message = (
            "This OpenVINO is older than the model's tokenizer, which ours ran for it. Speeds are its own."
        )
        remedy = "Its load time and memory lack the tokenizer, unless the older release exports the model."
        yield SETTING_CHANGED.at("info").about(rows, message, remedy, key="tokenizer")
    if case.compile_cache == "warm" and ran.compile_cache_hit is False:
        message = (
            "The compile cache was full, but the runtime compiled the model again, so the load time is cold."
        )
        remedy = "--attention SDPA can use the cache."
        yield SETTING_CHANGED.about(rows, message, remedy, key="compile_cache", asked="warm", used="cold")


def _incomplete(stored: Stored) -> Iterator[Finding]:
    record = stored.record
    remedy = (
        "Give the same command with --resume and this folder as --out."
        if record.is_resumable
        else "Run it again."
    )
    if stored.lost_trials:
        message = (
            f"trials.jsonl has lost {counted(stored.lost_trials, 'trial')}, so rows are missing or rest on "
            "fewer trials than were measured."
        )
        remedy = f"Restore that file from a copy. Or: {remedy}"
    elif record.status in ("running", "interrupted"):
        message = "This run did not finish, so rows may be missing or rest on fewer trials than planned."
    else:
        return
    evidence = {"status": record.status, "lost_trials": stored.lost_trials}
    yield INCOMPLETE_RUN.finding(message, remedy, **evidence)
