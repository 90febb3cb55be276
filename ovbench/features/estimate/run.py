"""Carry out an estimate: find the model, work out what fits, and time the probes of that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ovbench.analysis.names import case_names, workload_names
from ovbench.analysis.rows import Values
from ovbench.features.estimate import findings as rules
from ovbench.features.estimate.analysis import memory_values, speed_values
from ovbench.features.estimate.export_needs import export_values, why_probes_cannot_be_made
from ovbench.features.estimate.fit import Fit, estimate_fits
from ovbench.features.estimate.probes import Depths, choose_depths, probe_sources, with_folder
from ovbench.features.estimate.sizes import with_all_sizes
from ovbench.features.estimate.timing import probe_rows, time_probes
from ovbench.host.files import scratch_folder
from ovbench.host.memory import available_bytes, last_level_cache_bytes
from ovbench.models import config as configs
from ovbench.models.find import find_model
from ovbench.models.source import Source
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.runner.prepare import skip_findings
from ovbench.runner.run import Run, RunRequest, open_run
from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding, most_important_first
from ovbench.schema.plan import Plan, split_label
from ovbench.schema.text import shell_line

_READY_MADE = {"ir": "exported already", "gguf": "a GGUF file", "server": "a server"}


@dataclass(frozen=True)
class Estimate:
    plan: Plan
    rows: list[Values]
    """One for each case and workload."""
    findings: list[Finding]
    depths: Depths | None
    """The depths of the probes. None means that the whole model was timed, if anything was."""
    available_bytes: int
    """The machine's free memory before anything was loaded."""

    @property
    def ok(self) -> bool:
        """Whether nothing failed. That a case does not fit is an answer, and no failure."""
        return all(finding.severity != "error" for finding in self.findings)


def estimate(request: RunRequest) -> Estimate:
    """Estimate the cases of a plan that has one model and prompts of set lengths."""
    checkpoint = _find_checkpoint(request.plan)
    # Only the number of tokens counts, and a chat template alone can be longer than --input-tokens.
    plan = request.plan.model_copy(update={"random_weights": True, "raw": True})
    # The probes' result is no measurement of the model, so it must not be found among results.
    with scratch_folder() as scratch:
        probes_request = replace(request, plan=plan, out=scratch / "result")
        with open_run(probes_request, expand_workloads(plan)) as run:
            return _estimate_cases(run, checkpoint, scratch)


def _find_checkpoint(plan: Plan) -> Source:
    """Find the model as a run would, with the sizes of its weight files. Refuse one that needs no export."""
    _, typed = split_label(plan.models[0])
    source = find_model(typed, plan.trust_remote_code, to_run=False)
    if source.needs_export:
        return source
    raise InputError(
        f"{typed} is {_READY_MADE[source.format]}, and an estimate is made from a Hugging Face config.",
        "Give the id or the folder of the original model, with --weights. Or measure this one as it is: "
        + shell_line(["ovbench", "run", typed]),
    )


def _estimate_cases(run: Run, checkpoint: Source, scratch: Path) -> Estimate:
    # Random weights would also stand in for those of a checkpoint that `run` cannot export.
    configs.check_exportable(
        checkpoint.config, checkpoint.typed, trust_remote_code=checkpoint.trust_remote_code
    )
    plan = run.request.plan
    # The run's source knows the kind of the model, and lacks its weight files.
    source = run.expansion.sources[checkpoint.typed]
    source = replace(source, config=with_all_sizes(source.config, source.typed))
    checkpoint = replace(source, files=checkpoint.files)
    free_bytes = available_bytes()
    fits = estimate_fits(run.expansion, checkpoint)
    rows = _rows_without_speed(fits, checkpoint)
    findings = [*skip_findings(run.expansion.skips), *rules.memory_findings(rows)]
    fitting = [fit for fit in fits if fit.refusal is None]
    if not fitting:
        return Estimate(plan, list(rows.values()), most_important_first(findings), None, free_bytes)

    depths = choose_depths(source, last_level_cache_bytes())
    if depths is None:
        run.request.progress.note(f"{source.name} is too small or too irregular to cut, so it is timed whole")
    probes = []
    for number, probe in enumerate(probe_sources(source, depths)):
        probes.append(with_folder(probe, scratch / f"probe-{number}", run.request.progress))
    to_time = []
    for fit in fitting:
        if obstacle := why_probes_cannot_be_made(probes, fit.probe_recipe, free_bytes):
            findings.append(rules.not_timed(rows[fit], obstacle))
        else:
            to_time.append(fit)
    if to_time:
        measured = time_probes(run, to_time, probes)
        rows_of_probes = {fit: probe_rows(fit, probes, measured.rows) for fit in to_time}
        for fit in to_time:
            rows[fit] |= speed_values(rows_of_probes[fit], depths)
        findings += rules.timing_findings(rows, rows_of_probes, measured.findings)
    return Estimate(plan, list(rows.values()), most_important_first(findings), depths, free_bytes)


def _rows_without_speed(fits: Sequence[Fit], checkpoint: Source) -> dict[Fit, Values]:
    names_of_cases = case_names({fit.case.id: fit.case for fit in fits})
    names_of_workloads = workload_names({fit.workload.id: fit.workload for fit in fits})
    rows = {}
    for fit in fits:
        rows[fit] = {
            "id": content_id(fit.case.id, fit.workload.id),
            "kind": "estimate",
            "case": names_of_cases[fit.case.id],
            "workload": names_of_workloads[fit.workload.id],
            **memory_values(fit),
            **speed_values([], None),
            **export_values(checkpoint, fit.recipe),
        }
    return rows
