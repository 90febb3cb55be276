"""One model on one device, in a worker of its own, ready to be asked and scored."""

from collections.abc import Sequence
from typing import Any, Self

from ovbench.analysis.metrics import Figures
from ovbench.features.doctor.answers import SENTENCE_BYTES, Answer, Probe
from ovbench.features.doctor.weights import Fluency, fluency
from ovbench.features.quality.inputs import built_in_text
from ovbench.features.quality.metrics import divergence_figures, text_figures
from ovbench.features.quality.reference import (
    EXACT,
    open_reference,
    require_spool_room,
    score_by_logits,
    spool_folder,
    spool_text,
)
from ovbench.features.quality.session import ScoringSession, text_windows
from ovbench.pipelines.text.checks.facts import Ids
from ovbench.pipelines.text.protocols import LogProbs, Span
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Scalar
from ovbench.schema.errors import OvbenchError
from ovbench.schema.model import LocalModel
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.worker.supervisor import Worker, WorkerLostError

TIMEOUT_S = 600.0
# Another template can make a prompt longer.
_SPARE_TOKENS = 256
# It holds the whole text, so that no token is read twice.
_WINDOW = 2048


class ProbeSession:
    """Its worker starts when it is needed, also after `close`."""

    def __init__(
        self, runtime: str, model: LocalModel, probes: Sequence[Probe], device: str, **properties: Scalar
    ) -> None:
        self._runtime, self._location = runtime, model.location
        self._case = Case(label=model.info.name, model=model.info, device=device, properties=properties)
        self._demand = Demand(
            shapes=tuple(
                Shape(input_tokens=len(probe.ids) + _SPARE_TOKENS, new_tokens=probe.new_tokens)
                for probe in probes
            )
        )
        self._worker: Worker | None = None
        self._scoring: ScoringSession | None = None
        self._scores: dict[Ids, LogProbs] = {}
        self.why_no_scores: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self._scoring = None

    def scoring(self, progress: Progress | None = None) -> ScoringSession:
        """`progress` counts only at the first use."""
        self._worker = self._worker or Worker(self._runtime)
        self._scoring = self._scoring or ScoringSession(
            self._worker, self._case, self._location, TIMEOUT_S, progress or Progress(), self._demand
        )
        return self._scoring

    def ask(self, probe: Probe, **changes: Any) -> Answer:
        """Greedy and up to an end token, but for `changes` to the Workload."""
        return answer_of(self.scoring(), probe, **changes)

    def score(self, sequences: Sequence[Ids]) -> list[LogProbs] | None:
        """None where this device or model gives no log-probabilities."""
        new = [ids for ids in dict.fromkeys(sequences) if ids not in self._scores]
        if new and not self.why_no_scores:
            scoring, spans = self.scoring(), [Span(ids=ids, scored=len(ids) - 1) for ids in new]
            try:
                self._scores.update(zip(new, scoring.score(spans, "scoring"), strict=True))
            except WorkerLostError:
                raise
            except OvbenchError as error:
                self.why_no_scores = error.cause
        return None if self.why_no_scores else [self._scores[ids] for ids in sequences]

    def fluency(self, sentences: Sequence[Ids], start: Ids = ()) -> Fluency | None:
        """Of SENTENCES, given as ids. A first token never counts, so `start` keeps figures alike."""
        scores = self.score([(*start, *ids) for ids in sentences])
        return fluency([values[len(start) :] for values in scores], SENTENCE_BYTES) if scores else None


def answer_of(scoring: ScoringSession, probe: Probe, **changes: Any) -> Answer:
    output = scoring.generate(probe.ids, probe.new_tokens, **changes)
    return Answer(probe, output, scoring.decode(output.token_ids) if output.token_ids else output.text)


def measure_loss(
    model: LocalModel, reference: LocalModel, probe: Probe, runtime: str, progress: Progress
) -> tuple[Figures, Answer]:
    """With the reference's answer to `probe`.

    Both get the reference's tokens and compute at f32, so that neither a tokenizer nor the runtime's
    rounding is blamed on the weights.
    """
    context = min(filter(None, (model.info.context_length, reference.info.context_length)), default=None)
    with spool_folder() as folder:
        with open_reference(reference, runtime, TIMEOUT_S, progress, trust_remote_code=False) as theirs:
            plan = Plan(models=(reference.location,), window=min(_WINDOW, context or _WINDOW))
            windows = text_windows(theirs, built_in_text(), plan, context)
            require_spool_room(reference, windows)
            spooled = spool_text(theirs, windows, folder)
            answer = answer_of(theirs, probe)
        with ProbeSession(runtime, model, (), "CPU", **EXACT) as session:
            text, divergence = score_by_logits(session.scoring(progress), windows, spooled)
    return {**text_figures(text), **divergence_figures(divergence)}, answer
