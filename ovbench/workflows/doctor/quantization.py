"""What `ovbench quality --reference` measures on its built-in text, for the model under examination."""

from ovbench.analysis.diagnosis.answers import Answer, Probe
from ovbench.analysis.metrics import Figures
from ovbench.analysis.quality_metrics import divergence_figures, text_figures
from ovbench.schema.model import LocalModel
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.workflows.doctor.lab import TIMEOUT_S, Lab
from ovbench.workflows.quality.exams import score_divergence, score_text
from ovbench.workflows.quality.reference import open_reference, require_spool_room, spool_folder, spool_text
from ovbench.workflows.quality.spans import text_windows
from ovbench.workflows.quality.syllabus import built_in_text


def measure_loss(
    lab: Lab, reference: LocalModel, probe: Probe, runtime: str, progress: Progress
) -> tuple[Figures, Answer]:
    """With the reference's answer to `probe`. Both get the reference's tokens, so only weights are judged."""
    subject = lab.subject(progress)
    lengths = (subject.case.model.context_length, reference.info.context_length)
    with spool_folder() as folder:
        with open_reference(reference, runtime, TIMEOUT_S, progress, trust_remote_code=False) as theirs:
            plan = Plan(models=(reference.location,))
            windows = text_windows(theirs, built_in_text(), plan, min(filter(None, lengths), default=None))
            require_spool_room(reference, windows)
            spooled = spool_text(theirs, windows, folder)
            output = theirs.generate(probe.ids, probe.new_tokens)
            answer = Answer(probe, output, theirs.decode(output.token_ids or ()))
        figures = {
            **text_figures(score_text(subject, windows, spooled)),
            **divergence_figures(score_divergence(subject, windows, spooled)),
        }
    return figures, answer
