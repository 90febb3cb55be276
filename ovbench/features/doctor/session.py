"""Run one local model on one device, in a worker of its own, and take the scores that `doctor` judges it by.

A probe is a prompt that is ready to be asked. Fluency is the perplexity on a few plain sentences. The source
tokenizer is the one that the runtime's converted tokenizer was made from.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ovbench.analysis.metrics import Figures
from ovbench.devices import EXACT
from ovbench.features.doctor.answers import SENTENCE_BYTES, SENTENCES, Answer, Probe, ask_with_room_to_think
from ovbench.features.doctor.model import InspectedModel
from ovbench.features.doctor.weights import POOR_BITS, Fluency, fluency, sum_log_probs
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
# The model is loaded for prompts this much longer than the probes, since another template can add tokens.
_SPARE_TOKENS = 256
# One scoring window holds the whole built-in text, so that no token is read twice.
_WINDOW = 2048
# A model that can do without a BOS gains far less than this factor in perplexity from one.
_LEAST_GAIN_FROM_BOS = 3.0


@dataclass(frozen=True)
class Scores:
    """What scoring has shown of a model. The defaults stand for a model that cannot be scored."""

    fluency: Fluency | None = None
    """The fluency with the BOS and tokenizer that suit the model, so that only the weights are judged."""
    needs_bos: bool = False
    """Whether the model was seen to do far worse without a BOS token."""
    source_is_wrong: bool = False
    """Whether the converted tokenizer suits the model, and its supposed source does not."""
    template_leads: dict[str, float] = field(default_factory=dict)
    """By another template's name: how much likelier a right answer is than with the model's own, in nats."""


class ProbeSession:
    """A model that can be asked and scored, and that remembers its scores.

    Its worker starts when it is needed, also after `close`.
    """

    def __init__(
        self, runtime: str, model: LocalModel, probes: Sequence[Probe], device: str, **properties: Scalar
    ) -> None:
        """`probes` only set the size that the model is loaded for. `properties` go to OpenVINO."""
        self._runtime = runtime
        self._location = model.location
        self._case = Case(label=model.info.name, model=model.info, device=device, properties=properties)
        shapes = []
        for probe in probes:
            most_new_tokens = probe.new_tokens + probe.thought_tokens
            shapes.append(Shape(input_tokens=len(probe.ids) + _SPARE_TOKENS, new_tokens=most_new_tokens))
        self._demand = Demand(shapes=tuple(shapes))
        self._worker: Worker | None = None
        self._scoring: ScoringSession | None = None
        self._scores: dict[Ids, LogProbs] = {}
        self.why_no_scores: str | None = None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None
        self._scoring = None

    def ask(self, probe: Probe, **changes: Any) -> Answer:
        """Generate greedily and up to an end token, unless `changes`, fields of a Workload, say otherwise."""
        return _ask(self._scoring_session(), probe, **changes)

    def score(self, sequences: Sequence[Ids]) -> list[LogProbs] | None:
        """Return, for each sequence, the log-probabilities of all its tokens but the first.

        Return None if this device or model gives none. `why_no_scores` then has the reason.
        """
        if self.why_no_scores:
            return None
        unscored = [ids for ids in dict.fromkeys(sequences) if ids not in self._scores]
        if unscored:
            scoring = self._scoring_session()
            spans = [Span(ids=ids, scored=len(ids) - 1) for ids in unscored]
            try:
                self._scores.update(zip(unscored, scoring.score(spans, "scoring"), strict=True))
            except WorkerLostError:
                raise
            except OvbenchError as error:
                self.why_no_scores = error.cause
                return None
        return [self._scores[ids] for ids in sequences]

    def fluency(self, sentences: Sequence[Ids], start: Ids = ()) -> Fluency | None:
        """Score SENTENCES, given as ids, with `start` before each. Return None if there are no scores.

        A sentence's first token never counts, so that the figures with and without a `start` compare.
        """
        scores = self.score([(*start, *ids) for ids in sentences])
        if not scores:
            return None
        counted_scores = [log_probs[len(start) :] for log_probs in scores]
        return fluency(counted_scores, SENTENCE_BYTES)

    def _scoring_session(self) -> ScoringSession:
        if not self._worker:
            self._worker = Worker(self._runtime)
        if not self._scoring:
            self._scoring = ScoringSession(
                self._worker, self._case, self._location, TIMEOUT_S, Progress(), self._demand
            )
        return self._scoring


def take_scores(session: ProbeSession, inspected: InspectedModel) -> Scores:
    """Take every score that the examination may need.

    They are all taken before anything is generated, since each switch between scoring and generating
    compiles the model again.
    """
    facts = inspected.facts
    sentences = [inspected.true_ids(text) for text in SENTENCES]
    start = facts.added_ids
    best = session.fluency(sentences, start)
    if best is None:
        return Scores()

    needs_bos = False
    if facts.bos_id is not None and _may_lack_bos(inspected, best):
        with_bos = session.fluency(sentences, (facts.bos_id,))
        without_bos = session.fluency(sentences)
        if with_bos and without_bos and without_bos.perplexity > _LEAST_GAIN_FROM_BOS * with_bos.perplexity:
            needs_bos = True
            best = with_bos
            start = (facts.bos_id,)

    source_is_wrong = False
    if facts.differences:
        converted_sentences = [tuple(inspected.tokenizer.encode(text)) for text in SENTENCES]
        with_converted = session.fluency(converted_sentences, start)
        if with_converted and best.absurd and not with_converted.absurd:
            source_is_wrong = True
            best = with_converted
    return Scores(best, needs_bos, source_is_wrong, _template_leads(session, inspected))


def _may_lack_bos(inspected: InspectedModel, default_fluency: Fluency) -> bool:
    """Tell whether it is worth measuring if the model needs a BOS.

    It is if the tokenizer adds a start token but the chat template writes no BOS, or if the tokenizer adds
    none and the model's fluency is poor.
    """
    facts = inspected.facts
    if not facts.added_ids:
        return default_fluency.bits_per_byte > POOR_BITS
    chat = inspected.chat
    return chat is not None and not facts.leading_bos(chat.prompt_ids)


def _template_leads(session: ProbeSession, inspected: InspectedModel) -> dict[str, float]:
    """Return `Scores.template_leads`. It is empty without two templates to compare, or without scores."""
    other_templates = inspected.other_templates
    if not inspected.chat or not other_templates:
        return {}
    answer_ids = inspected.true_ids(ANSWER)
    sequences = []
    for template in (inspected.chat, *other_templates):
        sequences.append(inspected.true_ids(template.prompt) + answer_ids)
    scores = session.score(sequences)
    if scores is None:
        return {}

    answer_scores = [sum_log_probs(log_probs[-len(answer_ids) :]) for log_probs in scores]
    own_score, *other_scores = answer_scores
    leads = {}
    for template, score in zip(other_templates, other_scores, strict=True):
        leads[template.name] = score - own_score
    return leads


def compare_with_reference(
    model: LocalModel, reference: LocalModel, probe: Probe, runtime: str, progress: Progress
) -> tuple[Figures, Answer]:
    """Return the model's figures against the reference on the built-in text, and the reference's answer.

    Both get the reference's tokens and compute at f32, so that neither a tokenizer nor the runtime's
    rounding is blamed on the weights.
    """
    context_lengths = (model.info.context_length, reference.info.context_length)
    shortest_context = min((length for length in context_lengths if length), default=None)
    window = min(_WINDOW, shortest_context or _WINDOW)
    with spool_folder() as folder:
        with open_reference(reference, runtime, TIMEOUT_S, progress, trust_remote_code=False) as session:
            plan = Plan(models=(reference.location,), window=window)
            windows = text_windows(session, built_in_text(), plan, shortest_context)
            require_spool_room(reference, windows)
            reference_output = spool_text(session, windows, folder)
            reference_answer = _ask(session, probe)
        with Worker(runtime) as worker:
            case = Case(label=model.info.name, model=model.info, properties=EXACT)
            session = ScoringSession(worker, case, model.location, TIMEOUT_S, progress)
            text_score, divergence = score_by_logits(session, windows, reference_output)
    figures = text_figures(text_score) | divergence_figures(divergence)
    return figures, reference_answer


def _ask(scoring: ScoringSession, probe: Probe, **changes: Any) -> Answer:
    def ask_once(probe: Probe) -> Answer:
        output = scoring.generate(probe.ids, probe.new_tokens, **changes)
        shown = scoring.decode(output.token_ids) if output.token_ids else output.text
        return Answer(probe, output, shown)

    return ask_with_room_to_think(ask_once, probe)
