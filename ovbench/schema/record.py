"""The content of run.json (`RunRecord`), which holds all that the trials of a result folder refer to.

`Stored` is that record together with the trials.
"""

from dataclasses import dataclass
from typing import Literal

from ovbench.schema.base import Frozen
from ovbench.schema.case import Case, Workload
from ovbench.schema.finding import Code, Finding
from ovbench.schema.load import Load
from ovbench.schema.machine import Environment, Host
from ovbench.schema.model import Kind, ModelInfo
from ovbench.schema.plan import Plan, Share
from ovbench.schema.quality import Evaluation
from ovbench.schema.trial import Trial

Goal = Literal["decode", "ttft", "throughput"]
GOAL_KEYS: dict[Goal, str] = {"decode": "decode_tok_s", "ttft": "ttft_ms", "throughput": "total_tok_s"}
FORMAT_VERSION = 3
"""Raise this whenever the last release could not read what is written. It then reports a newer format."""
Status = Literal["running", "complete", "failed", "interrupted"]
"""A run that was killed stays "running". A "failed" one ran to its end, but a case or a trial failed."""

CASE_SKIPPED = Code(
    "case-skipped",
    severity="warning",
    symptom="fails",
    cause="One combination of a sweep cannot run. A batch on an NPU is an example, and so is a case that "
    "does not fit in [memory](devices.md#memory).",
    cure="Read the message. The rest of the sweep holds.",
)


class Aim(Frozen):
    """What `tune` optimizes, and how much quality it may give up for that."""

    goal: Goal = "decode"
    max_quality_loss: Share = 0.02
    """The share by which perplexity may lie over that of the default settings."""

    @property
    def key(self) -> str:
        """The row key of the figure that is optimized."""
        return GOAL_KEYS[self.goal]


class Final(Frozen):
    """The last stage of `tune`, which measures the search's choice and the defaults against each other.

    Each runs once more as a case with a label of its own, so that its trials share no row with the search's.
    """

    chosen_id: str
    """The id of the case that the search chose."""
    defaults_id: str
    """The id of the final's case with the default settings."""
    tuned_id: str
    """The id of the final's case with the chosen settings."""
    location: str
    """Where the model of the chosen case is."""


class Tuning(Frozen):
    """The state of the search of `tune`, by which a run can be resumed."""

    aim: Aim
    space_id: str
    """An id that is the same for the same set of candidates."""
    candidates: int
    defaults_id: str
    """The id of the search's case with the default settings."""
    defaults_location: str
    spent_s: float = 0.0
    settled: bool = False
    """Whether the search ended with nothing left that was worth trying, not for lack of time."""
    final: Final | None = None


class Schedule(Frozen):
    """How much is measured. It is stored, so that a resumed run goes on as it began."""

    rounds: int | None = None
    """The number of fresh processes for each case. None until the first rounds or the budget decide it."""
    repeats: int | None = None
    """The trials of each workload in one process. None until the first trials' duration decides it."""
    alternated: bool = False
    """Whether a round's cases were loaded together as far as they fitted, and took turns trial by trial."""
    sets_aside: bool = False
    """Whether time that the machine disturbed is left out of the figures. In formats 1 and 2 it is not."""
    ends_when_decided: bool = False
    """Whether a comparison looked at its verdicts after each round, which its intervals must allow for."""
    interleaved: bool = True
    """Whether all cases ran in the same rounds.

    It is false once a resumed run has added cases or made up for failed trials, long after the others.
    """
    rounds_needed: int | None = None
    """The number of rounds that --precision takes, as estimated from the first rounds."""

    def is_extra(self, repeat: int) -> bool:
        """Tell whether a trial with this `repeat` number is an unscheduled rerun of a disturbed one."""
        return repeat > (self.repeats or 1)


class CaseFinding(Frozen):
    """A finding that was made before there were rows. It concerns every row of its cases."""

    finding: Finding
    case_ids: tuple[str, ...]


class Assignment(Frozen):
    """What one host of a fleet was given, and how far it came. `Fleet` explains `group` and `share`."""

    host_id: str
    group: str
    share: str
    status: Status
    schedule: Schedule
    environment_ids: tuple[str, ...]
    case_ids: tuple[str, ...]
    findings: tuple[Finding, ...] = ()


class Fleet(Frozen):
    """How a run was spread over several hosts.

    A "share" is a part of the cases that one host runs, and a "group" is a set of identical hosts.
    """

    request: str
    """A hash of the settings and of the content of the files, which a resumed run has to match."""
    shared_by: tuple[str, ...] = ()
    """The axes by which the cases are divided into shares. Without any, each host runs all cases."""
    work: dict[str, tuple[str, ...]]
    """The shares of each group of identical hosts. Without sharing, a host is a group with the share ""."""
    assignments: tuple[Assignment, ...]


class RunRecord(Frozen):
    """The content of run.json. Its dicts are keyed by the ids by which trials refer to their entries."""

    format_version: int = FORMAT_VERSION
    run_id: str | None = None
    trial_count: int | None = None
    """The number of trials that were stored when this was written. Format 1 has neither this nor `run_id`."""
    status: Status = "running"
    started_at: str
    finished_at: str | None = None
    command: tuple[str, ...] | None = None
    plan: Plan | None = None
    schedule: Schedule = Schedule()
    hosts: dict[str, Host] = {}
    environments: dict[str, Environment] = {}
    cases: dict[str, Case] = {}
    workloads: dict[str, Workload] = {}
    exams: dict[str, Evaluation] = {}
    """The evaluations on which each case's quality is scored."""
    reference: ModelInfo | None = None
    """The model that the timed trials of an embedding model or a reranker are held against."""
    loads: dict[str, Load] = {}
    tuning: Tuning | None = None
    findings: tuple[Finding, ...] = ()
    """The findings that cannot be derived from the trials, such as a combination that was skipped."""
    model_findings: tuple[CaseFinding, ...] = ()
    """The findings from the checks of each model before anything was measured."""
    fleet: Fleet | None = None
    is_profile: bool = False
    """Whether `profile` made it. Its speeds are then brief ones, which only serve to check its operators."""

    @property
    def kind(self) -> Kind:
        """The kind of its first model, or "text" without any. A run's models are all of comparable kinds."""
        if not self.cases:
            return "text"
        first_case = next(iter(self.cases.values()))
        return first_case.model.kind

    @property
    def is_resumable(self) -> bool:
        """Whether --resume can go on with this run."""
        # `chat` and `load` store no plan.
        if self.plan is None or self.is_profile:
            return False
        # `compare` has no --resume, since late trials would be unpaired.
        # The stored command begins with the program's name.
        words = self.command or ()
        is_compare = len(words) > 1 and words[1] == "compare"
        return not is_compare


@dataclass(frozen=True)
class Stored:
    """All that a result folder holds."""

    record: RunRecord
    trials: tuple[Trial, ...]
    lost_trials: int = 0
    """The number of trials that the run stored, and the folder no longer has."""

    @property
    def contents(self) -> set[str]:
        """Words for what it holds, by which the registry chooses the parts of its report."""
        record = self.record
        has_content = {
            "workloads": bool(record.workloads),
            "exams": bool(record.exams),
            "loads": bool(record.loads),
            "tuning": record.tuning is not None,
            "fleet": record.fleet is not None,
            "duration": bool(record.plan and record.plan.duration),
            "servers": any(case.model.format == "server" for case in record.cases.values()),
            # The record of merged results is no profile, but their trials may be.
            "operators": record.is_profile or any(trial.phase == "profiled" for trial in self.trials),
            "imported": any(trial.payload.kind == "imported" for trial in self.trials),
        }
        return {word for word, is_held in has_content.items() if is_held}
