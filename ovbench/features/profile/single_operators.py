"""The single operators of a profile, with the rates that their matrix products reach.

Operators that differ only in their layer are "alike", and share a line of the table.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.features.profile.analysis import Profile, TimedOperator
from ovbench.schema.operators import Operator, StepKind

# As in "__module.model.layers.7.mlp.up_proj/ov_ext::linear/MatMul".
_MODULE = re.compile(r"__module\.(?:.*?\.\d+\b\.?)?(?P<within_layer>[^/]*)")


@dataclass(frozen=True)
class Rates:
    gb_per_s: float | None = None
    """How fast the weights are read, without their scales."""
    gflop_per_s: float | None = None


def role(operator: Operator) -> str:
    """Name an operator without its layer: a product by its place in the model, and any other by its type."""
    module = _MODULE.match(operator.name)
    if operator.weight and module and module["within_layer"]:
        return re.sub(r"\.\d+\b", "", module["within_layer"])
    return operator.type


def alike_operators(profile: Profile) -> list[dict[StepKind, list[TimedOperator]]]:
    """Gather the operators that are alike, with their times in each kind of step."""
    alike: dict[object, dict[StepKind, list[TimedOperator]]] = defaultdict(lambda: defaultdict(list))
    for kind, step in profile.steps.items():
        for timed in step.operators:
            operator = timed.operator
            alike[role(operator), operator.type, operator.group, operator.weight][kind].append(timed)
    return list(alike.values())


def rates(profile: Profile, kind: StepKind, alike: Sequence[TimedOperator]) -> Rates:
    """Work out the rates that these operators reach together. Only matrix products have any."""
    operator = alike[0].operator
    weight = operator.weight
    seconds = sum(timed.ms for timed in alike) / 1000
    if not weight or weight.share_used is None or seconds <= 0:
        return Rates()
    tokens = profile.row["batch"]
    if kind == "prefill" and not operator.is_for_last_token:
        tokens *= profile.row["input_tokens"]
    values_per_token = len(alike) * weight.values * weight.share_used
    gflop_per_s = 2 * values_per_token * tokens / seconds / 1e9
    # Which experts several tokens share is not known.
    if weight.share_used < 1 and tokens > profile.row["batch"]:
        return Rates(None, gflop_per_s)
    return Rates(values_per_token * weight.bits / 8 / seconds / 1e9, gflop_per_s)
