"""Score every case of a plan on every evaluation, each case in a worker of its own."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ovbench.analysis.names import case_names
from ovbench.features.quality.inputs import read_inputs
from ovbench.features.quality.reference import (
    ReferenceOutput,
    continue_openings,
    find_reference,
    open_reference,
    require_spool_room,
    run_reference,
    score_by_logits,
    score_choices,
    score_text,
    spool_folder,
)
from ovbench.features.quality.session import ScoringSession, Windows, choice_spans, text_windows
from ovbench.models.source import Source
from ovbench.pipelines.text.checks.files import GGUF_MISREAD
from ovbench.pipelines.text.checks.tokens import TOKENIZER_MISMATCH
from ovbench.pipelines.text.protocols import Span
from ovbench.runner.run import RunRequest
from ovbench.runner.session import PreparedCase, Recorder, as_failure
from ovbench.schema.errors import InputError, OvbenchError, UnavailableError
from ovbench.schema.finding import Finding
from ovbench.schema.model import LocalModel
from ovbench.schema.quality import Evaluation, Result, Score, Unavailable
from ovbench.schema.record import RunRecord, Schedule
from ovbench.schema.text import excerpt
from ovbench.schema.trial import Failure
from ovbench.store.writer import timestamp
from ovbench.worker.supervisor import Worker, WorkerLostError

_BEARING_ON_SCORES = (TOKENIZER_MISMATCH, GGUF_MISREAD)


@dataclass
class _Tokenized:
    """The inputs in one model's tokens."""

    windows: Windows | None = None
    choices: list[Span] = field(default_factory=list)
    unlike_reference: str | None = None
    """Why it cannot be compared with the reference token by token."""


class Scoring:
    """The stage of a run that stores a trial for each case and evaluation that has none."""

    def __init__(self, request: RunRequest) -> None:
        self._inputs, self._plan = read_inputs(request.plan, request.progress), request.plan
        self._runtime = request.runtime
        self._progress = request.progress
        self._cases: dict[str, PreparedCase] = {}
        self._reference: LocalModel | None = None
        self._reference_windows: Windows | None = None
        self._reference_output: ReferenceOutput | OvbenchError | None = None
        self._tokenized: dict[str, _Tokenized] = {}
        self._refusals: dict[str, OvbenchError] = {}
        self._evaluations: dict[str, Evaluation] = {}
        self._findings: list[Finding] = []
        self._context: int | None = None
        self._reference_session: ScoringSession | None = None
        self._reference_stack = contextlib.ExitStack()

    def prepare(self, cases: Sequence[PreparedCase], worker: Worker, reference: Source | None) -> None:
        self._cases = {prepared.case_id: prepared for prepared in cases}
        if reference:
            self._reference = find_reference(reference, self._progress)
        info = self._reference.info if self._reference else None
        self._evaluations = {evaluation.id: evaluation for evaluation in self._inputs.evaluations(info)}
        models = filter(None, [info, *(prepared.case.model for prepared in cases)])
        # One window for all, or their perplexities could not be compared.
        self._context = min(filter(None, (model.context_length for model in models)), default=None)
        self._check(worker)

    def written_into(self, record: RunRecord) -> RunRecord:
        changes: dict[str, object] = {
            "exams": self._evaluations,
            "findings": (*record.findings, *self._findings),
        }
        if not self._plan.speed:
            # The others are about templates and end tokens, which no score depends on.
            kept = tuple(each for each in record.model_findings if each.finding.is_of(*_BEARING_ON_SCORES))
            changes |= {"workloads": {}, "schedule": Schedule(rounds=1, repeats=1), "model_findings": kept}
        return record.model_copy(update=changes)

    def run(self, recorder: Recorder, only: Sequence[str] = ()) -> None:
        missing = {
            case_id: [
                one for key, one in self._evaluations.items() if not recorder.kind(case_id, key, 1, 1, 1)
            ]
            for case_id in only or self._cases
        }
        names = case_names(recorder.writer.record.cases)
        with contextlib.ExitStack() as stack:
            if any(evaluation.reference for own in missing.values() for evaluation in own):
                assert self._reference_windows
                folder = stack.enter_context(spool_folder())
                try:
                    self._reference_output = run_reference(
                        self._open_reference(), self._reference_windows, folder, self._inputs.plan.limit
                    )
                except OvbenchError as error:
                    self._reference_output = OvbenchError(f"the reference failed: {error.cause}", error.fix)
            self.close()
            for case_id, own in missing.items():
                while own:
                    self._in_one_worker(self._cases[case_id], names[case_id], own, recorder)

    def close(self) -> None:
        """Lets go of the reference."""
        self._reference_stack.close()
        self._reference_session = None

    def _check(self, worker: Worker) -> None:
        reference = self._open_reference() if self._reference else None
        if reference and self._reference and self._inputs.text:
            self._reference_windows = text_windows(reference, self._inputs.text, self._plan, self._context)
            require_spool_room(self._reference, self._reference_windows)
        for prepared in {prepared.location: prepared for prepared in self._cases.values()}.values():
            if prepared.case.model.has_random_weights:
                why = f"{prepared.case.label} has random weights, so a score would mean nothing."
                self._refusals[prepared.location] = UnavailableError(why, "Give the real model.")
                continue
            self._progress.status(f"checking what is scored against {prepared.case.label}")
            try:
                session = self._session(worker, prepared, prepared.case.label)
                self._tokenized[prepared.location] = self._checked_tokens(session, reference)
            except (InputError, WorkerLostError):
                raise
            except OvbenchError as refusal:
                self._refusals[prepared.location] = refusal
        if self._plan.speed:
            # Nothing else may hold memory while trials are timed.
            self.close()
        if not self._tokenized and not self._plan.speed:
            first = next(iter(self._refusals.values()))
            raise InputError(first.cause, first.fix) if isinstance(first, UnavailableError) else first
        unlike = [tokenized.unlike_reference for tokenized in self._tokenized.values()]
        if unlike and all(unlike):
            raise InputError(
                str(unlike[0]),
                "Give the model that it was made from as --reference, or leave that out and compare bits per "
                "byte. If it is that model, ovbench doctor examines the tokenizer.",
            )

    def _checked_tokens(self, session: ScoringSession, reference: ScoringSession | None) -> _Tokenized:
        if session.case.model.format == "server":
            ids = tuple(session.encode("One, two, three"))
            list(session.score([Span(ids=ids, scored=1)], "asking for log-probabilities"))
        tokenized, theirs = self._tokenize(session), self._reference_windows
        ours, label = tokenized.windows, session.case.label
        if not (reference and theirs and ours) or ours.ids == theirs.ids:
            return tokenized
        at = len(os.path.commonprefix([ours.ids, theirs.ids]))  # noqa: RUF071 - these are ids, not paths
        where = (
            f'at token {at + 1:,}, near "{excerpt(session.decode(ours.ids[max(0, at - 3) : at + 4]), 40)}"'
        )
        if not _same_vocabulary(session, reference, ours, theirs):
            tokenized.unlike_reference = (
                f"{label} and the reference have different tokenizers, so they cannot be compared token by "
                f"token. They first differ {where}."
            )
        else:
            tokenized.windows = theirs
            self._findings.append(
                TOKENIZER_MISMATCH.at("warning").finding(
                    f"{label} has the reference's vocabulary but splits the text differently, first "
                    f"{where}. It was scored on the reference's tokens, so only its weights are judged.",
                    "ovbench doctor with this --reference examines the tokenizer.",
                )
            )
        return tokenized

    def _tokenize(self, session: ScoringSession) -> _Tokenized:
        text = self._inputs.text
        windows = text_windows(session, text, self._plan, self._context) if text else None
        return _Tokenized(windows, choice_spans(session, self._inputs.items))

    def _session(self, worker: Worker, prepared: PreparedCase, name: str) -> ScoringSession:
        case, timeout_s = prepared.case, self._plan.timeout
        return ScoringSession(
            worker, case, prepared.location, timeout_s, self._progress, prepared.demand, name
        )

    def _open_reference(self) -> ScoringSession:
        assert self._reference
        if not self._reference_session:
            plan, runtime = self._plan, self._runtime
            opened = open_reference(
                self._reference,
                runtime,
                plan.timeout,
                self._progress,
                trust_remote_code=plan.trust_remote_code,
            )
            self._reference_session = self._reference_stack.enter_context(opened)
        return self._reference_session

    def _in_one_worker(
        self, prepared: PreparedCase, name: str, left: list[Evaluation], recorder: Recorder
    ) -> None:
        """Takes evaluations off `left` until the worker is lost, which costs one of them."""
        with Worker(prepared.runtime, prepared.interpreter.executable) as worker:
            session, lost = None, False
            while left and not lost:
                evaluation, started_at, started = left.pop(0), timestamp(), time.monotonic()
                outcome: Score | Failure
                try:
                    session = session or self._session(worker, prepared, name)
                    session.path = None
                    result = self._evaluate(evaluation, session, prepared.location)
                    elapsed_s = round(time.monotonic() - started, 3)
                    reason = session.fallback_reason()
                    outcome = Score(
                        path=session.path, fallback_reason=reason, elapsed_s=elapsed_s, result=result
                    )
                except OvbenchError as error:
                    outcome, lost = as_failure(error, "score"), isinstance(error, WorkerLostError)
                recorder.add(
                    outcome,
                    case_id=prepared.case_id,
                    workload_id=evaluation.id,
                    environment_id=prepared.interpreter.environment.id,
                    process_id=worker.process_id,
                    started_at=started_at,
                )

    def _evaluate(self, evaluation: Evaluation, session: ScoringSession, location: str) -> Result:
        try:
            if location in self._refusals:
                raise self._refusals[location]
            if evaluation.kind == "task":
                return self._inputs.tasks[evaluation.name].score(session, evaluation.limit)
            tokenized, server = self._tokenized[location], session.description.server
            # Without a tokenizer, a server's ids are stand-ins that only one worker knows.
            own = self._tokenize(session) if server and not server.has_tokenizer else tokenized
            if evaluation.kind == "choices":
                return score_choices(session, self._inputs.items, own.choices)
            assert own.windows
            return self._evaluate_on_text(evaluation, session, own.windows, tokenized.unlike_reference)
        except UnavailableError as error:
            return Unavailable(reason=error.cause)

    def _evaluate_on_text(
        self, evaluation: Evaluation, session: ScoringSession, windows: Windows, unlike: str | None
    ) -> Result:
        theirs = (
            self._reference_output
            if isinstance(self._reference_output, ReferenceOutput) and not unlike
            else None
        )
        if evaluation.kind == "text":
            return score_text(session, windows, theirs)
        if unlike:
            raise UnavailableError(unlike)
        if theirs is None:
            assert isinstance(self._reference_output, OvbenchError)
            raise self._reference_output
        if evaluation.kind == "divergence":
            return score_by_logits(session, windows, theirs)[1]
        return continue_openings(session, windows, theirs)


def _same_vocabulary(
    session: ScoringSession, reference: ScoringSession, ours: Windows, theirs: Windows
) -> bool:
    server, size = session.description.server, reference.case.model.vocab_size
    if (server and not server.has_tokenizer) or max(theirs.ids) >= (session.case.model.vocab_size or 0):
        return False
    known = [token for token in {*ours.ids, *theirs.ids} if size is None or token < size]
    return session.decode(known) == reference.decode(known)
