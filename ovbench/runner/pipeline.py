"""The interfaces by which a pipeline, or the scoring of quality, plugs into the runner.

A pipeline holds all that is particular to one kind of model, such as text, embedding or speech. A case is a
model with its settings, a workload is what is asked of it, and a slot is a trial that is yet to be run.
"""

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
from ovbench.schema.model import Kind, LocalModel, ModelInfo
from ovbench.schema.plan import Plan
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import Trial
from ovbench.worker.supervisor import Worker


def _return_none(*_: object) -> None:
    return None


class Tailor(Protocol):
    """Fits workloads to the model that a worker has open, but not loaded."""

    def check(self, workload: Workload) -> None:
        """Raise InputError if this model cannot do what the workload asks."""

    def with_room_for_thought(self, workload: Workload, input_tokens: int) -> Workload | None:
        """Return the workload with a higher limit, or None if this model needs none."""


@dataclass(frozen=True)
class Pipeline:
    """The functions that check and measure one kind of model.

    Each `why_...` function returns the error that rules something out, or None if it can run.
    """

    workloads: Callable[[Plan, Collection[Kind]], list[Workload]]
    """Makes the workloads that the plan asks of models of these kinds."""
    shape: Callable[[Worker, Workload], Shape]
    """Finds the most room that a workload takes. The worker has the model open, but not loaded."""
    run_trial: Callable[[CaseSession, Slot], None]
    """Runs and records the trial of a slot, with any warm-up that it needs."""
    tailor: Callable[[Worker, ModelInfo, float], Tailor] | None = None
    """Makes the Tailor for a model. The number is the seconds that a server may take to answer it."""
    same_trials: Callable[[CaseSession, Slot], Sequence[Trial]] = nothing
    """Finds trials of another workload that did exactly a slot's work in this process, to be copied."""
    has_short_trials: Callable[[Case, Workload], bool] = lambda *_: False
    """Tells whether a trial can be cut off after its first tokens, without changing the work for those."""
    run_short: Callable[[CaseSession, Slot, int], None] = _return_none
    """Times only this many tokens of a trial."""
    inspect: Callable[[Worker, LocalModel, Sequence[Workload]], Sequence[Finding]] = nothing
    """Finds what would spoil the output, as far as a worker can tell without loading the model."""
    why_case_is_impossible: Callable[[Case], InputError | None] = _return_none
    """Judges a case by its settings alone, before its model is downloaded or exported."""
    why_unloadable: Callable[[Case, int | None], InputError | None] = _return_none
    """Judges a case by its model. The number is that of the users in a load test."""
    why_workload_is_impossible: Callable[[Case, Workload, int | None], InputError | None] = _return_none
    """Judges a workload on a case. The number is the input's length in tokens, where that is known."""
    memory_needs: Callable[[Case, Demand], dict[str, MemoryNeed]] = no_values
    """Estimates the memory that a case holds on each device, by the device's name."""
    why_memory_is_short: Callable[[Case, Demand, Sequence[Device], int, str], InputError | None] = (
        _return_none
    )
    """Judges a case against these devices and so many free bytes. The text is the advice for the error."""
    cautions: Callable[[Sequence[Case]], Iterable[str]] = nothing
    """Gives the notes that the user should see before waiting for these cases."""
    add_reference: Callable[[LocalModel, PreparedCase, Worker], PreparedCase] | None = None
    """Adds to a case the --reference model's outputs for its workloads.

    None means that the `ScoringStage` compares with the reference instead, after the timed trials.
    """


class ScoringStage(Protocol):
    """The scoring of the cases' quality, which comes after their timing. Creating it reads its files."""

    def prepare(self, cases: Sequence[PreparedCase], worker: Worker, reference: Source | None) -> None:
        """Refuse bad input, before anything is measured."""

    def with_evaluations(self, record: RunRecord) -> RunRecord:
        """Return the record with the evaluations that will be scored."""

    def run(self, recorder: Recorder, only: Sequence[str] = ()) -> None:
        """Score the cases with the ids in `only`, or all cases if that is empty."""

    def close(self) -> None: ...


def pipeline_for(kind: Kind) -> Pipeline:
    """Import the pipeline for a kind of model."""
    pipeline: Pipeline = registry.load(f"pipelines.{registry.PIPELINES[kind]}.run:PIPELINE")
    return pipeline
