"""Read the counters of a compiled model's operators, stretch by stretch. This imports OpenVINO.

A "pass" is one prefill with the decode steps after it, and a "stretch" is the prefill or a few of the steps.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from ovbench.features.profile.stepping import PagedStepper, Stepper
from ovbench.host.files import scratch_folder
from ovbench.models.source import graph_in
from ovbench.pipelines.text.scoring import convert_gguf
from ovbench.pipelines.text.sizing import compile_properties
from ovbench.pipelines.text.tokenizer_files import open_prompter
from ovbench.schema.backend import Shape
from ovbench.schema.case import Case
from ovbench.schema.description import Description
from ovbench.schema.errors import OvbenchError
from ovbench.schema.operators import OperatorTimes, StepKind, Stretch

# A counter is a mean in whole microseconds, so a shorter stretch would be lost in its rounding. In a longer
# one, other work on the machine would hit more of the operators.
_STEPS_IN_A_STRETCH = 8
_MICROSECOND = timedelta(microseconds=1)


@dataclass
class _Measured:
    """What the passes of one workload gave. The dicts are keyed by the names of operators."""

    stretches: list[tuple[StepKind, float, dict[str, float]]] = field(default_factory=list)
    """The kind of each stretch, and the microseconds of one of its inferences and of each operator."""
    kernels: dict[StepKind, dict[str, str]] = field(default_factory=dict)
    token_ids: list[int] = field(default_factory=list)


class Profiler:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._steps_done = 0
        self._totals_us: dict[str, int] = {}
        self._measured: dict[str, _Measured] = defaultdict(_Measured)

    def run_pass(
        self, workload_id: str, shape: Shape, inputs: Sequence[Sequence[int]], *, is_warm_up: bool
    ) -> None:
        """Take a step for each of `inputs`, of which the first is the prompt."""
        measured = _Measured() if is_warm_up else self._measured[workload_id]
        measured.token_ids = []
        self._stepper.start(shape)
        self._position = 0
        self._run_stretch("prefill", inputs[:1], measured)
        for first in range(1, len(inputs), _STEPS_IN_A_STRETCH):
            self._run_stretch("decode", inputs[first : first + _STEPS_IN_A_STRETCH], measured)

    def _run_stretch(self, kind: StepKind, inputs: Sequence[Sequence[int]], measured: _Measured) -> None:
        inference_s = 0.0
        for ids in inputs:
            token, seconds = self._stepper.step(ids, self._position)
            measured.token_ids.append(token)
            inference_s += seconds
            self._position += len(ids)
        self._steps_done += len(inputs)

        operators_us = {}
        kernels = {}
        for counter in self._stepper.request.get_profiling_info():
            name = counter.node_name
            # A counter holds the mean since compilation, so the time of a stretch is a difference of totals.
            total_us = counter.real_time // _MICROSECOND * self._steps_done
            operators_us[name] = (total_us - self._totals_us.get(name, 0)) / len(inputs)
            self._totals_us[name] = total_us
            kernels[name] = counter.exec_type
        measured.kernels[kind] = kernels
        measured.stretches.append((kind, 1e6 * inference_s / len(inputs), operators_us))

    def times(self, workload_id: str) -> OperatorTimes:
        """Return a workload's stretches, with the operators that ever took time."""
        measured = self._measured[workload_id]
        known = self._stepper.namer.operators(self._stepper.compiled.get_runtime_model())
        operators = []
        for operator in known:
            if any(operators_us.get(operator.name) for _, _, operators_us in measured.stretches):
                operators.append(operator)
        if not operators:
            raise OvbenchError("the device gave no times for its operators.", "Profile it on another device.")
        names = [operator.name for operator in operators]

        stretches = []
        for kind, inference_us, operators_us in measured.stretches:
            in_order = tuple(round(operators_us.get(name, 0), 1) for name in names)
            stretches.append(Stretch(kind=kind, inference_us=round(inference_us, 1), operators_us=in_order))
        kernels = {}
        for kind, kernels_by_name in measured.kernels.items():
            kernels[kind] = tuple(kernels_by_name.get(name, "") for name in names)
        return OperatorTimes(
            operators=tuple(operators),
            kernels=kernels,
            stretches=tuple(stretches),
            token_ids=tuple(measured.token_ids),
        )


def open_profiler(case: Case, path: Path, pipeline: Description) -> Profiler:
    """Compile the model at `path` as the pipeline that `pipeline` describes was compiled."""
    if path.is_dir():
        return Profiler(_stepper(case, graph_in(path), pipeline))
    with scratch_folder() as folder:
        xml = convert_gguf(path, folder, open_prompter(case, path).tokenizer)
        return Profiler(_stepper(case, xml, pipeline))


def _stepper(case: Case, xml: Path, pipeline: Description) -> Stepper:
    properties = compile_properties(case)
    if pipeline.attention == "PA":
        return PagedStepper(xml, case.device, properties, checkpoints=pipeline.prefix_cache)
    return Stepper(xml, case.device, properties)
