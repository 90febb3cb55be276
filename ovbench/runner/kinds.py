"""Check that a plan's models are of like kinds (text, speech and so on), and that its options suit them."""

from collections.abc import Mapping

from ovbench.models.source import Source
from ovbench.schema.errors import InputError
from ovbench.schema.model import KIND_NAMES, Kind, require_alike
from ovbench.schema.options import OPTIONS, option_name
from ovbench.schema.plan import Plan, split_label


def checked_kinds(plan: Plan, sources: Mapping[str, Source]) -> list[Kind]:
    """List the kinds of the plan's models. Refuse unlike ones, and an option for another kind.

    `sources` has the models by the names that were typed.
    """
    kinds = {}
    for model in plan.models:
        _, typed = split_label(model)
        kinds[typed] = sources[typed].kind
    require_alike(kinds)
    _refuse_options_of_other_kinds(plan, kinds)
    return list(kinds.values())


def _refuse_options_of_other_kinds(plan: Plan, kinds: Mapping[str, Kind]) -> None:
    """Raise InputError for an option that was given, and that none of the models takes."""
    first_model, first_kind = next(iter(kinds.items()))
    for key in plan.model_dump(exclude_defaults=True):
        meant_for = OPTIONS[key].kinds
        if set(meant_for).isdisjoint(kinds.values()):
            names = " or ".join(KIND_NAMES[kind] for kind in meant_for)
            raise InputError(
                f"{first_model} is {KIND_NAMES[first_kind]}, and {option_name(key)} is for {names}.",
                "Leave it out.",
            )
