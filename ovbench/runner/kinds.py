"""Which pipeline a plan's models run in, and whether its options are meant for them."""

from collections.abc import Mapping

from ovbench.models.source import Source
from ovbench.runner.pipeline import pipeline_for
from ovbench.schema.errors import InputError
from ovbench.schema.model import KIND_NAMES, Kind, require_alike
from ovbench.schema.plan import Plan, option_name, split_label

_FOR_ANY_MODEL = {
    *("models", "weights", "group_size", "ratio", "symmetric", "trust_remote_code", "encoding", "exclude"),
    *("device", "threads", "core_type", "pinning", "set", "compile_cache", "python"),
    *("order", "isolate", "repeats", "rounds", "precision", "budget", "cooldown", "timeout"),
}


def checked_kinds(plan: Plan, sources: Mapping[str, Source]) -> list[Kind]:
    """List the kinds of the plan's models. Refuse unlike ones, and an option of another kind."""
    kinds = {typed: sources[typed].kind for _, typed in map(split_label, plan.models)}
    require_alike(kinds)
    first, kind = next(iter(kinds.items()))
    pipeline = pipeline_for(kind)
    taken = _FOR_ANY_MODEL.union(*(pipeline.options[one] for one in kinds.values()))
    for key in plan.model_dump(exclude_defaults=True):
        if key not in taken:
            meant = [name for one, name in KIND_NAMES.items() if key in pipeline_for(one).options[one]]
            raise InputError(
                f"{first} is {KIND_NAMES[kind]}, and {option_name(key)} is for {' or '.join(meant)}.",
                "Leave it out.",
            )
    return list(kinds.values())
