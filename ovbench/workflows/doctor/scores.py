"""All that is learnt from log-probabilities, taken in one go before anything is generated."""

from dataclasses import dataclass, field

from ovbench.analysis.diagnosis.facts import ANSWER, Chat
from ovbench.analysis.diagnosis.weights import POOR_BITS, Fluency, total
from ovbench.workflows.doctor.lab import Lab
from ovbench.workflows.doctor.patient import Patient
from ovbench.workflows.doctor.texts import SENTENCES

# A model that can do without a BOS gains far less than this from one.
_FAR_BETTER = 3.0
_MOST_RIVALS = 3


@dataclass(frozen=True)
class Scores:
    fluency: Fluency | None = None
    """The best that any sound input gives, so that only the weights are judged."""
    needs_bos: bool = False
    source_is_wrong: bool = False
    """The converted tokenizer suits the model and its supposed source does not."""
    leads: dict[str, float] = field(default_factory=dict)
    """By template: how much likelier a right answer is than after the template in effect, in nats."""


def rivals(patient: Patient) -> list[Chat]:
    own = patient.chat.prompt if patient.chat else None
    usable = (one for one in patient.reading.alternatives if one.kind != "bos" and one.prompt_ids)
    distinct = {one.prompt: one for one in reversed([one for one in usable if one.prompt != own])}
    return list(reversed(distinct.values()))[:_MOST_RIVALS]


def take_scores(lab: Lab, patient: Patient) -> Scores:
    reading, sentences = patient.reading, [patient.true_ids(text) for text in SENTENCES]
    start, needs_bos, source_is_wrong = reading.added_ids, False, False
    best = lab.fluency(sentences, start)
    if best is None:
        return Scores()
    chat_lacks_it = patient.chat and not reading.leading_bos(patient.chat.prompt_ids)
    if reading.bos_id is not None and (chat_lacks_it if start else best.bits_per_byte > POOR_BITS):
        with_bos, without = lab.fluency(sentences, (reading.bos_id,)), lab.fluency(sentences)
        needs_bos = bool(with_bos and without and without.perplexity > _FAR_BETTER * with_bos.perplexity)
        if with_bos and needs_bos:
            best, start = with_bos, (reading.bos_id,)
    if reading.differences:
        converted = lab.fluency([tuple(patient.tokenizer.encode(text)) for text in SENTENCES], start)
        if converted and best.absurd and not converted.absurd:
            best, source_is_wrong = converted, True
    return Scores(best, needs_bos, source_is_wrong, _leads(lab, patient))


def _leads(lab: Lab, patient: Patient) -> dict[str, float]:
    others = rivals(patient)
    if not patient.chat or not others:
        return {}
    answer = patient.true_ids(ANSWER)
    scores = lab.score([(*patient.true_ids(chat.prompt), *answer) for chat in (patient.chat, *others)])
    if scores is None:
        return {}
    own, *theirs = (total(values[-len(answer) :]) for values in scores)
    return {chat.name: value - own for chat, value in zip(others, theirs, strict=True)}
