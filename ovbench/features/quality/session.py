"""Hold one case in a worker process, and ask it for tokens, log-probabilities and continuations.

A `Span` is a list of token ids of which the last `scored` are to be scored, and the rest are their context.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from ovbench.features.quality.worker import Diverged, diverge, score, spool
from ovbench.pipelines.text.protocols import LogProbs, Span
from ovbench.schema.backend import Demand, TurnInput
from ovbench.schema.case import Case, Prompt, Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.progress import Progress
from ovbench.schema.trial import Output
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

# Enough to fill the runtime's batches, and few enough for progress to show and --timeout to mean something.
_TOKENS_IN_A_CALL = 2048
_STORED_DIGITS = 6


class ScoringSession:
    """The parent's handle on a model that is open in a worker. The model is compiled on first use."""

    def __init__(
        self,
        worker: Worker,
        case: Case,
        location: str,
        timeout_s: float,
        progress: Progress,
        demand: Demand | None = None,
        name: str | None = None,
    ) -> None:
        """Open the model at `location`, a path or a server's address.

        `demand` is the size of the generations to load it for, and `name` is what progress calls it.
        """
        self.worker = worker
        self.case = case
        self.path: str | None = None
        """The name of the method that gave the latest scores, such as "echo" or "logits"."""
        self._name = name or case.label
        self._location = location
        self._worker_with_timeout = worker.within(timeout_s)
        self._progress = progress
        demand = demand or Demand(shapes=())
        self._demand = demand.model_copy(update={"open_ended": True, "keep_history": False})
        self._purpose: str | None = None
        # A multiple-choice item's context is encoded once for each choice, so it is cached.
        self.encode_prompt = functools.lru_cache(maxsize=2)(self._encode_prompt)
        worker.call(calls.open_model, case, location)
        self.description = worker.backend.describe()

    def encode(self, text: str) -> list[int]:
        """Encode a text without adding special tokens."""
        return self.worker.tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        """Decode ids with special tokens spelled out."""
        return self.worker.tokenizer.decode(ids, special_tokens=True)

    def start_ids(self) -> tuple[int, ...]:
        """Return the special tokens that the tokenizer puts before a text, such as BOS."""
        plain = self.worker.tokenizer.encode("a", add_special_tokens=False)
        framed = self.worker.tokenizer.encode("a", add_special_tokens=True)
        if plain[0] not in framed:
            return ()
        text_start = framed.index(plain[0])
        return tuple(framed[:text_start])

    def prefix_id(self) -> int:
        """Return the token that stands in for an empty context, as in lm-eval: BOS, or else EOS."""
        if self.description.bos_token_id is not None:
            return self.description.bos_token_id
        if self.description.eos_token_id is not None:
            return self.description.eos_token_id
        raise InputError(f"{self.case.label} has no BOS or end token to stand in for an empty context.")

    def score(self, spans: Iterable[Span], activity: str) -> Iterator[LogProbs]:
        """Yield the log-probabilities of each span's scored tokens, showing `activity` as the progress.

        It goes through `spans` twice, so that a long text's windows need not all be held.
        """
        self._prepare_to("score")
        total_tokens = sum(span.scored for span in spans)
        done_tokens = 0
        for batch in _batches(spans):
            self.show_progress(activity, done_tokens, total_tokens)
            scored = self._worker_with_timeout.call(score, batch)
            self.path = scored.path
            done_tokens += sum(span.scored for span in batch)
            yield from scored.log_probs

    def spool(self, span: Span, file: str) -> LogProbs:
        """Score a span, and write the model's whole next-token distributions to `file`."""
        self._prepare_to("score")
        return self._worker_with_timeout.call(spool, span, file)

    def diverge(self, span: Span, file: str) -> Diverged:
        """Score a span, and compare the distributions with those that a reference spooled to `file`."""
        self._prepare_to("score")
        diverged = self._worker_with_timeout.call(diverge, span, file)
        self.path = diverged.path
        return diverged

    def generate(self, ids: Sequence[int], max_new_tokens: int, **settings: Any) -> Output:
        """Continue token ids with the pipeline that is benchmarked.

        It decodes greedily and stops at an end token, unless `settings`, fields of a Workload, say otherwise.
        """
        self._prepare_to("generate")
        prompt = Prompt(id="quality", turns=("",))
        workload = Workload(prompt=prompt, max_new_tokens=max_new_tokens, **settings)
        prepared = TurnInput(token_ids=tuple(ids), templated=False)
        generation = self._worker_with_timeout.call(calls.generate, workload, prepared).payload
        return generation.outputs[0]

    def fallback_reason(self) -> str | None:
        """Say why SDPA stands in for PagedAttention, or return None if it does not.

        This is known only once the model has been used.
        """
        return self.worker.backend.describe().fallback_reason

    def show_progress(self, activity: str, done: int, total: int) -> None:
        self._progress.status(f"{self._name}: {activity}", done, total)

    def _encode_prompt(self, text: str) -> list[int]:
        """Encode a text with the special tokens that the tokenizer adds."""
        ids = self.worker.tokenizer.encode(text, add_special_tokens=True)
        bos = self.description.bos_token_id
        # A text that spells out its own BOS gets no second one.
        if ids[:2] == [bos, bos]:
            return ids[1:]
        return ids

    def _prepare_to(self, purpose: Literal["generate", "score"]) -> None:
        """Switch the worker between generating and scoring, if it last did the other."""
        if purpose == self._purpose:
            return
        # Scoring and generating each compile the model, and reopening it frees the earlier compilation.
        # A server's model is not in the worker, so there is nothing to free.
        if self._purpose and self.case.model.runs_in_worker:
            self.worker.call(calls.open_model, self.case, self._location)
        if purpose == "generate":
            self.worker.call(calls.load_model, self._demand)
        self._purpose = purpose


def require_finite(values: LogProbs, place: str) -> list[float]:
    """Return the values rounded for storing, or raise an error that names `place` if one is not finite.

    The worker sends None for NaN and infinity.
    """
    if None in values:
        raise OvbenchError(
            f"the model gave NaN or infinite log-probabilities for {place}, so there is no score.",
            "Its weights are damaged, or 16-bit arithmetic overflowed: try "
            "--set INFERENCE_PRECISION_HINT=f32, and `ovbench doctor`.",
        )
    # No value is None here; `or` only narrows the type.
    return [round(value or 0.0, _STORED_DIGITS) for value in values]


def _batches(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Group spans, in order, into calls to the worker. A span that is too long for a call goes alone."""
    batch: list[Span] = []
    batch_tokens = 0
    for span in spans:
        if batch and batch_tokens + len(span.ids) > _TOKENS_IN_A_CALL:
            yield batch
            batch = []
            batch_tokens = 0
        batch.append(span)
        batch_tokens += len(span.ids)
    if batch:
        yield batch
