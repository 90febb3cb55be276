"""Whether a stored run may be added to, and the record to go on with."""

from typing import Any

from ovbench.analysis.differences import setup_differences, workload_differences
from ovbench.analysis.findings import CASE_FAILED
from ovbench.analysis.names import case_names
from ovbench.host.privacy import without_home
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.options import OPTIONS, QUALITY, option_name
from ovbench.schema.plan import Plan
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.text import excerpt, listed
from ovbench.schema.trial import unresolved_failures

_FIX = "Give the same command as before, or another --out."
# Every field of a plan that is not named here has to stay as it was.
_HOW_LONG = {"rounds", "precision", "budget"}
MAY_CHANGE = {*_HOW_LONG, "timeout", "max_quality_loss"}
_FILES = {key for key, option in OPTIONS.items() if option.is_path}
_SCORING = {option.key for option in QUALITY}
_SCORING_FILES = _FILES & _SCORING
# Files may have moved, so the ids of cases and workloads compare what they hold.
# The repeats are compared with those that the stored schedule chose.
_COMPARED_LATER = (_FILES - _SCORING) | {"prompt", "repeats"}
_IN_SECONDS = {"budget", "duration", "cooldown"}


def check_same_plan(stored: RunRecord, now: Plan, *, is_scored_apart: bool) -> None:
    """Refuse a plan that asks for anything else than the stored run did.

    Scores that are made apart from the timed trials may be added to a run that has none.
    """
    if stored.plan is None or not stored.is_resumable:
        raise InputError(
            "only a result of `run`, `sweep`, `quality` or `tune` can be resumed, and that is none.",
            "Leave out --resume, and choose another --out.",
        )
    free = MAY_CHANGE | _COMPARED_LATER
    if is_scored_apart and stored.plan.wants_quality:
        free |= {*_SCORING_FILES, "quality"}
    elif is_scored_apart:
        free |= _SCORING
    elif stored.reference and now.reference:
        # `resumed` compares its content.
        free |= {"reference"}
    before = _settings(stored.plan)
    after = _settings(now)
    for key in Plan.model_fields:
        if key not in free and before.get(key) != after.get(key):
            raise InputError(
                f"that run has other settings: it had {_as_option(key, before)}, "
                f"and this command has {_as_option(key, after)}.",
                _FIX,
            )


def _settings(plan: Plan) -> dict[str, Any]:
    """Those that are not the default, as they are stored."""
    settings: dict[str, Any] = without_home(plan.model_dump(mode="json", exclude_defaults=True))
    return settings


def _as_option(key: str, settings: dict[str, Any]) -> str:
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
    if stored.fleet:
        raise InputError("that run was made by a fleet.", "Resume it with --scheduler.")
    if stored.hosts.keys() == now.hosts.keys() and stored.environments.keys() == now.environments.keys():
        return
    changes = [
        f"{what} was {then} and is {since}" for what, (then, since) in setup_differences(stored, now).items()
    ]
    what = "; ".join(changes) or "see its run.json"
    raise InputError(
        f"that run was made with another host or other library versions: {what}.",
        "Resume it where it began, or choose another --out and use `ovbench compare`.",
    )


def resumed(stored: RunRecord, now: RunRecord) -> RunRecord:
    """The record to go on with. Rounds may be added; what each round holds may not change."""
    if stored.cases.keys() != now.cases.keys():
        stored = _with_late_cases(stored, now)
    if stored.workloads.keys() != now.workloads.keys():
        what = workload_differences(stored.workloads.values(), now.workloads.values())
        raise InputError(f"that run has other workloads: they differ in {what}.", _FIX)
    if stored.reference and now.reference and stored.reference.content_hash != now.reference.content_hash:
        raise InputError(
            f"that run had another --reference, or the files of {stored.reference.source} have changed.", _FIX
        )
    before, wanted = stored.schedule, now.schedule
    # Where the first run chose its repeats, a default of this one does not overrule them.
    is_asked = now.plan is None or now.plan.repeats is not None or bool(stored.plan and stored.plan.repeats)
    if is_asked and wanted.repeats not in (None, before.repeats):
        raise InputError(
            f"that run has {before.repeats} repeats in each process, not {wanted.repeats}.", _FIX
        )
    if stored.plan and now.plan and _length(stored.plan) != _length(now.plan):
        if not _length(now.plan):
            had = " and ".join(_as_option(key, _length(stored.plan)) for key in _length(stored.plan))
            raise InputError(
                f"that run had {had}, and this command does not say how long to measure.",
                "Give that again, or more.",
            )
        if wanted.rounds and before.rounds and wanted.rounds < before.rounds:
            raise InputError(f"that run has {before.rounds} rounds, and rounds can only be added.", _FIX)
        before = before.model_copy(update={"rounds": wanted.rounds, "rounds_needed": None})
    return stored.model_copy(
        update={"schedule": before, "plan": now.plan, "status": "running", "finished_at": None}
    )


def _length(plan: Plan) -> dict[str, Any]:
    return plan.model_dump(include=_HOW_LONG, exclude_none=True)


def resumed_rounds(earlier: Stored, now: RunRecord) -> RunRecord:
    """A trial that is made up for meets another machine than the rest of its round did."""
    record = resumed(earlier.record, now)
    failed = any(trial.workload_id in record.workloads for trial in unresolved_failures(earlier.trials))
    if not failed and not earlier.lost_trials:
        return record
    schedule = record.schedule.model_copy(update={"interleaved": False, "alternated": False})
    return record.model_copy(update={"schedule": schedule})


def with_evaluations(stored: RunRecord, now: RunRecord) -> RunRecord:
    """A run that is resumed may gain scores, but not change the ones that it has."""
    if stored.exams and stored.exams.keys() != now.exams.keys():
        had = ", ".join(dict.fromkeys(evaluation.name for evaluation in stored.exams.values()))
        raise InputError(
            f"that run scores other data, or with another reference or limit. It has: {had}.",
            _FIX,
        )
    added = [finding for finding in now.findings if finding not in stored.findings]
    return stored.model_copy(update={"exams": now.exams, "findings": (*stored.findings, *added)})


def _with_late_cases(stored: RunRecord, now: RunRecord) -> RunRecord:
    """Cases whose model could not be made before, as when its download broke off, may join. No others."""
    lacking, late = stored.cases.keys() - now.cases.keys(), now.cases.keys() - stored.cases.keys()
    if lacking and (unmade := _unmade(now)):
        raise OvbenchError(f"that run cannot go on. {unmade[0].message}", unmade[0].remedy)
    if lacking or len(late) > sum(each.evidence["combinations"] for each in _unmade(stored)):
        had = listed(case_names(stored.cases).values(), 8)
        raise InputError(f"that run has other cases, or a model's files have changed. It has: {had}.", _FIX)
    return stored.model_copy(
        update={
            "cases": now.cases,
            "findings": now.findings,
            "model_findings": now.model_findings,
            "schedule": stored.schedule.model_copy(update={"interleaved": False, "alternated": False}),
        }
    )


def _unmade(record: RunRecord) -> list[Finding]:
    return CASE_FAILED.among(record.findings)
