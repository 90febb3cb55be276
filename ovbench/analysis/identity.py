"""What makes a case the same case in another result. `compare`, `history` and merged reports go by this."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ovbench.analysis.names import case_names
from ovbench.schema.address import is_address
from ovbench.schema.axes import RECIPE_KEYS, case_traits
from ovbench.schema.case import Case, Scalar
from ovbench.schema.plan import Plan
from ovbench.schema.record import RunRecord

_OF_THE_EXPORT = ("weights", *RECIPE_KEYS)
# A run exports int8 unless it is told otherwise, so asking for it changes nothing.
_UNASKED_EXPORT = {"weights": "int8", "compression": "plain"}


class Identity(NamedTuple):
    """A case is its model and the settings that were asked for, whatever the model's files hold."""

    model: str
    """The label that the user gave, or else the model as it was typed."""
    settings: frozenset[tuple[str, Scalar]]


def identities(record: RunRecord) -> dict[str, Identity]:
    """Give the identity of each case of a run, by the case's id."""
    found = {}
    for case_id, case in record.cases.items():
        found[case_id] = Identity(_model(case, record.plan), _asked_settings(case, record.plan))
    uses = Counter(found.values())
    for case_id, identity in found.items():
        if uses[identity] > 1:
            # One label was given to several models.
            model = record.cases[case_id].model
            files = {("model", model.source), ("weights", model.weights or "")}
            found[case_id] = identity._replace(settings=identity.settings | files)
    return found


def identity_names(cases: Mapping[str, tuple[Identity, Case]]) -> dict[str, str]:
    """Name the cases of several results. Models that would have the same label go by what was typed."""
    models_by_label = defaultdict(set)
    for identity, case in cases.values():
        models_by_label[case.label].add(identity.model)
    stems = {}
    for key, (identity, case) in cases.items():
        stems[key] = identity.model if len(models_by_label[case.label]) > 1 else case.label
    return case_names({key: case for key, (_, case) in cases.items()}, stems)


def _model(case: Case, plan: Plan | None) -> str:
    model = case.model
    is_labelled = case.label not in (model.name, model.source)
    if is_labelled or (plan and f"{case.label}={model.source}" in plan.models):
        return case.label
    if is_address(model.source):
        return model.source
    return posixpath.normpath(model.source.replace("\\", "/"))


def _asked_settings(case: Case, plan: Plan | None) -> frozenset[tuple[str, Scalar]]:
    traits = case_traits(case)
    for key in _OF_THE_EXPORT:
        # A result without a plan cannot show that an export was not asked for.
        is_asked = case.model.recipe and (plan is None or getattr(plan, key) not in (None, ()))
        if not is_asked or traits[key] == _UNASKED_EXPORT.get(key):
            traits[key] = None
    if plan and plan.duration:
        traits["duration"] = True
    return frozenset((key, value) for key, value in traits.items() if value is not None)
