"""Tune one model into a result folder."""

from collections.abc import Sequence
from pathlib import Path

from ovbench.analysis.tuning.candidates import changes_of
from ovbench.report.results import Results, read_results
from ovbench.schema.base import content_id
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import RunRecord, Schedule
from ovbench.schema.trial import Failure
from ovbench.schema.tuning import Aim, Tuning
from ovbench.store.writer import claim_folder, timestamp
from ovbench.worker.launch import GENAI_RUNTIME
from ovbench.workflows.expand import expand_workloads
from ovbench.workflows.outline import Outline
from ovbench.workflows.preflight import Checked
from ovbench.workflows.quality.scoring import with_exams
from ovbench.workflows.quality.syllabus import read_syllabus
from ovbench.workflows.recorder import Recorder
from ovbench.workflows.run import Order, examined, folder_name, marking_interruption
from ovbench.workflows.tune.space import leave_settings_open, widened, with_workload_defaults
from ovbench.workflows.tune.tuner import Tuner


def tune(
    plan: Plan,
    aim: Aim,
    *,
    out: Path | None = None,
    resume: bool = False,
    command: Sequence[str] | None = None,
    progress: Progress | None = None,
    runtime: str = GENAI_RUNTIME,
) -> Results:
    """The plan's lists are the values to try. Exports and checks come before its budget begins."""
    progress, plan = progress or Progress(), with_workload_defaults(plan, aim)
    workloads, syllabus = expand_workloads(plan), read_syllabus(plan, progress)
    asked_first: list[Case] = []

    def open_up(outline: Outline) -> None:
        leave_settings_open(plan, outline)
        asked_first.append(outline.cases[0][0])

    with claim_folder(out, folder_name(plan), resume=resume) as writer:
        earlier, plan = writer.reopen() if resume else None, widened(plan, aim, runtime)
        order = Order(plan, workloads, syllabus, runtime, check=open_up, command=command)
        with examined(order, earlier, progress) as (blank, checked, scoring):
            assert scoring
            _need_the_defaults(asked_first[0], checked)
            record = scoring.written_into(_with_space(blank, aim, checked))
            writer.start(with_exams(_resumed(earlier.record, record), record) if earlier else record)
            recorder = Recorder(writer, next(iter(record.hosts)), earlier.trials if earlier else ())
            with marking_interruption(writer, resumable=True):
                Tuner(plan, checked, scoring, recorder, runtime, progress).run()
        writer.update(status="failed" if _has_failed(recorder) else "complete", finished_at=timestamp())
    return read_results(writer.folder)


def _need_the_defaults(asked: Case, checked: Checked) -> None:
    """Otherwise another case would quietly take their place."""
    first = checked.tasks[0].case
    changed = {key for key, _ in changes_of(asked, first)}
    if changed & {"weights", "device"} or asked.properties != first.properties:
        skipped = checked.findings[0]
        raise OvbenchError(f"the defaults cannot run. {skipped.message}", skipped.remedy)


def _with_space(record: RunRecord, aim: Aim, checked: Checked) -> RunRecord:
    first = checked.tasks[0]
    ids = sorted({task.case_id for task in checked.tasks})
    return record.model_copy(
        update={
            "tuning": Tuning(
                aim=aim,
                space_id=content_id(ids),
                candidates=len(ids),
                defaults_id=first.case_id,
                defaults_location=first.location,
            ),
            "cases": {first.case_id: first.case},
            "findings": tuple(checked.findings),
            # One process tells more than one repeat, since processes differ more.
            "schedule": Schedule(repeats=1),
        }
    )


def _resumed(stored: RunRecord, now: RunRecord) -> RunRecord:
    """Only the budget may change."""
    before, wanted = stored.tuning, now.tuning
    assert wanted
    if not before:
        problem = "was not made by `ovbench tune`"
    elif before.aim != wanted.aim:
        problem = (
            f"has --goal {before.aim.goal} and --max-quality-loss {100 * before.aim.max_quality_loss:g}%"
        )
    elif (before.space_id, before.defaults_id) != (wanted.space_id, wanted.defaults_id):
        problem = "tried other settings, or the model's files have changed"
    elif stored.workloads.keys() != now.workloads.keys():
        problem = "has other prompts or lengths"
    else:
        return stored.model_copy(update={"plan": now.plan, "status": "running", "finished_at": None})
    raise InputError(f"that run {problem}.", "Give the same command as before, or another --out.")


def _has_failed(recorder: Recorder) -> bool:
    """That a candidate fails in the search is part of the answer."""
    record, tuning = recorder.writer.record, recorder.writer.record.tuning
    assert tuning
    ids = {tuning.defaults_id, *((tuning.final.defaults_id, tuning.final.tuned_id) if tuning.final else ())}
    return any(finding.code == "case-failed" for finding in record.findings) or any(
        trial.case_id in ids and isinstance(trial.payload, Failure)
        for trial in recorder.stored.trials
        if trial.workload_id in record.workloads
    )
