"""Read the text, the multiple-choice items and the lm-eval tasks that a plan asks models to be scored on.

They are checked here as far as is possible without a model.
"""

import hashlib
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from ovbench.inputs.choice_items import Item, load_choices
from ovbench.inputs.text import read_user_text
from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError
from ovbench.schema.model import ModelInfo
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.quality import BUILT_IN_TEXT, Evaluation, EvaluationKind

if TYPE_CHECKING:
    from ovbench.features.quality.tasks import HarnessTask


@dataclass(frozen=True)
class QualityInputs:
    """The data to score on."""

    plan: Plan
    text: str | None = None
    """The text for perplexity, or None if the plan asks only for accuracy."""
    items: list[Item] = field(default_factory=list)
    """The multiple-choice items of --choices."""
    tasks: dict[str, "HarnessTask"] = field(default_factory=dict)
    """The loaded lm-eval tasks, by name."""

    def evaluations(self, reference: ModelInfo | None) -> list[Evaluation]:
        """List what every case is scored on, in an order that spares compiling the model again."""
        plan = self.plan
        evaluations = []
        if self.text:
            evaluations.append(self._text_evaluation("text", reference))
        if plan.choices:
            content = [(item.context, item.choices, item.answer) for item in self.items]
            name = Path(plan.choices).name
            evaluations.append(Evaluation(kind="choices", name=name, content_hash=content_id(content)))
        for name in self.tasks:
            evaluations.append(Evaluation(kind="task", name=name, limit=plan.limit))
        if reference:
            evaluations.append(self._text_evaluation("divergence", reference))
            evaluations.append(self._text_evaluation("greedy", reference))
        return evaluations

    def _text_evaluation(self, kind: EvaluationKind, reference: ModelInfo | None) -> Evaluation:
        plan = self.plan
        name = Path(plan.text).name if plan.text else BUILT_IN_TEXT
        digest = hashlib.sha256(str(self.text).encode()).hexdigest()
        return Evaluation(
            kind=kind,
            name=name,
            content_hash=digest[:12],
            reference=reference,
            limit=plan.limit,
            window=plan.window,
            stride=plan.stride,
        )


def read_inputs(plan: Plan, progress: Progress) -> QualityInputs:
    """Read all that the plan names, and refuse options that would have no effect."""
    if plan.include_path and not plan.tasks:
        raise InputError("--include-path only says where tasks are.", "Name some with --tasks.")
    text = _text_to_score(plan)
    if (plan.window or plan.stride) and text is None:
        raise InputError("--window and --stride are for perplexity.", "Add --text, or leave them out.")

    items = []
    if plan.choices:
        items = load_choices(Path(plan.choices), plan.encoding)[: plan.limit]

    tasks = {}
    if plan.tasks:
        from ovbench.features.quality.tasks import load_tasks

        progress.status("loading the lm-eval tasks")
        tasks = load_tasks(plan.tasks, plan.include_path)
    return QualityInputs(plan, text, items, tasks)


def built_in_text() -> str:
    return resources.files("ovbench.features.quality").joinpath("text.txt").read_text(encoding="utf-8")


def _text_to_score(plan: Plan) -> str | None:
    """Return the user's text, or else the built-in one. Return None if only accuracy is asked for."""
    if plan.text:
        text = read_user_text(Path(plan.text), plan.encoding)
        if not text.strip():
            raise InputError(f"{plan.text} is empty.", "Give --text a file of a few hundred words or more.")
        return text
    if (plan.choices or plan.tasks) and not plan.reference:
        return None
    return built_in_text()
