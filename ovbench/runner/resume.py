"""Check that --resume may add to a stored run, and make the record to go on with.

A record holds a run's plan, cases, workloads and schedule. Throughout, `stored` is that of the earlier run,
and `now` is what the present command would store if it began afresh.
"""

from collections.abc import Sequence
from typing import Any

from ovbench.analysis.differences import setup_differences, workload_differences
from ovbench.analysis.findings import CASE_FAILED
from ovbench.analysis.names import case_names
from ovbench.host.privacy import without_home
from ovbench.runner.session import PreparedCase
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.options import OPTIONS, QUALITY, option_name
from ovbench.schema.plan import Plan
from ovbench.schema.record import RunRecord, Schedule, Stored
from ovbench.schema.text import excerpt, listed
from ovbench.schema.trial import Generation, unresolved_failures

_FIX = "Give the same command as before, or another --out."
_MOST_NAMED_CASES = 8

# These are sets of a plan's fields. A field has to stay as it was, unless `check_same_plan` lets it differ.
_HOW_LONG = {"rounds", "precision", "budget"}
MAY_CHANGE = {*_HOW_LONG, "timeout", "max_quality_loss"}
_FILES = {key for key, option in OPTIONS.items() if option.is_path}
_SCORING = {option.key for option in QUALITY}
_SCORING_FILES = _FILES & _SCORING
# `resumed_record` compares these. Files may have moved, so it goes by the ids of cases and workloads, which
# are hashes of their content. The repeats are compared with those that the stored schedule chose.
_COMPARED_LATER = (_FILES - _SCORING) | {"prompt", "repeats"}
_IN_SECONDS = {"budget", "duration", "cooldown"}


def check_same_plan(stored: RunRecord, now: Plan, *, is_scored_apart: bool) -> None:
    """Refuse a plan that asks for anything else than the stored run did.

    `is_scored_apart` means that quality is scored apart from the timed trials. Such scores may be added to a
    run that has none.
    """
    if stored.plan is None or not stored.is_resumable:
        raise InputError(
            "only a result of `run`, `sweep`, `quality` or `tune` can be resumed, and that is none.",
            "Leave out --resume, and choose another --out.",
        )
    may_differ = MAY_CHANGE | _COMPARED_LATER
    if is_scored_apart and stored.plan.wants_quality:
        may_differ |= {*_SCORING_FILES, "quality"}
    elif is_scored_apart:
        may_differ |= _SCORING
    elif stored.reference and now.reference:
        # `resumed_record` compares the reference by its content.
        may_differ |= {"reference"}
    before = _settings(stored.plan)
    after = _settings(now)
    for key in Plan.model_fields:
        if key not in may_differ and before.get(key) != after.get(key):
            raise InputError(
                f"that run has other settings: it had {_as_option(key, before)}, "
                f"and this command has {_as_option(key, after)}.",
                _FIX,
            )


def _settings(plan: Plan) -> dict[str, Any]:
    """Return the plan's fields that are not at their default, in the form in which they are stored."""
    settings: dict[str, Any] = without_home(plan.model_dump(mode="json", exclude_defaults=True))
    return settings


def _as_option(key: str, settings: dict[str, Any]) -> str:
    """Word one setting as on the command line, such as "--rounds 5" or "no --budget"."""
    if key not in settings:
        return f"no {option_name(key)}"
    value = settings[key]
    if key in _IN_SECONDS:
        return f"{option_name(key)} {value:g}s"
    if key == "precision":
        return f"--precision {100 * value:g}%"
    return f"{option_name(key)} {excerpt(_as_typed(value))}"


def _as_typed(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list):
        return ",".join(map(_as_typed, value))
    if isinstance(value, dict):
        return " ".join(f"{name}={_as_typed(item)}" for name, item in value.items())
    return str(value)


def check_same_setup(stored: RunRecord, now: RunRecord) -> None:
    """Refuse to resume on another machine, or with other library versions."""
    if stored.fleet:
        raise InputError("that run was made by a fleet.", "Resume it with --scheduler.")
    if stored.hosts.keys() == now.hosts.keys() and stored.environments.keys() == now.environments.keys():
        return
    changes = []
    for name, (before, after) in setup_differences(stored, now).items():
        changes.append(f"{name} was {before} and is {after}")
    details = "; ".join(changes) or "see its run.json"
    raise InputError(
        f"that run was made with another host or other library versions: {details}.",
        "Resume it where it began, or choose another --out and use `ovbench compare`.",
    )


def resumed_record(stored: RunRecord, now: RunRecord) -> RunRecord:
    """Return the record to go on with. Rounds may be added, but what each round holds may not change."""
    if stored.cases.keys() != now.cases.keys():
        stored = _with_late_cases(stored, now)
    if stored.workloads.keys() != now.workloads.keys():
        differences = workload_differences(stored.workloads.values(), now.workloads.values())
        raise InputError(f"that run has other workloads: they differ in {differences}.", _FIX)
    if stored.reference and now.reference and stored.reference.content_hash != now.reference.content_hash:
        raise InputError(
            f"that run had another --reference, or the files of {stored.reference.source} have changed.", _FIX
        )
    _check_same_repeats(stored, now)
    schedule = _extended_schedule(stored, now)
    return stored.model_copy(
        update={"schedule": schedule, "plan": now.plan, "status": "running", "finished_at": None}
    )


def _check_same_repeats(stored: RunRecord, now: RunRecord) -> None:
    was_asked_before = stored.plan and stored.plan.repeats
    if now.plan and now.plan.repeats is None and not was_asked_before:
        # The first run chose its repeats, and a default of this one does not overrule them.
        return
    before = stored.schedule.repeats
    wanted = now.schedule.repeats
    if wanted is not None and wanted != before:
        raise InputError(f"that run has {before} repeats in each process, not {wanted}.", _FIX)


def _extended_schedule(stored: RunRecord, now: RunRecord) -> Schedule:
    """Return the stored schedule, with the new number of rounds if this command asks for another length."""
    if not stored.plan or not now.plan:
        return stored.schedule
    length_before = _length_settings(stored.plan)
    length_now = _length_settings(now.plan)
    if length_before == length_now:
        return stored.schedule
    if not length_now:
        options = " and ".join(_as_option(key, length_before) for key in length_before)
        raise InputError(
            f"that run had {options}, and this command does not say how long to measure.",
            "Give that again, or more.",
        )
    rounds_before = stored.schedule.rounds
    rounds_now = now.schedule.rounds
    if rounds_now and rounds_before and rounds_now < rounds_before:
        raise InputError(f"that run has {rounds_before} rounds, and rounds can only be added.", _FIX)
    return stored.schedule.model_copy(update={"rounds": rounds_now, "rounds_needed": None})


def _length_settings(plan: Plan) -> dict[str, Any]:
    """Return those of --rounds, --precision and --budget that were given."""
    return plan.model_dump(include=_HOW_LONG, exclude_none=True)


def resume_timed_run(earlier: Stored, now: RunRecord) -> RunRecord:
    """Return the record to go on with, and note in it if failed or lost trials will be run again."""
    record = resumed_record(earlier.record, now)
    failures = unresolved_failures(earlier.trials)
    has_timed_failure = any(trial.workload_id in record.workloads for trial in failures)
    if has_timed_failure or earlier.lost_trials:
        return record.model_copy(update={"schedule": _not_interleaved(record.schedule)})
    return record


def check_same_limits(earlier: Stored, cases: Sequence[PreparedCase]) -> None:
    """Refuse to mix two limits on tokens in one row. Only a limit that is raised for thought is in no id."""
    limits_now = {}
    for prepared in cases:
        for workload_id, workload in prepared.workloads.items():
            limits_now[prepared.case_id, workload_id] = workload.max_new_tokens
    for trial in earlier.trials:
        limit_now = limits_now.get((trial.case_id, trial.workload_id))
        if limit_now is None or not isinstance(trial.payload, Generation):
            continue
        limit_before = trial.raised_limit or earlier.record.workloads[trial.workload_id].max_new_tokens
        if limit_before != limit_now:
            raise InputError(
                f"that run had a limit of {limit_before:,} tokens where this command has {limit_now:,}. "
                "Without --max-new-tokens, a model that thinks gets a higher one.",
                _FIX,
            )


def _not_interleaved(schedule: Schedule) -> Schedule:
    """Note that some trials run long after the rest of their round, when the machine's state may differ."""
    return schedule.model_copy(update={"interleaved": False, "alternated": False})


def with_evaluations(stored: RunRecord, now: RunRecord) -> RunRecord:
    """Add this command's quality evaluations (`exams`) and findings. Refuse to change stored evaluations."""
    if stored.exams and stored.exams.keys() != now.exams.keys():
        distinct_names = dict.fromkeys(evaluation.name for evaluation in stored.exams.values())
        names = ", ".join(distinct_names)
        raise InputError(
            f"that run scores other data, or with another reference or limit. It has: {names}.",
            _FIX,
        )
    added = [finding for finding in now.findings if finding not in stored.findings]
    return stored.model_copy(update={"exams": now.exams, "findings": (*stored.findings, *added)})


def _with_late_cases(stored: RunRecord, now: RunRecord) -> RunRecord:
    """Add the cases whose model could not be made before, as when its download broke off.

    Refuse any other change of the cases.
    """
    missing_ids = stored.cases.keys() - now.cases.keys()
    late_ids = now.cases.keys() - stored.cases.keys()
    failures_now = CASE_FAILED.among(now.findings)
    if missing_ids and failures_now:
        raise OvbenchError(f"that run cannot go on. {failures_now[0].message}", failures_now[0].remedy)

    if missing_ids or len(late_ids) > _count_failed_cases(stored):
        names = listed(case_names(stored.cases).values(), _MOST_NAMED_CASES)
        raise InputError(f"that run has other cases, or a model's files have changed. It has: {names}.", _FIX)
    return stored.model_copy(
        update={
            "cases": now.cases,
            "findings": now.findings,
            "model_findings": now.model_findings,
            "schedule": _not_interleaved(stored.schedule),
        }
    )


def _count_failed_cases(record: RunRecord) -> int:
    """Count the cases that were not run because their model could not be made."""
    failures = CASE_FAILED.among(record.findings)
    return sum(finding.evidence["combinations"] for finding in failures)
