"""Measure the cases of a comparison in paired rounds."""

from ovbench.report.results import Results, read_results
from ovbench.runner.expand import Expansion
from ovbench.runner.run import Run, RunRequest, open_run
from ovbench.schema.errors import InputError, OvbenchError


def measure_in_pairs(request: RunRequest) -> Results:
    """Let time decide the rounds, and let the cases take turns if memory allows."""
    with open_run(request) as run:
        _need_two_cases(run.expansion)
        run.prepare()
        _need_two_cases_left(run)
        run.start_with_schedule(paired=True)
        run.measure(paired=True)
    return read_results(run.folder)


def _need_two_cases(expansion: Expansion) -> None:
    if len(expansion.cases) < 2:
        raise InputError(
            "one model with one setting leaves nothing to compare.",
            "Give a second model, or a list in a load-time setting such as --threads 1,2. "
            "Lengths and batches are different work, which `ovbench run` shows side by side.",
        )


def _need_two_cases_left(run: Run) -> None:
    if len(run.record.cases) >= 2:
        return
    cause = "only one case is left, so there is nothing to compare."
    if skips := run.prepared.findings:
        raise OvbenchError(f"{cause} {skips[0].message}", skips[0].remedy)
    raise OvbenchError(cause, "Give two different models or settings.")
