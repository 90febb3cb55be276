"""One model on one device, in a worker of its own, ready to be asked and scored."""

from collections.abc import Sequence
from typing import Any, Self

from ovbench.analysis.diagnosis.answers import Answer, Probe
from ovbench.analysis.diagnosis.facts import Ids
from ovbench.analysis.diagnosis.weights import Fluency, fluency
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Scalar
from ovbench.schema.errors import OvbenchError
from ovbench.schema.model import LocalModel
from ovbench.schema.progress import Progress
from ovbench.schema.scoring import LogProbs, Span
from ovbench.worker.supervisor import Worker, WorkerLostError
from ovbench.workflows.doctor.texts import SENTENCE_BYTES
from ovbench.workflows.quality.subject import Subject

TIMEOUT_S = 600.0
# Another template can make a prompt longer.
_SPARE_TOKENS = 256


class Lab:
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
        self._subject: Subject | None = None
        self._scores: dict[Ids, LogProbs] = {}
        self.why_no_scores: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self._subject = None

    def subject(self, progress: Progress | None = None) -> Subject:
        """`progress` counts only at the first use."""
        self._worker = self._worker or Worker(self._runtime)
        self._subject = self._subject or Subject(
            self._worker, self._case, self._location, TIMEOUT_S, progress or Progress(), self._demand
        )
        return self._subject

    def ask(self, probe: Probe, **changes: Any) -> Answer:
        """Greedy and up to an end token, but for `changes` to the Workload."""
        return answer_of(self.subject(), probe, **changes)

    def score(self, sequences: Sequence[Ids]) -> list[LogProbs] | None:
        """None where this device or model gives no log-probabilities."""
        new = [ids for ids in dict.fromkeys(sequences) if ids not in self._scores]
        if new and not self.why_no_scores:
            subject, spans = self.subject(), [Span(ids=ids, scored=len(ids) - 1) for ids in new]
            try:
                self._scores.update(zip(new, subject.score(spans, "scoring"), strict=True))
            except WorkerLostError:
                raise
            except OvbenchError as error:
                self.why_no_scores = error.cause
        return None if self.why_no_scores else [self._scores[ids] for ids in sequences]

    def fluency(self, sentences: Sequence[Ids], start: Ids = ()) -> Fluency | None:
        """Of SENTENCES, given as ids. A first token never counts, so `start` keeps figures alike."""
        scores = self.score([(*start, *ids) for ids in sentences])
        return fluency([values[len(start) :] for values in scores], SENTENCE_BYTES) if scores else None


def answer_of(subject: Subject, probe: Probe, **changes: Any) -> Answer:
    output = subject.generate(probe.ids, probe.new_tokens, **changes)
    return Answer(probe, output, subject.decode(output.token_ids) if output.token_ids else output.text)
