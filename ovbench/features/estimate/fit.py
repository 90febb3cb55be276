"""Work out whether a case will fit, its peak memory and its longest context, with the checks of a run."""

import bisect
from dataclasses import dataclass

from ovbench.models.estimate import estimated_model
from ovbench.models.source import Source
from ovbench.runner.expand import Expansion
from ovbench.runner.fit import Fitter
from ovbench.runner.pipeline import pipeline_for
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_TOKENS
from ovbench.schema.model import Recipe


@dataclass(frozen=True, eq=False)
class Fit:
    """What one workload would take on one case."""

    case: Case
    """The case with the real weights, whose sizes are estimated."""
    workload: Workload
    peak_bytes: float
    least_bytes: float
    """What has to fit, which is the peak without the mapped file of the weights."""
    refusal: InputError | None
    """Why `ovbench run` would refuse it. None means that it fits."""
    max_context: int | None
    """The most tokens of input and output that fit for each sequence of the batch. None means unknown."""

    @property
    def recipe(self) -> Recipe:
        assert self.case.model.recipe, "a model that needs an export has a recipe"
        return self.case.model.recipe

    @property
    def probe_recipe(self) -> Recipe:
        return self.recipe.model_copy(update={"random_weights": True})


def estimate_fits(expansion: Expansion, checkpoint: Source) -> list[Fit]:
    """Check every workload on every case, against the memory that is available now."""
    fitter = Fitter(expansion, users=None)
    fits = []
    for stand_in, workload_ids in expansion.cases:
        case = _with_real_weights(stand_in, checkpoint)
        for workload_id in workload_ids:
            fits.append(_fit(fitter, case, expansion.workloads[workload_id]))
    return fits


def _with_real_weights(stand_in: Case, checkpoint: Source) -> Case:
    """Turn a case that is planned with random weights into the one that the user asks about."""
    assert stand_in.model.recipe
    recipe = stand_in.model.recipe.model_copy(update={"random_weights": False})
    model = stand_in.model.model_copy(update={"recipe": recipe, "context_length": checkpoint.context_length})
    return stand_in.model_copy(update={"model": estimated_model(checkpoint, model)})


def _fit(fitter: Fitter, case: Case, workload: Workload) -> Fit:
    demand = Demand(shapes=(_shape(workload),))
    needs = pipeline_for(case.model.kind).memory_needs(case, demand)
    return Fit(
        case=case,
        workload=workload,
        peak_bytes=sum(need.total_bytes for need in needs.values()),
        least_bytes=sum(need.least_bytes for need in needs.values()),
        refusal=_refusal(fitter, case, workload),
        max_context=_max_context(fitter, case, workload),
    )


def _shape(workload: Workload) -> Shape:
    assert workload.input_tokens, "an estimate has only prompts of a set length"
    return Shape(batch=workload.batch, input_tokens=workload.input_tokens, new_tokens=workload.max_new_tokens)


def _refusal(fitter: Fitter, case: Case, workload: Workload) -> InputError | None:
    outcome = fitter.fitted(case, workload, _shape(workload))
    return outcome if isinstance(outcome, InputError) else None


def _max_context(fitter: Fitter, case: Case, workload: Workload) -> int | None:
    """Find the longest context that fits, as a longer or shorter prompt with the same answer.

    0 means that none fits. None means that the size of the KV cache is not known.
    """

    def is_refused(context: int) -> bool:
        new_tokens = min(workload.max_new_tokens, context - 1)
        lengths = {"input_tokens": context - new_tokens, "max_new_tokens": new_tokens}
        return _refusal(fitter, case, workload.model_copy(update=lengths)) is not None

    # The shortest context has one token of input and one of output.
    contexts = range(2, min(case.model.context_length or MAX_TOKENS, MAX_TOKENS) + 1)
    fitting_count = bisect.bisect_left(contexts, True, key=is_refused)
    if fitting_count == 0:
        return 0
    if case.model.cache_layout is None:
        return None
    return contexts[fitting_count - 1]
