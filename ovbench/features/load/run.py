"""Put each case under rising load, one level at a time. A lost worker costs one level and is replaced.

A level, stored as a `Load`, is one amount of load: so many users, an arrival rate, or a speed at which a
trace is replayed. Its requests take the workloads of a mix in turn.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ovbench.analysis.names import case_names
from ovbench.devices import ran_on_gpu
from ovbench.features.load.analysis import level_name
from ovbench.features.load.cases import fit_case_for_trace, fit_cases_for_load
from ovbench.features.load.plan import LoadPlan, left_out_levels, most_users
from ovbench.features.load.trace import read_trace
from ovbench.features.load.worker import LoadTested, Mix, apply_load, load_for_many
from ovbench.features.load.workloads import first_turns, load_workloads, mixes_of, trace_workload
from ovbench.pipelines.text.conversation import first_question
from ovbench.pipelines.text.run import WARM_UP_TOKENS, as_warm_up
from ovbench.report.results import Results, read_results
from ovbench.runner.plan_size import refuse_too_many
from ovbench.runner.run import Run, RunRequest, open_run
from ovbench.runner.session import CaseSession, PreparedCase, TrialFailedError
from ovbench.schema.errors import InputError
from ovbench.schema.load import BLOCK_TOKENS, Arrival, Load, LoadTest
from ovbench.schema.record import Schedule
from ovbench.schema.trial import Failure, Trial
from ovbench.store.writer import timestamp
from ovbench.worker.supervisor import Worker, WorkerLostError

# A level by rate or trace has no number of users, so it is warmed up with this many.
_OPEN_LOOP_WARM_UP_USERS = 4
_MOST_WARMED_PROMPTS = 16
# How long the worker may stay silent beyond a request's timeout, to work out the result of a level.
_SILENCE_GRACE_S = 60.0


class _Curve(NamedTuple):
    """A case, and the levels that it is to be measured at."""

    prepared: PreparedCase
    loads: Sequence[Load]


def execute_load(request: RunRequest, load_plan: LoadPlan) -> Results:
    """Run a whole load test, and return the results that it stored."""
    plan = request.plan
    trace_file = load_plan.trace
    if trace_file:
        trace = read_trace(Path(trace_file), plan.encoding)
        workloads = [trace_workload(plan, trace_file, trace)]
    else:
        trace = []
        workloads = load_workloads(plan, needs_answers="first_answer_ms" in dict(load_plan.slo))
    workloads, notes = first_turns(workloads)
    level_count = len(load_plan.rate or load_plan.concurrency or load_plan.speed) or 1
    refuse_too_many(
        plan, len(workloads) * level_count, load_plan.kv_cache_tokens, load_plan.max_batched_tokens
    )
    loads = []
    for workload_ids in mixes_of(workloads):
        loads += load_plan.levels(workload_ids, plan.timeout, plan.seed, trace)
    users = most_users(loads, load_plan)

    with open_run(request, workloads, folder_prefix="load-") as run:
        fit_cases_for_load(run.expansion, load_plan)
        run.prepare(users=users)
        curves = _plan_curves(run.prepared.cases, loads, trace_file, users)
        changes = {
            "plan": None,
            "schedule": Schedule(rounds=plan.rounds or 1, repeats=1),
            "loads": {load.id: load for load in loads},
            "findings": (*run.record.findings, *notes, *left_out_levels(load_plan)),
        }
        if trace_file:
            # Findings on the model concern its template and end tokens, and a trace uses neither.
            changes["model_findings"] = ()
        run.find_failures = _has_failures
        run.start(run.record.model_copy(update=changes))
        _run_rounds(curves, run)
    return read_results(run.folder)


def _plan_curves(
    cases: Sequence[PreparedCase], loads: Sequence[Load], trace_file: str | None, users: int
) -> list[_Curve]:
    """Give each case the levels all of whose workloads it can run, and leave out a case that has none.

    A curve with part of its prompts would not be the same traffic as the others.
    """
    curves = []
    for prepared in cases:
        runnable_ids = set(prepared.workloads)
        case_loads = [load for load in loads if runnable_ids.issuperset(load.workload_ids)]
        if not case_loads:
            continue
        fitted = prepared
        if trace_file:
            # The last level is the fastest, so it holds the most of the trace.
            fitted = fit_case_for_trace(prepared, trace_file, loads[-1].trace, users)
        curves.append(_Curve(fitted, case_loads))
    if not curves:
        raise InputError("no model has room for every prompt.", "Shorten the prompts, or test each apart.")
    return curves


def _has_failures(trials: Iterable[Trial]) -> bool:
    """Tell whether a trial failed, or a measured level had a failed request or completed none."""
    for trial in trials:
        if isinstance(trial.payload, Failure):
            return True
        if trial.phase == "measured" and isinstance(trial.payload, LoadTest):
            outcomes = {request.outcome for request in trial.payload.requests}
            if "completed" not in outcomes or "failed" in outcomes or "timeout" in outcomes:
                return True
    return False


def _run_rounds(curves: Sequence[_Curve], run: Run) -> None:
    """Measure every level of every case in each round, with a fresh worker for each case and round."""
    plan = run.request.plan
    names = case_names(run.record.cases)
    rounds = plan.rounds or 1
    total_levels = rounds * sum(len(curve.loads) for curve in curves)
    levels_done = 0

    def show_progress(title: str, share_of_level: float) -> None:
        run.request.progress.status(title, levels_done + share_of_level, total_levels)

    for round_number in range(1, rounds + 1):
        # Every other round is reversed, so that a machine that heats up favours no case.
        ordered_curves = curves if round_number % 2 == 1 else curves[::-1]
        for prepared, loads in ordered_curves:
            session = CaseSession(prepared, run.recorder, plan.timeout, round_number, load_for_many)
            with contextlib.closing(session):
                for load in loads:
                    title = f"{names[prepared.case_id]}: {level_name(load)}"
                    _measure_level(session, load, functools.partial(show_progress, title))
                    levels_done += 1


def _measure_level(session: CaseSession, load: Load, show_progress: Callable[[float], None]) -> None:
    """Warm up, run one level, and record both, or else the failure. Progress is the share that is done."""
    started_at = timestamp()
    try:
        show_progress(0)
        worker = session.worker()
        with session.stage("warm-up"):
            mix = _prepare_mix(worker, session.prepared, load)
            # A GPU builds kernels for each shape, and only the level itself has all of its shapes.
            if ran_on_gpu(session.prepared.case.device, session.description):
                warm_up_load, warm_up_mix = load, mix
            else:
                warm_up_load, warm_up_mix = _short_warm_up(load, mix)
            warm_up = _apply_in_worker(worker, warm_up_load, warm_up_mix, lambda _: show_progress(0))
        session.record(warm_up, workload_id=load.id, phase="warm-up", started_at=started_at)
        if all(request.outcome == "timeout" for request in warm_up.payload.requests):
            error = WorkerLostError(f"no request was answered within {load.timeout_s:g} s.", how="timeout")
            raise TrialFailedError(error, "warm-up")

        started_at = timestamp()
        with session.stage("generate"):
            # Each round has arrivals of its own, which are the same for every case.
            reseeded_load = load.model_copy(update={"seed": load.seed + session.round - 1})
            measured = _apply_in_worker(worker, reseeded_load, mix, show_progress)
        session.record(measured, workload_id=load.id, started_at=started_at)
    except TrialFailedError as failed:
        # Even a worker that lives may still hold requests, which would slow the next level.
        session.close()
        session.record(failed.failure, workload_id=load.id, started_at=started_at)


def _prepare_mix(worker: Worker, prepared: PreparedCase, load: Load) -> Mix:
    """Have the worker make the prompt of each workload that the level's requests will reach."""
    mix = []
    for workload_id in load.workload_ids[: load.requests]:
        workload = prepared.workloads[workload_id]
        prompt = worker.backend.prepare(workload, first_question(workload))
        mix.append((workload, prompt))
    return mix


def _apply_in_worker(
    worker: Worker, load: Load, mix: Mix, on_progress: Callable[[float], None]
) -> LoadTested:
    """Run a level in the worker, which gives up late requests itself and is ended only if it falls silent."""

    def on_text(share_done: str) -> None:
        on_progress(float(share_done))

    silence_s = load.timeout_s + _SILENCE_GRACE_S
    return worker.within(silence_s, on_text, text_restarts_timeout=True).call(apply_load, load, mix)


def _short_warm_up(load: Load, mix: Mix) -> tuple[Load, Mix]:
    """Make a closed loop of a few short requests, to run before a level.

    The first call of each shape is slow, and a server's connections have to be opened.
    """
    users = load.concurrency or min(_OPEN_LOOP_WARM_UP_USERS, load.max_in_flight or 1)
    if load.trace:
        users = min(users, len(load.trace))
    prompts = min(len(mix), _MOST_WARMED_PROMPTS)
    warm_up_load = Load(
        workload_ids=load.workload_ids,
        concurrency=users,
        requests=max(users, prompts),
        timeout_s=load.timeout_s,
        trace=tuple(_shortened(arrival) for arrival in load.trace[:users]),
    )
    warm_up_mix = [(as_warm_up(workload), prompt) for workload, prompt in mix]
    return warm_up_load, warm_up_mix


def _shortened(arrival: Arrival) -> Arrival:
    """Cut a trace's request down for a warm-up, with an input that it shares with no other."""
    changes = {
        "input_tokens": min(arrival.input_tokens, BLOCK_TOKENS),
        "output_tokens": min(arrival.output_tokens, WARM_UP_TOKENS),
        "blocks": (),
    }
    return arrival.model_copy(update=changes)
