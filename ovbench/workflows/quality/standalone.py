"""Scoring outside a result folder, for lm-eval's own API."""

import contextlib
import os
from typing import TYPE_CHECKING, Any

from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from ovbench.worker.launch import GENAI_RUNTIME
from ovbench.worker.supervisor import Worker
from ovbench.workflows.outline import outline_plan
from ovbench.workflows.preflight import preflight
from ovbench.workflows.quality.subject import Subject
from ovbench.workflows.quality.syllabus import STAND_IN_WORKLOAD
from ovbench.workflows.quality.tasks import require_lm_eval

if TYPE_CHECKING:
    from ovbench.workflows.quality.harness import HarnessModel


def lm_eval_model(model: str | os.PathLike[str], **settings: Any) -> "HarnessModel":
    """A model to give to lm-eval's `simple_evaluate`. Close it, or use it in a `with`.

    `settings` are fields of a Plan, one value each, such as weights="int4" or device="GPU".
    """
    require_lm_eval()
    from ovbench.workflows.quality.harness import HarnessModel

    plan, progress = parse_plan({**settings, "models": model}, name=str), Progress()
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(Worker())
        outline = outline_plan(plan, [STAND_IN_WORKLOAD], worker, GENAI_RUNTIME)
        if len(outline.cases) > 1:
            raise InputError("lm-eval takes one model with one setting.", "Give each setting a single value.")
        (task,) = preflight(outline, worker, progress).tasks
        if task.interpreter.executable:
            worker = stack.enter_context(Worker(python=task.interpreter.executable))
        subject = Subject(worker, task.case, task.location, plan.timeout, progress, task.demand)
        return HarnessModel(subject, owns=stack.pop_all())
