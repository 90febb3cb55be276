"""From a Patient to findings: first the files, then the running model, then experiments on what is wrong."""

from collections.abc import Sequence
from contextlib import ExitStack

from ovbench.analysis.findings import CASE_FAILED
from ovbench.analysis.metrics import Figures
from ovbench.features.doctor import weights
from ovbench.features.doctor.answers import Probe, symptoms
from ovbench.features.doctor.devices import Observation, compare_device, observe
from ovbench.features.doctor.experiments import Experiments, Scores
from ovbench.features.doctor.model import InspectedModel
from ovbench.features.doctor.notes import Notes, failed, not_checked, passed
from ovbench.features.doctor.session import ProbeSession, measure_loss
from ovbench.features.doctor.source import rendered_by_jinja
from ovbench.features.doctor.weights import damaged_tensors
from ovbench.features.quality.findings import has_lost_quality, loss_in_words
from ovbench.features.quality.reference import EXACT
from ovbench.pipelines.text.checks import settings, templates
from ovbench.pipelines.text.checks import tokens as bos
from ovbench.pipelines.text.checks import tokens as stops
from ovbench.pipelines.text.checks.files import PRE_TOKENIZER_KEY, misreading_findings
from ovbench.pipelines.text.checks.remedies import has_error
from ovbench.pipelines.text.checks.templates import Contest
from ovbench.pipelines.text.checks.tokens import tokenizer_findings, wrong_source_finding
from ovbench.schema.errors import OvbenchError
from ovbench.schema.model import LocalModel
from ovbench.schema.progress import Progress
from ovbench.schema.text import excerpt


class Examination:
    def __init__(self, inspected: InspectedModel, device: str, runtime: str, progress: Progress) -> None:
        self._inspected, self._device, self._runtime, self._progress = inspected, device, runtime, progress
        self.notes = Notes()
        self.contest = Contest()
        self.scores = Scores()

    def run(self, prompts: Sequence[str]) -> None:
        self._files()
        try:
            with ExitStack() as labs:
                session = self._observe(labs, self._probes(prompts))
                trials = Experiments(session, self._inspected, self.notes) if session else None
                self._tokenizer(trials)
                self._perplexity(session)
                self._prompt_format(None if self.notes.has_error("broken-weights") else trials)
                if trials:
                    self._answers(trials, prompts)
        except OvbenchError as error:
            # What was found until then still stands.
            self._fail(f"The examination was cut short: {error.cause}", error.fix)

    def _fail(self, message: str, remedy: str) -> None:
        self.notes.findings.append(CASE_FAILED.finding(message, remedy))

    def _files(self) -> None:
        notes, model, commands = self.notes, self._inspected.model, self._inspected.commands
        state = "complete" if model.info.format == "gguf" else "complete and stateful"
        notes.record(passed("files", f"{state}, {model.info.weights}"), misreading_findings(model))
        notes.findings += settings.attention_findings(model.info)
        installed = self._inspected.environment.versions
        notes.record(
            passed("versions"), settings.version_findings(installed, model.info.exporter_versions, commands)
        )
        generation = self._inspected.reading.declared.generation
        notes.record(passed("sampling defaults"), settings.sampling_findings(generation, commands))
        if model.info.format == "gguf":
            notes.skip("OpenVINO GenAI takes none from a GGUF file", "sampling defaults")
        self._progress.status("reading the weights")
        notes.record(
            passed("weights", "finite, none blank"),
            weights.tensor_findings(damaged_tensors(model.path), model.info.weights, commands),
        )

    def _probes(self, prompts: Sequence[str]) -> list[Probe]:
        probes, too_long = self._inspected.probes(prompts)
        longest = max((len(probe.ids) for probe in probes), default=0)
        holds = self._inspected.model.info.context_length
        unknown = not_checked("context", "the model states no length")
        self.notes.record(
            passed("context", f"{longest:,} of {holds:,} tokens") if holds else unknown, too_long
        )
        return probes

    def _observe(self, labs: ExitStack, probes: Sequence[Probe]) -> ProbeSession | None:
        """The Lab in which to judge the model itself: the CPU at f32, wherever the device is in doubt."""
        notes, inspected, device = self.notes, self._inspected, self._device
        self._progress.status(f"running the model on {device}")
        session = labs.enter_context(ProbeSession(self._runtime, inspected.model, probes, device))
        seen, self.scores = observe(session, inspected, probes)
        notes.skip("nothing pointed at the CPU; --device compares another with it", "device")
        if device != "CPU" or self._doubts_the_cpu(seen):
            session.close()
            self._progress.status("running the model on the CPU at f32")
            exact = labs.enter_context(ProbeSession(self._runtime, inspected.model, probes, "CPU", **EXACT))
            right, scores = observe(exact, inspected, probes)
            if right.failure:
                # A model that fits a GPU need not fit this machine's memory.
                exact.close()
                notes.skip(f"the CPU at f32 failed: {right.failure}", "device")
            else:
                found, tried = compare_device(
                    self._runtime, inspected, device, seen, (exact, right), self._progress
                )
                notes.record(passed("device", f"{device} agrees with the CPU at f32"), found)
                notes.experiments += tried
                session, seen, self.scores = exact, right, scores
        if seen.failure:
            remedy = inspected.commands.export("Check free memory, or export it again", "int8")
            self._fail(f"The model does not run on {device}: {seen.failure}", remedy)
            return None
        notes.answers = seen.answers
        return session

    def _doubts_the_cpu(self, seen: Observation) -> bool:
        """A CPU too may compute in bf16, and keeps its KV cache in 8 bits."""
        reading = self._inspected.reading
        faults = templates.template_findings(reading, self._inspected.commands, Contest())
        if (
            has_error([*self.notes.findings, *faults])
            or reading.differences
            or stops.unheeded_marker(reading)
        ):
            return False
        odd = any(not answer.loop_period or answer.loop_period == 1 for answer, _ in symptoms(seen.answers))
        return bool(seen.failure or odd or (seen.fluency and seen.fluency.bits_per_byte > weights.POOR_BITS))

    def _tokenizer(self, trials: Experiments | None) -> None:
        inspected = self._inspected
        found = list(
            tokenizer_findings(inspected.reading, inspected.commands, has_source=bool(inspected.source))
        )
        if self.scores.source_is_wrong:
            found = [wrong_source_finding()]
        check = not_checked("tokenizer", "there is no source to compare with; give --reference")
        self.notes.record(
            passed("tokenizer", f"agrees with {inspected.source.name}") if inspected.source else check, found
        )
        if found and trials and not self.scores.source_is_wrong:
            trials.source_ids()

    def _perplexity(self, session: ProbeSession | None) -> None:
        notes, inspected, ours = self.notes, self._inspected, self.scores.fluency
        if session is None or ours is None:
            notes.skip(
                str(session.why_no_scores if session else "the model did not run"),
                "perplexity",
                "quantization",
            )
            return
        stored, commands = inspected.model.info.weights, inspected.commands
        if figures := self._loss(session):
            # What the runtime makes of a file that it misreads says nothing of the file's format.
            misread = any(one.code == "gguf-misread" for one in notes.findings)
            found = list(weights.against_reference(figures, None if misread else stored, commands))
        else:
            verdicts = {answer.sound for answer in notes.questions}
            right = verdicts.pop() if len(verdicts) == 1 else None
            found = list(
                weights.on_its_own(ours, _size(inspected.model), stored, commands, answers_right=right)
            )
        poor = ours.absurd if figures else found
        # A wrong tokenizer, or a tensor that was already named, says more than its perplexity does.
        named = notes.has_error("broken-weights") or (
            notes.has_error("tokenizer-mismatch") and not inspected.source
        )
        notes.record(
            (failed if poor else passed)("perplexity", f"{ours} on plain sentences"), () if named else found
        )

    def _loss(self, session: ProbeSession) -> Figures | None:
        inspected, reference = self._inspected, self._inspected.original.model
        if reference is None:
            given = inspected.commands.reference
            why = "needs the export extra, or an IR folder as --reference" if given else "needs --reference"
        elif not 0.9 < _size(reference) / max(1, _size(inspected.model)) < 1.1:
            why = "the reference is a model of another size"
        elif self.scores.source_is_wrong:
            why = "the reference's tokenizer does not suit this model"
        else:
            session.close()
            try:
                figures = self._beside(reference)
            except OvbenchError as error:
                why = error.cause
            else:
                if not weights.is_the_better(figures, inspected.model.info.weights):
                    verdict = failed if has_lost_quality(figures) else passed
                    self.notes.record(verdict("quantization", loss_in_words(figures)))
                    return figures
                why = f"the reference is the worse model: {loss_in_words(figures)}"
        self.notes.skip(why, "quantization")
        return None

    def _beside(self, reference: LocalModel) -> Figures:
        bad = next((answer for answer, _ in symptoms(self.notes.answers)), None)
        before = bad or self.notes.answers[0]
        figures, after = measure_loss(
            self._inspected.model, reference, before.probe, self._runtime, self._progress
        )
        self.notes.tried("reference", "the reference's weights", before, after, after.sound if bad else None)
        return figures

    def _prompt_format(self, trials: Experiments | None) -> None:
        notes, reading, commands = self.notes, self._inspected.reading, self._inspected.commands
        # Splitting words by the wrong rule leaves the template's markers whole.
        markers_whole = any(PRE_TOKENIZER_KEY in one.evidence.get("misread", ()) for one in notes.findings)
        if notes.has_error("tokenizer-mismatch") and not markers_whole:
            return notes.skip("the tokenizer has to be right first", "template", "BOS", "stop set")
        if trials:
            self.contest = trials.templates(self.scores.leads)
        found = list(templates.template_findings(reading, commands, self.contest))
        notes.record(passed("template") if reading.chat else not_checked("template", "there is none"), found)
        if has_error(found):
            return notes.skip("the template has to be right first", "BOS", "stop set")
        notes.findings += templates.overridden_file_findings(reading, commands)
        if reading.chat and (expected := rendered_by_jinja(reading)):
            notes.findings += templates.engine_findings(reading.chat, expected)
        found = list(bos.bos_findings(reading, commands, needed=self.scores.needs_bos))
        notes.record(passed("BOS"), [*found, *bos.caller_findings(reading)])
        found = trials.stop_set() if trials else list(stops.stop_findings(reading, commands))
        found += stops.ordinary_stop_findings(reading, commands)
        named = " ".join(excerpt(text) for text in reading.stops.values())
        return notes.record(passed("stop set", named), found or stops.stale_file_findings(reading))

    def _answers(self, trials: Experiments, prompts: Sequence[str]) -> None:
        if not self.notes.explained:
            trials.sampling_defaults()
            if not any(symptoms(self.notes.answers)):
                self.notes.findings += trials.stop_mode(prompts)
        self.notes.judge_answers(trials.session.ask, self._inspected.commands)


def _size(model: LocalModel) -> int:
    """Without the embedding, and the same for any weight format."""
    return model.info.footprint.layer_parameters if model.info.footprint else 0
