"""Whether a workload can run on a case: by the model itself, or by an estimate before the model is made."""

import functools
from collections.abc import Sequence

from ovbench.host.memory import available_bytes
from ovbench.models.estimate import (
    estimated_cache_layout,
    is_at_hand,
    original_tokenizer,
    with_estimated_weights,
)
from ovbench.models.source import Source
from ovbench.runner.expand import Expansion, Skip
from ovbench.runner.pipeline import pipeline_for
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.model import LANGUAGE_KINDS, ModelInfo, Recipe
from ovbench.schema.text import counted

_FEWER_TOKENS = "Lower --batch, --beams or --max-new-tokens, or shorten the prompts."
_FEWER_USERS = "Lower --concurrency or --max-in-flight, or give a smaller --kv-cache-tokens."
_NOTHING = Shape(batch=0, input_tokens=0, new_tokens=0)
# Enough of a huge text to fill any context, and little enough to tokenize at once.
_CHARACTERS_PER_TOKEN = 16


class Fitter:
    def __init__(self, expansion: Expansion, users: int | None) -> None:
        """`users` is for a load test: the most requests at once, each as long as the longest."""
        self._expansion = expansion
        self._users = users
        # Read once, and before a tokenizer takes some, so that all cases meet the same figure.
        self._available_bytes = available_bytes()
        self._is_at_hand = functools.cache(self._look_for)
        self._tokenizer = functools.cache(lambda typed: original_tokenizer(expansion.sources[typed]))
        self._count_tokens = functools.cache(self._tokenize_start)
        self._weighed: dict[object, InputError | None] = {}

    def fitted(self, case: Case, workload: Workload, shape: Shape | InputError) -> Shape | InputError:
        """Return the room that the workload takes on a model that is made, or why it cannot run."""
        # The later turns of a conversation are only guessed at, so their length refuses nothing yet.
        tokens = shape.input_tokens if isinstance(shape, Shape) and not workload.is_conversation else None
        return self._fitted(case, workload, shape, tokens)

    def foreseen_skips(self, stand_in: Case, workload_ids: Sequence[str]) -> dict[str, Skip]:
        """Find the workloads that are sure not to run, by their ids, so that no model is made in vain."""
        workloads = self._expansion.workloads
        sources = [self._source(model) for model in models_of(stand_in)]
        # A model that is at hand will tell more exactly, and at once.
        if all(source.folder and not source.needs_export for source in sources):
            return {}
        too_heavy = self._why_weights_do_not_fit(stand_in)
        case = self._estimated(stand_in, with_cache=True)
        skips = {}
        for key in workload_ids:
            if reason := too_heavy or self._foreseen_reason(case, key):
                skips[key] = Skip(stand_in, workloads[key], reason)
        return {} if skips and self.has_models(stand_in) else skips

    def _why_weights_do_not_fit(self, stand_in: Case) -> InputError | None:
        guessing = stand_in.speculation
        draft = (guessing.draft.source, guessing.draft_device) if guessing and guessing.draft else None
        # All that decides it. A plan may have thousands of cases.
        key = (stand_in.model.source, stand_in.model.recipe, stand_in.device, stand_in.python, draft)
        if key not in self._weighed:
            bare = self._estimated(stand_in, with_cache=False)
            bare = bare.model_copy(update={"scheduler_config": None})
            self._weighed[key] = self._why_memory_is_short(bare, Demand(shapes=(_NOTHING,)))
        return self._weighed[key]

    def has_models(self, stand_in: Case) -> bool:
        """Tell whether the case needs no download, no export and no server."""
        return all(self.has_model(model) for model in models_of(stand_in))

    def has_model(self, stand_in: ModelInfo) -> bool:
        return self._is_at_hand(stand_in.source, stand_in.recipe)

    def _look_for(self, typed: str, recipe: Recipe | None) -> bool:
        return is_at_hand(self._expansion.sources[typed], recipe)

    def _source(self, model: ModelInfo) -> Source:
        return self._expansion.sources[model.source]

    def _estimated(self, stand_in: Case, *, with_cache: bool) -> Case:
        def estimate(model: ModelInfo) -> ModelInfo:
            source = self._source(model)
            layout = estimated_cache_layout(source) if with_cache else None
            return with_estimated_weights(source, model).model_copy(update={"cache_layout": layout})

        guessing = stand_in.speculation
        if guessing and guessing.draft:
            guessing = guessing.model_copy(update={"draft": estimate(guessing.draft)})
        return stand_in.model_copy(update={"model": estimate(stand_in.model), "speculation": guessing})

    def _foreseen_reason(self, case: Case, workload_id: str) -> InputError | None:
        workload, context = self._expansion.workloads[workload_id], case.model.context_length
        is_language = case.model.kind in LANGUAGE_KINDS
        exact_tokens = workload.input_tokens + workload.depth if workload.input_tokens else None
        least_tokens = exact_tokens or workload.depth + 1
        if context and not exact_tokens and workload.documents:
            # Every document is padded to the longest.
            longest = max(workload.documents, key=len)
            least_tokens = min(self._count_tokens(case.model.source, longest, context), context)
        elif context and not exact_tokens and is_language and not workload.max_input_tokens:
            least_tokens = workload.depth + self._least_prompt_tokens(case.model.source, workload, context)
            if least_tokens + workload.max_new_tokens > context:
                return _too_long(workload, least_tokens, context)
        shape = Shape(
            batch=len(workload.documents) or workload.batch * workload.beams,
            input_tokens=least_tokens,
            new_tokens=workload.max_new_tokens if is_language else 0,
        )
        outcome = self._fitted(case, workload, shape, exact_tokens)
        return outcome if isinstance(outcome, InputError) else None

    def _least_prompt_tokens(self, typed: str, workload: Workload, context: int) -> int:
        """Count the first turn without its template, and only where it could be too long."""
        earlier = [message.content for message in workload.prompt.history]
        text = "\n".join([*earlier, workload.prompt.turns[0]])
        # No token is shorter than a byte.
        if workload.depth + len(text.encode()) + workload.max_new_tokens <= context:
            return 1
        return self._count_tokens(typed, text, context)

    def _tokenize_start(self, typed: str, text: str, context: int) -> int:
        tokenizer = self._tokenizer(typed)
        if tokenizer is None:
            return 1
        return len(tokenizer.encode(text[: _CHARACTERS_PER_TOKEN * context], add_special_tokens=False))

    def _fitted(
        self, case: Case, workload: Workload, shape: Shape | InputError, tokens: int | None
    ) -> Shape | InputError:
        pipeline = pipeline_for(case.model.kind)
        reason = pipeline.why_unloadable(case, self._users)
        reason = reason or pipeline.why_workload_is_impossible(case, workload, tokens)
        if reason:
            return reason
        if isinstance(shape, InputError):
            return shape
        if self._users and case.model.runs_in_worker:
            shape = shape.model_copy(update={"batch": self._users})
        alone = Demand(shapes=(shape,), keep_history=workload.is_conversation)
        return self._why_memory_is_short(case, alone) or shape

    def _why_memory_is_short(self, case: Case, demand: Demand) -> InputError | None:
        if not case.model.runs_in_worker:
            return None
        pipeline = pipeline_for(case.model.kind)
        devices = self._expansion.interpreters[case.python].environment.devices
        fix = _FEWER_USERS if self._users else _FEWER_TOKENS
        return pipeline.why_memory_is_short(case, demand, devices, self._available_bytes, fix)


def _too_long(workload: Workload, least_tokens: int, context: int) -> TooLongError:
    shorter = "Lower --depth or" if workload.depth else "Shorten the prompt or lower"
    return TooLongError(
        f'prompt "{workload.prompt.id}" is at least {counted(least_tokens, "token")} and '
        f"{workload.max_new_tokens:,} more were asked for, but this model holds {context:,}.",
        f"{shorter} --max-new-tokens.",
    )


def models_of(case: Case) -> list[ModelInfo]:
    """List the case's model, and its draft model if it has one."""
    if case.speculation and case.speculation.draft:
        return [case.model, case.speculation.draft]
    return [case.model]
