"""What a Plan asks to be scored, read from the user's files and checked as far as can be without a model."""

import hashlib
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from ovbench.models.source import Source
from ovbench.schema.base import content_id
from ovbench.schema.case import Workload
from ovbench.schema.errors import InputError
from ovbench.schema.model import ModelInfo
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.prompt import Prompt
from ovbench.schema.quality import BUILT_IN_TEXT, Exam, ExamKind
from ovbench.suites.choices import Item, load_choices
from ovbench.suites.text import read_user_text

if TYPE_CHECKING:
    from ovbench.workflows.quality.tasks import HarnessTask

QUALITY_FIELDS = ("text", "choices", "tasks", "include_path", "reference", "limit", "window", "stride")
# A plan is checked by way of its workloads. Any model can run this one, and none has to.
STAND_IN_WORKLOAD = Workload(prompt=Prompt(id="quality", turns=("Hello",)), max_new_tokens=1)


@dataclass(frozen=True)
class Syllabus:
    plan: Plan
    text: str | None = None
    items: list[Item] = field(default_factory=list)
    tasks: dict[str, "HarnessTask"] = field(default_factory=dict)
    located_reference: Source | None = None
    """On a host of a fleet, where the plan's path means nothing."""

    def exams(self, reference: ModelInfo | None) -> list[Exam]:
        """In an order that loads each kind of pipeline once."""
        plan, exams = self.plan, []
        if self.text:
            exams.append(self._of_text("text", reference))
        if plan.choices:
            content = content_id([(item.context, item.choices, item.answer) for item in self.items])
            exams.append(Exam(kind="choices", name=Path(plan.choices).name, content_hash=content))
        exams += [Exam(kind="task", name=name, limit=plan.limit) for name in self.tasks]
        if reference:
            exams += [self._of_text("divergence", reference), self._of_text("greedy", reference)]
        return exams

    def _of_text(self, kind: ExamKind, reference: ModelInfo | None) -> Exam:
        return Exam(
            kind=kind,
            name=Path(self.plan.text).name if self.plan.text else BUILT_IN_TEXT,
            content_hash=hashlib.sha256(str(self.text).encode()).hexdigest()[:12],
            reference=reference,
            **self.plan.model_dump(include={"limit", "window", "stride"}),
        )


def wants_quality(plan: Plan) -> bool:
    return plan.quality or not plan.speed or any(getattr(plan, name) for name in QUALITY_FIELDS)


def read_syllabus(plan: Plan, progress: Progress) -> Syllabus:
    if plan.include_path and not plan.tasks:
        raise InputError("--include-path only says where tasks are.", "Name some with --tasks.")
    text = _text(plan) if plan.text or plan.reference or not (plan.choices or plan.tasks) else None
    if (plan.window or plan.stride) and text is None:
        raise InputError("--window and --stride are for perplexity.", "Add --text, or leave them out.")
    items = load_choices(Path(plan.choices))[: plan.limit] if plan.choices else []
    if not plan.tasks:
        return Syllabus(plan, text, items)
    from ovbench.workflows.quality.tasks import load_tasks

    progress.status("loading the lm-eval tasks")
    return Syllabus(plan, text, items, load_tasks(plan.tasks, plan.include_path))


def built_in_text() -> str:
    return resources.files("ovbench.suites").joinpath("quality.txt").read_text(encoding="utf-8")


def _text(plan: Plan) -> str:
    if not plan.text:
        return built_in_text()
    text = read_user_text(Path(plan.text))
    if not text.strip():
        raise InputError(f"{plan.text} is empty.", "Give --text a file of a few hundred words or more.")
    return text
