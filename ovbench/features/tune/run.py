"""Tune one model: which candidates there are, and the run that tries them."""

from collections.abc import Sequence
from dataclasses import replace

from ovbench.devices import kind_of, runs_on_cpu_threads
from ovbench.features.tune.candidates import changes_of
from ovbench.features.tune.tuner import Tuner
from ovbench.host.machine import describe_host
from ovbench.models.recipe import BEST_FOR_ITS_TIME
from ovbench.models.resolve import locate
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.report.results import Results, read_results
from ovbench.runner.expand import Expansion
from ovbench.runner.prepare import PreparedRun
from ovbench.runner.run import RunRequest, open_run
from ovbench.schema.axes import NAMED_PROPERTIES
from ovbench.schema.base import content_id
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.plan import Plan, split_label
from ovbench.schema.record import Aim, RunRecord, Schedule, Stored, Tuning
from ovbench.schema.trial import Failure, Trial
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

_BUDGET_S = 600.0
_THROUGHPUT_BATCH = 8
_GROUP_SIZE = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_THREADS = "INFERENCE_NUM_THREADS"


def tune(request: RunRequest, aim: Aim) -> Results:
    """The plan's lists are the values to try. Exports and checks come before its budget begins."""
    plan = _with_workload_defaults(request.plan, aim)
    plan = _widened(plan, aim, request.runtime)
    with open_run(replace(request, plan=plan), expand_workloads(plan)) as run:
        _leave_settings_open(request.plan, run.expansion)
        asked_first, _ = run.expansion.cases[0]
        run.prepare()
        _need_the_defaults(asked_first, run.prepared)
        run.failures = lambda trials: _failures(run.writer.record, trials)
        run.start(_with_space(run.record, aim, run.prepared), _resumed)
        Tuner(run).run()
    return read_results(run.folder)


def _with_workload_defaults(plan: Plan, aim: Aim) -> Plan:
    if aim.goal != "ttft" and min(plan.max_new_tokens) < 2:
        raise InputError("a single token has no decode speed.", "Raise --max-new-tokens, or use --goal ttft.")
    batched = aim.goal == "throughput" and "batch" not in plan.model_fields_set
    # Prompt lookup guesses a forced tail far better than any answer.
    chosen = {"mode": "eos", "quality": True, "budget": plan.budget or _BUDGET_S}
    return plan.model_copy(update=chosen | ({"batch": (_THROUGHPUT_BATCH,)} if batched else {}))


def _widened(plan: Plan, aim: Aim, runtime: str) -> Plan:
    """With values to try for each setting that the user left open."""
    source = locate(split_label(plan.models[0])[1], trust_remote_code=plan.trust_remote_code)
    if not source.runs_in_worker:
        raise InputError("a server's settings are its own.", "Give tune a model's files or its Hub id.")
    host, devices = describe_host(), plan.device if "device" in plan.model_fields_set else _devices(runtime)
    usual: dict[str, tuple[object, ...]] = {"attention": ("PA", "SDPA"), "kv_precision": ("u8", "f16")}
    properties: dict[str, tuple[object, ...]] = {_GROUP_SIZE: (0, 32, 64)}
    if source.needs_export:
        usual["weights"] = ("int8", "int4")
    if source.needs_export and not plan.weights:
        usual["compression"] = (BEST_FOR_ITS_TIME,)
    if any(runs_on_cpu_threads(device.upper()) for device in devices):
        cores = min(filter(None, (host.physical_cores, host.usable_cores)), default=1)
        usual["threads"] = tuple(dict.fromkeys(max(1, cores * quarters // 4) for quarters in (4, 3, 2)))
        usual["pinning"] = (True, False)
        if len(devices) == 1 and (host.logical_cores or 0) > (host.physical_cores or 0):
            properties["ENABLE_HYPER_THREADING"] = (True, False)
    names = {**NAMED_PROPERTIES, "threads": _THREADS}
    axes = {
        key: values
        for key, values in usual.items()
        if not getattr(plan, key)
        and names.get(key) not in plan.set
        and (len(values) > 1 or key == "compression")
    }
    lookup = any(plan.prompt_lookup) if plan.prompt_lookup else aim.goal != "ttft"
    return plan.model_copy(
        update={
            **axes,
            "device": devices,
            "set": properties | plan.set,
            "prompt_lookup": (False, True) if lookup else (False,),
        }
    )


def _devices(runtime: str) -> tuple[str, ...]:
    """An NPU gives no log-probabilities, so it could not win."""
    with Worker(runtime) as worker:
        return (
            "CPU",
            *(one.name for one in worker.call(calls.environment).devices if kind_of(one.name) == "GPU"),
        )


def _leave_settings_open(plan: Plan, expansion: Expansion) -> None:
    """One value fixes a setting. A list is tried beside the runtime's choice. The defaults come first."""
    lists = {name: getattr(plan, key) for key, name in NAMED_PROPERTIES.items()} | plan.set
    cases = {case.id: (case, workloads) for case, workloads in expansion.cases}
    for name in [name for name, values in {_THREADS: plan.threads, **lists}.items() if len(values) > 1]:
        opened = ((_without(case, name), workloads) for case, workloads in cases.values())
        cases = {case.id: (case, workloads) for case, workloads in opened} | cases
    # Nobody asked for the impossible combinations one by one.
    expansion.cases, expansion.skips = list(cases.values()), []


def _without(case: Case, name: str) -> Case:
    if name == _THREADS and case.threads:
        return case.model_copy(update={"threads": None})
    properties = {key: value for key, value in case.properties.items() if key != name}
    return case.model_copy(update={"properties": properties})


def _need_the_defaults(asked: Case, prepared: PreparedRun) -> None:
    """Otherwise another case would quietly take their place."""
    first = prepared.cases[0].case
    changed = {key for key, _ in changes_of(asked, first)}
    if changed & {"weights", "device"} or asked.properties != first.properties:
        skipped = prepared.findings[0]
        raise OvbenchError(f"the defaults cannot run. {skipped.message}", skipped.remedy)


def _with_space(record: RunRecord, aim: Aim, prepared: PreparedRun) -> RunRecord:
    first = prepared.cases[0]
    ids = sorted({each.case_id for each in prepared.cases})
    return record.model_copy(
        update={
            "tuning": Tuning(
                aim=aim,
                space_id=content_id(ids),
                candidates=len(ids),
                defaults_id=first.case_id,
                defaults_location=first.location,
            ),
            "cases": {first.case_id: first.case},
            "model_findings": (),
            # One process tells more than one repeat, since processes differ more.
            "schedule": Schedule(repeats=1, sets_aside=True),
        }
    )


def _resumed(earlier: Stored, now: RunRecord) -> RunRecord:
    """Only the budget may change."""
    stored = earlier.record
    before, wanted = stored.tuning, now.tuning
    assert wanted
    if not before:
        problem = "was not made by `ovbench tune`"
    elif before.aim != wanted.aim:
        problem = (
            f"has --goal {before.aim.goal} and --max-quality-loss {100 * before.aim.max_quality_loss:g}%"
        )
    elif (before.space_id, before.defaults_id) != (wanted.space_id, wanted.defaults_id):
        problem = "tried other settings, or the model's files have changed"
    elif stored.workloads.keys() != now.workloads.keys():
        problem = "has other prompts or lengths"
    else:
        return stored.model_copy(update={"plan": now.plan, "status": "running", "finished_at": None})
    raise InputError(f"that run {problem}.", "Give the same command as before, or another --out.")


def _failures(record: RunRecord, trials: Sequence[Trial]) -> list[Trial]:
    """That a candidate fails in the search is part of the answer."""
    tuning = record.tuning
    assert tuning
    ids = {tuning.defaults_id, *((tuning.final.defaults_id, tuning.final.tuned_id) if tuning.final else ())}
    timed = (trial for trial in trials if trial.case_id in ids and trial.workload_id in record.workloads)
    return [trial for trial in timed if isinstance(trial.payload, Failure)]
