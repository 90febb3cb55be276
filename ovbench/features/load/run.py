"""Put each case under rising load, one level at a time. A lost worker costs one level and is replaced."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from ovbench.analysis.names import case_names
from ovbench.devices import ran_on_gpu
from ovbench.features.load.analysis import level_name
from ovbench.features.load.plan import (
    LoadPlan,
    first_turns,
    fit_case_for_trace,
    fit_cases_for_load,
    left_out_levels,
    load_workloads,
    mixes_of,
    most_users,
    trace_workload,
)
from ovbench.features.load.trace import read_trace
from ovbench.features.load.worker import LoadTested, Mix, apply_load, load_for_many
from ovbench.pipelines.text.run import WARM_UP_TOKENS, brief, first_question
from ovbench.report.results import Results, read_results
from ovbench.runner.plan_size import refuse_too_many
from ovbench.runner.run import Run, RunRequest, open_run
from ovbench.runner.session import CaseSession, PreparedCase, TrialFailedError
from ovbench.schema.errors import InputError
from ovbench.schema.load import BLOCK_TOKENS, Load, LoadTest
from ovbench.schema.record import Schedule
from ovbench.schema.trial import Failure, Trial
from ovbench.store.writer import timestamp
from ovbench.worker.supervisor import WorkerLostError

# An open loop has no highest concurrency to warm up at.
_OPEN_LOOP_WARM_UP_USERS = 4
_MOST_WARMED_PROMPTS = 16
# Beyond a request's timeout, for working out the result of a level.
_SILENCE_GRACE_S = 60.0


def execute_load(request: RunRequest, load_plan: LoadPlan) -> Results:
    plan = request.plan
    file = load_plan.trace
    trace = read_trace(Path(file), plan.encoding) if file else []
    workloads, notes = first_turns([trace_workload(plan, file, trace)] if file else load_workloads(plan))
    levels = len(load_plan.rate or load_plan.concurrency or load_plan.speed) or 1
    refuse_too_many(plan, len(workloads) * levels, load_plan.kv_cache_tokens, load_plan.max_batched_tokens)
    loads = [
        load for mix in mixes_of(workloads) for load in load_plan.levels(mix, plan.timeout, plan.seed, trace)
    ]
    users = most_users(loads, load_plan)
    with open_run(request, workloads, folder_prefix="load-") as run:
        fit_cases_for_load(run.expansion, load_plan)
        run.prepare(users=users)
        # A curve with part of its prompts would not be the same traffic as the others.
        curves = [
            (fit_case_for_trace(prepared, file, loads[-1].trace, users) if file else prepared, own)
            for prepared in run.prepared.cases
            if (own := [load for load in loads if prepared.workloads.keys() >= set(load.workload_ids)])
        ]
        if not curves:
            raise InputError(
                "no model has room for every prompt.", "Shorten the prompts, or test each apart."
            )
        changes = {
            "plan": None,
            "schedule": Schedule(rounds=plan.rounds or 1, repeats=1),
            "loads": {load.id: load for load in loads},
            "findings": (*run.record.findings, *notes, *left_out_levels(load_plan)),
            # These are about templates and end tokens, and a trace uses neither.
            **({"model_findings": ()} if file else {}),
        }
        run.failures = lambda trials: any(map(_has_failed, trials))
        run.start(run.record.model_copy(update=changes))
        _run_rounds(curves, run)
    return read_results(run.folder)


def _has_failed(trial: Trial) -> bool:
    if trial.phase != "measured" or not isinstance(trial.payload, LoadTest):
        return isinstance(trial.payload, Failure)
    outcomes = {request.outcome for request in trial.payload.requests}
    return "completed" not in outcomes or bool(outcomes & {"failed", "timeout"})


def _run_rounds(curves: Sequence[tuple[PreparedCase, Sequence[Load]]], run: Run) -> None:
    plan, names = run.request.plan, case_names(run.record.cases)
    rounds, done = plan.rounds or 1, 0
    total = rounds * sum(len(loads) for _, loads in curves)

    def show(text: str, share: float) -> None:
        run.request.progress.status(text, done + share, total)

    for number in range(1, rounds + 1):
        # Back and forth, so that a machine that warms up favours no case.
        for prepared, loads in curves if number % 2 else reversed(curves):
            session = CaseSession(prepared, run.recorder, plan.timeout, number, load_for_many)
            with contextlib.closing(session):
                for load in loads:
                    title = f"{names[prepared.case_id]}: {level_name(load)}"
                    _measure(session, load, functools.partial(show, title))
                    done += 1


def _measure(session: CaseSession, load: Load, show: Callable[[float], None]) -> None:
    def apply(level: Load, mix: Mix, on_share: Callable[[float], None]) -> LoadTested:
        # The worker gives up late requests by itself. It is ended only if it falls silent.
        silence_s = level.timeout_s + _SILENCE_GRACE_S
        return worker.within(silence_s, lambda text: on_share(float(text)), renewed=True).call(
            apply_load, level, mix
        )

    started_at = timestamp()
    try:
        show(0)
        worker = session.worker()
        with session.stage("warm-up"):
            workloads = (session.prepared.workloads[key] for key in load.workload_ids[: load.requests])
            mix = [(each, worker.backend.prepare(each, first_question(each))) for each in workloads]
            # A GPU builds kernels for each shape, and only the level itself has all of its shapes.
            in_full = ran_on_gpu(session.prepared.case.device, session.description)
            warm_up = apply(*((load, mix) if in_full else _warm_up(load, mix)), lambda _: show(0))
        session.record(warm_up, workload_id=load.id, phase="warm-up", started_at=started_at)
        if all(request.outcome == "timeout" for request in warm_up.payload.requests):
            late = WorkerLostError(f"no request was answered within {load.timeout_s:g} s.", how="timeout")
            raise TrialFailedError(late, "warm-up")
        started_at = timestamp()
        with session.stage("generate"):
            # Each round has arrivals of its own, which are the same for every case.
            measured = apply(load.model_copy(update={"seed": load.seed + session.round - 1}), mix, show)
        session.record(measured, workload_id=load.id, started_at=started_at)
    except TrialFailedError as failed:
        # Even a worker that lives may still hold requests, which would slow the next level.
        session.close()
        session.record(failed.failure, workload_id=load.id, started_at=started_at)


def _warm_up(load: Load, mix: Mix) -> tuple[Load, Mix]:
    """The first call of each shape is slow, and a server's connections have to be opened."""
    users = load.concurrency or min(_OPEN_LOOP_WARM_UP_USERS, load.max_in_flight or 1)
    users = min(users, len(load.trace) or users)
    level = Load(
        workload_ids=load.workload_ids,
        concurrency=users,
        requests=max(users, min(len(mix), _MOST_WARMED_PROMPTS)),
        timeout_s=load.timeout_s,
        trace=tuple(
            each.model_copy(
                update={
                    "input_tokens": min(each.input_tokens, BLOCK_TOKENS),
                    "output_tokens": min(each.output_tokens, WARM_UP_TOKENS),
                    "blocks": (),
                }
            )
            for each in load.trace[:users]
        ),
    )
    return level, [(brief(workload), prepared) for workload, prepared in mix]
