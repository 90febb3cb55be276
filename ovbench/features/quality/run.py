"""Score every case of a plan on every evaluation, each case in a worker process of its own.

An evaluation is one thing to score: the perplexity of a text, multiple-choice items, an lm-eval task, or the
divergence or the greedy output beside a reference model. A model's `location` is its path or its address.
Cases that differ only in their settings share one location, and so one tokenization.
"""

import contextlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ovbench.analysis.names import case_names
from ovbench.features.quality.evaluations import (
    ReferenceOutput,
    continue_openings,
    run_reference,
    score_by_logits,
    score_choices,
    score_text,
)
from ovbench.features.quality.inputs import read_inputs
from ovbench.features.quality.reference import (
    find_reference,
    open_reference,
    require_spool_room,
    spool_folder,
)
from ovbench.features.quality.session import ScoringSession
from ovbench.features.quality.spans import Windows, choice_spans, text_windows
from ovbench.models.source import Source
from ovbench.pipelines.text.checks.files import GGUF_MISREAD
from ovbench.pipelines.text.checks.tokens import TOKENIZER_MISMATCH
from ovbench.pipelines.text.prompting import common_prefix_length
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

# The other findings about a model are about templates and end tokens, which no score depends on.
_CODES_THAT_AFFECT_SCORES = (TOKENIZER_MISMATCH, GGUF_MISREAD)


@dataclass
class _Tokenized:
    """The text and the multiple-choice items, in one model's tokens."""

    windows: Windows | None = None
    choices: list[Span] = field(default_factory=list)
    why_not_comparable: str | None = None
    """Why the model cannot be compared with the reference token by token, or None if nothing is amiss."""


class Scoring:
    """The stage of a run that stores a trial for each case and evaluation that has none.

    The runner calls `prepare` and `with_evaluations` before anything is timed, and `run` afterwards.
    """

    def __init__(self, request: RunRequest) -> None:
        self._inputs = read_inputs(request.plan, request.progress)
        self._plan = request.plan
        self._runtime = request.runtime
        self._progress = request.progress
        self._cases: dict[str, PreparedCase] = {}
        self._evaluations: dict[str, Evaluation] = {}
        self._findings: list[Finding] = []
        self._shortest_context: int | None = None
        self._tokenized_by_location: dict[str, _Tokenized] = {}
        self._refusal_by_location: dict[str, OvbenchError] = {}
        """Why a model cannot be scored at all."""
        self._reference: LocalModel | None = None
        self._reference_windows: Windows | None = None
        self._reference_output: ReferenceOutput | OvbenchError | None = None
        """What the reference made of the text, or the error that it met."""
        self._reference_session: ScoringSession | None = None
        self._reference_stack = contextlib.ExitStack()

    def prepare(self, cases: Sequence[PreparedCase], worker: Worker, reference: Source | None) -> None:
        """Find the reference and tokenize the inputs for each model, so that bad input is refused early."""
        self._cases = {prepared.case_id: prepared for prepared in cases}
        models = [prepared.case.model for prepared in cases]
        reference_info = None
        if reference:
            self._reference = find_reference(reference, self._progress)
            reference_info = self._reference.info
            models.append(reference_info)
        evaluations = self._inputs.evaluations(reference_info)
        self._evaluations = {evaluation.id: evaluation for evaluation in evaluations}
        # One window for all, or their perplexities could not be compared.
        context_lengths = [model.context_length for model in models if model.context_length]
        self._shortest_context = min(context_lengths, default=None)

        self._tokenize_for_every_model(worker)
        if self._plan.speed:
            # Nothing else may hold memory while trials are timed.
            self.close()
        self._refuse_pointless_run()

    def with_evaluations(self, record: RunRecord) -> RunRecord:
        """Return the run's record with the evaluations, and without its workloads if nothing is timed."""
        changes: dict[str, object] = {
            # This is the stored name of the evaluations.
            "exams": self._evaluations,
            "findings": (*record.findings, *self._findings),
        }
        if not self._plan.speed:
            changes["workloads"] = {}
            changes["schedule"] = Schedule(rounds=1, repeats=1)
            changes["model_findings"] = tuple(
                stored for stored in record.model_findings if stored.finding.is_of(*_CODES_THAT_AFFECT_SCORES)
            )
        return record.model_copy(update=changes)

    def run(self, recorder: Recorder, only: Sequence[str] = ()) -> None:
        """Score what is not stored yet, for the cases with the ids in `only`, or else for all."""
        case_ids = only or self._cases
        pending_by_case = {case_id: self._pending_evaluations(recorder, case_id) for case_id in case_ids}
        all_pending = itertools.chain.from_iterable(pending_by_case.values())
        needs_reference = any(evaluation.reference for evaluation in all_pending)
        names = case_names(recorder.writer.record.cases)
        with contextlib.ExitStack() as stack:
            if needs_reference:
                folder = stack.enter_context(spool_folder())
                self._reference_output = self._run_reference(folder)
            self.close()
            for case_id, pending in pending_by_case.items():
                while pending:
                    self._score_in_one_worker(self._cases[case_id], names[case_id], pending, recorder)

    def close(self) -> None:
        """End the reference's worker, if it runs. It is started again when it is needed."""
        self._reference_stack.close()
        self._reference_session = None

    def _tokenize_for_every_model(self, worker: Worker) -> None:
        """Keep each model's tokenized inputs, or else the reason why it cannot be scored."""
        reference = None
        if self._reference:
            reference = self._open_reference()
            if text := self._inputs.text:
                self._reference_windows = text_windows(reference, text, self._plan, self._shortest_context)
                require_spool_room(self._reference, self._reference_windows)

        case_by_location = {prepared.location: prepared for prepared in self._cases.values()}
        for location, prepared in case_by_location.items():
            label = prepared.case.label
            if prepared.case.model.has_random_weights:
                self._refusal_by_location[location] = UnavailableError(
                    f"{label} has random weights, so a score would mean nothing.", "Give the real model."
                )
                continue
            self._progress.status(f"checking what is scored against {label}")
            try:
                session = self._open_session(worker, prepared, label)
                self._tokenized_by_location[location] = self._tokenize_and_check(session, reference)
            except (InputError, WorkerLostError):
                raise
            except OvbenchError as refusal:
                self._refusal_by_location[location] = refusal

    def _refuse_pointless_run(self) -> None:
        """Raise an error if the run would measure nothing, or if no model compares with the reference."""
        if not self._tokenized_by_location and not self._plan.speed:
            refusal = next(iter(self._refusal_by_location.values()))
            if isinstance(refusal, UnavailableError):
                raise InputError(refusal.cause, refusal.fix)
            raise refusal
        reasons = [tokenized.why_not_comparable for tokenized in self._tokenized_by_location.values()]
        if reasons and all(reasons):
            raise InputError(
                str(reasons[0]),
                "Give the model that it was made from as --reference, or leave that out and compare bits per "
                "byte. If it is that model, ovbench doctor examines the tokenizer.",
            )

    def _tokenize_and_check(self, session: ScoringSession, reference: ScoringSession | None) -> _Tokenized:
        """Tokenize the inputs for one model, and settle what to do if the reference has other tokens."""
        if session.case.model.format == "server":
            # This raises an error if the server gives no log-probabilities.
            ids = tuple(session.encode("One, two, three"))
            list(session.score([Span(ids=ids, scored=1)], "asking for log-probabilities"))

        tokenized = self._tokenize(session)
        windows = tokenized.windows
        reference_windows = self._reference_windows
        if not (reference and reference_windows and windows) or windows.ids == reference_windows.ids:
            return tokenized

        label = session.case.label
        where = _first_difference_in_words(session, windows.ids, reference_windows.ids)
        if _same_vocabulary(session, reference, windows.ids, reference_windows.ids):
            tokenized.windows = reference_windows
            self._findings.append(
                TOKENIZER_MISMATCH.with_severity("warning").finding(
                    f"{label} has the reference's vocabulary but splits the text differently, first "
                    f"{where}. It was scored on the reference's tokens, so only its weights are judged.",
                    "ovbench doctor with this --reference examines the tokenizer.",
                )
            )
        else:
            tokenized.why_not_comparable = (
                f"{label} and the reference have different tokenizers, so they cannot be compared token by "
                f"token. They first differ {where}."
            )
        return tokenized

    def _tokenize(self, session: ScoringSession) -> _Tokenized:
        windows = None
        if text := self._inputs.text:
            windows = text_windows(session, text, self._plan, self._shortest_context)
        return _Tokenized(windows, choice_spans(session, self._inputs.items))

    def _open_session(self, worker: Worker, prepared: PreparedCase, name: str) -> ScoringSession:
        return ScoringSession(
            worker,
            prepared.case,
            prepared.location,
            self._plan.timeout,
            self._progress,
            prepared.demand,
            name,
        )

    def _open_reference(self) -> ScoringSession:
        """Return the reference's session, which stays open until `close`."""
        assert self._reference
        if not self._reference_session:
            opened = open_reference(
                self._reference,
                self._runtime,
                self._plan.timeout,
                self._progress,
                trust_remote_code=self._plan.trust_remote_code,
            )
            self._reference_session = self._reference_stack.enter_context(opened)
        return self._reference_session

    def _run_reference(self, folder: Path) -> ReferenceOutput | OvbenchError:
        """Run the reference on the text. An error is returned, since it fails only the comparisons."""
        assert self._reference_windows
        try:
            return run_reference(self._open_reference(), self._reference_windows, folder, self._plan.limit)
        except OvbenchError as error:
            return OvbenchError(f"the reference failed: {error.cause}", error.fix)

    def _pending_evaluations(self, recorder: Recorder, case_id: str) -> list[Evaluation]:
        """List the evaluations for which a case has no stored trial."""
        pending = []
        for evaluation_id, evaluation in self._evaluations.items():
            # An evaluation has one trial: that of the first round, repeat and turn.
            if not recorder.stored_kind(case_id, evaluation_id, 1, 1, 1):
                pending.append(evaluation)
        return pending

    def _score_in_one_worker(
        self, prepared: PreparedCase, name: str, pending: list[Evaluation], recorder: Recorder
    ) -> None:
        """Take evaluations off `pending` and store a trial for each, until none is left or the worker dies.

        The evaluation during which it dies is stored as a failure, and the rest stay in `pending`.
        """
        with Worker(prepared.runtime, prepared.interpreter.executable) as worker:
            session = None
            worker_is_lost = False
            while pending and not worker_is_lost:
                evaluation = pending.pop(0)
                started_at = timestamp()
                start_time = time.monotonic()
                outcome: Score | Failure
                try:
                    if session is None:
                        session = self._open_session(worker, prepared, name)
                    # `path` names the method of scoring. Not every evaluation sets it, so clear the last one.
                    session.path = None
                    result = self._evaluate(evaluation, session, prepared.location)
                    elapsed_s = round(time.monotonic() - start_time, 3)
                    outcome = Score(
                        path=session.path,
                        fallback_reason=session.fallback_reason(),
                        elapsed_s=elapsed_s,
                        result=result,
                    )
                except OvbenchError as error:
                    outcome = as_failure(error, "score")
                    worker_is_lost = isinstance(error, WorkerLostError)
                recorder.add(
                    outcome,
                    case_id=prepared.case_id,
                    workload_id=evaluation.id,
                    environment_id=prepared.interpreter.environment.id,
                    process_id=worker.process_id,
                    started_at=started_at,
                )

    def _evaluate(self, evaluation: Evaluation, session: ScoringSession, location: str) -> Result:
        """Return a model's raw scores on one evaluation, or `Unavailable` if it cannot give them."""
        try:
            if location in self._refusal_by_location:
                raise self._refusal_by_location[location]
            if evaluation.kind == "task":
                return self._inputs.tasks[evaluation.name].score(session, evaluation.limit)

            tokenized = self._tokenized_by_location[location]
            why_not_comparable = tokenized.why_not_comparable
            if _is_server_without_tokenizer(session):
                # Such a server's token ids are made up by each worker, so this worker needs its own.
                tokenized = self._tokenize(session)
            if evaluation.kind == "choices":
                return score_choices(session, self._inputs.items, tokenized.choices)
            assert tokenized.windows
            return self._evaluate_on_text(evaluation, session, tokenized.windows, why_not_comparable)
        except UnavailableError as error:
            return Unavailable(reason=error.cause)

    def _evaluate_on_text(
        self,
        evaluation: Evaluation,
        session: ScoringSession,
        windows: Windows,
        why_not_comparable: str | None,
    ) -> Result:
        """Run an evaluation of the kind "text", "divergence" or "greedy". Only "text" needs no reference."""
        reference = self._reference_output
        if evaluation.kind == "text":
            if isinstance(reference, ReferenceOutput) and not why_not_comparable:
                return score_text(session, windows, reference)
            return score_text(session, windows, None)

        if why_not_comparable:
            raise UnavailableError(why_not_comparable)
        if isinstance(reference, OvbenchError):
            raise reference
        assert reference
        if evaluation.kind == "divergence":
            _, divergence = score_by_logits(session, windows, reference)
            return divergence
        return continue_openings(session, windows, reference)


def _is_server_without_tokenizer(session: ScoringSession) -> bool:
    server = session.description.server
    return server is not None and not server.has_tokenizer


def _first_difference_in_words(
    session: ScoringSession, ids: tuple[int, ...], reference_ids: tuple[int, ...]
) -> str:
    index = common_prefix_length(ids, reference_ids)
    nearby_text = session.decode(ids[max(0, index - 3) : index + 4])
    return f'at token {index + 1:,}, near "{excerpt(nearby_text, 40)}"'


def _same_vocabulary(
    session: ScoringSession, reference: ScoringSession, ids: tuple[int, ...], reference_ids: tuple[int, ...]
) -> bool:
    """Tell whether the ids of both tokenizations mean the same text to the model as to the reference."""
    if _is_server_without_tokenizer(session):
        return False
    if max(reference_ids) >= (session.case.model.vocab_size or 0):
        return False
    used_ids = list({*ids, *reference_ids})
    reference_vocab_size = reference.case.model.vocab_size
    if reference_vocab_size is not None:
        used_ids = [token for token in used_ids if token < reference_vocab_size]
    return session.decode(used_ids) == reference.decode(used_ids)
