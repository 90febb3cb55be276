"""What a pipeline, or the scoring of quality, hands to the runner."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ovbench import registry
from ovbench.analysis.part import no_values, nothing
from ovbench.models.source import Source
from ovbench.runner.session import CaseSession, PreparedCase, Recorder, Slot
from ovbench.schema.backend import Demand, MemoryNeed, Shape
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding
from ovbench.schema.machine import Device
from ovbench.schema.model import Kind, LocalModel
from ovbench.schema.plan import Plan
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import Trial
from ovbench.worker.supervisor import Worker


def _null(*_: object) -> None:
    return None


@dataclass(frozen=True)
class Pipeline:
    """How one kind of model is checked and measured."""

    workloads: Callable[[Plan, Collection[Kind]], list[Workload]]
    """What the plan asks of models of these kinds."""
    shape: Callable[[Worker, Workload], Shape]
    """The most room that a workload takes. The worker has the model open, but not loaded."""
    run_trial: Callable[[CaseSession, Slot], None]
    same_trials: Callable[[CaseSession, Slot], Sequence[Trial]] = nothing
    """Finds trials of this process that did a slot's very work for another workload."""
    has_short_trials: Callable[[Case, Workload], bool] = lambda *_: False
    """Whether a trial's first tokens are the same work without the later ones."""
    run_short: Callable[[CaseSession, Slot, int], None] = _null
    """Times only this many tokens of a trial."""
    inspect: Callable[[Worker, LocalModel, Sequence[Workload]], Sequence[Finding]] = nothing
    """What would spoil the output, as far as that worker can tell."""
    why_case_is_impossible: Callable[[Case], InputError | None] = _null
    """By its settings alone, before its model is made."""
    why_unloadable: Callable[[Case, int | None], InputError | None] = _null
    """Once its model is made. The number is that of the users in a load test."""
    why_workload_is_impossible: Callable[[Case, Workload, int | None], InputError | None] = _null
    """The number is the length of the input, where that is known."""
    memory_needs: Callable[[Case, Demand], dict[str, MemoryNeed]] = no_values
    why_memory_is_short: Callable[[Case, Demand, Sequence[Device], int, str], InputError | None] = _null
    cautions: Callable[[Sequence[Case]], Iterable[str]] = nothing
    """What the user should hear before waiting for these cases."""
    add_reference: Callable[[LocalModel, PreparedCase, Worker], PreparedCase] | None = None
    """Gives a case what --reference makes of its workloads. Without this, the quality feature does that."""


class ScoringStage(Protocol):
    """Work on the cases after they were timed. It reads its files when it is made."""

    def prepare(self, cases: Sequence[PreparedCase], worker: Worker, reference: Source | None) -> None:
        """Refuses bad input, before anything is measured."""

    def written_into(self, record: RunRecord) -> RunRecord: ...

    def run(self, recorder: Recorder, only: Sequence[str] = ()) -> None:
        """For the cases with these ids, or else for all."""

    def close(self) -> None: ...


def pipeline_for(kind: Kind) -> Pipeline:
    pipeline: Pipeline = registry.load(f"pipelines.{registry.PIPELINES[kind]}.run:PIPELINE")
    return pipeline
