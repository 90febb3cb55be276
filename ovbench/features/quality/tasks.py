"""Loading and running lm-eval's tasks, and a model for those who call lm-eval themselves."""

import contextlib
import difflib
import importlib.util
import io
import math
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovbench.features.quality.session import ScoringSession
from ovbench.host.machine import install_hint
from ovbench.pipelines.text.workloads import STAND_IN_WORKLOAD
from ovbench.registry import GENAI_RUNTIME
from ovbench.runner.expand import expand
from ovbench.runner.locate import locate_inputs
from ovbench.runner.prepare import prepare
from ovbench.schema.errors import InputError, OvbenchError, gist
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from ovbench.schema.quality import TaskScore
from ovbench.worker.supervisor import Worker

if TYPE_CHECKING:
    from ovbench.features.quality.harness import HarnessModel


# The seeds of lm-eval's own command, so that few-shot examples are the ones that it picks.
_SEED, _FEWSHOT_SEED = 0, 1234
_BOOTSTRAP_SAMPLES = 1000


@dataclass(frozen=True)
class HarnessTask:
    """A task, or a group of them, with its data."""

    name: str
    loaded: Any

    def score(self, session: ScoringSession, limit: int | None) -> TaskScore:
        from lm_eval import evaluator

        from ovbench.features.quality.harness import HarnessModel

        members = self.loaded["tasks"].values()
        random.seed(_SEED)
        for task in members:
            task.set_config(key="num_fewshot", value=task.get_config("num_fewshot") or 0)
            task.set_fewshot_seed(seed=_FEWSHOT_SEED)
        model = HarnessModel(session, tells_greedy=not all(map(_only_ranks_choices, members)))
        with _running(OvbenchError, f"lm-eval failed on {self.name}", "Check the task's definition."):
            results = evaluator.evaluate(
                model, self.loaded, limit=limit, bootstrap_iters=_BOOTSTRAP_SAMPLES, log_samples=False
            )
        figures = {name: _figures(values) for name, values in results["results"].items()}
        return TaskScore(figures=figures, lm_eval_version=metadata.version("lm_eval"))


def load_tasks(names: Sequence[str], include_path: str | None) -> dict[str, HarnessTask]:
    _require_lm_eval()
    if include_path and not Path(include_path).is_dir():
        raise InputError(
            f"--include-path {include_path} is not a folder.", "Give the folder of the YAML files."
        )
    from lm_eval.tasks import TaskManager

    fix = "Check the task's definition, and that its data can be reached."
    # Indexing the thousands of tasks that lm-eval ships takes a long time, so the user's own come first.
    for with_defaults in (False, True):
        with _running(InputError, "lm-eval cannot read its tasks", fix):
            manager = TaskManager(include_path=include_path, include_defaults=with_defaults)
        unknown = [name for name in names if name not in manager.all_tasks]
        # A group of the user's may have members of lm-eval's.
        if not unknown and set(names).isdisjoint(manager.all_groups):
            break
    if unknown:
        nearest = difflib.get_close_matches(unknown[0], manager.all_tasks, 1)
        raise InputError(
            f'lm-eval has no task "{unknown[0]}".',
            (f'The nearest one is "{nearest[0]}". ' if nearest else "")
            + "For your own, give --include-path the folder of a valid YAML file with that `task`.",
        )
    tasks = {}
    for name in names:
        with _running(InputError, f"lm-eval cannot load {name}", fix):
            tasks[name] = HarnessTask(name, manager.load(name))
        if any(getattr(task, "UNSAFE_CODE", False) for task in tasks[name].loaded["tasks"].values()):
            raise InputError(
                f"the task {name} runs code that the model writes.",
                "To allow that, give `ovbench.lm_eval_model` to lm-eval's simple_evaluate yourself.",
            )
    return tasks


def lm_eval_model(model: str | os.PathLike[str], **settings: Any) -> "HarnessModel":
    """A model to give to lm-eval's `simple_evaluate`. Close it, or use it in a `with`.

    `settings` are fields of a Plan, one value each, such as weights="int4" or device="GPU".
    Where SDPA has to stand in for PagedAttention, the first requests give a RuntimeWarning.
    """
    _require_lm_eval()
    from ovbench.features.quality.harness import HarnessModel

    plan, progress = parse_plan({**settings, "models": model}, name=str), Progress()
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(Worker())
        expansion = expand(plan, locate_inputs(plan, [STAND_IN_WORKLOAD]), worker, GENAI_RUNTIME)
        if len(expansion.cases) > 1:
            raise InputError("lm-eval takes one model with one setting.", "Give each setting a single value.")
        (prepared,) = prepare(expansion, worker, progress).cases
        if prepared.interpreter.executable:
            worker = stack.enter_context(Worker(python=prepared.interpreter.executable))
        session = ScoringSession(
            worker, prepared.case, prepared.location, plan.timeout, progress, prepared.demand
        )
        return HarnessModel(session, owns=stack.pop_all())


def _require_lm_eval() -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError("lm-eval is not installed.", install_hint("eval"))
    # Otherwise `datasets` reports each use to its makers, and standard errors are worked out in forks.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    os.environ.setdefault("DISABLE_MULTIPROC", "1")


@contextlib.contextmanager
def _running(kind: type[OvbenchError], cause: str, fix: str) -> Iterator[None]:
    """lm-eval prints to stdout, where --json has to be alone, and draws bars over our progress."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            yield
        except OvbenchError:
            raise
        except Exception as error:
            from ovbench.models.credentials import without_credentials

            said = gist(Exception(without_credentials(str(error))))
            raise kind(f"{cause}: {type(error).__name__}: {said}", fix) from None


def _only_ranks_choices(task: Any) -> bool:
    metrics = {metric.get("metric") for metric in task.get_config("metric_list") or ()}
    by_own_code = task.get_config("process_results") is not None
    return task.OUTPUT_TYPE == "multiple_choice" and "exact_match" not in metrics and not by_own_code


def _figures(values: dict[str, Any]) -> dict[str, float | None]:
    """lm-eval's keys are "metric,filter", and what it cannot give is "N/A"."""
    figures = {
        key.removesuffix(",none"): float(value) if _is_number(value) else None
        for key, value in values.items()
        if "," in key
    }
    return figures | {"items": values.get("sample_len")}


def _is_number(value: object) -> bool:
    return not isinstance(value, str | list | dict | None) and math.isfinite(value)  # type: ignore[arg-type]
