"""One model on one device, in a worker of its own, and all that is learnt from scoring with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ovbench.analysis.metrics import Figures
from ovbench.devices import EXACT
from ovbench.features.doctor.answers import SENTENCE_BYTES, SENTENCES, Answer, Probe
from ovbench.features.doctor.model import InspectedModel
from ovbench.features.doctor.weights import POOR_BITS, Fluency, fluency, total
from ovbench.features.quality.evaluations import score_by_logits, spool_text
from ovbench.features.quality.inputs import built_in_text
from ovbench.features.quality.metrics import divergence_figures, text_figures
from ovbench.features.quality.reference import open_reference, require_spool_room, spool_folder
from ovbench.features.quality.session import ScoringSession
from ovbench.features.quality.spans import text_windows
from ovbench.pipelines.text.checks.facts import ANSWER, Ids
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
# A model that can do without a BOS gains far less than this from one.
_FAR_BETTER = 3.0


@dataclass(frozen=True)
class Scores:
    fluency: Fluency | None = None
    """The best that any sound input gives, so that only the weights are judged."""
    needs_bos: bool = False
    source_is_wrong: bool = False
    """The converted tokenizer suits the model and its supposed source does not."""
    leads: dict[str, float] = field(default_factory=dict)
    """By template: how much likelier a right answer is than after the template in effect, in nats."""


class ProbeSession:
    """A ScoringSession that remembers its scores. Its worker starts when needed, also after `close`."""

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

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self._scoring = None

    def ask(self, probe: Probe, **changes: Any) -> Answer:
        """Greedy and up to an end token, but for `changes` to the Workload."""
        return _answer(self._opened(), probe, **changes)

    def score(self, sequences: Sequence[Ids]) -> list[LogProbs] | None:
        """None where this device or model gives no log-probabilities."""
        new = [ids for ids in dict.fromkeys(sequences) if ids not in self._scores]
        if new and not self.why_no_scores:
            scoring, spans = self._opened(), [Span(ids=ids, scored=len(ids) - 1) for ids in new]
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

    def _opened(self) -> ScoringSession:
        self._worker = self._worker or Worker(self._runtime)
        self._scoring = self._scoring or ScoringSession(
            self._worker, self._case, self._location, TIMEOUT_S, Progress(), self._demand
        )
        return self._scoring


def take_scores(session: ProbeSession, inspected: InspectedModel) -> Scores:
    """All in one go and before anything is generated, since each switch compiles the model again."""
    facts, sentences = inspected.facts, [inspected.true_ids(text) for text in SENTENCES]
    start, needs_bos, source_is_wrong = facts.added_ids, False, False
    best = session.fluency(sentences, start)
    if best is None:
        return Scores()
    chat_lacks_it = inspected.chat and not facts.leading_bos(inspected.chat.prompt_ids)
    if facts.bos_id is not None and (chat_lacks_it if start else best.bits_per_byte > POOR_BITS):
        with_bos, without = session.fluency(sentences, (facts.bos_id,)), session.fluency(sentences)
        needs_bos = bool(with_bos and without and without.perplexity > _FAR_BETTER * with_bos.perplexity)
        if with_bos and needs_bos:
            best, start = with_bos, (facts.bos_id,)
    if facts.differences:
        converted = session.fluency([tuple(inspected.tokenizer.encode(text)) for text in SENTENCES], start)
        if converted and best.absurd and not converted.absurd:
            best, source_is_wrong = converted, True
    return Scores(best, needs_bos, source_is_wrong, _leads(session, inspected))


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
            answer = _answer(theirs, probe)
        with Worker(runtime) as worker:
            case = Case(label=model.info.name, model=model.info, properties=EXACT)
            ours = ScoringSession(worker, case, model.location, TIMEOUT_S, progress)
            text, divergence = score_by_logits(ours, windows, spooled)
    return {**text_figures(text), **divergence_figures(divergence)}, answer


def _answer(scoring: ScoringSession, probe: Probe, **changes: Any) -> Answer:
    output = scoring.generate(probe.ids, probe.new_tokens, **changes)
    return Answer(probe, output, scoring.decode(output.token_ids) if output.token_ids else output.text)


def _leads(session: ProbeSession, inspected: InspectedModel) -> dict[str, float]:
    others = inspected.other_templates
    if not inspected.chat or not others:
        return {}
    answer = inspected.true_ids(ANSWER)
    scores = session.score(
        [(*inspected.true_ids(chat.prompt), *answer) for chat in (inspected.chat, *others)]
    )
    if scores is None:
        return {}
    own, *theirs = (total(values[-len(answer) :]) for values in scores)
    return {chat.name: value - own for chat, value in zip(others, theirs, strict=True)}
