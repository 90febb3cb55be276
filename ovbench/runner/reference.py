"""Find and make the --reference model, against whose output the quality of a plan's models is judged."""

from ovbench.host.memory import available_bytes
from ovbench.models.estimate import estimated_model
from ovbench.models.resolve import locate_for, materialize
from ovbench.models.source import Source
from ovbench.runner.expand import Expansion
from ovbench.schema.errors import InputError
from ovbench.schema.model import LocalModel, ModelInfo, Recipe, require_alike
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress

_GIB = 2**30
_REFERENCE_RECIPE = Recipe(weights="fp32")


def locate_reference(plan: Plan, expansion: Expansion, *, any_kind: bool) -> Source:
    """Find the reference. Refuse one that is missing, unlike the plan's models, or too large for the memory.

    Without `any_kind`, it has to be a language model.
    """
    typed = str(plan.reference)
    to_rerank = any(workload.documents for workload in expansion.workloads.values())
    source = expansion.sources.get(typed) or locate_for(plan, typed, any_kind=any_kind, to_rerank=to_rerank)
    kinds = {case.model.source: case.model.kind for case, _ in expansion.cases}
    kinds[typed] = source.kind
    require_alike(kinds)

    stand_in = ModelInfo(source=typed, name=source.name, recipe=_REFERENCE_RECIPE)
    needed_bytes = estimated_model(source, stand_in).size_bytes or 0
    free_bytes = available_bytes()
    if needed_bytes > free_bytes:
        precision = " in float32" if source.needs_export else ""
        raise InputError(
            f"the reference {typed} takes {needed_bytes / _GIB:,.1f} GiB{precision}, "
            f"but this machine has {free_bytes / _GIB:,.1f} GiB of memory available.",
            "Give an fp16 or int8 export of it as the --reference, or free some memory.",
        )
    return source


def reference_model(source: Source, progress: Progress) -> LocalModel:
    """Download the reference if need be. One that needs an export is exported in float32."""
    recipe = _REFERENCE_RECIPE if source.needs_export else None
    return materialize(source, recipe, progress)
