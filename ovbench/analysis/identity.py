"""Recognise the same case in another result. `compare`, `history` and merged reports go by this.

A case's id changes with the content of its model's files. Its identity does not, so that last night's build
of a model can be compared with tonight's. A case's "traits" are its values on the axes that can be swept.
A model has a `recipe` only if ovbench exported it.
"""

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

_EXPORT_KEYS = ("weights", *RECIPE_KEYS)
# A run exports like this unless it is told otherwise, so asking for it changes nothing.
_DEFAULT_EXPORT = {"weights": "int8", "compression": "plain"}


class Identity(NamedTuple):
    """A case as its model and the settings that were asked for, whatever the model's files hold."""

    model: str
    """The label that the user gave, or else the model as it was typed."""
    settings: frozenset[tuple[str, Scalar]]
    """The key and the value of each setting that has a value."""


def identities(record: RunRecord) -> dict[str, Identity]:
    """Return the identity of each case of a run, by the case's id."""
    by_case = {}
    for case_id, case in record.cases.items():
        by_case[case_id] = Identity(_model_name(case, record.plan), _asked_settings(case, record.plan))
    uses = Counter(by_case.values())
    for case_id, identity in by_case.items():
        if uses[identity] > 1:
            # One label was given to several models, so their sources and weights have to tell them apart.
            model = record.cases[case_id].model
            model_settings = {("model", model.source), ("weights", model.weights or "")}
            by_case[case_id] = identity._replace(settings=identity.settings | model_settings)
    return by_case


def identity_names(cases: Mapping[str, tuple[Identity, Case]]) -> dict[str, str]:
    """Name the cases of several results, and return the names under the keys of `cases`.

    A name begins with the case's label. Where different models have that label, it begins with the model as
    it was typed.
    """
    models_by_label = defaultdict(set)
    for identity, case in cases.values():
        models_by_label[case.label].add(identity.model)
    stems = {}
    cases_by_key = {}
    for key, (identity, case) in cases.items():
        is_label_ambiguous = len(models_by_label[case.label]) > 1
        stems[key] = identity.model if is_label_ambiguous else case.label
        cases_by_key[key] = case
    return case_names(cases_by_key, stems)


def _model_name(case: Case, plan: Plan | None) -> str:
    """Return the label if the user gave one, or else the model's address or normalized path as typed."""
    model = case.model
    has_own_label = case.label not in (model.name, model.source)
    # A label that happens to equal the model's name shows only in the plan.
    is_labelled_in_plan = plan is not None and f"{case.label}={model.source}" in plan.models
    if has_own_label or is_labelled_in_plan:
        return case.label
    if is_address(model.source):
        return model.source
    return posixpath.normpath(model.source.replace("\\", "/"))


def _asked_settings(case: Case, plan: Plan | None) -> frozenset[tuple[str, Scalar]]:
    """Return the case's settings, without those of the export that are the default or were not chosen.

    A case that ran under --duration is set apart from the same case in an ordinary run.
    """
    traits = case_traits(case)
    for key in _EXPORT_KEYS:
        if not _was_asked_for(key, case, plan) or traits[key] == _DEFAULT_EXPORT.get(key):
            traits[key] = None
    if plan and plan.duration:
        traits["duration"] = True
    return frozenset((key, value) for key, value in traits.items() if value is not None)


def _was_asked_for(export_key: str, case: Case, plan: Plan | None) -> bool:
    """Tell whether ovbench made the case's export, and the user chose this setting of it."""
    if not case.model.recipe:
        return False
    # A result without a plan cannot show that a setting was not asked for.
    if plan is None:
        return True
    return getattr(plan, export_key) not in (None, ())
