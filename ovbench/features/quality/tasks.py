"""Load and run tasks of lm-eval (the LM Evaluation Harness), and offer a model to those who call it directly.

lm-eval is an optional dependency, so it is imported only where it is used.
"""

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
from ovbench.host.extras import install_on_demand
from ovbench.host.installer import install_hint
from ovbench.pipelines.text.workloads import STAND_IN_WORKLOAD
from ovbench.registry import GENAI_RUNTIME
from ovbench.runner.expand import expand
from ovbench.runner.locate import locate_inputs
from ovbench.runner.prepare import prepare
from ovbench.schema.errors import InputError, OvbenchError, short_message
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from ovbench.schema.quality import TaskScore
from ovbench.worker.supervisor import Worker

if TYPE_CHECKING:
    from ovbench.features.quality.harness import HarnessModel


# The seeds of lm-eval's own command, so that few-shot examples are the ones that it picks.
_SEED = 0
_FEWSHOT_SEED = 1234
_BOOTSTRAP_SAMPLES = 1000
_LOADING_FIX = "Check the task's definition, and that its data can be reached."


@dataclass(frozen=True)
class HarnessTask:
    """An lm-eval task, or a group of them, with its data."""

    name: str
    loaded: Any
    """What lm-eval's `TaskManager.load` returned. Its "tasks" entry has the member tasks by name."""

    def score(self, session: ScoringSession, limit: int | None) -> TaskScore:
        """Let lm-eval evaluate the session's model, on at most `limit` documents of each member task."""
        from lm_eval import evaluator

        from ovbench.features.quality.harness import HarnessModel

        members = self.loaded["tasks"].values()
        random.seed(_SEED)
        for task in members:
            # As in lm-eval's own command, a task that sets no number of examples gets none.
            task.set_config(key="num_fewshot", value=task.get_config("num_fewshot") or 0)
            task.set_fewshot_seed(seed=_FEWSHOT_SEED)
        # Telling whether a continuation is the greedy one can cost a generation.
        tells_greedy = not all(_only_ranks_choices(task) for task in members)
        model = HarnessModel(session, tells_greedy=tells_greedy)
        with _calling_lm_eval(OvbenchError, f"lm-eval failed on {self.name}", "Check the task's definition."):
            results = evaluator.evaluate(
                model, self.loaded, limit=limit, bootstrap_iters=_BOOTSTRAP_SAMPLES, log_samples=False
            )
        figures = {name: _task_figures(values) for name, values in results["results"].items()}
        return TaskScore(figures=figures, lm_eval_version=metadata.version("lm_eval"))


def load_tasks(names: Sequence[str], include_path: str | None) -> dict[str, HarnessTask]:
    """Load tasks with their data, by name. `include_path` is a folder with the user's own task files."""
    _set_up_lm_eval()
    if include_path and not Path(include_path).is_dir():
        raise InputError(
            f"--include-path {include_path} is not a folder.", "Give the folder of the YAML files."
        )
    manager = _task_manager(names, include_path)
    for name in names:
        if name not in manager.all_tasks:
            if include_path:
                _refuse_invalid_yaml(Path(include_path), name)
            raise _unknown_task_error(name, manager.all_tasks)

    tasks = {}
    for name in names:
        with _calling_lm_eval(InputError, f"lm-eval cannot load {name}", _LOADING_FIX):
            loaded = manager.load(name)
        if any(getattr(member, "UNSAFE_CODE", False) for member in loaded["tasks"].values()):
            raise InputError(
                f"the task {name} runs code that the model writes.",
                "To allow that, give `ovbench.lm_eval_model` to lm-eval's simple_evaluate yourself.",
            )
        tasks[name] = HarnessTask(name, loaded)
    return tasks


def lm_eval_model(model: str | os.PathLike[str], **settings: Any) -> "HarnessModel":
    """Return a model to give to lm-eval's `simple_evaluate`. Close it, or use it in a `with`.

    `settings` are fields of a Plan, one value each, such as weights="int4" or device="GPU".
    If the model cannot be scored with PagedAttention, it runs with SDPA and gives a RuntimeWarning.
    """
    _set_up_lm_eval()
    from ovbench.features.quality.harness import HarnessModel

    # With `name=str`, errors name a setting as the keyword that it is here, and not as an option.
    plan = parse_plan({**settings, "models": model}, name=str)
    progress = Progress()
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(Worker())
        # A plan needs a workload to expand. This one is never run, since lm-eval brings its own requests.
        located = locate_inputs(plan, [STAND_IN_WORKLOAD])
        expansion = expand(plan, located, worker, GENAI_RUNTIME)
        if len(expansion.cases) > 1:
            raise InputError("lm-eval takes one model with one setting.", "Give each setting a single value.")
        # This downloads and exports the model, where that is needed.
        (prepared,) = prepare(expansion, worker, progress).cases
        if prepared.interpreter.executable:
            # The setting `python` asks for another environment.
            worker = stack.enter_context(Worker(python=prepared.interpreter.executable))
        session = ScoringSession(
            worker, prepared.case, prepared.location, plan.timeout, progress, prepared.demand
        )
        return HarnessModel(session, cleanup=stack.pop_all())


def _set_up_lm_eval() -> None:
    """Raise an error unless lm-eval is installed, and set the environment for it."""
    install_on_demand("eval")
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError("lm-eval is not installed.", install_hint("eval"))
    # Otherwise `datasets` reports each use to its makers, and standard errors are worked out in forks.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    os.environ.setdefault("DISABLE_MULTIPROC", "1")


def _task_manager(names: Sequence[str], include_path: str | None) -> Any:
    """Return an lm-eval `TaskManager` with only the user's tasks if `names` are all such, or else with all.

    Indexing the thousands of tasks that lm-eval ships takes a long time.
    """
    from lm_eval.tasks import TaskManager

    def index_tasks(include_defaults: bool) -> Any:
        with _calling_lm_eval(InputError, "lm-eval cannot read its tasks", _LOADING_FIX):
            return TaskManager(include_path=include_path, include_defaults=include_defaults)

    manager = index_tasks(include_defaults=False)
    knows_all = all(name in manager.all_tasks for name in names)
    # A group of the user's may have members of lm-eval's.
    if knows_all and set(names).isdisjoint(manager.all_groups):
        return manager
    return index_tasks(include_defaults=True)


def _refuse_invalid_yaml(folder: Path, task: str) -> None:
    """Refuse a file that mentions a task and is not valid YAML, which lm-eval passes over silently."""
    import yaml  # type: ignore[import-untyped]

    for file in sorted(folder.rglob("*.yaml")):
        try:
            content = file.read_bytes()
            if os.fsencode(task) in content:
                # Only the syntax is checked, so lm-eval's !function does no harm.
                yaml.compose(content)
        except (OSError, RecursionError):
            continue
        except yaml.YAMLError as error:
            raise InputError(
                f'lm-eval has no task "{task}", and {file} is not valid YAML: {short_message(error)}',
                "Correct it. Indent with spaces, and save it as UTF-8.",
            ) from None


def _unknown_task_error(name: str, known_names: Sequence[str]) -> InputError:
    fix = "For your own, give --include-path the folder of a .yaml file with that `task`."
    if nearest := difflib.get_close_matches(name, known_names, 1):
        fix = f'The nearest one is "{nearest[0]}". {fix}'
    return InputError(f'lm-eval has no task "{name}".', fix)


@contextlib.contextmanager
def _calling_lm_eval(error_type: type[OvbenchError], cause: str, fix: str) -> Iterator[None]:
    """Silence lm-eval, and turn any exception but an OvbenchError into an `error_type` with this text.

    It prints to stdout, where --json has to be alone, and draws bars over our progress.
    """
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            yield
        except OvbenchError:
            raise
        except Exception as error:
            from ovbench.models.credentials import without_credentials

            detail = short_message(Exception(without_credentials(str(error))))
            raise error_type(f"{cause}: {type(error).__name__}: {detail}", fix) from None


def _only_ranks_choices(task: Any) -> bool:
    """Tell whether a task only compares log-likelihoods, and never asks whether a continuation is greedy."""
    metrics = {metric.get("metric") for metric in task.get_config("metric_list") or ()}
    has_own_scoring_code = task.get_config("process_results") is not None
    return task.OUTPUT_TYPE == "multiple_choice" and "exact_match" not in metrics and not has_own_scoring_code


def _task_figures(results: dict[str, Any]) -> dict[str, float | None]:
    """Pick the metrics and the number of items out of lm-eval's results for one task.

    lm-eval's keys are "metric,filter", and what it cannot give is "N/A", which becomes None.
    """
    figures = {}
    for key, value in results.items():
        if "," in key:
            metric = key.removesuffix(",none")
            figures[metric] = float(value) if _is_finite_number(value) else None
    figures["items"] = results.get("sample_len")
    return figures


def _is_finite_number(value: Any) -> bool:
    if isinstance(value, str | list | dict | None):
        return False
    return math.isfinite(value)
