"""Examine a local model: first its files, then the running model, then experiments on what is wrong."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing

from ovbench.analysis.findings import CASE_FAILED
from ovbench.analysis.metrics import Figures
from ovbench.devices import EXACT
from ovbench.features.doctor import rules, weights
from ovbench.features.doctor.answers import (
    OPENINGS,
    QUESTIONS,
    Probe,
    answers_well,
    does_better,
    symptoms,
)
from ovbench.features.doctor.causes import BROKEN_WEIGHTS
from ovbench.features.doctor.devices import Observation, compare_device, observe
from ovbench.features.doctor.model import InspectedModel
from ovbench.features.doctor.notes import Notes, prompt_option
from ovbench.features.doctor.session import ProbeSession, Scores, measure_loss
from ovbench.features.quality.findings import has_lost_quality, loss_in_words
from ovbench.pipelines.text.checks import files, templates, tokens
from ovbench.pipelines.text.checks.facts import ChatTemplate
from ovbench.pipelines.text.checks.remedies import has_error
from ovbench.pipelines.text.checks.templates import TemplateResults
from ovbench.pipelines.text.findings import FORCED_LENGTH
from ovbench.pipelines.text.repetition import find_loop
from ovbench.schema.case import Sampling, Scalar
from ovbench.schema.errors import OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.model import LocalModel
from ovbench.schema.progress import Progress
from ovbench.schema.text import excerpt

_PRE_TOKENIZER_KEY = "tokenizer.ggml.pre"


class Examination:
    def __init__(self, inspected: InspectedModel, device: str, runtime: str, progress: Progress) -> None:
        self._inspected, self._device, self._runtime, self._progress = inspected, device, runtime, progress
        self._model, self._facts, self._commands = inspected.model, inspected.facts, inspected.commands
        self.notes = Notes()
        self.template_results = TemplateResults()
        self.scores = Scores()

    def run(self, prompts: Sequence[str]) -> None:
        self._files()
        try:
            with ExitStack() as stack:
                session = self._observe(stack, self._probes(prompts))
                self._tokenizer(session)
                self._perplexity(session)
                self._prompt_format(None if self.notes.has_error(BROKEN_WEIGHTS) else session)
                if session:
                    if not self.notes.explained:
                        self._try_sampling_defaults(session)
                        self._try_fixed_length(session, prompts)
                    self.notes.judge_answers(session.ask, self._commands)
        except OvbenchError as error:
            # What was found until then still stands.
            message = f"The examination was cut short: {error.cause}"
            self.notes.findings.append(CASE_FAILED.finding(message, error.fix))

    def _files(self) -> None:
        notes, info, commands = self.notes, self._model.info, self._commands
        state = "complete" if info.format == "gguf" else "complete and stateful"
        notes.record("files", files.misreading_findings(self._model), f"{state}, {info.weights}")
        notes.findings += rules.attention_findings(info)
        installed = self._inspected.environment.versions
        notes.record("versions", rules.version_findings(installed, info.exporter_versions, commands))
        notes.record("sampling defaults", files.sampling_findings(self._facts.declared.generation, commands))
        if info.format == "gguf":
            notes.skip("OpenVINO GenAI takes none from a GGUF file", "sampling defaults")
        self._progress.status("reading the weights")
        notes.record("weights", weights.tensor_findings(self._model, commands), "finite, none blank")

    def _probes(self, prompts: Sequence[str]) -> list[Probe]:
        """Those that fit. Each of the others is a finding."""
        chat, holds = self._inspected.chat, self._model.info.context_length
        texts = dict.fromkeys([*prompts, *(QUESTIONS if chat else OPENINGS)])
        probes = [self._inspected.probe(text, chat) for text in texts]
        fitting = [probe for probe in probes if probe.new_tokens > 0]
        if holds:
            found = (
                rules.overflow_finding(one.text, len(one.ids), holds) for one in probes if one not in fitting
            )
            longest = max((len(probe.ids) for probe in fitting), default=0)
            self.notes.record("context", found, f"{longest:,} of {holds:,} tokens")
        else:
            self.notes.skip("the model states no length", "context")
        return fitting

    def _observe(self, stack: ExitStack, probes: Sequence[Probe]) -> ProbeSession | None:
        """The session in which to judge the model itself: the CPU at f32, wherever the device is in doubt."""
        notes, inspected, device = self.notes, self._inspected, self._device

        def observe_with(key: str, value: Scalar) -> Observation:
            self._progress.status(f"trying {key}={value} on {device}")
            with closing(ProbeSession(self._runtime, self._model, probes, device, **{key: value})) as changed:
                return observe(changed, inspected, probes)

        self._progress.status(f"running the model on {device}")
        session = stack.enter_context(closing(ProbeSession(self._runtime, self._model, probes, device)))
        seen = observe(session, inspected, probes)
        notes.skip("nothing pointed at the CPU; --device compares another with it", "device")
        if device != "CPU" or self._doubts_the_cpu(seen):
            session.close()
            self._progress.status("running the model on the CPU at f32")
            exact = stack.enter_context(
                closing(ProbeSession(self._runtime, self._model, probes, "CPU", **EXACT))
            )
            right = observe(exact, inspected, probes)
            if right.failure:
                # A model that fits a GPU need not fit this machine's memory.
                exact.close()
                notes.skip(f"the CPU at f32 failed: {right.failure}", "device")
            else:
                compare_device(device, seen, exact, right, observe_with, notes, self._commands)
                session, seen = exact, right
        if seen.failure:
            message = f"The model does not run on {device}: {seen.failure}"
            remedy = self._commands.export("Check free memory, or make a new export")
            notes.findings.append(CASE_FAILED.finding(message, remedy))
            return None
        notes.answers, self.scores = seen.answers, seen.scores
        return session

    def _doubts_the_cpu(self, seen: Observation) -> bool:
        """A CPU too may compute in bf16, and keeps its KV cache in 8 bits."""
        facts, fluency = self._facts, seen.scores.fluency
        faults = [
            *self.notes.findings,
            *templates.template_findings(facts, self._commands, TemplateResults()),
        ]
        if has_error(faults) or facts.differences or tokens.unheeded_marker(facts):
            return False
        odd = any(not answer.loop_period or answer.loop_period == 1 for answer, _ in symptoms(seen.answers))
        return bool(seen.failure or odd or (fluency and fluency.bits_per_byte > weights.POOR_BITS))

    def _tokenizer(self, session: ProbeSession | None) -> None:
        notes, source = self.notes, self._inspected.source
        if source:
            notes.record("tokenizer", (), f"agrees with {source.name}")
        else:
            notes.skip("there is no source to compare with; give --reference", "tokenizer")
        if self.scores.source_is_wrong:
            finding = tokens.TOKENIZER_MISMATCH.at("warning").finding(
                "tokenizer.json disagrees with the converted tokenizer, and the converted one suits "
                "the model. OpenVINO GenAI is not affected; a program that reads tokenizer.json is.",
                "Replace tokenizer.json with the model's own.",
            )
            notes.findings.append(finding)
        elif found := list(tokens.tokenizer_findings(self._facts, self._commands, has_source=bool(source))):
            notes.findings += found
            for answer in notes.answers:
                probe = self._inspected.probe(answer.probe.text, self._inspected.chat, by_source=True)
                if session and probe.ids != answer.probe.ids:
                    after = session.ask(probe)
                    cured = None if answer.good else after.good
                    notes.tried("tokenizer", "the source's token ids", answer, after, cured)
                    break

    def _perplexity(self, session: ProbeSession | None) -> None:
        notes, ours, commands = self.notes, self.scores.fluency, self._commands
        if session is None or ours is None:
            why = str(session.why_no_scores) if session else "the model did not run"
            return notes.skip(why, "perplexity", "quantization")
        stored = self._model.info.weights
        if figures := self._loss(session):
            # What the runtime makes of a file that it misreads says nothing of the file's format.
            misread = files.GGUF_MISREAD.among(notes.findings)
            recipe = self._model.info.recipe or self._model.info.compression
            is_fitted = bool(recipe and recipe.compression not in (None, "awq"))
            found = list(
                weights.against_reference(figures, None if misread else stored, commands, is_fitted=is_fitted)
            )
        else:
            verdicts = {answer.sound for answer in notes.questions}
            right = verdicts.pop() if len(verdicts) == 1 else None
            found = list(weights.on_its_own(ours, _size(self._model), stored, commands, answers_right=right))
        poor = ours.absurd if figures else bool(found)
        # A wrong tokenizer, or a tensor that was already named, says more than its perplexity does.
        if notes.has_error(BROKEN_WEIGHTS) or (
            notes.has_error(tokens.TOKENIZER_MISMATCH) and not self._inspected.source
        ):
            found = []
        return notes.record("perplexity", found, f"{ours} on plain sentences", failed=poor)

    def _loss(self, session: ProbeSession) -> Figures | None:
        """Against the reference; None where that is no yardstick."""
        notes, reference = self.notes, self._inspected.original.model
        if reference is None:
            given = self._commands.reference
            why = "needs the export extra, or an IR folder as --reference" if given else "needs --reference"
        elif not 0.9 < _size(reference) / max(1, _size(self._model)) < 1.1:
            why = "the reference is a model of another size"
        elif self.scores.source_is_wrong:
            why = "the reference's tokenizer does not suit this model"
        else:
            session.close()
            bad = next((answer for answer, _ in symptoms(notes.answers)), None)
            before = bad or notes.answers[0]
            try:
                figures, after = measure_loss(
                    self._model, reference, before.probe, self._runtime, self._progress
                )
            except OvbenchError as error:
                why = error.cause
            else:
                notes.tried(
                    "reference", "the reference's weights", before, after, after.sound if bad else None
                )
                if not weights.is_the_better(figures, self._model.info.weights):
                    notes.record("quantization", (), loss_in_words(figures), failed=has_lost_quality(figures))
                    return figures
                why = f"the reference is the worse model: {loss_in_words(figures)}"
        notes.skip(why, "quantization")
        return None

    def _prompt_format(self, session: ProbeSession | None) -> None:
        notes, facts, commands = self.notes, self._facts, self._commands
        # Splitting words by the wrong rule leaves the template's markers whole.
        misread = [key for finding in notes.findings for key in finding.evidence.get("misread", ())]
        if notes.has_error(tokens.TOKENIZER_MISMATCH) and _PRE_TOKENIZER_KEY not in misread:
            return notes.skip("the tokenizer has to be right first", "template", "BOS", "stop set")
        if session:
            self.template_results = self._try_templates(session)
        found = list(templates.template_findings(facts, commands, self.template_results))
        notes.record("template", found)
        if not facts.chat:
            notes.skip("there is none", "template")
        if has_error(found):
            return notes.skip("the template has to be right first", "BOS", "stop set")
        notes.findings += templates.overridden_file_findings(facts, commands)
        notes.findings += rules.engine_findings(self._inspected.engine_fault)
        notes.record("BOS", tokens.bos_findings(facts, commands, needed=self.scores.needs_bos))
        notes.findings += rules.caller_findings(facts)
        found = self._try_stop_set(session) if session else list(tokens.stop_findings(facts, commands))
        found += tokens.ordinary_stop_findings(facts, commands)
        named = " ".join(excerpt(text) for text in facts.stops.values())
        return notes.record("stop set", found or rules.stale_file_findings(facts), named)

    def _try_templates(self, session: ProbeSession) -> TemplateResults:
        others, chat, leads = self._inspected.other_templates, self._inspected.chat, self.scores.leads
        ours = self.notes.questions
        if others and not chat:
            ours = list(map(session.ask, self._inspected.questions(None)))
        works: dict[str, bool] = {}
        for other in others:
            ends = [self._facts.true_id(marker) for marker in tokens.end_markers(other, self._facts)]
            ends = [token for token in ends if token < (self._facts.vocab_size or math.inf)]
            stops = tuple(map(str, ends))
            theirs = [session.ask(probe, stop_tokens=stops) for probe in self._inspected.questions(other)]
            works[other.name] = answers_well(theirs)
            # Without a template to beat, the sign of a chat model is that it ends its turn in this one.
            closes = works[other.name] and any(answer.ids[-1] in ends for answer in theirs)
            better = does_better(theirs, ours, leads.get(other.name)) if chat else closes
            worst = next((index for index, answer in enumerate(ours) if not answer.sound), 0)
            cured = None if answers_well(ours) and not better else works[other.name]
            self.notes.tried("template", other.name, ours[worst], theirs[worst], cured)
            if better:
                return TemplateResults(other, works)
        own_works = chat is not None and not any(symptoms(ours))
        return TemplateResults(
            None, works, own_works, own_works and all(lead <= 0 for lead in leads.values())
        )

    def _try_stop_set(self, session: ProbeSession) -> list[Finding]:
        facts, chat, answers = self._facts, self._inspected.chat, self.notes.answers
        marker = tokens.unheeded_marker(facts)
        if chat is None or marker is None:
            return (
                self._try_stop_string(session, chat) if chat and not tokens.end_markers(chat, facts) else []
            )
        token, ended = facts.true_id(marker), [answer.ended for answer in answers]
        if overrun := next((answer for answer in answers if token in answer.ids[:-1]), None):
            after = session.ask(overrun.probe, stop_tokens=(str(token),))
            self.notes.tried("stop set", f"stop at {marker}", overrun, after, after.ended)
            return list(tokens.stop_findings(facts, self._commands, overruns=True))
        if tokens.only_opens_a_turn(marker, chat) and any(ended):
            return []
        return list(tokens.stop_findings(facts, self._commands, overruns=False if all(ended) else None))

    def _try_stop_string(self, session: ProbeSession, chat: ChatTemplate) -> list[Finding]:
        marker = chat.between_turns.strip().partition("\n")[0].strip()
        for answer in self.notes.answers:
            if marker and answer.output.answer.partition(marker)[2].strip():
                after = session.ask(answer.probe, stop_strings=(marker,))
                self.notes.tried("stop set", f"stop at the text {marker}", answer, after, after.ended)
                finding = tokens.END_TOKEN_NOT_STOP.at("warning").finding(
                    f'The model wrote "{excerpt(marker)}", which follows an answer in its template, and '
                    "went on. That is plain text to this tokenizer, so no stop token can catch it.",
                    f"Stop at that text:\n{self._commands.run('--stop-string', marker)}",
                    stop_string=marker,
                )
                return [finding]
        return []

    def _try_sampling_defaults(self, session: ProbeSession) -> None:
        harmful = files.harmful_defaults(self._facts.declared.generation)
        settings = {
            key: value for key, value in harmful.items() if key in Sampling.model_fields and value > 0
        }
        if settings and math.inf not in settings.values():
            greedy = self.notes.answers[0]
            before = session.ask(greedy.probe, sampling=Sampling.model_validate(settings))
            cured = None if before.ids == greedy.ids else not greedy.symptom
            self.notes.tried("sampler", "greedy instead of the model's defaults", before, greedy, cured)

    def _try_fixed_length(self, session: ProbeSession, prompts: Sequence[str]) -> None:
        """Only for the user's own prompts: every sound chat model runs on when it is forced to."""
        for answer in () if any(symptoms(self.notes.answers)) else self.notes.answers:
            text, end = answer.probe.text, answer.output.end_token_at
            if text in prompts and answer.good and len(answer.ids) < answer.probe.new_tokens:
                forced = session.ask(answer.probe, mode="fixed")
                change = "stop at the end token instead of a fixed length"
                self.notes.tried("stop mode", change, forced, answer, True)
                command = self._commands.run(*prompt_option(text), "--mode", "eos")
                finding = FORCED_LENGTH.finding(
                    f'The answer to "{excerpt(text)}" ends at token {end}. A benchmark that forces a fixed '
                    "length runs on from there, and the rest is made up and may repeat. That is no fault of "
                    "the model.",
                    f"Judge the text with end tokens heeded:\n{command}",
                    end_token_at=end,
                    tail=forced.output.tail,
                    loop_period=loop.period if (loop := find_loop(forced.ids)) else None,
                )
                self.notes.findings.append(finding)
                break


def _size(model: LocalModel) -> int:
    """Without the embedding, and the same for any weight format."""
    return model.info.footprint.layer_parameters if model.info.footprint else 0
