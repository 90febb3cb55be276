"""Time each case's real pipeline once, and then its operators, in rounds of fresh processes.

A "pass" is one prefill with the decode steps after it. The cases take turns pass by pass, so that they meet
the same state of the machine.
"""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ovbench.analysis.speed_rows import build_rows
from ovbench.devices import ran_on_gpu
from ovbench.features.profile import worker
from ovbench.features.profile.analysis import Profile, profiles_of, time_differences
from ovbench.features.profile.changes import compared_profiles
from ovbench.pipelines.text.conversation import first_question
from ovbench.pipelines.text.run import WARM_UP_TOKENS
from ovbench.runner.rounds import Rounds
from ovbench.runner.schedule import FEWEST_ROUNDS
from ovbench.runner.session import CaseSession, PreparedCase, Recorder, Slot, as_failure
from ovbench.schema.description import Description
from ovbench.schema.errors import OvbenchError
from ovbench.schema.operators import OperatorTimes
from ovbench.schema.trial import Failure, Generation
from ovbench.store.writer import timestamp
from ovbench.worker.supervisor import Worker

_MOST_ROUNDS = 8
# A median needs three. More would gain little, since the counters' rounding grows with every step.
_PASSES = 3
# Where a pass takes longer, a short disturbance matters little, and one pass is enough.
_LONG_PASS_S = 5.0


@dataclass
class _Pipeline:
    """How a case's real pipeline was loaded, and the steps that it took. A failure leaves no `passes`."""

    prepared: PreparedCase
    description: Description
    passes: list[worker.Pass]


class ProfileRounds(Rounds):
    def run(self) -> None:
        self._pipelines: dict[str, _Pipeline] = {}
        self.run_round(1)
        shuffler = random.Random(self.recorder.writer.record.started_at)
        for number in itertools.count(1):
            for group in self._groups(shuffler):
                pipelines = [self._pipelines[prepared.case_id] for prepared in group]
                self._profile([pipeline for pipeline in pipelines if pipeline.passes], number, shuffler)
            if not self._needs_another_round(number):
                break
        if any(any(time_differences(profile)) for profile in self._profiles()):
            # The pipelines were timed for only a moment, which other work may have hit.
            self._change_schedule(rounds=2)
            self.run_round(2)

    def _profiles(self) -> list[Profile]:
        return profiles_of(build_rows(self.recorder.stored))

    def _needs_another_round(self, finished: int) -> bool:
        if self.plan.rounds:
            return finished < self.plan.rounds
        pairs = compared_profiles(self._profiles())
        # Only a difference has an interval, for which further rounds are needed.
        if not pairs or finished >= _MOST_ROUNDS:
            return False
        if finished < FEWEST_ROUNDS:
            return True
        return self.clock.left_s > 0 and not all(compared.is_decided for compared in pairs)

    def _loads_at_once(self, sessions: Sequence[CaseSession]) -> int:
        # A profile is not about load times.
        return len(sessions)

    def _measure(
        self, sessions: Sequence[CaseSession], slots: Iterable[Slot], shuffler: random.Random
    ) -> None:
        """Time the pipelines as a run does, and keep what it takes to repeat their steps."""
        super()._measure(sessions, slots, shuffler)
        for session in sessions:
            passes = _passes_of(session) if session.loaded else []
            self._pipelines[session.prepared.case_id] = _Pipeline(
                session.prepared, session.description, passes
            )

    def _profile(self, pipelines: Sequence[_Pipeline], number: int, shuffler: random.Random) -> None:
        """Give each of these cases a fresh process, and let them take turns."""
        if not pipelines:
            return
        names = ", ".join(self._names[pipeline.prepared.case_id] for pipeline in pipelines)
        self._progress.status(f"round {number}: the operators of {names}")
        with contextlib.ExitStack() as stack:
            processes = []
            for pipeline in pipelines:
                prepared = pipeline.prepared
                child = stack.enter_context(Worker(prepared.runtime, prepared.interpreter.executable))
                processes.append(_Process(pipeline, child, self.recorder, number, self.plan.timeout))
            # All compile at once, and nothing is timed until they are done.
            for step in (_Process.begin_compiling, _Process.finish_compiling, _Process.warm_up):
                _in_turn(processes, step)
            for _ in range(_PASSES):
                started = time.monotonic()
                _in_turn(shuffler.sample(processes, len(processes)), _Process.run_passes)
                if time.monotonic() - started > _LONG_PASS_S * len(processes):
                    break
            _in_turn(processes, _Process.record_times)


def _passes_of(session: CaseSession) -> list[worker.Pass]:
    """Make a pass of the last generation of each workload."""
    generations = {}
    for trial in session.trials:
        if trial.phase == "measured" and isinstance(trial.payload, Generation):
            generations[trial.workload_id] = trial.payload

    passes = []
    for workload_id, generation in generations.items():
        workload = session.prepared.workloads[workload_id]
        prompt = session.make_input(workload, first_question(workload))
        steps = worker.Pass(
            workload_id=workload_id,
            prompt_ids=prompt.token_ids,
            output_ids=generation.outputs[0].token_ids or (),
            batch=workload.batch,
        )
        passes.append(steps)
    return passes


class _Process:
    """The worker that times one case's operators in one round."""

    def __init__(
        self, pipeline: _Pipeline, child: Worker, recorder: Recorder, round_number: int, timeout_s: float
    ) -> None:
        self.pipeline = pipeline
        self._child = child
        self._recorder = recorder
        self._round = round_number
        self._timeout_s = timeout_s
        self._started_at = timestamp()

    def begin_compiling(self) -> None:
        prepared = self.pipeline.prepared
        self._wait_until_compiled = self._child.begin(
            worker.compile_with_counters, prepared.case, prepared.location, self.pipeline.description
        )

    def finish_compiling(self) -> None:
        self._wait_until_compiled()

    def warm_up(self) -> None:
        # A GPU builds kernels for each length that it meets.
        is_whole = ran_on_gpu(self.pipeline.prepared.case.device, self.pipeline.description)
        for steps in self.pipeline.passes:
            output_ids = steps.output_ids if is_whole else steps.output_ids[:WARM_UP_TOKENS]
            self._run(steps.model_copy(update={"output_ids": output_ids}), is_warm_up=True)

    def run_passes(self) -> None:
        for steps in self.pipeline.passes:
            self._run(steps, is_warm_up=False)

    def record_times(self) -> None:
        for steps in self.pipeline.passes:
            self._record(steps, self._child.call(worker.operator_times, steps.workload_id))

    def record_failure(self, error: OvbenchError) -> None:
        """Store the failure, and take the case out of all that follows."""
        for steps in self.pipeline.passes:
            self._record(steps, as_failure(error, "profile"))
        self.pipeline.passes = []

    def _run(self, steps: worker.Pass, *, is_warm_up: bool) -> None:
        self._child.within(self._timeout_s).call(worker.run_pass, steps, is_warm_up)

    def _record(self, steps: worker.Pass, outcome: OperatorTimes | Failure) -> None:
        prepared = self.pipeline.prepared
        self._recorder.add(
            outcome,
            case_id=prepared.case_id,
            workload_id=steps.workload_id,
            environment_id=prepared.interpreter.environment.id,
            process_id=self._child.process_id,
            round=self._round,
            phase="profiled",
            started_at=self._started_at,
        )


def _in_turn(processes: Iterable[_Process], step: Callable[[_Process], None]) -> None:
    """Let each process that has not failed take a step. An error costs only that one's case."""
    for process in processes:
        if not process.pipeline.passes:
            continue
        try:
            step(process)
        except OvbenchError as error:
            process.record_failure(error)
