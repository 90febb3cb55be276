"""Put each case under rising load, one level at a time. A lost worker costs one level and is replaced."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbench.analysis.load import level_name
from ovbench.analysis.names import case_names
from ovbench.backends.device_rules import ATTENTION, kind_of
from ovbench.measure.bench import LoadTested
from ovbench.measure.load import Mix
from ovbench.report.results import Results, read_results
from ovbench.schema.backend import Demand, Prepared, Shape
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.load import KV_CACHE_TOKENS, MAX_BATCHED_TOKENS, Load, LoadTest
from ovbench.schema.load_plan import LoadPlan
from ovbench.schema.plan import Plan, option_name
from ovbench.schema.progress import Progress
from ovbench.schema.prompt import Message
from ovbench.schema.record import Schedule
from ovbench.schema.text import counted
from ovbench.schema.trial import Failure, Phase, Process
from ovbench.store.writer import claim_folder, timestamp
from ovbench.worker.supervisor import GENAI_RUNTIME, Worker, WorkerLostError
from ovbench.workflows.expand import expand_workloads, opening_messages
from ovbench.workflows.outline import Outline, Skip, outline_plan
from ovbench.workflows.preflight import Task, preflight
from ovbench.workflows.recorder import Recorder
from ovbench.workflows.run import finish, folder_name, marking_interruption, new_record
from ovbench.workflows.servers import runtime_for
from ovbench.workflows.session import WARM_UP_TOKENS, Stage, as_failure

# An open loop has no highest concurrency to size the KV cache for, or to warm up at.
OPEN_LOOP_CACHE_REQUESTS = 64
_OPEN_LOOP_WARM_UP_USERS = 4
_MOST_WARMED_PROMPTS = 16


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
    workloads, notes = _first_turns(expand_workloads(plan))
    loads = [load for mix in _mixes(workloads) for load in load_plan.levels(mix, plan.timeout, plan.seed)]
    with claim_folder(out, f"load-{folder_name(plan)}") as writer:
        with Worker(runtime) as worker:
            outline = outline_plan(plan, workloads, worker, runtime)
            _fit_cases_for_load(outline, load_plan)
            checked = preflight(outline, worker, progress)
        checked.findings += notes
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
            _run_rounds(curves, recorder, runtime, progress)
        finish(recorder)
        if any(_has_failed(trial.payload) for trial in recorder.stored.trials if trial.phase == "measured"):
            writer.update(status="failed")
    return read_results(writer.folder)


def _first_turns(workloads: Sequence[Workload]) -> tuple[list[Workload], list[Finding]]:
    cut = [
        each.model_copy(update={"prompt": each.prompt.model_copy(update={"turns": each.prompt.turns[:1]})})
        for each in workloads
    ]
    conversations = {each.prompt.id for each in workloads if each.is_conversation}
    note = Finding(
        code="setting-changed",
        severity="info",
        message=f"Of {counted(len(conversations), 'conversation')}, only the first turn is sent.",
        evidence={"key": "turns", "used": 1},
        remedy="To send a later turn, write the earlier ones with their answers as the prompt's messages.",
    )
    return cut, [note] if conversations else []


def _mixes(workloads: Sequence[Workload]) -> list[tuple[str, ...]]:
    """The written prompts are mixed. Lengths and modes are swept, as everywhere."""
    mixes: dict[object, list[str]] = {}
    for each in workloads:
        mixes.setdefault((each.input_tokens, each.depth, each.max_new_tokens, each.mode), []).append(each.id)
    return [tuple(ids) for ids in mixes.values()]


def _fit_cases_for_load(outline: Outline, load_plan: LoadPlan) -> None:
    """Leaves out what cannot batch, and multiplies the rest by the scheduler's axes."""
    axes = {
        key: values for key in (KV_CACHE_TOKENS, MAX_BATCHED_TOKENS) if (values := getattr(load_plan, key))
    }
    if axes and all(case.model.format == "server" for case, _ in outline.cases):
        raise InputError(
            f"{option_name(next(iter(axes)))} is for a local model.",
            "A server takes that when it is started.",
        )
    cases, outline.cases = outline.cases, []
    for case, workload_ids in cases:
        if reason := _why_it_cannot_batch(case):
            outline.skips.append(Skip(case, None, reason))
            continue
        own = {} if case.model.format == "server" else axes
        for values in itertools.product(*own.values()):
            properties = case.properties | dict(zip(own, values, strict=True))
            outline.cases.append((case.model_copy(update={"properties": properties}), workload_ids))
    if not outline.cases:
        raise outline.skips[-1].reason


def _why_it_cannot_batch(case: Case) -> InputError | None:
    if kind_of(case.device) == "NPU":
        return InputError("an NPU runs one sequence at a time.", "Use a CPU or GPU, or `ovbench run`.")
    if case.properties.get(ATTENTION) == "SDPA":
        return InputError("continuous batching needs PagedAttention, not SDPA.", "Leave out --attention.")
    return None


def _has_failed(payload: object) -> bool:
    if not isinstance(payload, LoadTest):
        return False
    outcomes = {request.outcome for request in payload.requests}
    return "completed" not in outcomes or bool(outcomes & {"failed", "timeout"})


def _run_rounds(
    curves: Sequence[tuple[Task, Sequence[Load]]], recorder: Recorder, runtime: str, progress: Progress
) -> None:
    record = recorder.writer.record
    names, rounds = case_names(record.cases), record.schedule.rounds or 1
    tally = _Tally(progress, rounds * sum(len(loads) for _, loads in curves))
    for number in range(1, rounds + 1):
        # Back and forth, so that a machine that warms up favours no case.
        for task, loads in curves if number % 2 else reversed(curves):
            with contextlib.closing(_Ramp(task, _demand(task, loads), number, recorder, runtime)) as ramp:
                for load in loads:
                    tally.text = f"{names[task.case_id]}: {level_name(load)}"
                    ramp.measure(load, tally)
                    tally.done += 1


def _demand(task: Task, loads: Sequence[Load]) -> Demand:
    """Room for the most requests at once, each as long as the longest."""
    users = max(
        load.concurrency or min(filter(None, (load.requests, load.max_in_flight, OPEN_LOOP_CACHE_REQUESTS)))
        for load in loads
    )
    shapes = [Shape(**shape.model_dump() | {"batch": users}) for shape in task.demand.shapes]
    return task.demand.model_copy(update={"shapes": tuple(shapes)})


@dataclass
class _Tally:
    progress: Progress
    total: int
    done: int = 0
    text: str = ""

    def show(self, share: float = 0.0) -> None:
        self.progress.status(self.text, self.done + share, self.total)


class _Ramp:
    """One case in one round."""

    def __init__(
        self, task: Task, demand: Demand, round_number: int, recorder: Recorder, runtime: str
    ) -> None:
        self._task = task
        self._demand = demand
        self._round = round_number
        self._recorder = recorder
        self._runtime = runtime
        self._worker: Worker | None = None
        self._process_id = ""
        self._unrecorded_process: Process | None = None
        self._refusal: OvbenchError | None = None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def measure(self, load: Load, tally: _Tally) -> None:
        stage: Stage = "load"
        started_at = timestamp()
        try:
            tally.show()
            worker = self._worker or self._load()
            stage = "warm-up"
            mix = list(self._prepare(worker, load))
            warm_up = worker.apply_load(*_brief(load, mix), lambda _: tally.show())
            self._record(load, "warm-up", started_at, warm_up)
            if all(request.outcome == "timeout" for request in warm_up.test.requests):
                raise WorkerLostError(f"no request was answered within {load.timeout_s:g} s.", how="timeout")
            stage, started_at = "generate", timestamp()
            # Each round has arrivals of its own, which are the same for every case.
            drawn = load.model_copy(update={"seed": load.seed + self._round - 1})
            self._record(load, "measured", started_at, worker.apply_load(drawn, mix, tally.show))
        except OvbenchError as error:
            # Even a worker that lives may still hold requests, which would slow the next level.
            self.close()
            if stage == "load" and not isinstance(error, WorkerLostError):
                self._refusal = error
            self._record(load, "measured", started_at, as_failure(error, stage))

    def _load(self) -> Worker:
        # An error will come again. A crash may have been bad luck.
        if self._refusal:
            raise self._refusal
        worker = self._worker = Worker(self._runtime)
        self._process_id = worker.process_id
        worker.open(self._task.case, self._task.location)
        self._unrecorded_process = worker.load_for_many(self._demand)
        return worker

    def _prepare(self, worker: Worker, load: Load) -> Iterator[tuple[Workload, Prepared]]:
        for key in load.workload_ids[: load.requests]:
            workload = self._task.workloads[key]
            question = Message(role="user", content=workload.prompt.turns[0])
            yield workload, worker.prepare(workload, [*opening_messages(workload), question])

    def _record(self, load: Load, phase: Phase, started_at: str, outcome: LoadTested | Failure) -> None:
        self._recorder.add(
            outcome,
            case_id=self._task.case_id,
            workload_id=load.id,
            environment_id=self._task.interpreter.environment.id,
            process_id=self._process_id,
            process=self._unrecorded_process,
            round=self._round,
            phase=phase,
            started_at=started_at,
        )
        self._unrecorded_process = None


def _brief(load: Load, mix: Mix) -> tuple[Load, Mix]:
    """The warm-up: the first call of each shape is slow, and a server's connections have to be opened."""
    users = load.concurrency or min(_OPEN_LOOP_WARM_UP_USERS, load.max_in_flight or 1)
    level = Load(
        workload_ids=load.workload_ids,
        concurrency=users,
        requests=max(users, min(len(mix), _MOST_WARMED_PROMPTS)),
        timeout_s=load.timeout_s,
    )
    length = min(WARM_UP_TOKENS, *(workload.max_new_tokens for workload, _ in mix))
    short = {"mode": "fixed", "max_new_tokens": length}
    return level, [(workload.model_copy(update=short), prepared) for workload, prepared in mix]
