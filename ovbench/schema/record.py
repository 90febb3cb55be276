"""run.json: all that the trials of a result folder refer to."""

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
"""Goes up whenever the last release could not read what is written, so that it says "newer"."""
Status = Literal["running", "complete", "failed", "interrupted"]

CASE_SKIPPED = Code(
    "case-skipped",
    "warning",
    "fails",
    "One combination of a sweep cannot run. A batch on an NPU is an example, and so is a case that does not "
    "fit in [memory](devices.md#memory).",
    "Read the message. The rest of the sweep holds.",
)


class Aim(Frozen):
    goal: Goal = "decode"
    max_quality_loss: Share = 0.02
    """Of perplexity, over the defaults'."""

    @property
    def key(self) -> str:
        return GOAL_KEYS[self.goal]


class Final(Frozen):
    """The search's choice and the defaults, each once more under a label of its own.

    Their trials therefore share no row with those of the search.
    """

    chosen_id: str
    defaults_id: str
    tuned_id: str
    location: str
    """Of the model that the choice runs."""


class Tuning(Frozen):
    aim: Aim
    space_id: str
    """The same for the same candidates."""
    candidates: int
    defaults_id: str
    defaults_location: str
    spent_s: float = 0.0
    settled: bool = False
    """The search ended with nothing left that was worth trying, not for lack of time."""
    final: Final | None = None


class Schedule(Frozen):
    """How much is measured. It is stored, so that a resumed run goes on as it began."""

    rounds: int | None = None
    """None while a pilot or the budget has yet to decide."""
    repeats: int | None = None
    """None until the length of the first repeat has decided."""
    alternated: bool = False
    """The cases of a round were loaded together as far as they fitted, and took turns trial by trial."""
    sets_aside: bool = False
    """What the machine disturbed is left out of the figures. Results of formats 1 and 2 keep theirs."""
    ends_when_decided: bool = False
    """A comparison looked at its verdicts after each round, which its intervals have to allow for."""
    interleaved: bool = True
    """False once a resumed run has added cases or made up for failed trials, long after the others."""
    rounds_needed: int | None = None
    """What the pilot found that the asked precision takes."""

    def is_extra(self, repeat: int) -> bool:
        """Tell whether a trial with this number only made up for a disturbed one."""
        return repeat > (self.repeats or 1)


class CaseFinding(Frozen):
    """A finding that was made before there were rows. It concerns every row of its cases."""

    finding: Finding
    case_ids: tuple[str, ...]


class Assignment(Frozen):
    """What one host of a fleet was given, and how far it came."""

    host_id: str
    group: str
    share: str
    status: Status
    schedule: Schedule
    environment_ids: tuple[str, ...]
    case_ids: tuple[str, ...]
    findings: tuple[Finding, ...] = ()


class Fleet(Frozen):
    request: str
    """A hash of the settings and of the content of the files, which a resumed run has to match."""
    shared_by: tuple[str, ...] = ()
    work: dict[str, tuple[str, ...]]
    """The shares of each group of identical hosts. Without sharing, a host is a group with the share ""."""
    assignments: tuple[Assignment, ...]


class RunRecord(Frozen):
    format_version: int = FORMAT_VERSION
    run_id: str | None = None
    trial_count: int | None = None
    """The trials that were stored when this was written. Format 1 has neither this nor `run_id`."""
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
    """What the quality feature scores each case on."""
    reference: ModelInfo | None = None
    """The model that the timed trials of an embedding model or a reranker are held against."""
    loads: dict[str, Load] = {}
    tuning: Tuning | None = None
    findings: tuple[Finding, ...] = ()
    """Those that cannot be derived from the trials, such as a combination that was skipped."""
    model_findings: tuple[CaseFinding, ...] = ()
    fleet: Fleet | None = None

    @property
    def kind(self) -> Kind:
        """Of its first model. All of them run in one pipeline."""
        return next((case.model.kind for case in self.cases.values()), "text")

    @property
    def is_resumable(self) -> bool:
        """`chat` and `load` store no plan. `compare` has no --resume, since late trials would be unpaired."""
        return self.plan is not None and (self.command or ())[1:2] != ("compare",)


@dataclass(frozen=True)
class Stored:
    """All that a result folder holds."""

    record: RunRecord
    trials: tuple[Trial, ...]
    lost_trials: int = 0
    """Those that the run stored, and the folder no longer has."""

    @property
    def contents(self) -> set[str]:
        """Words for what it holds, by which the registry chooses the parts of its report."""
        record = self.record
        held = {
            **{table: getattr(record, table) for table in ("workloads", "exams", "loads", "tuning", "fleet")},
            "duration": record.plan and record.plan.duration,
            "servers": any(case.model.format == "server" for case in record.cases.values()),
            "imported": any(trial.payload.kind == "imported" for trial in self.trials),
        }
        return {word for word, content in held.items() if content}
