"""A conversation that is typed turn by turn, and stored as an ordinary result."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ovbench.analysis.rows import Row, build_rows
from ovbench.measure.bench import Measured
from ovbench.schema.backend import Prepared
from ovbench.schema.case import Workload
from ovbench.schema.errors import InputError, OvbenchError, TooLongError
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.prompt import Message, Prompt
from ovbench.schema.record import Schedule, Stored
from ovbench.schema.trial import Failure, Trial
from ovbench.store.writer import claim_folder, timestamp
from ovbench.worker.launch import GENAI_RUNTIME
from ovbench.worker.supervisor import Worker, WorkerLostError
from ovbench.workflows.expand import expand_workloads, opening_messages
from ovbench.workflows.outline import outline_plan
from ovbench.workflows.preflight import Task, preflight
from ovbench.workflows.recorder import Recorder
from ovbench.workflows.run import finish, folder_name, marking_interruption, new_record
from ovbench.workflows.servers import runtime_for
from ovbench.workflows.session import WARM_UP_TOKENS, as_failure
from ovbench.workflows.task_worker import TaskWorker

DEFAULT_MAX_NEW_TOKENS = 512
# Sent without the template, so that it leaves nothing in the cache that the first turn could reuse.
_WARM_UP_TEXT = "~ Rivers run to the sea, and the sea is never full. " * 3


class Chat:
    """Changing the system prompt, the limit or the history starts a new Workload, so that each stays true."""

    def __init__(
        self, task: Task, recorder: Recorder, folder: Path, timeout_s: float, runtime: str, progress: Progress
    ) -> None:
        self.folder = folder
        self.task = task
        self.recorder = recorder
        self._timeout_s = timeout_s
        self._progress = progress
        (first,) = task.workloads.values()
        self._settings = first.model_copy(update={"interactive": True})
        self._history: list[Message] = []
        self._workload_id: str | None = None
        self._worker = TaskWorker(task, recorder, runtime)
        self._warm_up: Measured | None = None

    @property
    def system(self) -> str | None:
        return self._settings.formatting.system

    @property
    def max_new_tokens(self) -> int:
        return self._settings.max_new_tokens

    def load(self) -> Worker:
        self._progress.status(f"getting {self.task.case.label} ready")
        worker = self._worker.load()
        brief = self._settings.model_copy(update={"mode": "fixed", "max_new_tokens": WARM_UP_TOKENS})
        if self.task.case.model.format == "server":
            # Not every server has an endpoint for text without a template.
            prepared = worker.prepare(brief, [Message(role="user", content=_WARM_UP_TEXT)])
        else:
            prepared = Prepared(token_ids=tuple(worker.encode(_WARM_UP_TEXT)), templated=False)
        self._warm_up = worker.generate(brief, prepared, self._timeout_s)
        if self.task.case.model.format == "server":
            worker.forget()
        return worker

    def close(self) -> None:
        self._worker.close()

    def ask(self, question: str, on_text: Callable[[str], None]) -> Row:
        """Raises TooLongError where the context is full. After any error the conversation is as it was."""
        started_at = timestamp()
        try:
            worker = self._worker.loaded or self.load()
            prepared = self._prepare(self._settings, question)
            measured = worker.generate(self._settings, prepared, self._timeout_s, on_text)
        except TooLongError as error:
            cause = re.sub(r'^prompt "p1"', "with this message the conversation", error.cause)
            raise TooLongError(f"the context is full: {cause}") from None
        except InputError:
            raise
        except OvbenchError as error:
            self.record_failure(question, error)
            if isinstance(error, WorkerLostError):
                self.close()
            raise
        trial = self._record(question, started_at, measured)
        answer = measured.generation.outputs[0].answer
        self._history += [Message(role="user", content=question), Message(role="assistant", content=answer)]
        return build_rows(Stored(self.recorder.writer.record, (trial,)))[0]

    def record_failure(self, question: str, error: OvbenchError) -> None:
        self._record(question, timestamp(), as_failure(error, "generate"))
        self._workload_id = None

    def cancel(self) -> None:
        if self._worker.loaded:
            self._worker.loaded.cancel()

    def reset(self) -> None:
        self._history, self._workload_id = [], None

    def drop_oldest(self, turns: int) -> int:
        turns = min(turns, len(self._history) // 2)
        self._history, self._workload_id = self._history[2 * turns :], None
        return turns

    def set_limit(self, max_new_tokens: int) -> None:
        if (room := self.task.case.model.context_length) and max_new_tokens >= room:
            raise InputError(f"this model holds {room:,} tokens with the prompt.", "Give a lower limit.")
        self._settings = self._settings.model_copy(update={"max_new_tokens": max_new_tokens})
        self._workload_id = None

    def set_system(self, system: str | None) -> None:
        formatting = self._settings.formatting.model_copy(update={"system": system})
        settings = self._settings.model_copy(update={"formatting": formatting})
        # A template that has no place for it is refused now, not at the next turn.
        if not self._worker.loaded:
            self.load()
        with contextlib.suppress(TooLongError):
            self._prepare(settings, "Hello")
        self._settings, self._workload_id = settings, None

    def _prepare(self, settings: Workload, question: str) -> Prepared:
        return self._worker.prepare(
            settings, [*opening_messages(settings), *self._history, Message(role="user", content=question)]
        )

    def _record(self, question: str, started_at: str, outcome: Measured | Failure) -> Trial:
        writer = self.recorder.writer
        workloads = writer.record.workloads
        if self._workload_id:
            before = workloads[self._workload_id].prompt
            prompt = before.model_copy(update={"turns": (*before.turns, question)})
        else:
            prompt = Prompt(id=f"chat{len(workloads) + 1}", turns=(question,), history=tuple(self._history))
        self._workload_id = prompt.id
        writer.update(workloads=workloads | {prompt.id: self._settings.model_copy(update={"prompt": prompt})})
        fields = {"workload_id": prompt.id, "turn": len(prompt.turns), "started_at": started_at}
        if self._warm_up:
            self._worker.record(self._warm_up, phase="warm-up", **fields)
            self._warm_up = None
        return self._worker.record(outcome, **fields)


@contextlib.contextmanager
def open_chat(
    plan: Plan,
    *,
    out: Path | None,
    command: Sequence[str] | None,
    progress: Progress,
    runtime: str = GENAI_RUNTIME,
) -> Iterator[Chat]:
    """`plan` gives the model and settings; its prompt only stands in while they are checked."""
    workloads, runtime = expand_workloads(plan), runtime_for(plan.models, runtime)
    with claim_folder(out, f"chat-{folder_name(plan)}") as writer:
        with Worker(runtime) as worker:
            outline = outline_plan(plan, workloads, worker, runtime)
            if len(outline.cases) * len(workloads) > 1:
                raise InputError("a chat has one model with one setting.", "Give each option a single value.")
            checked = preflight(outline, worker, progress)
        (task,) = checked.tasks
        task = replace(task, demand=task.demand.model_copy(update={"keep_history": True, "open_ended": True}))
        record = checked.written_into(new_record(plan, outline, command))
        record = record.model_copy(
            update={"workloads": {}, "plan": None, "schedule": Schedule(rounds=1, repeats=1)}
        )
        recorder = Recorder(writer, next(iter(record.hosts)))
        with contextlib.closing(Chat(task, recorder, writer.folder, plan.timeout, runtime, progress)) as chat:
            chat.load()
            writer.start(record)
            with marking_interruption(writer, resumable=False):
                yield chat
        finish(recorder)
