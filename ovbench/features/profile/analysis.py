"""Divide a row's steps among the groups of operators, and check them against the real pipeline.

A "stretch" is one prefill, or a few decode steps in a row. Other work on the machine hits a few operators in
each, so in a process every operator counts with its median over the stretches. The processes are averaged.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from ovbench.analysis.row_names import rows_in_words
from ovbench.analysis.rows import SpeedRow
from ovbench.schema.finding import Code, Finding
from ovbench.schema.operators import Group, Operator, OperatorTimes, StepKind
from ovbench.schema.trial import Generation

Share = Group | Literal["outside operators"]
"""What a share of a step goes to."""
OUTSIDE: Share = "outside operators"
SHARES: tuple[Share, ...] = (*get_args(Group), OUTSIDE)
STEP_KINDS: tuple[StepKind, ...] = get_args(StepKind)
_PIPELINE_KEYS: dict[StepKind, str] = {"prefill": "ttft_ms", "decode": "tpot_ms"}

# A GPU may swap a kernel for a faster one at any step, which can tip a near tie between two tokens.
_MOST_OTHER_TOKENS = 0.1
_LARGEST_TIME_RATIO = 1.2
# The counters themselves take about this long in a step, which shows only in a tiny model.
_COUNTERS_MS = 0.5

PROFILE_DIFFERS = Code(
    "profile-differs",
    severity="warning",
    symptom="figures",
    cause="The steps that `profile` timed gave other tokens than the real pipeline's, or took over 20% more "
    "or less time.",
    cure="The groups may not show where the pipeline's time goes. Try again on a quiet machine, or with the "
    "other `--attention`. On a GPU, the counters themselves can add to `outside operators`.",
    bends_timings=False,
)


@dataclass(frozen=True)
class TimedOperator:
    operator: Operator
    kernel: str
    ms: float


@dataclass(frozen=True)
class Step:
    """A prefill or a decode step, as an average over a row's processes."""

    by_round: dict[int, dict[Share, float]]
    """The milliseconds of every share, in each round."""
    operators: list[TimedOperator]

    def ms(self, share: Share) -> float:
        return statistics.fmean(shares[share] for shares in self.by_round.values())

    @property
    def total_ms(self) -> float:
        return sum(self.ms(share) for share in SHARES)


@dataclass(frozen=True)
class Profile:
    row: SpeedRow
    """The row of the real pipeline."""
    steps: dict[StepKind, Step]
    tokens: int
    """The number of tokens that were checked against the pipeline's."""
    same_tokens: int

    def pipeline_ms(self, kind: StepKind) -> float | None:
        figure: float | None = self.row[_PIPELINE_KEYS[kind]]
        return figure


def profiles_of(rows: Iterable[SpeedRow]) -> list[Profile]:
    """Return the profile of each row that has one."""
    profiles = []
    for row in rows:
        times_by_round = {}
        for trial in row.trials:
            if isinstance(trial.payload, OperatorTimes):
                times_by_round[trial.round] = trial.payload
        if times_by_round and row.samples:
            profiles.append(_profile(row, times_by_round))
    return profiles


def _profile(row: SpeedRow, times_by_round: Mapping[int, OperatorTimes]) -> Profile:
    generations = [sample.generation for sample in row.samples]
    expected_ids = generations[-1].outputs[0].token_ids or ()
    matches: list[bool] = []
    for times in times_by_round.values():
        matches += [
            expected == profiled for expected, profiled in zip(expected_ids, times.token_ids, strict=True)
        ]
    steps = {}
    for kind in STEP_KINDS:
        # Other work on the machine can only add to it.
        around_ms = min(_around_inference_ms(generation, kind) for generation in generations)
        steps[kind] = _step(times_by_round, kind, around_ms)
    return Profile(row, steps, tokens=len(matches), same_tokens=sum(matches))


def _step(times_by_round: Mapping[int, OperatorTimes], kind: StepKind, around_inference_ms: float) -> Step:
    by_round = {}
    ms_by_operator: dict[tuple[Operator, str], float] = defaultdict(float)
    for round_number, times in times_by_round.items():
        stretches = [stretch.operators_us for stretch in times.stretches if stretch.kind == kind]
        medians_ms = [statistics.median(of_operator) / 1000 for of_operator in zip(*stretches, strict=True)]
        shares = dict.fromkeys(SHARES, 0.0)
        for operator, kernel, ms in zip(times.operators, times.kernels[kind], medians_ms, strict=True):
            shares[operator.group] += ms
            ms_by_operator[operator, kernel] += ms / len(times_by_round)
        shares[OUTSIDE] = _between_operators_ms(times, kind) + around_inference_ms
        # The counters' rounding can put a group of very short operators below zero.
        by_round[round_number] = {share: max(ms, 0.0) for share, ms in shares.items()}

    operators = []
    for (operator, kernel), ms in ms_by_operator.items():
        operators.append(TimedOperator(operator, kernel, ms))
    return Step(by_round, operators)


def _between_operators_ms(times: OperatorTimes, kind: StepKind) -> float:
    """Return the part of an inference that no operator counts, such as working out shapes."""
    remainders_us = []
    for stretch in times.stretches:
        if stretch.kind == kind:
            remainders_us.append(stretch.inference_us - sum(stretch.operators_us))
    return max(statistics.median(remainders_us) / 1000, 0)


def _around_inference_ms(generation: Generation, kind: StepKind) -> float:
    """Return what the real pipeline spent on a step beside its inference, to schedule and to sample."""
    first_ms, *later_ms = generation.step_times_ms
    if kind == "prefill":
        step_ms = first_ms
        inference_ms = generation.first_inference_ms
    else:
        step_ms = (later_ms[-1] - first_ms) / len(later_ms)
        inference_ms = generation.later_inference_ms
    if inference_ms is None:
        return 0
    return max(step_ms - inference_ms, 0)


def profile_findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    for profile in profiles_of(rows):
        differences = [*_token_difference(profile), *time_differences(profile)]
        if differences:
            row_name = rows_in_words([profile.row])
            message = f"The profile of {row_name} is not the same work as the pipeline's: "
            yield PROFILE_DIFFERS.about([profile.row], f"{message}{', and '.join(differences)}.")


def _token_difference(profile: Profile) -> Iterator[str]:
    other_tokens = profile.tokens - profile.same_tokens
    if other_tokens > _MOST_OTHER_TOKENS * profile.tokens:
        yield f"{other_tokens} of its {profile.tokens} tokens are others"


def time_differences(profile: Profile) -> Iterator[str]:
    """Name each step of which every round is far from every trial of the pipeline. Noise is less constant."""
    for kind, step in profile.steps.items():
        trials_ms: list[float] = []
        for process in profile.row.by_process(_PIPELINE_KEYS[kind]):
            trials_ms += process.of_trials
        if not trials_ms:
            continue
        rounds_ms = [sum(shares.values()) for shares in step.by_round.values()]
        if _is_far_over(min(rounds_ms), max(trials_ms)) or _is_far_over(min(trials_ms), max(rounds_ms)):
            pipeline_ms = profile.pipeline_ms(kind)
            yield f"its {kind} step takes {step.total_ms:,.1f} ms and the pipeline's {pipeline_ms:,.1f} ms"


def _is_far_over(ms: float, other_ms: float) -> bool:
    return ms > _LARGEST_TIME_RATIO * other_ms + _COUNTERS_MS
