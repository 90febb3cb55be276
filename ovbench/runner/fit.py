"""Decide whether a workload (a prompt with its lengths) can run on a case (a model with its settings).

It has to fit the model's context and the machine's memory. That is checked twice. Before a model is made
(downloaded or exported), the case is a "stand-in" with only the model's name and recipe, and an estimate
rules out what is sure to fail. Afterwards, the model itself decides.

A workload's `Shape` is the most room that it takes: its batch size, input tokens and new tokens. A pipeline
holds the rules for one kind of model. `runs_in_worker` is false for a model on a server.
"""

import functools
from collections.abc import Sequence

from ovbench.host.memory import available_bytes
from ovbench.models.estimate import estimated_model, is_ready_locally, original_tokenizer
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
# Of a huge text, only so many characters for each token of the context are tokenized. That fills any context.
_CHARACTERS_PER_TOKEN = 16


class Fitter:
    def __init__(self, expansion: Expansion, users: int | None) -> None:
        """Get ready to check the cases of an expansion.

        `users` is for a load test: the most requests at once, each as long as the longest.
        """
        self._expansion = expansion
        self._users = users
        # Read once, before any tokenizer takes memory, so that all cases are checked against the same figure.
        self._available_bytes = available_bytes()
        # A plan may have thousands of cases, which share a few models and prompts.
        self._is_at_hand = functools.cache(self._is_at_hand_uncached)
        self._tokenizer = functools.cache(lambda typed: original_tokenizer(expansion.sources[typed]))
        self._count_tokens = functools.cache(self._count_tokens_uncached)
        self._estimates: dict[object, ModelInfo] = {}

    def fitted(self, case: Case, workload: Workload, shape: Shape | InputError) -> Shape | InputError:
        """Return the room that the workload takes on a model that is made, or why it cannot run.

        `shape` is what the model's tokenizer gave: the workload's lengths, or an error.
        """
        # The later turns of a conversation are only estimated, so their length refuses nothing yet.
        exact_tokens = None
        if isinstance(shape, Shape) and not workload.is_conversation:
            exact_tokens = shape.input_tokens
        return self._shape_or_refusal(case, workload, shape, exact_tokens)

    def foreseen_skips(self, stand_in: Case, workload_ids: Sequence[str]) -> dict[str, Skip]:
        """Find the workloads that are sure not to run, by their ids, so that no model is made in vain.

        Nothing is ruled out for a model that is at hand, since `fitted` can check that exactly and at once.
        """
        sources = [self._source(model) for model in stand_in.models]
        if all(source.folder and not source.needs_export for source in sources):
            return {}
        case = self._estimated_case(stand_in)
        skips = {}
        for workload_id in workload_ids:
            workload = self._expansion.workloads[workload_id]
            if reason := self._foreseen_refusal(case, workload):
                skips[workload_id] = Skip(stand_in, workload, reason)
        if skips and self.has_models(stand_in):
            return {}
        return skips

    def has_models(self, stand_in: Case) -> bool:
        """Tell whether the case's models are at hand: they need no download, no export and no server."""
        return all(self.has_model(model) for model in stand_in.models)

    def has_model(self, stand_in: ModelInfo) -> bool:
        return self._is_at_hand(stand_in.source, stand_in.recipe)

    def _is_at_hand_uncached(self, typed: str, recipe: Recipe | None) -> bool:
        return is_ready_locally(self._expansion.sources[typed], recipe)

    def _source(self, model: ModelInfo) -> Source:
        return self._expansion.sources[model.source]

    def _estimated_case(self, stand_in: Case) -> Case:
        """Give the case's models the sizes that they are expected to have."""
        speculation = stand_in.speculation
        if speculation and speculation.draft:
            speculation = speculation.model_copy(update={"draft": self._estimated_model(speculation.draft)})
        model = self._estimated_model(stand_in.model)
        return stand_in.model_copy(update={"model": model, "speculation": speculation})

    def _estimated_model(self, stand_in: ModelInfo) -> ModelInfo:
        key = (stand_in.source, stand_in.recipe, stand_in.head)
        if key not in self._estimates:
            self._estimates[key] = estimated_model(self._source(stand_in), stand_in)
        return self._estimates[key]

    def _foreseen_refusal(self, case: Case, workload: Workload) -> InputError | None:
        """Return an error if the workload cannot run even at the least length that its input can have."""
        context = case.model.context_length
        is_language = case.model.kind in LANGUAGE_KINDS
        exact_tokens = None
        least_tokens = workload.depth + 1
        if workload.input_tokens:
            exact_tokens = workload.input_tokens + workload.depth
            least_tokens = exact_tokens
        elif context and workload.documents:
            # Every document is padded to the longest.
            longest = max(workload.documents, key=len)
            least_tokens = min(self._count_tokens(case.model.source, longest, context), context)
        elif context and is_language and not workload.max_input_tokens:
            least_tokens = workload.depth + self._least_prompt_tokens(case.model.source, workload, context)
            if least_tokens + workload.max_new_tokens > context:
                return _too_long(workload, least_tokens, context)

        batch = len(workload.documents) or workload.batch * workload.beams
        new_tokens = workload.max_new_tokens if is_language else 0
        shape = Shape(batch=batch, input_tokens=least_tokens, new_tokens=new_tokens, beams=workload.beams)
        outcome = self._shape_or_refusal(case, workload, shape, exact_tokens)
        if isinstance(outcome, InputError):
            return outcome
        return None

    def _least_prompt_tokens(self, typed: str, workload: Workload, context: int) -> int:
        """Count the tokens of the history and the first turn, without the chat template.

        A text that is sure to fit is not tokenized, and counts as 1.
        """
        earlier = [message.content for message in workload.prompt.history]
        text = "\n".join([*earlier, workload.prompt.turns[0]])
        # No token is shorter than a byte.
        if workload.depth + len(text.encode()) + workload.max_new_tokens <= context:
            return 1
        return self._count_tokens(typed, text, context)

    def _count_tokens_uncached(self, typed: str, text: str, context: int) -> int:
        """Count a text's tokens, or of a huge one only the start. Without a tokenizer, return 1."""
        tokenizer = self._tokenizer(typed)
        if tokenizer is None:
            return 1
        start = text[: _CHARACTERS_PER_TOKEN * context]
        return len(tokenizer.encode(start, add_special_tokens=False))

    def _shape_or_refusal(
        self, case: Case, workload: Workload, shape: Shape | InputError, exact_tokens: int | None
    ) -> Shape | InputError:
        """Apply the pipeline's rules, and then check the memory.

        `exact_tokens` is the input's length, or None where only an estimate is known.
        """
        pipeline = pipeline_for(case.model.kind)
        if reason := pipeline.why_unloadable(case, self._users):
            return reason
        if reason := pipeline.why_workload_is_impossible(case, workload, exact_tokens):
            return reason
        if isinstance(shape, InputError):
            return shape
        if self._users and case.model.runs_in_worker:
            shape = shape.model_copy(update={"batch": self._users})
        demand = Demand(
            shapes=(shape,), keep_history=workload.is_conversation, is_load_test=bool(self._users)
        )
        if reason := self._why_memory_is_short(case, demand):
            return reason
        return shape

    def _why_memory_is_short(self, case: Case, demand: Demand) -> InputError | None:
        if not case.model.runs_in_worker:
            return None
        pipeline = pipeline_for(case.model.kind)
        devices = self._expansion.interpreters[case.python].environment.devices
        fix = _FEWER_USERS if self._users else _FEWER_TOKENS
        return pipeline.why_memory_is_short(case, demand, devices, self._available_bytes, fix)


def _too_long(workload: Workload, least_tokens: int, context: int) -> TooLongError:
    if workload.depth:
        fix = "Lower --depth or --max-new-tokens."
    else:
        fix = "Shorten the prompt or lower --max-new-tokens."
    return TooLongError(
        f'prompt "{workload.prompt.id}" is at least {counted(least_tokens, "token")} and '
        f"{workload.max_new_tokens:,} more were asked for, but this model holds {context:,}.",
        fix,
    )
