"""run.json: all that the trials of a result folder refer to."""

from dataclasses import dataclass
from typing import Literal

from ovbench.schema.backend import Description
from ovbench.schema.base import Frozen
from ovbench.schema.case import Case, Workload
from ovbench.schema.finding import Finding
from ovbench.schema.machine import Environment, Host
from ovbench.schema.plan import Plan
from ovbench.schema.trial import Memory, Trial

FORMAT_VERSION = 1
Status = Literal["running", "complete", "failed", "interrupted"]


class Process(Frozen):
    """One loading of one Case."""

    case_id: str
    load_s: float
    memory: Memory | None = None
    description: Description


class RunRecord(Frozen):
    format_version: int = FORMAT_VERSION
    status: Status = "running"
    started_at: str
    finished_at: str | None = None
    command: tuple[str, ...] | None = None
    plan: Plan | None = None
    hosts: dict[str, Host] = {}
    environments: dict[str, Environment] = {}
    cases: dict[str, Case] = {}
    workloads: dict[str, Workload] = {}
    processes: dict[str, Process] = {}
    findings: tuple[Finding, ...] = ()
    """Those that cannot be derived from the trials, such as a combination that was skipped."""


@dataclass(frozen=True)
class Stored:
    """All that a result folder holds."""

    record: RunRecord
    trials: tuple[Trial, ...]
