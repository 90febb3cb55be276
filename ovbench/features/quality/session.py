"""One case in a worker, ready to be scored, and the spans of tokens that texts and choices become."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ovbench.features.quality.worker import Diverged, diverge, score, spool
from ovbench.inputs.choice_items import Item
from ovbench.pipelines.text.protocols import LogProbs, Span
from ovbench.schema.backend import Demand, TurnInput
from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Prompt, Workload
from ovbench.schema.errors import InputError, OvbenchError, TooLongError
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.text import excerpt
from ovbench.schema.trial import Output
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

# Enough to fill the runtime's batches, and few enough for progress to show and --timeout to mean something.
_TOKENS_IN_A_CALL = 2048
_DIGITS = 6
_DEFAULT_WINDOW = 1024


class ScoringSession:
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
        self.worker = worker
        self.case = case
        self.path: str | None = None
        """How the latest scores were had."""
        self._name = name or case.label
        self._location = location
        self._timed = worker.within(timeout_s)
        self._progress = progress
        self._demand = (demand or Demand(shapes=())).model_copy(
            update={"open_ended": True, "keep_history": False}
        )
        self._purpose: str | None = None
        # The context of an item comes once for each choice.
        self.encode_prompt = functools.lru_cache(maxsize=2)(self._encode_prompt)
        worker.call(calls.open_model, case, location)
        self.description = worker.backend.describe()

    def encode(self, text: str) -> list[int]:
        return self.worker.tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.worker.tokenizer.decode(ids, special_tokens=True)

    def start_ids(self) -> tuple[int, ...]:
        """What the tokenizer puts before a text."""
        plain, framed = (self.worker.tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
        return tuple(framed[: framed.index(plain[0])]) if plain[0] in framed else ()

    def prefix_id(self) -> int:
        """What lm-eval lets a model go on when there is no context."""
        known = [self.description.bos_token_id, self.description.eos_token_id]
        if (token := next((token for token in known if token is not None), None)) is None:
            raise InputError(f"{self.case.label} has no BOS or end token to stand in for an empty context.")
        return token

    def score(self, spans: Iterable[Span], what: str) -> Iterator[LogProbs]:
        """Goes through `spans` twice, so that a long text's windows need not all be held."""
        self._prepare_to("score")
        done, tokens = 0, sum(span.scored for span in spans)
        for batch in _batches(spans):
            self.show(what, done, tokens)
            scored = self._timed.call(score, batch)
            self.path, done = scored.path, done + sum(span.scored for span in batch)
            yield from scored.log_probs

    def spool(self, span: Span, file: str) -> LogProbs:
        self._prepare_to("score")
        return self._timed.call(spool, span, file)

    def diverge(self, span: Span, file: str) -> Diverged:
        self._prepare_to("score")
        diverged = self._timed.call(diverge, span, file)
        self.path = diverged.path
        return diverged

    def generate(self, ids: Sequence[int], max_new_tokens: int, **settings: Any) -> Output:
        """With the pipeline that is benchmarked: greedy and up to an end token, but for `settings`."""
        self._prepare_to("generate")
        workload = Workload(
            prompt=Prompt(id="quality", turns=("",)), max_new_tokens=max_new_tokens, **settings
        )
        prepared = TurnInput(token_ids=tuple(ids), templated=False)
        return self._timed.call(calls.generate, workload, prepared).payload.outputs[0]

    def fallback_reason(self) -> str | None:
        """Why SDPA stands in for PagedAttention. It is known only once the model has been used."""
        return self.worker.backend.describe().fallback_reason

    def show(self, what: str, done: int, total: int) -> None:
        self._progress.status(f"{self._name}: {what}", done, total)

    def _encode_prompt(self, text: str) -> list[int]:
        ids = self.worker.tokenizer.encode(text, add_special_tokens=True)
        # A text that spells out its own BOS gets no second one.
        return ids[1:] if ids[:2] == [self.description.bos_token_id] * 2 else ids

    def _prepare_to(self, purpose: Literal["generate", "score"]) -> None:
        if purpose == self._purpose:
            return
        # Each compiles the model for itself, and opening it again lets go of the other's memory.
        if self._purpose and self.case.model.runs_in_worker:
            self.worker.call(calls.open_model, self.case, self._location)
        if purpose == "generate":
            self.worker.call(calls.load_model, self._demand)
        self._purpose = purpose


@dataclass(frozen=True)
class Windows:
    """A text in sliding windows. Every token but the first is scored once."""

    ids: tuple[int, ...]
    start: tuple[int, ...]
    """What the tokenizer puts before a text, such as BOS. Models that have it need it in every window."""
    window: int
    stride: int
    scored_bytes: int

    @property
    def tokens_hash(self) -> str:
        return content_id(self.ids)

    def __iter__(self) -> Iterator[Span]:
        for done, end in itertools.pairwise(_ends(len(self.ids), self.window, self.stride)):
            begin = max(0, end - self.window)
            ids = (*self.start, *self.ids[begin + len(self.start) : end])
            yield Span(ids=ids, scored=end - done)


def checked(values: LogProbs, what: str) -> list[float]:
    """Rounded for storing. None stands for NaN or infinity, which fails the score of `what`."""
    if None in values:
        raise OvbenchError(
            f"the model gave NaN or infinite log-probabilities for {what}, so there is no score.",
            "Its weights are damaged, or 16-bit arithmetic overflowed: try "
            "--set INFERENCE_PRECISION_HINT=f32, and `ovbench doctor`.",
        )
    return [round(value or 0.0, _DIGITS) for value in values]


def text_windows(session: ScoringSession, text: str, plan: Plan, context_length: int | None) -> Windows:
    window, stride = _window_and_stride(plan, context_length)
    start = session.start_ids()[:1]
    ids = (*start, *session.encode(text))
    if len(ids) - len(start) < 2 or len(session.encode(text.strip()[:200])) < 2:
        raise InputError(
            f"{plan.text} is a single token, and perplexity needs one to go on and one to predict.",
            "Give --text a file of a few hundred words or more.",
        )
    kept = ids[: _ends(len(ids), window, stride)[: plan.limit and plan.limit + 1][-1]]
    whole = text if kept == ids else session.decode(kept[len(start) :])
    unscored = "" if start else session.decode(ids[:1])
    # A token that holds part of a character decodes to a replacement mark.
    unscored_bytes = len(unscored.encode()) if text.startswith(unscored) else 1
    return Windows(kept, start, window, stride, len(whole.encode()) - unscored_bytes)


def continuation_span(session: ScoringSession, context: str, continuation: str) -> Span:
    """Split as lm-eval does: both are encoded together, and spaces between them go to the continuation."""
    stem = context.rstrip()
    if stem:
        given = session.encode_prompt(stem)
        rest = session.encode_prompt(context + continuation)[len(given) :]
    else:
        given, rest = [session.prefix_id()], session.encode(context + continuation)
    if not rest:
        raise InputError(f'"{excerpt(continuation)}" adds no token to its context.', "Make it longer.")
    ids, room = (*given, *rest), session.case.model.context_length
    if room and len(ids) > room:
        raise TooLongError(
            f"the item is {len(ids):,} tokens, but {session.case.label} holds {room:,}.",
            "Shorten it or remove it. It is never cut, since that would change the question.",
        )
    return Span(ids=ids, scored=len(rest))


def choice_spans(session: ScoringSession, items: Sequence[Item]) -> list[Span]:
    spans = []
    for item in items:
        try:
            spans += [continuation_span(session, item.context, f" {choice}") for choice in item.choices]
        except InputError as error:
            raise InputError(f"{item.place}: {error.cause}", error.fix) from None
    return spans


def _batches(spans: Iterable[Span]) -> Iterator[list[Span]]:
    batch, size = list[Span](), 0
    for span in spans:
        if batch and size + len(span.ids) > _TOKENS_IN_A_CALL:
            yield batch
            batch, size = [], 0
        batch.append(span)
        size += len(span.ids)
    if batch:
        yield batch


def _window_and_stride(plan: Plan, context_length: int | None) -> tuple[int, int]:
    if plan.window and context_length and plan.window > context_length:
        raise TooLongError(f"--window is {plan.window:,}, but a model holds {context_length:,}.", "Lower it.")
    window = plan.window or min(_DEFAULT_WINDOW, context_length or _DEFAULT_WINDOW)
    stride = plan.stride or window // 2
    if not 0 < stride < window:
        raise InputError(
            f"with a stride of {stride:,}, windows of {window:,} would not overlap, so a token would have "
            "nothing to go on.",
            "Give a --window of 2 or more, and a --stride that is smaller.",
        )
    return window, stride


def _ends(length: int, window: int, stride: int) -> list[int]:
    """Where each window ends, after a 1 for the token that is only given."""
    return [1, *range(window, length, stride), length]
