"""Examine a local model: first its files, then the running model, then experiments on what is wrong.

Each step writes into `notes`: `record` for a check that was made, and `skip` for one that was not. A probe is
a prompt that is ready to be asked, and fluency is the perplexity on a few plain sentences. The source
tokenizer is the one that the runtime's was converted from. A `session` is None if the model does not run,
or if its context is too short for every probe.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing

from ovbench.analysis.findings import CASE_FAILED
from ovbench.analysis.metrics import Figures
from ovbench.devices import EXACT
from ovbench.features.doctor import rules, weights
from ovbench.features.doctor.answers import OPENINGS, QUESTIONS, Answer, Probe, all_right, bad_answers
from ovbench.features.doctor.causes import BROKEN_WEIGHTS
from ovbench.features.doctor.devices import Observation, compare_device, observe
from ovbench.features.doctor.model import InspectedModel
from ovbench.features.doctor.notes import Notes, prompt_option
from ovbench.features.doctor.prompt_format import PromptFormatChecks
from ovbench.features.doctor.session import ProbeSession, Scores, compare_with_reference
from ovbench.features.quality.findings import has_lost_quality, loss_in_words
from ovbench.pipelines.text.checks import files, templates, tokens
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


class Examination:
    """One examination of a local model. `run` fills `notes`, `scores` and `template_results`."""

    def __init__(self, inspected: InspectedModel, device: str, runtime: str, progress: Progress) -> None:
        self._inspected = inspected
        self._model = inspected.model
        self._facts = inspected.facts
        self._commands = inspected.commands
        self._device = device
        self._runtime = runtime
        self._progress = progress
        self.notes = Notes()
        self.scores = Scores()
        self._format_checks = PromptFormatChecks(inspected, self.notes)

    @property
    def template_results(self) -> TemplateResults:
        """What running other chat templates has shown."""
        return self._format_checks.template_results

    def run(self, prompts: Sequence[str]) -> None:
        """Make every check. The user's `prompts` are asked besides the built-in ones."""
        self._check_files()
        try:
            with ExitStack() as stack:
                probes = self._probes_that_fit(prompts)
                session = self._run_and_check_device(stack, probes) if probes else None
                self._check_tokenizer(session)
                self._check_perplexity(session)
                # The answers of broken weights would say nothing about a template.
                format_session = None if self.notes.has_error(BROKEN_WEIGHTS) else session
                self._format_checks.run(format_session, self.scores)
                if session:
                    if not self.notes.explains_bad_answers:
                        self._try_sampling_defaults(session)
                        self._try_fixed_length(session, prompts)
                    self.notes.judge_answers(session.ask, self._commands)
        except OvbenchError as error:
            # What was found until then still stands.
            message = f"The examination was cut short: {error.cause}"
            self.notes.findings.append(CASE_FAILED.finding(message, error.fix))

    def _check_files(self) -> None:
        """Make the checks that need no running model."""
        notes = self.notes
        info = self._model.info
        state = "complete" if info.format == "gguf" else "complete and stateful"
        notes.record("files", files.misreading_findings(self._model), f"{state}, {info.weights}")
        notes.findings += rules.attention_findings(info)

        installed = self._inspected.environment.versions
        notes.record("versions", rules.version_findings(installed, info.exporter_versions, self._commands))

        generation_config = self._facts.declared.generation
        notes.record("sampling defaults", files.sampling_findings(generation_config, self._commands))
        if info.format == "gguf":
            notes.skip("OpenVINO GenAI takes none from a GGUF file", "sampling defaults")

        self._progress.status("reading the weights")
        notes.record("weights", weights.tensor_findings(self._model, self._commands), "finite, none blank")

    def _probes_that_fit(self, prompts: Sequence[str]) -> list[Probe]:
        """Return the probes that leave room for an answer. Each of the others fails the check "context"."""
        chat = self._inspected.chat
        built_in_prompts = QUESTIONS if chat else OPENINGS
        texts = dict.fromkeys([*prompts, *built_in_prompts])
        probes = [self._inspected.probe(text, chat) for text in texts]

        context_length = self._model.info.context_length
        if not context_length:
            self.notes.skip("the model states no length", "context")
            return probes
        fitting = []
        overflows = []
        for probe in probes:
            if probe.fits:
                fitting.append(probe)
            else:
                overflows.append(rules.overflow_finding(probe.text, len(probe.ids), context_length))
        longest = max((len(probe.ids) for probe in fitting), default=0)
        self.notes.record("context", overflows, f"{longest:,} of {context_length:,} tokens")
        return fitting

    def _run_and_check_device(self, stack: ExitStack, probes: Sequence[Probe]) -> ProbeSession | None:
        """Ask and score the model on its device, and compare that with the CPU at f32 if it is in doubt.

        Keep the answers and scores, and return the session in which to judge the model itself: that of the
        CPU at f32 if it ran, and else the device's. Return None if the model does not run. `stack` closes it.
        """
        device = self._device

        def open_session(on_device: str, **properties: Scalar) -> closing[ProbeSession]:
            return closing(ProbeSession(self._runtime, self._model, probes, on_device, **properties))

        def observe_with(key: str, value: Scalar) -> Observation:
            self._progress.status(f"trying {key}={value} on {device}")
            with open_session(device, **{key: value}) as changed_session:
                return observe(changed_session, self._inspected, probes)

        self._progress.status(f"running the model on {device}")
        session = stack.enter_context(open_session(device))
        observation = observe(session, self._inspected, probes)

        self.notes.skip("nothing pointed at the CPU; --device compares another with it", "device")
        if device != "CPU" or self._suspects_cpu_precision(observation):
            session.close()
            self._progress.status("running the model on the CPU at f32")
            cpu_session = stack.enter_context(open_session("CPU", **EXACT))
            on_cpu = observe(cpu_session, self._inspected, probes)
            if on_cpu.failure:
                # A model that fits a GPU need not fit this machine's memory.
                cpu_session.close()
                self.notes.skip(f"the CPU at f32 failed: {on_cpu.failure}", "device")
            else:
                compare_device(
                    device, observation, cpu_session, on_cpu, observe_with, self.notes, self._commands
                )
                session = cpu_session
                observation = on_cpu

        if observation.failure:
            message = f"The model does not run on {device}: {observation.failure}"
            remedy = self._commands.export("Check free memory, or make a new export")
            self.notes.findings.append(CASE_FAILED.finding(message, remedy))
            return None
        self.notes.answers = observation.answers
        self.scores = observation.scores
        return session

    def _suspects_cpu_precision(self, observation: Observation) -> bool:
        """Tell whether the model does badly on the CPU in a way that no known fault explains.

        A CPU too may compute in bf16, and keeps its KV cache in 8 bits.
        """
        facts = self._facts
        template_findings = list(templates.template_findings(facts, self._commands, TemplateResults()))
        if has_error(self.notes.findings + template_findings):
            return False
        if facts.differences or tokens.end_marker_not_in_stops(facts):
            return False

        if observation.failure:
            return True
        for answer, _ in bad_answers(observation.answers):
            # A loop of several tokens is what greedy decoding does at any precision.
            if not answer.loop_period or answer.loop_period == 1:
                return True
        fluency = observation.scores.fluency
        return fluency is not None and fluency.bits_per_byte > weights.POOR_BITS

    def _check_tokenizer(self, session: ProbeSession | None) -> None:
        """Report where the runtime's tokenizer differs from its source."""
        notes = self.notes
        source = self._inspected.source_tokenizer
        if source:
            notes.record("tokenizer", detail=f"agrees with {source.name}")
        else:
            notes.skip("there is no source to compare with; give --reference", "tokenizer")

        if self.scores.source_is_wrong:
            finding = tokens.TOKENIZER_MISMATCH.with_severity("warning").finding(
                "tokenizer.json disagrees with the converted tokenizer, and the converted one suits "
                "the model. OpenVINO GenAI is not affected; a program that reads tokenizer.json is.",
                "Replace tokenizer.json with the model's own.",
            )
            notes.findings.append(finding)
            return
        findings = list(tokens.tokenizer_findings(self._facts, self._commands, has_source=bool(source)))
        notes.findings += findings
        if findings and session:
            self._try_source_ids(session)

    def _try_source_ids(self, session: ProbeSession) -> None:
        """Ask again the first prompt that the source tokenizer encodes differently, now with its ids."""
        for answer in self.notes.answers:
            probe = self._inspected.probe(answer.probe.text, self._inspected.chat, by_source=True)
            if probe.fits and probe.ids != answer.probe.ids:
                after = session.ask(probe)
                cured = None if answer.sound_and_ended else after.sound_and_ended
                self.notes.add_experiment("tokenizer", "the source's token ids", answer, after, cured)
                return

    def _check_perplexity(self, session: ProbeSession | None) -> None:
        """Judge the weights by how well they predict text: against the reference if possible, else alone."""
        notes = self.notes
        fluency = self.scores.fluency
        if session is None or fluency is None:
            why = str(session.why_no_scores) if session else "the model did not run"
            notes.skip(why, "perplexity", "quantization")
            return

        if figures := self._check_quantization(session):
            findings = self._findings_against_reference(figures)
            failed = fluency.absurd
        else:
            findings = self._findings_without_reference(fluency)
            failed = bool(findings)

        # A wrong tokenizer, or a tensor that was already named, is the cause, so perplexity adds no finding.
        has_no_source = not self._inspected.source_tokenizer
        scored_with_wrong_ids = has_no_source and notes.has_error(tokens.TOKENIZER_MISMATCH)
        if scored_with_wrong_ids or notes.has_error(BROKEN_WEIGHTS):
            findings = []
        notes.record("perplexity", findings, f"{fluency} on plain sentences", failed=failed)

    def _findings_against_reference(self, figures: Figures) -> list[Finding]:
        info = self._model.info
        # If the runtime misreads a GGUF file, the loss cannot be blamed on the file's weight format.
        is_misread = files.GGUF_MISREAD.among(self.notes.findings)
        weight_format = None if is_misread else info.weights
        recipe = info.recipe or info.compression
        # AWQ alone does not count, since the method that the remedy suggests goes beyond it.
        already_tuned = recipe is not None and recipe.compression not in (None, "awq")
        return list(
            weights.findings_against_reference(
                figures, weight_format, self._commands, already_tuned=already_tuned
            )
        )

    def _findings_without_reference(self, fluency: weights.Fluency) -> list[Finding]:
        findings = weights.findings_without_reference(
            fluency,
            _layer_parameters(self._model),
            self._model.info.weights,
            self._commands,
            answers_right=all_right(self.notes.question_answers),
        )
        return list(findings)

    def _check_quantization(self, session: ProbeSession) -> Figures | None:
        """Compare the model with the reference, and return its figures against it.

        Skip the check and return None if there is no reference, if it does not suit this model or is the
        worse of the two, or if the comparison fails.
        """
        notes = self.notes
        if why := self._why_reference_is_unfit():
            notes.skip(why, "quantization")
            return None
        reference = self._inspected.reference.model
        assert reference

        # The comparison starts workers of its own, which need the memory.
        session.close()
        bad = bad_answers(notes.answers)
        before = bad[0].answer if bad else notes.answers[0]
        try:
            figures, after = compare_with_reference(
                self._model, reference, before.probe, self._runtime, self._progress
            )
        except OvbenchError as error:
            notes.skip(error.cause, "quantization")
            return None
        cured = after.sound if bad else None
        notes.add_experiment("reference", "the reference's weights", before, after, cured)

        if weights.is_better_than_reference(figures, self._model.info.weights):
            notes.skip(f"the reference is the worse model: {loss_in_words(figures)}", "quantization")
            return None
        notes.record("quantization", detail=loss_in_words(figures), failed=has_lost_quality(figures))
        return figures

    def _why_reference_is_unfit(self) -> str | None:
        """Say why the weights cannot be compared with a reference's, or return None if they can."""
        reference = self._inspected.reference.model
        if reference is None:
            if self._commands.reference:
                return "needs the export extra, or an IR folder as --reference"
            return "needs --reference"
        size_ratio = _layer_parameters(reference) / max(1, _layer_parameters(self._model))
        if not 0.9 < size_ratio < 1.1:
            return "the reference is a model of another size"
        if self.scores.source_is_wrong:
            return "the reference's tokenizer does not suit this model"
        return None

    def _try_sampling_defaults(self, session: ProbeSession) -> None:
        """Ask the first prompt again with the model's harmful sampling defaults, if any can be set."""
        settings = {}
        for key, value in files.harmful_defaults(self._facts.declared.generation).items():
            if key in Sampling.model_fields and value > 0:
                settings[key] = value
        if not settings or math.inf in settings.values():
            return
        greedy = self.notes.answers[0]
        sampled = session.ask(greedy.probe, sampling=Sampling.model_validate(settings))
        cured = None if sampled.ids == greedy.ids else not greedy.symptom
        self.notes.add_experiment("sampler", "greedy instead of the model's defaults", sampled, greedy, cured)

    def _try_fixed_length(self, session: ProbeSession, user_prompts: Sequence[str]) -> None:
        """If no answer is bad, show on one that ends early how a forced length makes the model run on.

        This is only for the user's own prompts: every sound chat model runs on when it is forced to.
        """
        if bad_answers(self.notes.answers):
            return
        for answer in self.notes.answers:
            ends_early = answer.sound_and_ended and len(answer.ids) < answer.probe.new_tokens
            if answer.probe.text in user_prompts and ends_early:
                forced = session.ask(answer.probe, mode="fixed")
                change = "stop at the end token instead of a fixed length"
                self.notes.add_experiment("stop mode", change, forced, answer, cured=True)
                self.notes.findings.append(self._forced_length_finding(answer, forced))
                return

    def _forced_length_finding(self, answer: Answer, forced: Answer) -> Finding:
        prompt = answer.probe.text
        end_token_at = answer.output.end_token_at
        command = self._commands.run(*prompt_option(prompt), "--mode", "eos")
        loop = find_loop(forced.ids)
        loop_period = loop.period if loop else None
        return FORCED_LENGTH.finding(
            f'The answer to "{excerpt(prompt)}" ends at token {end_token_at}. A benchmark that forces a '
            "fixed length runs on from there, and the rest is made up and may repeat. That is no fault of "
            "the model.",
            f"Judge the text with end tokens heeded:\n{command}",
            end_token_at=end_token_at,
            tail=forced.output.tail,
            loop_period=loop_period,
        )


def _layer_parameters(model: LocalModel) -> int:
    """Count the parameters without the embedding, which is alike for all weight formats. 0 is unknown."""
    footprint = model.info.footprint
    return footprint.layer_parameters if footprint else 0
