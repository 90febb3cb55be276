"""What `ovbench profile` stores: the time of each operator of a compiled model, in one process.

A step is one pass through the model. The prefill is the first, which reads the prompt, and each decode step
gives one more token. A "stretch" is one prefill, or a few decode steps in a row. Every time here is the mean
for one step of a stretch.
"""

import math
from typing import Literal

from ovbench.schema.base import Frozen

StepKind = Literal["prefill", "decode"]
Group = Literal[
    "attention", "projections", "mlp", "experts", "output head", "embedding", "normalization", "other"
]


class Weight(Frozen):
    """The constant side of a matrix product."""

    type: str
    """OpenVINO's name for its elements, such as u8."""
    bits: int
    shape: tuple[int, ...]
    share_used: float | None = 1.0
    """The share that one token is multiplied with, which is less for experts. None where it is not known."""

    @property
    def values(self) -> int:
        return math.prod(self.shape)


class Operator(Frozen):
    """One node of the compiled model, in which the device may have fused several of the IR."""

    name: str
    type: str
    group: Group
    weight: Weight | None = None
    is_for_last_token: bool = False
    """Whether it works on only the last token of a prompt, as the output head usually does."""


class Stretch(Frozen):
    kind: StepKind
    inference_us: float
    """The time of the whole inference, of which the operators take a part."""
    operators_us: tuple[float, ...]
    """The time of each operator. The counters round, so that of a very short one can be negative."""


class OperatorTimes(Frozen):
    """The payload of a trial of the phase "profiled"."""

    kind: Literal["operators"] = "operators"
    operators: tuple[Operator, ...]
    kernels: dict[StepKind, tuple[str, ...]]
    """The kernel that ran each operator."""
    stretches: tuple[Stretch, ...]
    token_ids: tuple[int, ...]
    """The likeliest token after each step. The steps were fed the pipeline's tokens, whatever these were."""
