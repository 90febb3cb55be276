"""How identical hosts divide the cases: those that agree in the chosen axes stay together."""

import re
from collections.abc import Sequence

from ovbench.analysis.traits import Traits, case_traits
from ovbench.schema.base import content_id
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.model import ModelInfo
from ovbench.schema.plan import Plan, nearest_key
from ovbench.schema.record import RunRecord
from ovbench.schema.text import excerpt

EVERYTHING = ""


def checked_axes(written: Sequence[str], plan: Plan) -> tuple[str, ...]:
    known = [*_axes(Case(label="", model=ModelInfo(source="", name=""))), *plan.set]
    axes = [axis if axis in known else axis.replace("-", "_") for axis in written]
    for axis in axes:
        if axis not in known:
            raise InputError(
                f'--share takes the axes of cases, and "{excerpt(axis)}" is none.',
                f'The nearest one is "{nearest_key(axis, known)}".',
            )
    return tuple(sorted(set(axes)))


def share_of(case: Case, axes: Sequence[str]) -> str:
    values = _axes(case)
    return ", ".join(f"{axis} {_without_path(values.get(axis))}" for axis in axes) or EVERYTHING


def group_of(setup: RunRecord, axes: Sequence[str]) -> str:
    """Hosts of one group stand in for each other. Without sharing, each is a group of its own."""
    (host,) = setup.hosts.values()
    if not axes:
        return host.name
    return content_id(host.model_copy(update={"name": ""}).id, sorted(setup.environments))


def _without_path(value: object) -> str:
    """A share's name is stored and has to match on --resume, but a home directory is never stored."""
    *folders, name = re.split(r"[/\\]", str(value))
    return f"{name} ({content_id(str(value))[:6]})" if folders else name


def _axes(case: Case) -> Traits:
    return {"model": case.label, **case_traits(case)}
