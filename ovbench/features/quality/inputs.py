"""What a Plan asks to be scored, read from the user's files and checked as far as can be without a model."""

import hashlib
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from ovbench.inputs.json_records import json_records
from ovbench.inputs.records import all_records, refuse_unread, shown
from ovbench.inputs.text import read_user_text, without_fence
from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError
from ovbench.schema.model import ModelInfo
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.quality import BUILT_IN_TEXT, Evaluation, EvaluationKind

if TYPE_CHECKING:
    from ovbench.features.quality.tasks import HarnessTask


_SHAPE = (
    'Write one object a line, such as {"context": "Two and two is", "choices": ["four", "six"], "answer": 0}.'
)


@dataclass(frozen=True)
class Item:
    place: str
    """The file and the line."""
    context: str
    choices: tuple[str, ...]
    answer: int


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


def load_choices(path: Path, encoding: str | None = None) -> list[Item]:
    items, text = [], without_fence(read_user_text(path, encoding))
    for record in all_records(json_records(text, path), path, "items", _SHAPE):
        place = f"{path}, {record.place}"
        try:
            items.append(_item(place, record.value))
        except InputError as error:
            raise InputError(f"{place}: {error.cause}", error.fix) from None
    return items


def _item(place: str, fields: object) -> Item:
    if not isinstance(fields, dict):
        raise InputError("this is not an object.", _SHAPE)
    for key in ("context", "choices", "answer"):
        if fields.get(key) is None:
            raise InputError(f'"{key}" is missing.', _SHAPE)
    context, choices = fields["context"], fields["choices"]
    if not isinstance(context, str):
        raise InputError('"context" is not text.', _SHAPE)
    if not isinstance(choices, list) or len(choices) < 2:
        raise InputError('"choices" is not a list of two or more.', _SHAPE)
    for index, choice in enumerate(choices):
        if not isinstance(choice, str) or not choice.strip():
            raise InputError(f"choice {index} is {shown(choice)}.", "Give each choice as text in quotes.")
    try:
        "".join([context, *choices]).encode()
    except UnicodeEncodeError:
        raise InputError("the text holds half of a surrogate pair.", "Remove that \\u escape.") from None
    refuse_unread(fields, ("context", "choices"), [context])
    return Item(place, context, tuple(choices), _answer(fields["answer"], len(choices)))


def _answer(value: object, count: int) -> int:
    # Not "1" in quotes, which may as well be the text of the right choice.
    if isinstance(value, bool) or not isinstance(value, int | float) or value not in range(count):
        raise InputError(
            f'"answer" is {shown(value)}, but with {count} choices it is a number from 0 to {count - 1}.',
            "Give the index of the right choice, counting from 0, without quotes.",
        )
    return int(value)
