"""What a Plan asks to be scored, read from the user's files and checked as far as can be without a model."""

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
    plan: Plan
    text: str | None = None
    items: list[Item] = field(default_factory=list)
    tasks: dict[str, "HarnessTask"] = field(default_factory=dict)

    def evaluations(self, reference: ModelInfo | None) -> list[Evaluation]:
        """In an order that loads each kind of pipeline once."""
        plan, evaluations = self.plan, []
        if self.text:
            evaluations.append(self._of_text("text", reference))
        if plan.choices:
            content = content_id([(item.context, item.choices, item.answer) for item in self.items])
            evaluations.append(Evaluation(kind="choices", name=Path(plan.choices).name, content_hash=content))
        evaluations += [Evaluation(kind="task", name=name, limit=plan.limit) for name in self.tasks]
        if reference:
            evaluations += [self._of_text("divergence", reference), self._of_text("greedy", reference)]
        return evaluations

    def _of_text(self, kind: EvaluationKind, reference: ModelInfo | None) -> Evaluation:
        return Evaluation(
            kind=kind,
            name=Path(self.plan.text).name if self.plan.text else BUILT_IN_TEXT,
            content_hash=hashlib.sha256(str(self.text).encode()).hexdigest()[:12],
            reference=reference,
            **self.plan.model_dump(include={"limit", "window", "stride"}),
        )


def read_inputs(plan: Plan, progress: Progress) -> QualityInputs:
    if plan.include_path and not plan.tasks:
        raise InputError("--include-path only says where tasks are.", "Name some with --tasks.")
    text = _text(plan) if plan.text or plan.reference or not (plan.choices or plan.tasks) else None
    if (plan.window or plan.stride) and text is None:
        raise InputError("--window and --stride are for perplexity.", "Add --text, or leave them out.")
    items = load_choices(Path(plan.choices), plan.encoding)[: plan.limit] if plan.choices else []
    if not plan.tasks:
        return QualityInputs(plan, text, items)
    from ovbench.features.quality.tasks import load_tasks

    progress.status("loading the lm-eval tasks")
    return QualityInputs(plan, text, items, load_tasks(plan.tasks, plan.include_path))


def built_in_text() -> str:
    return resources.files("ovbench.features.quality").joinpath("text.txt").read_text(encoding="utf-8")


def _text(plan: Plan) -> str:
    if not plan.text:
        return built_in_text()
    text = read_user_text(Path(plan.text), plan.encoding)
    if not text.strip():
        raise InputError(f"{plan.text} is empty.", "Give --text a file of a few hundred words or more.")
    return text
