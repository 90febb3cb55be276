"""From a Patient to findings: first the files, then the running model, then experiments on what is wrong."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from ovbench.analysis.diagnosis import bos, settings, stops, templates, weights
from ovbench.analysis.diagnosis.answers import (
    Answer,
    Experiment,
    Probe,
    experiment,
    symptoms,
    unexplained_finding,
)
from ovbench.analysis.diagnosis.checks import Check, failed, not_checked, passed
from ovbench.analysis.diagnosis.device import Observation
from ovbench.analysis.diagnosis.order import has_error
from ovbench.analysis.diagnosis.templates import Contest
from ovbench.analysis.diagnosis.tokenizer import tokenizer_findings, wrong_source_finding
from ovbench.analysis.metrics import Figures
from ovbench.analysis.quality_findings import has_lost_quality, loss_in_words
from ovbench.models.diagnosis.weights import damaged_tensors, layer_parameters
from ovbench.schema.case import Scalar
from ovbench.schema.errors import OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.model import LocalModel
from ovbench.schema.progress import Progress
from ovbench.schema.text import counted, excerpt
from ovbench.workflows.doctor.devices import compare_device, observe
from ovbench.workflows.doctor.experiments import Experiments
from ovbench.workflows.doctor.gguf_file import PRE_TOKENIZER_KEY, misreading_findings
from ovbench.workflows.doctor.lab import Lab
from ovbench.workflows.doctor.patient import Patient
from ovbench.workflows.doctor.quantization import measure_loss
from ovbench.workflows.doctor.scores import Scores
from ovbench.workflows.doctor.source import rendered_by_jinja
from ovbench.workflows.quality.reference import EXACT

# Faults that explain any bad answer, even at the level of a warning.
_SPOILERS = (
    "wrong-chat-template",
    "broken-weights",
    "quantization-damage",
    "end-token-not-stop",
    "gguf-misread",
    "missing-bos",
    "double-bos",
)


class Examination:
    def __init__(self, patient: Patient, device: str, runtime: str, progress: Progress) -> None:
        self.patient, self._device, self._runtime, self._progress = patient, device, runtime, progress
        self.findings: list[Finding] = []
        self.checks: dict[str, Check] = {}
        self.experiments: list[Experiment] = []
        self.answers: Sequence[Answer] = ()
        self.contest = Contest()
        self.scores = Scores()

    def run(self, prompts: Sequence[str]) -> None:
        self._files()
        probes, too_long = self.patient.probes(prompts)
        longest = max((len(probe.ids) for probe in probes), default=0)
        holds = self.patient.model.info.context_length
        unknown = not_checked("context", "the model states no length")
        self._record(passed("context", f"{longest:,} of {holds:,} tokens") if holds else unknown, too_long)
        with ExitStack() as labs:
            lab = self._observe(labs, probes)
            trials = Experiments(lab, self.patient, self.answers, self.experiments) if lab else None
            self._tokenizer(trials)
            self._perplexity(lab)
            sound = not has_error(one for one in self.findings if one.code == "broken-weights")
            self._prompt_format(trials if sound else None)
            if trials:
                self._answers(trials, prompts)

    def _record(self, check: Check, findings: Iterable[Finding] = ()) -> None:
        self.checks[check.name] = check
        self.findings += findings

    def _lab(self, model: LocalModel, probes: Sequence[Probe], device: str, **properties: Scalar) -> Lab:
        return Lab(self._runtime, model, probes, device, **properties)

    def _files(self) -> None:
        model, commands = self.patient.model, self.patient.commands
        state = "complete" if model.info.format == "gguf" else "complete and stateful"
        self._record(passed("files", f"{state}, {model.info.weights}"), misreading_findings(model))
        installed = self.patient.tokenizer.environment().versions
        self._record(
            passed("versions"), settings.version_findings(installed, model.info.exporter_versions, commands)
        )
        generation = self.patient.reading.declared.generation
        self._record(passed("sampling defaults"), settings.sampling_findings(generation, commands))
        if model.info.format == "gguf":
            self._record(not_checked("sampling defaults", "OpenVINO GenAI takes none from a GGUF file"))
        self._progress.status("reading the weights")
        damaged = damaged_tensors(model.path)
        self._record(
            passed("weights", "finite, none blank"),
            weights.tensor_findings(damaged, model.info.weights, commands),
        )

    def _observe(self, labs: ExitStack, probes: Sequence[Probe]) -> Lab | None:
        """The Lab in which to judge the model itself: the CPU at f32, wherever the device is in doubt."""
        patient, device = self.patient, self._device
        self._progress.status(f"running the model on {device}")
        lab = labs.enter_context(self._lab(patient.model, probes, device))
        seen, self.scores = observe(lab, patient, probes)
        if device != "CPU" or self._doubts_the_cpu(seen):
            lab.close()
            self._progress.status("running the model on the CPU at f32")
            lab = labs.enter_context(self._lab(patient.model, probes, "CPU", **EXACT))
            right, self.scores = observe(lab, patient, probes)
            if not right.failure:
                found, tried = compare_device(
                    self._runtime, patient, device, seen, (lab, right), self._progress
                )
                self._record(passed("device", f"{device} agrees with the CPU at f32"), found)
                self.experiments += tried
            seen = right
        else:
            self._record(
                not_checked("device", "nothing pointed at the CPU; --device compares another with it")
            )
        if seen.failure:
            self.findings.append(_failure(seen.failure, patient))
            return None
        self.answers = seen.answers
        return lab

    def _doubts_the_cpu(self, seen: Observation) -> bool:
        """A CPU too may compute in bf16, and keeps its KV cache in 8 bits."""
        reading = self.patient.reading
        faults = templates.template_findings(reading, self.patient.commands, Contest())
        if has_error([*self.findings, *faults]) or reading.differences or stops.unheeded_marker(reading):
            return False
        odd = any(not answer.loop_period or answer.loop_period == 1 for answer, _ in symptoms(seen.answers))
        return bool(seen.failure or odd or (seen.fluency and seen.fluency.absurd))

    def _tokenizer(self, trials: Experiments | None) -> None:
        patient = self.patient
        found = list(tokenizer_findings(patient.reading, patient.commands, has_source=bool(patient.source)))
        if self.scores.source_is_wrong:
            found = [wrong_source_finding(patient.commands)]
        elif found and trials:
            trials.source_ids()
        check = not_checked("tokenizer", "there is no source to compare with; give --reference")
        self._record(
            passed("tokenizer", f"agrees with {patient.source.name}") if patient.source else check, found
        )

    def _perplexity(self, lab: Lab | None) -> None:
        patient, ours = self.patient, self.scores.fluency
        if lab is None or ours is None:
            why_not = lab.why_no_scores if lab else "the model did not run"
            self._record(not_checked("perplexity", str(why_not)))
            self._record(not_checked("quantization", str(why_not)))
            return
        stored, commands = patient.model.info.weights, patient.commands
        if figures := self._loss(lab):
            found = list(weights.against_reference(figures, stored, commands))
        else:
            verdicts = {answer.sound for answer in self.answers if answer.probe.expected}
            right = verdicts.pop() if len(verdicts) == 1 else None
            size = layer_parameters(patient.model.path)
            found = list(weights.on_its_own(ours, size, stored, commands, answers_right=right))
        poor = ours.absurd if figures else found
        self._record((failed if poor else passed)("perplexity", f"{ours} on plain sentences"))
        # A wrong tokenizer, or a tensor that was already named, says more than its perplexity does.
        named = {one.code for one in self.findings if one.severity == "error"}
        if "broken-weights" not in named and (patient.source or "tokenizer-mismatch" not in named):
            self.findings += found

    def _loss(self, lab: Lab) -> Figures | None:
        patient, reference = self.patient, self.patient.reference
        if reference is None:
            why = "needs --reference"
        elif not 0.9 < layer_parameters(reference.path) / max(1, layer_parameters(patient.model.path)) < 1.1:
            why = "the reference is a model of another size"
        elif self.scores.source_is_wrong:
            why = "the reference's tokenizer does not suit this model"
        else:
            try:
                figures = self._beside(reference, lab)
            except OvbenchError as error:
                why = error.cause.rstrip(".")
            else:
                if not weights.beats_reference(figures):
                    self._record(
                        (failed if has_lost_quality(figures) else passed)(
                            "quantization", loss_in_words(figures)
                        )
                    )
                    return figures
                why = f"the reference is the worse model: {loss_in_words(figures)}"
        self._record(not_checked("quantization", why))
        return None

    def _beside(self, reference: LocalModel, lab: Lab) -> Figures:
        before = next((answer for answer, _ in symptoms(self.answers)), self.answers[0])
        figures, after = measure_loss(lab, reference, before.probe, self._runtime, self._progress)
        cured = not any(symptoms([after])) if any(symptoms(self.answers)) else None
        self.experiments.append(experiment("reference", "the reference's weights", before, after, cured))
        return figures

    def _prompt_format(self, trials: Experiments | None) -> None:
        reading, commands = self.patient.reading, self.patient.commands
        mismatch = any(one.code == "tokenizer-mismatch" and one.severity == "error" for one in self.findings)
        # Splitting words by the wrong rule leaves the template's markers whole.
        if mismatch and not any(
            PRE_TOKENIZER_KEY in one.evidence.get("misread", ()) for one in self.findings
        ):
            for name in ("template", "BOS", "stop set"):
                self._record(not_checked(name, "the tokenizer has to be right first"))
            return
        if trials:
            self.contest = trials.templates(self.scores.leads)
        found = list(templates.template_findings(reading, commands, self.contest))
        self._record(passed("template") if reading.chat else not_checked("template", "there is none"), found)
        if has_error(found):
            for name in ("BOS", "stop set"):
                self._record(not_checked(name, "the template has to be right first"))
            return
        self.findings += templates.overridden_file_findings(reading, commands)
        if reading.chat and (expected := rendered_by_jinja(reading)):
            self.findings += templates.engine_findings(reading.chat, expected)
        found = [
            *bos.bos_findings(reading, commands, needed=self.scores.needs_bos),
            *bos.caller_findings(reading),
        ]
        self._record(passed("BOS"), found)
        found = trials.stop_set() if trials else list(stops.stop_findings(reading, commands))
        found += stops.ordinary_stop_findings(reading, commands)
        named = " ".join(excerpt(text) for text in reading.stops.values())
        self._record(passed("stop set", named), found or stops.stale_file_findings(reading))

    def _answers(self, trials: Experiments, prompts: Sequence[str]) -> None:
        bad = list(symptoms(self.answers))
        check = passed("answers", f"{counted(len(self.answers), 'prompt')} tried")
        explained = any(one.severity == "error" or one.code in _SPOILERS for one in self._faults())
        if explained:
            cured = ["cured by " + excerpt(one.change) for one in self.experiments if one.cured]
            wrong = [*(symptom for _, symptom in bad), *cured]
            self._record(failed("answers", wrong[0]) if wrong else check)
            return
        trials.sampling_defaults()
        self._record(check, () if bad else trials.stop_mode(prompts))
        ruled_out = [
            name for name, one in self.checks.items() if one.status == "passed" and name != "answers"
        ]
        found: dict[str, Finding] = {}
        for answer, symptom in bad:
            loop = trials.loop(answer) if answer.loop_period else None
            finding = loop or unexplained_finding(answer, symptom, ruled_out, self.patient.commands)
            found.setdefault(finding.code, finding)
        self.findings += found.values()

    def _faults(self) -> list[Finding]:
        # A prompt that was too long was not run, so it explains no answer.
        return [one for one in self.findings if one.severity != "info" and one.code != "context-overflow"]


def _failure(cause: str, patient: Patient) -> Finding:
    return Finding(
        code="case-failed",
        severity="error",
        message=f"The model does not run, even on the CPU at f32: {cause}",
        remedy=patient.commands.export("Check free memory, or export it again", "int8"),
    )
