"""A load test from its plans to its Results."""

from collections.abc import Sequence
from pathlib import Path

from ovbench.report.results import Results, read_results
from ovbench.schema.errors import InputError
from ovbench.schema.load import LoadTest
from ovbench.schema.load_plan import LoadPlan
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import Schedule
from ovbench.store.writer import claim_folder
from ovbench.worker.launch import GENAI_RUNTIME
from ovbench.worker.supervisor import Worker
from ovbench.workflows.expand import expand_workloads
from ovbench.workflows.load.fitting import (
    first_turns,
    fit_cases_for_load,
    left_out_levels,
    mixes_of,
    most_users,
)
from ovbench.workflows.load.ramp import run_rounds
from ovbench.workflows.outline import outline_plan
from ovbench.workflows.plan_size import refuse_too_many
from ovbench.workflows.preflight import preflight
from ovbench.workflows.recorder import Recorder
from ovbench.workflows.run import finish, folder_name, marking_interruption, new_record
from ovbench.workflows.servers import runtime_for


def execute_load(
    plan: Plan,
    load_plan: LoadPlan,
    *,
    out: Path | None = None,
    command: Sequence[str] | None = None,
    progress: Progress | None = None,
    runtime: str = GENAI_RUNTIME,
) -> Results:
    progress, runtime = progress or Progress(), runtime_for(plan.models, runtime)
    workloads, notes = first_turns(expand_workloads(plan))
    levels = len(load_plan.rate or load_plan.concurrency) or 1
    refuse_too_many(plan, len(workloads) * levels, load_plan.kv_cache_tokens, load_plan.max_batched_tokens)
    loads = [load for mix in mixes_of(workloads) for load in load_plan.levels(mix, plan.timeout, plan.seed)]
    with claim_folder(out, f"load-{folder_name(plan)}") as writer:
        with Worker(runtime) as worker:
            outline = outline_plan(plan, workloads, worker, runtime)
            fit_cases_for_load(outline, load_plan)
            checked = preflight(outline, worker, progress, most_users(loads, load_plan))
        checked.findings += notes + left_out_levels(load_plan)
        # A curve with part of its prompts would not be the same traffic as the others.
        curves = [
            (task, own)
            for task in checked.tasks
            if (own := [load for load in loads if task.workloads.keys() >= set(load.workload_ids)])
        ]
        if not curves:
            raise InputError(
                "no model has room for every prompt.", "Shorten the prompts, or test each apart."
            )
        schedule = Schedule(rounds=plan.rounds or 1, repeats=1)
        record = checked.written_into(new_record(plan, outline, command)).model_copy(
            update={"plan": None, "schedule": schedule, "loads": {load.id: load for load in loads}}
        )
        writer.start(record)
        recorder = Recorder(writer, next(iter(record.hosts)))
        with marking_interruption(writer, resumable=False):
            run_rounds(curves, recorder, runtime, progress)
        finish(recorder)
        if any(_has_failed(trial.payload) for trial in recorder.stored.trials if trial.phase == "measured"):
            writer.update(status="failed")
    return read_results(writer.folder)


def _has_failed(payload: object) -> bool:
    if not isinstance(payload, LoadTest):
        return False
    outcomes = {request.outcome for request in payload.requests}
    return "completed" not in outcomes or bool(outcomes & {"failed", "timeout"})
