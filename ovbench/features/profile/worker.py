"""What `profile` runs in a worker process.

A "pass" is one prefill with the decode steps after it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ovbench.schema.backend import Shape
from ovbench.schema.base import Frozen
from ovbench.schema.case import Case
from ovbench.schema.description import Description
from ovbench.schema.operators import OperatorTimes
from ovbench.worker.calls import WorkerState

if TYPE_CHECKING:
    from ovbench.features.profile.counters import Profiler

_PROFILER = "profiler"


class Pass(Frozen):
    """The steps that the pipeline took, for the profile to take again."""

    workload_id: str
    prompt_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    batch: int

    @property
    def shape(self) -> Shape:
        return Shape(batch=self.batch, input_tokens=len(self.prompt_ids), new_tokens=len(self.output_ids))

    @property
    def inputs(self) -> list[Sequence[int]]:
        """The ids that each step is fed."""
        return [self.prompt_ids, *((token,) for token in self.output_ids[:-1])]


def compile_with_counters(state: WorkerState, case: Case, location: str, pipeline: Description) -> None:
    """Compile a case's model as the real pipeline did, which `pipeline` describes."""
    from ovbench.features.profile.counters import open_profiler

    state.kept[_PROFILER] = open_profiler(case, Path(location), pipeline)


def run_pass(state: WorkerState, steps: Pass, is_warm_up: bool) -> None:
    _profiler(state).run_pass(steps.workload_id, steps.shape, steps.inputs, is_warm_up=is_warm_up)


def operator_times(state: WorkerState, workload_id: str) -> OperatorTimes:
    """Return all that the passes of a workload have measured."""
    return _profiler(state).times(workload_id)


def _profiler(state: WorkerState) -> "Profiler":
    return cast("Profiler", state.kept[_PROFILER])
