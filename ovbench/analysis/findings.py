"""The findings that any kind of model can have, and the order in which all findings are gathered.

A finding is something that a reader of the figures has to know. Each `Code` declares one kind: its name, its
severity, and the symptom, cause and cure for the manual's table. The cure is also the default remedy, but the
rules in this file each give a more specific one. `check` names the check of `doctor` that the finding fails.

A row `runs_in_worker` if our own worker process loaded its model. Otherwise a server ran the model, and the
worker was only its client.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from ovbench.analysis.noise import missed_precision, noisy_machine, unstable_timing
from ovbench.analysis.part import AnalysisPart
from ovbench.analysis.row_names import case_namer, rows_in_words
from ovbench.analysis.rows import SpeedRow, group_rows, varies
from ovbench.schema.axes import comparable_text
from ovbench.schema.case import Case
from ovbench.schema.description import Description
from ovbench.schema.finding import Code, Finding
from ovbench.schema.record import CaseFinding, Stored
from ovbench.schema.text import counted, excerpt
from ovbench.schema.trial import Failure

_LONGEST_REASON = 300
SERVER_REMEDIES = {
    "timeout": "The server stalled, or is this slow. See its log, or raise --timeout.",
    "error": "See the server's log. Nothing was retried.",
}
"""The remedy for a failed request to a server, by the cause of the failure."""

CASE_FAILED = Code(
    "case-failed",
    severity="error",
    symptom="fails",
    cause="Loading or generating raised an error, crashed or ran out of time.",
    cure="Read the message. Try `--device CPU`, or a longer `--timeout`.",
    check="answers",
)
INCOMPLETE_RUN = Code(
    "incomplete-run",
    severity="warning",
    symptom="fails",
    cause="The run was interrupted, or its `trials.jsonl` has lost trials. Rows are missing, or rest on "
    "fewer trials than planned.",
    cure="Restore that file, or give the command again with `--resume`.",
)
ATTENTION_FALLBACK = Code(
    "attention-fallback",
    severity="warning",
    symptom="figures",
    cause="PagedAttention cannot take the model, so SDPA ran instead. `doctor` reports it when the graph "
    "has no fused attention.",
    cure="Compare these rows only with other SDPA rows.",
    check="files",
)
SETTING_CHANGED = Code(
    "setting-changed",
    severity="warning",
    symptom="figures",
    cause="The runtime used another value than was asked for, such as fewer threads, or it did not use a "
    "warm compile cache. The severity is info instead of warning where an f16 KV cache became bf16, where "
    "an older OpenVINO borrows the newer tokenizer, or where a server's prompts [start with a "
    "number](servers.md#prompts-that-start-with-a-number).",
    cure="Read the rows by the value that was used.",
)


def all_findings(stored: Stored, rows: Sequence[SpeedRow], parts: Sequence[AnalysisPart]) -> list[Finding]:
    """Gather the findings about a result's rows of speed.

    The order is: the run as a whole, the models' files, each case, the noise in the timings, and last what
    `parts` add, which are the hooks of the result's pipeline and of optional features such as servers.
    """
    record = stored.record
    has_several_cases = varies(rows, "case")
    findings = [*_incomplete_run(stored), *record.findings, *missed_precision(record, rows)]
    # A run that only scores quality has no workloads. features/quality attaches these to its own rows.
    if record.workloads:
        for case_finding in record.model_findings:
            findings.append(_attach_to_rows(case_finding, rows, has_several_cases))
    # `readings` are a row's successful trials. `measured` is the same, but empty for a row of another tool.
    for case_rows in group_rows(rows, "host", "case"):
        findings += _failures(case_rows)
        findings += _changed_settings([row for row in case_rows if row.measured])
    measured_by_us = [row for row in rows if row.measured]
    findings += noisy_machine(measured_by_us)
    findings += unstable_timing(measured_by_us)
    for part in parts:
        rows_with_figures = [row for row in rows if row.readings]
        findings += part.findings(rows_with_figures)
    if has_several_cases or varies(rows, "host"):
        return _with_case_names(findings, rows)
    return findings


def _attach_to_rows(case_finding: CaseFinding, rows: Sequence[SpeedRow], has_several_cases: bool) -> Finding:
    """Point a finding that was made before there were rows at the rows of its cases.

    If it concerns several cases, its message is made to begin with their labels.
    """
    concerned = [row for row in rows if row.case_id in case_finding.case_ids]
    row_ids = tuple(row["id"] for row in concerned)
    finding = case_finding.finding.model_copy(update={"rows": row_ids})
    case_ids = {row.case_id for row in concerned}
    if has_several_cases and len(case_ids) > 1:
        labels = dict.fromkeys(row.case.label for row in concerned)
        return finding.with_prefix(", ".join(labels))
    return finding


def _with_case_names(findings: Sequence[Finding], rows: Sequence[SpeedRow]) -> list[Finding]:
    """Put the case's name before each finding about one case. Findings about several name them already."""
    name_case = case_namer(rows)
    case_names_by_row = {row["id"]: name_case(row) for row in rows}
    named = []
    for finding in findings:
        names = {case_names_by_row[row_id] for row_id in finding.rows}
        if len(names) == 1:
            named.append(finding.with_prefix(names.pop()))
        else:
            named.append(finding)
    return named


def _failures(case_rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Yield one finding for each distinct failure of a case, with the number of trials that had it."""
    all_failures = []
    for row in case_rows:
        all_failures += row.failures
    for failure, count in Counter(all_failures).items():
        failed = [row for row in case_rows if failure in row.failures]
        trials = counted(count, "trial")
        message = f"{trials} of {rows_in_words(failed)} failed at {failure.stage}: {failure.message}"
        remedy = _remedy_for(failure, case_rows[0])
        yield CASE_FAILED.about(
            failed, message, remedy, cause=failure.cause, stage=failure.stage, trials=count
        )


def _remedy_for(failure: Failure, row: SpeedRow) -> str:
    """Return the advice for a failure, whose cause is "timeout", "error", or "crash" if our worker died."""
    if not row.runs_in_worker and failure.cause in SERVER_REMEDIES:
        return SERVER_REMEDIES[failure.cause]
    if failure.cause == "timeout":
        return "Raise --timeout, or ask for fewer tokens."
    # The finding's message quotes the error, and is shown just before its remedy.
    remedy = "Change what the message names."
    if failure.cause == "crash":
        remedy = "Check that memory did not run out."
    if row.runs_in_worker and row.case.device != "CPU":
        remedy += " Check the device's driver, and try --device CPU."
    return remedy


def _changed_settings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Yield a finding for each way in which one case ran otherwise than it was asked to.

    A row's `description` is what the runtime reported after loading the model. Without it, nothing is known.
    """
    if not rows or not rows[0].description:
        return
    case = rows[0].case
    reported = rows[0].description
    if reported.fallback_reason:
        reason = excerpt(reported.fallback_reason, _LONGEST_REASON)
        message = f"PagedAttention did not load, so {reported.attention} ran: {reason}"
        remedy = f"{ATTENTION_FALLBACK.remedy} To ask for it: --attention SDPA."
        yield ATTENTION_FALLBACK.about(rows, message, remedy, reason=reported.fallback_reason)
    yield from _changed_properties(rows, case, reported)
    model = case.model
    if model.recipe and model.recipe.preset and model.weights != "int4":
        message = f"int4 was asked for, but optimum-cli's recipe left most weights as {model.weights}."
        remedy = "Read these rows as that format. --compression plain chooses groups that fit every layer."
        yield SETTING_CHANGED.about(rows, message, remedy, key="weights", asked="int4", used=model.weights)
    # With --python, a case can run in another environment, which has its own OpenVINO release.
    if case.borrows_tokenizer:
        message = (
            "This case's OpenVINO is too old for the model's tokenizer, so ovbench's own OpenVINO tokenized "
            "the prompts. The speeds are still those of the older release."
        )
        remedy = (
            "Its load time and memory leave out the tokenizer. To include it, export the model with the "
            "older release."
        )
        yield SETTING_CHANGED.with_severity("info").about(rows, message, remedy, key="tokenizer")
    if case.compile_cache == "warm" and reported.compile_cache_hit is False:
        message = (
            "The compile cache was filled beforehand, but the runtime compiled the model again, so the load "
            "time is cold."
        )
        remedy = "--attention SDPA can use the cache."
        yield SETTING_CHANGED.about(rows, message, remedy, key="compile_cache", asked="warm", used="cold")


def _changed_properties(rows: Sequence[SpeedRow], case: Case, reported: Description) -> Iterator[Finding]:
    """Yield a finding for each OpenVINO property to which the runtime gave another value than was asked."""
    asked_properties = {"INFERENCE_NUM_THREADS": case.threads, **case.properties}
    for key, asked in asked_properties.items():
        used = reported.threads if key == "INFERENCE_NUM_THREADS" else reported.effective_value(key)
        if asked is None or used is None or comparable_text(asked) == comparable_text(used):
            continue
        message = f"{key}={asked} was asked for, but the runtime used {used}."
        remedy = f"Read these rows as {key}={used}. The device or the machine does not offer the other."
        is_cache_of_same_size = key.endswith("_CACHE_PRECISION") and asked == "f16" and used == "bf16"
        code = SETTING_CHANGED.with_severity("info") if is_cache_of_same_size else SETTING_CHANGED
        yield code.about(rows, message, remedy, key=key, asked=asked, used=used)


def _incomplete_run(stored: Stored) -> Iterator[Finding]:
    """Yield a finding if the result has lost trials, or if its run did not finish.

    Trials are lost if trials.jsonl holds fewer than run.json says were stored. The status "running" means
    that the run was killed or is still going, which the files do not tell apart. Results of `compare`,
    `chat` and `load` cannot be resumed.
    """
    record = stored.record
    remedy = "Run it again."
    if record.is_resumable:
        remedy = "Give the same command with --resume and this folder as --out."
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
    yield INCOMPLETE_RUN.finding(message, remedy, status=record.status, lost_trials=stored.lost_trials)
