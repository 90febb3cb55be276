"""All that is learnt from log-probabilities, taken in one go before anything is generated."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ovbench.features.doctor.answers import (
    SENTENCES,
    Answer,
    answers_well,
    does_better,
    forced_length_finding,
    symptoms,
)
from ovbench.features.doctor.model import InspectedModel
from ovbench.features.doctor.notes import Notes
from ovbench.features.doctor.session import ProbeSession
from ovbench.features.doctor.weights import POOR_BITS, Fluency, total
from ovbench.pipelines.text.checks.facts import ANSWER, Chat
from ovbench.pipelines.text.checks.settings import harmful_defaults
from ovbench.pipelines.text.checks.templates import Contest
from ovbench.pipelines.text.checks.tokens import (
    end_markers,
    only_opens_a_turn,
    stop_findings,
    text_marker_finding,
    unheeded_marker,
)
from ovbench.schema.case import Sampling
from ovbench.schema.finding import Finding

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


def rivals(inspected: InspectedModel) -> list[Chat]:
    own = inspected.chat.prompt if inspected.chat else None
    usable = (one for one in inspected.reading.alternatives if one.kind != "bos" and one.prompt_ids)
    distinct = {one.prompt: one for one in reversed([one for one in usable if one.prompt != own])}
    return list(reversed(distinct.values()))[:_MOST_RIVALS]


def take_scores(session: ProbeSession, inspected: InspectedModel) -> Scores:
    reading, sentences = inspected.reading, [inspected.true_ids(text) for text in SENTENCES]
    start, needs_bos, source_is_wrong = reading.added_ids, False, False
    best = session.fluency(sentences, start)
    if best is None:
        return Scores()
    chat_lacks_it = inspected.chat and not reading.leading_bos(inspected.chat.prompt_ids)
    if reading.bos_id is not None and (chat_lacks_it if start else best.bits_per_byte > POOR_BITS):
        with_bos, without = session.fluency(sentences, (reading.bos_id,)), session.fluency(sentences)
        needs_bos = bool(with_bos and without and without.perplexity > _FAR_BETTER * with_bos.perplexity)
        if with_bos and needs_bos:
            best, start = with_bos, (reading.bos_id,)
    if reading.differences:
        converted = session.fluency([tuple(inspected.tokenizer.encode(text)) for text in SENTENCES], start)
        if converted and best.absurd and not converted.absurd:
            best, source_is_wrong = converted, True
    return Scores(best, needs_bos, source_is_wrong, _leads(session, inspected))


def _leads(session: ProbeSession, inspected: InspectedModel) -> dict[str, float]:
    others = rivals(inspected)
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


@dataclass
class Experiments:
    session: ProbeSession
    inspected: InspectedModel
    notes: Notes

    def source_ids(self) -> None:
        for answer in self.notes.answers:
            probe = self.inspected.probe(answer.probe.text, self.inspected.chat, by_source=True)
            if probe.ids != answer.probe.ids:
                after = self.session.ask(probe)
                cured = None if answer.good else after.good
                return self.notes.tried("tokenizer", "the source's token ids", answer, after, cured)
        return None

    def templates(self, leads: dict[str, float]) -> Contest:
        others, chat = rivals(self.inspected), self.inspected.chat
        ours = self.notes.questions
        if others and not chat:
            ours = list(map(self.session.ask, self.inspected.questions(None)))
        works: dict[str, bool] = {}
        for rival in others:
            theirs, closes = self._answers_with(rival)
            works[rival.name] = answers_well(theirs)
            # Without a template to beat, the sign of a chat model is that it ends its turn in this one.
            better = does_better(theirs, ours, leads.get(rival.name)) if chat else closes
            worst = next((index for index, answer in enumerate(ours) if not answer.sound), 0)
            cured = None if answers_well(ours) and not better else works[rival.name]
            self.notes.tried("template", rival.name, ours[worst], theirs[worst], cured)
            if better:
                return Contest(rival, works)
        own_works = chat is not None and not any(symptoms(ours))
        return Contest(None, works, own_works, own_works and all(lead <= 0 for lead in leads.values()))

    def stop_set(self) -> list[Finding]:
        reading, commands, chat = self.inspected.reading, self.inspected.commands, self.inspected.chat
        marker = unheeded_marker(reading)
        if chat is None or marker is None:
            return self._stop_string(chat) if chat and not end_markers(chat, reading) else []
        token, answers = reading.true_id(marker), self.notes.answers
        if overrun := next((answer for answer in answers if token in answer.ids[:-1]), None):
            after = self.session.ask(overrun.probe, stop_tokens=(str(token),))
            self.notes.tried("stop set", f"stop at {marker}", overrun, after, after.ended)
            return list(stop_findings(reading, commands, overruns=True))
        ended = [answer.ended for answer in answers]
        if only_opens_a_turn(marker, chat) and any(ended):
            return []
        return list(stop_findings(reading, commands, overruns=False if all(ended) else None))

    def sampling_defaults(self) -> None:
        generation = self.inspected.reading.declared.generation
        harmful = harmful_defaults(generation)
        settings = {
            key: value for key, value in harmful.items() if key in Sampling.model_fields and value > 0
        }
        if settings and all(value < float("inf") for value in settings.values()):
            greedy = self.notes.answers[0]
            before = self.session.ask(greedy.probe, sampling=Sampling.model_validate(settings))
            cured = None if before.ids == greedy.ids else not greedy.symptom
            self.notes.tried("sampler", "greedy instead of the model's defaults", before, greedy, cured)

    def stop_mode(self, prompts: Sequence[str]) -> list[Finding]:
        """Only for the user's own prompts: every sound chat model does this."""
        for answer in self.notes.answers:
            if answer.probe.text in prompts and answer.good and len(answer.ids) < answer.probe.new_tokens:
                forced = self.session.ask(answer.probe, mode="fixed")
                self.notes.tried(
                    "stop mode", "stop at the end token instead of a fixed length", forced, answer, True
                )
                return [forced_length_finding(answer, forced, self.inspected.commands)]
        return []

    def _answers_with(self, rival: Chat) -> tuple[list[Answer], bool]:
        """With whether they are right, and one closes with that template's own end token."""
        reading = self.inspected.reading
        ends = [reading.true_id(marker) for marker in end_markers(rival, reading)]
        ends = [token for token in ends if token < (reading.vocab_size or token + 1)]
        stops = tuple(map(str, ends))
        answers = [self.session.ask(probe, stop_tokens=stops) for probe in self.inspected.questions(rival)]
        return answers, answers_well(answers) and any(answer.ids[-1] in ends for answer in answers)

    def _stop_string(self, chat: Chat) -> list[Finding]:
        marker = chat.between_turns.strip().partition("\n")[0].strip()
        for answer in self.notes.answers:
            if marker and answer.output.answer.partition(marker)[2].strip():
                after = self.session.ask(answer.probe, stop_strings=(marker,))
                self.notes.tried("stop set", f"stop at the text {marker}", answer, after, after.ended)
                return [text_marker_finding(marker, self.inspected.commands)]
        return []
