"""Score every case of a plan on every exam, each case in a worker of its own."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from ovbench.analysis.names import case_names
from ovbench.models.resolve import locate
from ovbench.schema.errors import InputError, OvbenchError, UnavailableError
from ovbench.schema.finding import Finding
from ovbench.schema.progress import Progress
from ovbench.schema.quality import Exam, Result, Score, Unavailable
from ovbench.schema.record import RunRecord, Schedule
from ovbench.schema.scoring import Span
from ovbench.schema.trial import Failure
from ovbench.store.writer import timestamp
from ovbench.worker.supervisor import Worker, WorkerLostError
from ovbench.workflows.preflight import Task
from ovbench.workflows.quality import exams
from ovbench.workflows.quality.reference import (
    Answers,
    find_reference,
    first_difference,
    open_reference,
    require_spool_room,
    spool_folder,
    take_answers,
)
from ovbench.workflows.quality.spans import Windows, choice_spans, text_windows
from ovbench.workflows.quality.subject import Subject
from ovbench.workflows.quality.syllabus import Syllabus
from ovbench.workflows.recorder import Recorder
from ovbench.workflows.session import as_failure

_BEARING_ON_SCORES = ("tokenizer-mismatch", "gguf-misread")


@dataclass
class _Paper:
    """The syllabus in one model's tokens."""

    windows: Windows | None = None
    choices: list[Span] = field(default_factory=list)
    unlike_reference: str | None = None
    """Why it cannot be compared with the reference token by token."""


class Scoring:
    """`check` refuses bad input. `run` then stores a trial for each case and exam that has none."""

    def __init__(self, syllabus: Syllabus, tasks: Sequence[Task], runtime: str, progress: Progress) -> None:
        self._syllabus, self._plan = syllabus, syllabus.plan
        self._tasks = {task.case_id: task for task in tasks}
        self._runtime = runtime
        self._progress = progress
        self._trusting = {"trust_remote_code": self._plan.trust_remote_code}
        typed = self._plan.reference
        source = syllabus.located_reference or (locate(typed, **self._trusting) if typed else None)
        self._reference = find_reference(source, progress) if source else None
        self._reference_windows: Windows | None = None
        self._answers: Answers | OvbenchError | None = None
        self._papers: dict[str, _Paper] = {}
        self._refusals: dict[str, OvbenchError] = {}
        self._exams = {
            exam.id: exam for exam in syllabus.exams(self._reference.info if self._reference else None)
        }
        self._findings: list[Finding] = []
        models = [task.case.model for task in tasks] + ([self._reference.info] if self._reference else [])
        # One window for all, or their perplexities could not be compared.
        self._context = min(filter(None, (model.context_length for model in models)), default=None)
        self._opened: Subject | None = None
        self._belongings = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_reference()

    def written_into(self, record: RunRecord) -> RunRecord:
        changes: dict[str, object] = {"exams": self._exams, "findings": (*record.findings, *self._findings)}
        if not self._plan.speed:
            # The others are about templates and end tokens, which no score depends on.
            kept = tuple(each for each in record.model_findings if each.finding.code in _BEARING_ON_SCORES)
            changes |= {"workloads": {}, "schedule": Schedule(rounds=1, repeats=1), "model_findings": kept}
        return record.model_copy(update=changes)

    def run(self, recorder: Recorder, only: Sequence[str] = ()) -> None:
        missing = {
            case_id: [exam for key, exam in self._exams.items() if not recorder.kind(case_id, key, 1, 1, 1)]
            for case_id in only or self._tasks
        }
        names = case_names(recorder.writer.record.cases)
        with contextlib.ExitStack() as stack:
            if any(exam.reference for own in missing.values() for exam in own):
                self._answers = self._ask_reference(stack.enter_context(spool_folder()))
            self._close_reference()
            for case_id, own in missing.items():
                while own:
                    self._in_one_worker(self._tasks[case_id], names[case_id], own, recorder)

    def check(self, worker: Worker) -> None:
        reference = self._open_reference() if self._reference else None
        if reference and self._reference and self._syllabus.text:
            self._reference_windows = text_windows(reference, self._syllabus.text, self._plan, self._context)
            require_spool_room(self._reference, self._reference_windows)
        for task in {task.location: task for task in self._tasks.values()}.values():
            self._progress.status(f"checking what is scored against {task.case.label}")
            try:
                subject = self._subject(worker, task, task.case.label)
                self._papers[task.location] = self._checked_paper(subject, reference)
            except (InputError, WorkerLostError):
                raise
            except OvbenchError as refusal:
                self._refusals[task.location] = refusal
        if self._plan.speed:
            # Nothing else may hold memory while trials are timed.
            self._close_reference()
        if not self._papers and not self._plan.speed:
            first = next(iter(self._refusals.values()))
            raise InputError(first.cause, first.fix) if isinstance(first, UnavailableError) else first
        unlike = [paper.unlike_reference for paper in self._papers.values()]
        if unlike and all(unlike):
            raise InputError(
                str(unlike[0]),
                "Give the model that it was made from as --reference, or leave that out and compare bits per "
                "byte. If it is that model, `ovbench doctor` examines the tokenizer.",
            )

    def _checked_paper(self, subject: Subject, reference: Subject | None) -> _Paper:
        if subject.case.model.format == "server":
            ids = tuple(subject.encode("One, two, three"))
            list(subject.score([Span(ids=ids, scored=1)], "asking for log-probabilities"))
        paper, theirs = self._paper(subject), self._reference_windows
        if not (reference and theirs and paper.windows):
            return paper
        where, label = first_difference(subject, paper.windows, theirs), subject.case.label
        if where and not _same_vocabulary(subject, reference, paper.windows, theirs):
            paper.unlike_reference = (
                f"{label} and the reference have different tokenizers, so they cannot be compared token by "
                f"token. They first differ {where}."
            )
        elif where:
            paper.windows = theirs
            self._findings.append(
                Finding(
                    code="tokenizer-mismatch",
                    severity="warning",
                    message=f"{label} has the reference's vocabulary but splits the text differently, first "
                    f"{where}. It was scored on the reference's tokens, so only its weights are judged.",
                    remedy="`ovbench doctor` with this --reference examines the tokenizer.",
                )
            )
        return paper

    def _paper(self, subject: Subject) -> _Paper:
        text = self._syllabus.text
        windows = text_windows(subject, text, self._plan, self._context) if text else None
        return _Paper(windows, choice_spans(subject, self._syllabus.items))

    def _subject(self, worker: Worker, task: Task, name: str) -> Subject:
        return Subject(
            worker, task.case, task.location, self._plan.timeout, self._progress, task.demand, name
        )

    def _open_reference(self) -> Subject:
        assert self._reference
        self._opened = self._opened or self._belongings.enter_context(
            open_reference(
                self._reference, self._runtime, self._plan.timeout, self._progress, **self._trusting
            )
        )
        return self._opened

    def _close_reference(self) -> None:
        self._belongings.close()
        self._opened = None

    def _ask_reference(self, folder: Path) -> Answers | OvbenchError:
        assert self._reference_windows
        try:
            return take_answers(self._open_reference(), self._reference_windows, folder)
        except OvbenchError as error:
            return OvbenchError(f"the reference failed: {error.cause}", error.fix)

    def _in_one_worker(self, task: Task, name: str, left: list[Exam], recorder: Recorder) -> None:
        """Takes exams off `left` until the worker is lost, which costs one of them."""
        with Worker(self._runtime, task.interpreter.executable) as worker:
            subject, lost = None, False
            while left and not lost:
                exam, started_at, started = left.pop(0), timestamp(), time.monotonic()
                outcome: Score | Failure
                try:
                    subject = subject or self._subject(worker, task, name)
                    subject.path = None
                    result = self._take(exam, subject, task.location)
                    elapsed_s = round(time.monotonic() - started, 3)
                    reason = worker.describe().fallback_reason
                    outcome = Score(
                        path=subject.path, fallback_reason=reason, elapsed_s=elapsed_s, result=result
                    )
                except OvbenchError as error:
                    outcome, lost = as_failure(error, "score"), isinstance(error, WorkerLostError)
                recorder.add(
                    outcome,
                    case_id=task.case_id,
                    workload_id=exam.id,
                    environment_id=task.interpreter.environment.id,
                    process_id=worker.process_id,
                    started_at=started_at,
                )

    def _take(self, exam: Exam, subject: Subject, location: str) -> Result:
        try:
            if location in self._refusals:
                raise self._refusals[location]
            if exam.kind == "task":
                return self._syllabus.tasks[exam.name].score(subject, exam.limit)
            paper, server = self._papers[location], subject.description.server
            # Without a tokenizer, a server's ids are stand-ins that only one worker knows.
            own = self._paper(subject) if server and not server.has_tokenizer else paper
            if exam.kind == "choices":
                return exams.score_choices(subject, self._syllabus.items, own.choices)
            assert own.windows
            return self._take_on_text(exam, subject, own.windows, paper.unlike_reference)
        except UnavailableError as error:
            return Unavailable(reason=error.cause)

    def _take_on_text(self, exam: Exam, subject: Subject, windows: Windows, unlike: str | None) -> Result:
        answers = self._answers if isinstance(self._answers, Answers) and not unlike else None
        if exam.kind == "text":
            return exams.score_text(subject, windows, answers)
        if unlike:
            raise UnavailableError(unlike)
        if answers is None:
            assert isinstance(self._answers, OvbenchError)
            raise self._answers
        if exam.kind == "divergence":
            return exams.score_by_logits(subject, windows, answers)[1]
        return exams.continue_openings(subject, windows, answers)


def with_exams(stored: RunRecord, now: RunRecord) -> RunRecord:
    """A run that is resumed may gain scores, but not change the ones that it has."""
    if stored.exams and stored.exams.keys() != now.exams.keys():
        had = ", ".join(dict.fromkeys(exam.name for exam in stored.exams.values()))
        raise InputError(
            f"that run scores other data, or with another reference or limit. It has: {had}.",
            "Give the same command as before, or another --out.",
        )
    added = [finding for finding in now.findings if finding not in stored.findings]
    return stored.model_copy(update={"exams": now.exams, "findings": (*stored.findings, *added)})


def _same_vocabulary(subject: Subject, reference: Subject, ours: Windows, theirs: Windows) -> bool:
    server, size = subject.description.server, reference.case.model.vocab_size
    if (server and not server.has_tokenizer) or max(theirs.ids) >= (subject.case.model.vocab_size or 0):
        return False
    known = [token for token in {*ours.ids, *theirs.ids} if size is None or token < size]
    return subject.decode(known) == reference.decode(known)
