"""Set up the run that tunes one model, or resume it, and hand it to the `Tuner`.

Each case of the run is a candidate. The first is the defaults, which every other is compared with.
"""

from collections.abc import Sequence
from dataclasses import replace

from ovbench.features.tune.candidates import changes_of
from ovbench.features.tune.space import add_cases_with_settings_unset, with_usual_values
from ovbench.features.tune.tuner import Tuner
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.report.results import Results, read_results
from ovbench.runner.prepare import PreparedRun
from ovbench.runner.run import RunRequest, open_run
from ovbench.schema.base import content_id
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.plan import Plan
from ovbench.schema.record import Aim, RunRecord, Schedule, Stored, Tuning
from ovbench.schema.trial import Failure, Trial

_DEFAULT_BUDGET_S = 600.0
_THROUGHPUT_BATCH = 8


def tune(request: RunRequest, aim: Aim) -> Results:
    """Search for the settings that serve the aim best, confirm them, and return the stored results.

    The plan's lists are the values to try. Exports and checks come before its budget begins.
    """
    plan = _with_workload_defaults(request.plan, aim)
    plan = with_usual_values(plan, aim, request.runtime)
    # Thought is as quick to write as an answer, and waiting for its end would use up the budget.
    workloads = expand_workloads(plan, may_raise_limit=False)
    with open_run(replace(request, plan=plan), workloads) as run:
        add_cases_with_settings_unset(request.plan, run.expansion)
        defaults, _ = run.expansion.cases[0]
        run.prepare()
        _check_defaults_can_run(defaults, run.prepared)
        run.find_failures = lambda trials: _failures(run.writer.record, trials)
        run.start(_starting_record(run.record, aim, run.prepared), _resumed_record)
        Tuner(run).run()
    return read_results(run.folder)


def _with_workload_defaults(plan: Plan, aim: Aim) -> Plan:
    """Set the mode, scoring, budget and batch that tuning for this aim needs."""
    if aim.goal != "ttft" and min(plan.max_new_tokens) < 2:
        raise InputError("a single token has no decode speed.", "Raise --max-new-tokens, or use --goal ttft.")
    # Answers stop at their end token. Text forced beyond it is so predictable that it flatters prompt lookup.
    changes = {"mode": "eos", "quality": True, "budget": plan.budget or _DEFAULT_BUDGET_S}
    if aim.goal == "throughput" and "batch" not in plan.model_fields_set:
        changes["batch"] = (_THROUGHPUT_BATCH,)
    return plan.model_copy(update=changes)


def _check_defaults_can_run(defaults: Case, prepared: PreparedRun) -> None:
    """Raise if preparing the run left the defaults out, since another case would quietly take their place."""
    first = prepared.cases[0].case
    changed_keys = {key for key, _ in changes_of(defaults, first)}
    if "weights" in changed_keys or "device" in changed_keys or defaults.properties != first.properties:
        skipped = prepared.findings[0]
        raise OvbenchError(f"the defaults cannot run. {skipped.message}", skipped.remedy)


def _starting_record(record: RunRecord, aim: Aim, prepared: PreparedRun) -> RunRecord:
    """Make the record that a tuning run starts with, whose only case is that of the defaults."""
    defaults = prepared.cases[0]
    case_ids = sorted({case.case_id for case in prepared.cases})
    tuning = Tuning(
        aim=aim,
        space_id=content_id(case_ids),
        candidates=len(case_ids),
        defaults_id=defaults.case_id,
        defaults_location=defaults.location,
    )
    changes = {
        "tuning": tuning,
        "cases": {defaults.case_id: defaults.case},
        "model_findings": (),
        # Timings vary more between processes than within one, so time is better spent on more processes.
        "schedule": Schedule(repeats=1, sets_aside=True),
    }
    return record.model_copy(update=changes)


def _resumed_record(earlier: Stored, new_record: RunRecord) -> RunRecord:
    """Return the earlier run's record to go on with, or raise if more than its budget was changed."""
    if difference := _how_it_differs(earlier.record, new_record):
        raise InputError(f"that run {difference}.", "Give the same command as before, or another --out.")
    changes = {"plan": new_record.plan, "status": "running", "finished_at": None}
    return earlier.record.model_copy(update=changes)


def _how_it_differs(old_record: RunRecord, new_record: RunRecord) -> str | None:
    """Complete "that run ..." with what keeps the old run from being resumed, or return None."""
    old = old_record.tuning
    new = new_record.tuning
    assert new
    if not old:
        return "was not made by `ovbench tune`"
    if old.aim != new.aim:
        return f"has --goal {old.aim.goal} and --max-quality-loss {100 * old.aim.max_quality_loss:g}%"
    if old.space_id != new.space_id or old.defaults_id != new.defaults_id:
        return "tried other settings, or the model's files have changed"
    if old_record.workloads.keys() != new_record.workloads.keys():
        return "has other prompts or lengths"
    return None


def _failures(record: RunRecord, trials: Sequence[Trial]) -> list[Trial]:
    """Return the failures that make the run fail: those in timing the defaults or in the final rounds.

    That another candidate fails in the search is part of the answer.
    """
    tuning = record.tuning
    assert tuning
    essential_ids = {tuning.defaults_id}
    if tuning.final:
        essential_ids |= {tuning.final.defaults_id, tuning.final.tuned_id}
    failures = []
    for trial in trials:
        is_timing = trial.workload_id in record.workloads
        if is_timing and trial.case_id in essential_ids and isinstance(trial.payload, Failure):
            failures.append(trial)
    return failures
