"""Change one thing at a time, and see which change cures the output."""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.analysis.diagnosis.answers import (
    Answer,
    answers_well,
    does_better,
    forced_length_finding,
    symptoms,
)
from ovbench.analysis.diagnosis.facts import Chat
from ovbench.analysis.diagnosis.settings import harmful_defaults
from ovbench.analysis.diagnosis.stops import (
    end_markers,
    only_opens_a_turn,
    stop_findings,
    text_marker_finding,
    unheeded_marker,
)
from ovbench.analysis.diagnosis.templates import Contest
from ovbench.schema.case import Sampling
from ovbench.schema.finding import Finding
from ovbench.workflows.doctor.lab import Lab
from ovbench.workflows.doctor.notes import Notes
from ovbench.workflows.doctor.patient import Patient
from ovbench.workflows.doctor.scores import rivals


@dataclass
class Experiments:
    lab: Lab
    patient: Patient
    notes: Notes

    def source_ids(self) -> None:
        for answer in self.notes.answers:
            probe = self.patient.probe(answer.probe.text, self.patient.chat, by_source=True)
            if probe.ids != answer.probe.ids:
                after = self.lab.ask(probe)
                cured = None if answer.good else after.good
                return self.notes.tried("tokenizer", "the source's token ids", answer, after, cured)
        return None

    def templates(self, leads: dict[str, float]) -> Contest:
        others, chat = rivals(self.patient), self.patient.chat
        ours = self.notes.questions
        if others and not chat:
            ours = list(map(self.lab.ask, self.patient.questions(None)))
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
        reading, commands, chat = self.patient.reading, self.patient.commands, self.patient.chat
        marker = unheeded_marker(reading)
        if chat is None or marker is None:
            return self._stop_string(chat) if chat and not end_markers(chat, reading) else []
        token, answers = reading.true_id(marker), self.notes.answers
        if overrun := next((answer for answer in answers if token in answer.ids[:-1]), None):
            after = self.lab.ask(overrun.probe, stop_tokens=(str(token),))
            self.notes.tried("stop set", f"stop at {marker}", overrun, after, after.ended)
            return list(stop_findings(reading, commands, overruns=True))
        ended = [answer.ended for answer in answers]
        if only_opens_a_turn(marker, chat) and any(ended):
            return []
        return list(stop_findings(reading, commands, overruns=False if all(ended) else None))

    def sampling_defaults(self) -> None:
        generation = self.patient.reading.declared.generation
        harmful = harmful_defaults(generation)
        settings = {
            key: value for key, value in harmful.items() if key in Sampling.model_fields and value > 0
        }
        if settings and all(value < float("inf") for value in settings.values()):
            greedy = self.notes.answers[0]
            before = self.lab.ask(greedy.probe, sampling=Sampling.model_validate(settings))
            cured = None if before.ids == greedy.ids else not greedy.symptom
            self.notes.tried("sampler", "greedy instead of the model's defaults", before, greedy, cured)

    def stop_mode(self, prompts: Sequence[str]) -> list[Finding]:
        """Only for the user's own prompts: every sound chat model does this."""
        for answer in self.notes.answers:
            if answer.probe.text in prompts and answer.good and len(answer.ids) < answer.probe.new_tokens:
                forced = self.lab.ask(answer.probe, mode="fixed")
                self.notes.tried(
                    "stop mode", "stop at the end token instead of a fixed length", forced, answer, True
                )
                return [forced_length_finding(answer, forced, self.patient.commands)]
        return []

    def _answers_with(self, rival: Chat) -> tuple[list[Answer], bool]:
        """With whether they are right, and one closes with that template's own end token."""
        reading = self.patient.reading
        ends = [reading.true_id(marker) for marker in end_markers(rival, reading)]
        ends = [token for token in ends if token < (reading.vocab_size or token + 1)]
        stops = tuple(map(str, ends))
        answers = [self.lab.ask(probe, stop_tokens=stops) for probe in self.patient.questions(rival)]
        return answers, answers_well(answers) and any(answer.ids[-1] in ends for answer in answers)

    def _stop_string(self, chat: Chat) -> list[Finding]:
        marker = chat.between_turns.strip().partition("\n")[0].strip()
        for answer in self.notes.answers:
            if marker and answer.output.answer.partition(marker)[2].strip():
                after = self.lab.ask(answer.probe, stop_strings=(marker,))
                self.notes.tried("stop set", f"stop at the text {marker}", answer, after, after.ended)
                return [text_marker_finding(marker, self.patient.commands)]
        return []
