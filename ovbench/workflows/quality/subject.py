"""One case in a worker, ready to be scored."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from ovbench.measure.scoring import Diverged
from ovbench.schema.backend import Demand, Prepared
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.progress import Progress
from ovbench.schema.prompt import Prompt
from ovbench.schema.scoring import LogProbs, Span
from ovbench.schema.trial import Output
from ovbench.worker.supervisor import Worker

# Enough to fill the runtime's batches, and few enough for progress to show and --timeout to mean something.
_TOKENS_IN_A_CALL = 2048
_DIGITS = 6


class NotFiniteError(OvbenchError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"the model gave NaN or infinite log-probabilities for {what}, so there is no score.",
            "Its weights are damaged, or 16-bit arithmetic overflowed: try "
            "--set INFERENCE_PRECISION_HINT=f32, and `ovbench doctor`.",
        )


def checked(values: LogProbs, what: str) -> list[float]:
    if None in values:
        raise NotFiniteError(what)
    return [round(value or 0.0, _DIGITS) for value in values]


class Subject:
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
        self._timeout_s = timeout_s
        self._progress = progress
        self._demand = (demand or Demand(shapes=())).model_copy(
            update={"open_ended": True, "keep_history": False}
        )
        self._purpose: str | None = None
        # The context of an item comes once for each choice.
        self.encode_prompt = functools.lru_cache(maxsize=2)(self._encode_prompt)
        worker.open(case, location)
        self.description = worker.describe()

    def encode(self, text: str) -> list[int]:
        return self.worker.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.worker.decode(ids, special_tokens=True)

    def start_ids(self) -> tuple[int, ...]:
        """What the tokenizer puts before a text."""
        plain, framed = (self.worker.encode("a", add_special_tokens=add) for add in (False, True))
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
            scored = self.worker.score(batch, self._timeout_s)
            self.path, done = scored.path, done + sum(span.scored for span in batch)
            yield from scored.log_probs

    def spool(self, span: Span, file: str) -> LogProbs:
        self._prepare_to("score")
        return self.worker.spool(span, file, self._timeout_s)

    def diverge(self, span: Span, file: str) -> Diverged:
        self._prepare_to("score")
        diverged = self.worker.diverge(span, file, self._timeout_s)
        self.path = diverged.path
        return diverged

    def generate(self, ids: Sequence[int], max_new_tokens: int, **settings: Any) -> Output:
        """With the pipeline that is benchmarked: greedy and up to an end token, but for `settings`."""
        self._prepare_to("generate")
        workload = Workload(
            prompt=Prompt(id="quality", turns=("",)), max_new_tokens=max_new_tokens, **settings
        )
        prepared = Prepared(token_ids=tuple(ids), templated=False)
        return self.worker.generate(workload, prepared, self._timeout_s).generation.outputs[0]

    def show(self, what: str, done: int, total: int) -> None:
        self._progress.status(f"{self._name}: {what}", done, total)

    def _encode_prompt(self, text: str) -> list[int]:
        ids = self.worker.encode(text, add_special_tokens=True)
        # A text that spells out its own BOS gets no second one.
        return ids[1:] if ids[:2] == [self.description.bos_token_id] * 2 else ids

    def _prepare_to(self, purpose: Literal["generate", "score"]) -> None:
        if purpose == self._purpose:
            return
        # Each compiles the model for itself, and opening it again lets go of the other's memory.
        if self._purpose and self.case.model.format != "server":
            self.worker.open(self.case, self._location)
        if purpose == "generate":
            self.worker.load(self._demand)
        self._purpose = purpose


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
