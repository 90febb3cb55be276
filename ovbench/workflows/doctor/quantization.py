"""What `ovbench quality --reference` measures on its built-in text, for the weights alone."""

from ovbench.analysis.diagnosis.answers import Answer, Probe
from ovbench.analysis.metrics import Figures
from ovbench.analysis.quality_metrics import divergence_figures, text_figures
from ovbench.schema.model import LocalModel
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.workflows.doctor.lab import TIMEOUT_S, Lab, answer_of
from ovbench.workflows.quality.exams import score_by_logits
from ovbench.workflows.quality.reference import (
    EXACT,
    open_reference,
    require_spool_room,
    spool_folder,
    spool_text,
)
from ovbench.workflows.quality.spans import text_windows
from ovbench.workflows.quality.syllabus import built_in_text

# It holds the whole text, so that no token is read twice.
_WINDOW = 2048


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
            answer = answer_of(theirs, probe)
        with Lab(runtime, model, (), "CPU", **EXACT) as lab:
            text, divergence = score_by_logits(lab.subject(progress), windows, spooled)
    return {**text_figures(text), **divergence_figures(divergence)}, answer
