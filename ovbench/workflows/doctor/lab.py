"""One model on one device, in a worker of its own, ready to be asked and scored."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from ovbench.analysis.diagnosis.answers import Answer, Probe
from ovbench.analysis.diagnosis.facts import Ids
from ovbench.analysis.diagnosis.weights import Fluency, fluency
from ovbench.schema.backend import Demand, Prepared, Shape
from ovbench.schema.case import Case, Scalar, Workload
from ovbench.schema.errors import OvbenchError
from ovbench.schema.model import LocalModel
from ovbench.schema.progress import Progress
from ovbench.schema.prompt import Prompt
from ovbench.schema.scoring import LogProbs, Span
from ovbench.worker.supervisor import Worker, WorkerLostError
from ovbench.workflows.doctor.texts import SENTENCES
from ovbench.workflows.quality.subject import Subject

TIMEOUT_S = 600.0
# Another template can make a prompt longer.
_SPARE_TOKENS = 256


class Lab:
    def __init__(
        self, runtime: str, model: LocalModel, probes: Sequence[Probe], device: str, **properties: Scalar
    ) -> None:
        self._case = Case(label="", model=model.info, device=device, properties=properties)
        self._location = str(model.path)
        self._demand = Demand(
            shapes=tuple(
                Shape(input_tokens=len(probe.ids) + _SPARE_TOKENS, new_tokens=probe.new_tokens)
                for probe in probes
            )
        )
        self._worker = Worker(runtime)
        self._purpose: str | None = None
        self._scores: dict[Ids, LogProbs] = {}
        self.why_no_scores: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._worker.close()

    def ask(self, probe: Probe, **changes: Any) -> Answer:
        """Greedy and up to an end token, but for `changes` to the Workload."""
        self._prepare_to("generate")
        prompt = Prompt(id="probe", turns=(probe.text,))
        workload = Workload(prompt=prompt, max_new_tokens=probe.new_tokens, **changes)
        prepared = Prepared(token_ids=probe.ids, templated=False)
        output = self._worker.generate(workload, prepared, TIMEOUT_S).generation.outputs[0]
        shown = (
            self._worker.decode(output.token_ids, special_tokens=True) if output.token_ids else output.text
        )
        return Answer(probe, output, shown)

    def score(self, sequences: Sequence[Ids]) -> list[LogProbs] | None:
        """None where this device or model gives no log-probabilities."""
        new = [ids for ids in dict.fromkeys(sequences) if ids not in self._scores]
        if new and not self.why_no_scores:
            self._prepare_to("score")
            try:
                scored = self._worker.score([Span(ids=ids, scored=len(ids) - 1) for ids in new])
                self._scores.update(zip(new, scored.log_probs, strict=True))
            except WorkerLostError:
                raise
            except OvbenchError as error:
                self.why_no_scores = error.cause.rstrip(".")
        return None if self.why_no_scores else [self._scores[ids] for ids in sequences]

    def fluency(self, sentences: Sequence[Ids], start: Ids = ()) -> Fluency | None:
        """Of SENTENCES, given as ids. A first token never counts, so `start` keeps figures alike."""
        scores = self.score([(*start, *ids) for ids in sentences])
        size = sum(len(text.encode()) for text in SENTENCES)
        return fluency([values[len(start) :] for values in scores], size) if scores else None

    def subject(self, progress: Progress) -> Subject:
        """The same case in the same worker, for the exams of `quality`. Good until the Lab is next used."""
        self._purpose = None
        return Subject(
            self._worker, self._case, self._location, TIMEOUT_S, progress, name=self._case.model.name
        )

    def _prepare_to(self, purpose: Literal["generate", "score"]) -> None:
        # Each compiles the model for itself, and opening it again lets go of the other's memory.
        if purpose != self._purpose:
            self._worker.open(self._case, self._location)
            if purpose == "generate":
                self._worker.load(self._demand)
            self._purpose = purpose
