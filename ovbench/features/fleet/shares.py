"""Divide the cases of a sweep among the hosts of a fleet.

--share names axes, such as "model". The cases that have the same values on those axes form a "share", which
one host measures. Identical hosts form a "group", and each group measures every share once. Without --share,
all cases are one share, and every host is a group of its own.
"""

import re
from collections.abc import Sequence

from ovbench.schema.axes import Traits, case_traits
from ovbench.schema.base import content_id
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.model import ModelInfo
from ovbench.schema.plan import Plan, nearest_key
from ovbench.schema.record import RunRecord
from ovbench.schema.text import excerpt

EVERYTHING = ""
"""The name of the only share of a sweep without --share."""


def checked_axes(written: Sequence[str], plan: Plan) -> tuple[str, ...]:
    """Return the axes that were written after --share, sorted and each once. Refuse an unknown one."""
    any_case = Case(label="", model=ModelInfo(source="", name=""))
    known = [*_axis_values(any_case), *plan.set]
    axes = set()
    for word in written:
        axis = word if word in known else word.replace("-", "_")
        if axis not in known:
            raise InputError(
                f'--share takes the axes of cases, and "{excerpt(axis)}" is none.',
                f'The nearest one is "{nearest_key(axis, known)}".',
            )
        axes.add(axis)
    return tuple(sorted(axes))


def share_of(case: Case, axes: Sequence[str]) -> str:
    """Name the share that a case belongs to, such as "device GPU, weights int4"."""
    if not axes:
        return EVERYTHING
    values = _axis_values(case)
    return ", ".join(f"{axis} {_without_folders(values.get(axis))}" for axis in axes)


def group_of(setup: RunRecord, axes: Sequence[str]) -> str:
    """Name the group of the host in `setup` by a hash of its hardware and versions.

    Without `axes`, the group has the host's own name.
    """
    (host,) = setup.hosts.values()
    if not axes:
        return host.name
    nameless = host.model_copy(update={"name": ""})
    return content_id(nameless.id, sorted(setup.environments))


def _axis_values(case: Case) -> Traits:
    return {"model": case.label, **case_traits(case)}


def _without_folders(value: object) -> str:
    """Write a value as text. Of a path, keep only the last part and a hash of the whole.

    A share's name is stored and has to match on --resume, but a home directory is never stored.
    """
    text = str(value)
    *folders, name = re.split(r"[/\\]", text)
    if not folders:
        return name
    return f"{name} ({content_id(text)[:6]})"
