"""Measure a profile: in each round, every case's process times the real pipeline, and then its operators.

A "pass" is one prefill with the decode steps after it. The cases take turns pass by pass, so that they meet
the same state of the machine.
"""

import contextlib
import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ovbench.analysis.speed_rows import build_rows
from ovbench.devices import VIRTUAL, kind_of, ran_on_gpu
from ovbench.features.profile import worker
from ovbench.features.profile.analysis import profiles_of
from ovbench.features.profile.changes import compared_profiles
from ovbench.pipelines.text.conversation import first_question
from ovbench.pipelines.text.run import WARM_UP_TOKENS
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.report.results import Results, read_results
from ovbench.runner.rounds import Rounds
from ovbench.runner.run import RunRequest, open_run
from ovbench.runner.schedule import FEWEST_ROUNDS
from ovbench.runner.session import CaseSession, Slot, TrialFailedError
from ovbench.schema.address import is_address
from ovbench.schema.errors import InputError
from ovbench.schema.plan import Plan, parse_plan, split_label
from ovbench.schema.record import Schedule
from ovbench.schema.trial import Generation
from ovbench.store.writer import timestamp

_DEFAULT_INPUT_TOKENS = 128
# The prefill gives the first, and three stretches of eight decode steps give the rest.
_NEW_TOKENS = 25
_MOST_ROUNDS = 8
# A median needs three. The counters' rounding grows with the steps that a process has taken.
_PASSES = 3
# Where a pass takes longer, a short disturbance matters little, and one pass is enough.
_LONG_PASS_S = 5.0
_TIME_IT_INSTEAD = "`ovbench run` times it as a whole."


def profile_plan(values: Mapping[str, object]) -> Plan:
    """Make the plan of a profile from the user's options. Refuse a server before anything is sent to it."""
    fixed_values = {"mode": "fixed", "max_new_tokens": _NEW_TOKENS, "repeats": 1}
    plan = parse_plan({"input_tokens": _DEFAULT_INPUT_TOKENS, **values, **fixed_values})
    for model in plan.models:
        _, place = split_label(model)
        if is_address(place):
            raise InputError(
                "a server does not show the times of its operators.",
                f"Profile the model that it serves, on its machine. {_TIME_IT_INSTEAD}",
            )
    for device in plan.device:
        _check_device(device)
    return plan


def _check_device(device: str) -> None:
    if kind_of(device) == "NPU":
        raise InputError(
            "an NPU runs a model only inside GenAI's pipeline, which gives no times of operators.",
            f"Profile it on a CPU or a GPU. {_TIME_IT_INSTEAD}",
        )
    if kind_of(device) in VIRTUAL:
        raise InputError(
            f"{device} may move or split a model, so its times would not be those of one device.",
            "Name a CPU or a GPU: see `ovbench devices`.",
        )


def execute_profile(request: RunRequest) -> Results:
    """Carry out a plan from `profile_plan`, and return the results that it stored."""
    workloads = expand_workloads(request.plan)
    with open_run(request, workloads, folder_prefix="profile-") as run:
        run.prepare()
        schedule = Schedule(rounds=request.plan.rounds, repeats=1, sets_aside=True)
        run.start(run.record.model_copy(update={"schedule": schedule}))
        run.measure(_ProfileRounds)
    return read_results(run.folder)


class _ProfileRounds(Rounds):
    def _needs_another_round(self, finished: int) -> bool:
        if finished < FEWEST_ROUNDS:
            return True
        if finished >= _MOST_ROUNDS or self._affordable_rounds(finished) <= finished:
            return False
        profiles = profiles_of(build_rows(self.recorder.stored))
        return not all(compared.is_decided for compared in compared_profiles(profiles))

    def _loads_at_once(self, sessions: Sequence[CaseSession]) -> int:
        # A profile is not about load times.
        return len(sessions)

    def _measure(
        self, sessions: Sequence[CaseSession], slots: Iterable[Slot], shuffler: random.Random
    ) -> None:
        """Time the pipelines as a run does, and then the operators in the same processes."""
        super()._measure(sessions, slots, shuffler)
        subjects = [_Subject(session, self.plan.timeout) for session in sessions]
        for subject in subjects:
            subject.begin_compiling()
        for subject in subjects:
            self._show_progress(subject.session, "compiling with counters")
            subject.finish_compiling()
        for subject in subjects:
            self._show_progress(subject.session, "timing its operators")
            subject.warm_up()
        for _ in range(_PASSES):
            started = time.monotonic()
            for subject in shuffler.sample(subjects, len(subjects)):
                self._show_progress(subject.session, "timing its operators")
                subject.run_passes()
            if time.monotonic() - started > _LONG_PASS_S * len(subjects):
                break
        for subject in subjects:
            subject.record()


class _Subject:
    """The process of one case, while its operators are timed. After a failure it does nothing more."""

    def __init__(self, session: CaseSession, timeout_s: float) -> None:
        self.session = session
        self._timeout_s = timeout_s
        self._started_at = timestamp()
        self._passes: list[worker.Pass] = []
        if session.loaded:
            with self._recording_a_failure():
                self._passes = list(self._passes_of_the_pipeline())

    def _passes_of_the_pipeline(self) -> Iterator[worker.Pass]:
        for trial in self.session.trials:
            if trial.phase == "measured" and isinstance(trial.payload, Generation):
                workload = self.session.prepared.workloads[trial.workload_id]
                prompt = self.session.make_input(workload, first_question(workload))
                yield worker.Pass(
                    workload_id=trial.workload_id,
                    prompt_ids=prompt.token_ids,
                    output_ids=trial.payload.outputs[0].token_ids or (),
                    batch=workload.batch,
                )

    def begin_compiling(self) -> None:
        if self._passes:
            prepared = self.session.prepared
            with self._recording_a_failure():
                begin = self.session.worker().begin
                self._wait_until_compiled = begin(worker.replace_pipeline, prepared.case, prepared.location)

    def finish_compiling(self) -> None:
        if self._passes:
            with self._recording_a_failure():
                self._wait_until_compiled()

    def warm_up(self) -> None:
        # A GPU builds kernels for each length that it meets.
        is_whole = ran_on_gpu(self.session.prepared.case.device, self.session.description)
        with self._recording_a_failure():
            for steps in self._passes:
                output_ids = steps.output_ids if is_whole else steps.output_ids[:WARM_UP_TOKENS]
                self._run(steps.model_copy(update={"output_ids": output_ids}), is_warm_up=True)

    def run_passes(self) -> None:
        with self._recording_a_failure():
            for steps in self._passes:
                self._run(steps, is_warm_up=False)

    def _run(self, steps: worker.Pass, *, is_warm_up: bool) -> None:
        self.session.worker().within(self._timeout_s).call(worker.run_pass, steps, is_warm_up)

    def record(self) -> None:
        with self._recording_a_failure():
            for steps in self._passes:
                times = self.session.worker().call(worker.operator_times, steps.workload_id)
                self.session.record(
                    times, workload_id=steps.workload_id, phase="profiled", started_at=self._started_at
                )

    @contextlib.contextmanager
    def _recording_a_failure(self) -> Iterator[None]:
        try:
            with self.session.stage("profile"):
                yield
        except TrialFailedError as failed:
            self._passes = []
            for workload_id in self.session.prepared.workloads:
                self.session.record(
                    failed.failure, workload_id=workload_id, phase="profiled", started_at=self._started_at
                )
