"""Whether a stored run may be added to, and the record to go on with."""

from ovbench.analysis.differences import setup_differences, workload_differences
from ovbench.analysis.names import case_names
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.text import listed
from ovbench.schema.trial import unresolved_failures

_FIX = "Give the same command as before, or another --out."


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
    before, wanted = stored.schedule, now.schedule
    # Where the first run chose its repeats, a default of this one does not overrule them.
    is_asked = now.plan is None or now.plan.repeats is not None or bool(stored.plan and stored.plan.repeats)
    if is_asked and wanted.repeats not in (None, before.repeats):
        raise InputError(
            f"that run has {before.repeats} repeats in each process, not {wanted.repeats}.", _FIX
        )
    limits = {"precision", "budget", "rounds"}
    if (
        stored.plan
        and now.plan
        and stored.plan.model_dump(include=limits) != now.plan.model_dump(include=limits)
    ):
        if wanted.rounds and before.rounds and wanted.rounds < before.rounds:
            raise InputError(f"that run has {before.rounds} rounds, and rounds can only be added.", _FIX)
        before = before.model_copy(update={"rounds": wanted.rounds, "rounds_needed": None})
    return stored.model_copy(
        update={"schedule": before, "plan": now.plan, "status": "running", "finished_at": None}
    )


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
    return [finding for finding in record.findings if finding.code == "case-failed"]
