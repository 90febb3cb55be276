"""A conversation that is typed turn by turn, and stored as an ordinary result."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.speed_rows import build_rows
from ovbench.pipelines.text.run import WARM_UP_TOKENS
from ovbench.pipelines.text.workloads import expand_workloads, opening_messages
from ovbench.runner.expand import Expansion
from ovbench.runner.run import Run, RunRequest, open_run
from ovbench.runner.session import CaseSession, PreparedCase, as_failure
from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Message, Prompt, Workload
from ovbench.schema.errors import InputError, OvbenchError, TooLongError
from ovbench.schema.record import Schedule, Stored
from ovbench.schema.trial import Failure, Trial
from ovbench.store.writer import timestamp
from ovbench.worker.calls import Measured
from ovbench.worker.supervisor import WorkerLostError

DEFAULT_MAX_NEW_TOKENS = 512
# Sent without the template, so that it leaves nothing in the cache that the first turn could reuse.
_WARM_UP_TEXT = "~ Rivers run to the sea, and the sea is never full. " * 3


class Chat:
    """Changing the system prompt, the limit or the history starts a new Workload, so that each stays true."""

    def __init__(self, prepared: PreparedCase, run: Run) -> None:
        self.folder = run.folder
        self.case = prepared.case
        self.recorder = run.recorder
        self._progress = run.request.progress
        (first,) = prepared.workloads.values()
        self._settings = first.model_copy(update={"interactive": True})
        self._history: list[Message] = []
        self._workload_id: str | None = None
        self._session = CaseSession(prepared, run.recorder, run.request.plan.timeout)
        self._warm_up: Measured | None = None

    @property
    def system(self) -> str | None:
        return self._settings.formatting.system

    @property
    def max_new_tokens(self) -> int:
        return self._settings.max_new_tokens

    def load(self) -> None:
        self._progress.status(f"getting {self.case.label} ready")
        worker = self._session.load()
        brief = self._settings.model_copy(update={"mode": "fixed", "max_new_tokens": WARM_UP_TOKENS})
        if self.case.model.format == "server":
            # Not every server has an endpoint for text without a template.
            prepared = worker.backend.prepare(brief, [Message(role="user", content=_WARM_UP_TEXT)])
            self._warm_up = self._session.generate(brief, prepared)
            worker.backend.forget()
        else:
            prepared = TurnInput(token_ids=tuple(worker.tokenizer.encode(_WARM_UP_TEXT)), templated=False)
            self._warm_up = self._session.generate(brief, prepared)

    def close(self) -> None:
        self._session.close()

    def ask(self, question: str, on_text: Callable[[str], None]) -> SpeedRow:
        """Raises TooLongError where the context is full. After any error the conversation is as it was."""
        started_at = timestamp()
        try:
            if not self._session.loaded:
                self.load()
            prepared = self._prepare(self._settings, question)
            measured = self._session.generate(self._settings, prepared, on_text)
        except TooLongError as error:
            raise TooLongError(f"the context is full: {error.cause}") from None
        except InputError:
            raise
        except OvbenchError as error:
            self.record_failure(question, error)
            if isinstance(error, WorkerLostError):
                self.close()
            raise
        trial = self._record(question, started_at, measured)
        answer = measured.payload.outputs[0].answer
        self._history += [Message(role="user", content=question), Message(role="assistant", content=answer)]
        return build_rows(Stored(self.recorder.writer.record, (trial,)))[0]

    @property
    def room(self) -> int | None:
        """An NPU takes no longer prompt than it was compiled for, and a prompt holds the whole chat."""
        compiled = int(self._session.description.requested.get("MAX_PROMPT_LEN", 0))
        return min(filter(None, (compiled, self.case.model.context_length)), default=None)

    def record_failure(self, question: str, error: OvbenchError) -> None:
        self._record(question, timestamp(), as_failure(error, "generate"))
        self._workload_id = None

    def cancel(self) -> None:
        if self._session.loaded:
            self._session.loaded.cancel()

    def reset(self) -> None:
        self._history, self._workload_id = [], None

    def drop_oldest(self, turns: int) -> int:
        turns = min(turns, len(self._history) // 2)
        self._history, self._workload_id = self._history[2 * turns :], None
        return turns

    def set_limit(self, max_new_tokens: int) -> None:
        if (room := self.case.model.context_length) and max_new_tokens >= room:
            raise InputError(f"this model holds {room:,} tokens with the prompt.", "Give a lower limit.")
        self._settings = self._settings.model_copy(update={"max_new_tokens": max_new_tokens})
        self._workload_id = None

    def set_system(self, system: str | None) -> None:
        formatting = self._settings.formatting.model_copy(update={"system": system})
        settings = self._settings.model_copy(update={"formatting": formatting})
        # A template that has no place for it is refused now, not at the next turn.
        if not self._session.loaded:
            self.load()
        with contextlib.suppress(TooLongError):
            self._prepare(settings, "Hello")
        self._settings, self._workload_id = settings, None

    def _prepare(self, settings: Workload, question: str) -> TurnInput:
        return self._session.make_input(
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
            self._session.record(self._warm_up, phase="warm-up", **fields)
            self._warm_up = None
        return self._session.record(outcome, **fields)


@contextlib.contextmanager
def open_chat(request: RunRequest) -> Iterator[Chat]:
    """Its plan gives the model and settings; the prompt only stands in while they are checked."""
    with open_run(request, expand_workloads(request.plan), folder_prefix="chat-") as run:
        _need_one_case(run.expansion)
        run.prepare()
        (prepared,) = run.prepared.cases
        demand = prepared.demand.model_copy(update={"keep_history": True, "open_ended": True})
        with contextlib.closing(Chat(replace(prepared, demand=demand), run)) as chat:
            chat.load()
            schedule = Schedule(rounds=1, repeats=1)
            run.start(run.record.model_copy(update={"workloads": {}, "plan": None, "schedule": schedule}))
            yield chat


def _need_one_case(expansion: Expansion) -> None:
    if len(expansion.cases) * len(expansion.workloads) > 1:
        raise InputError("a chat has one model with one setting.", "Give each option a single value.")
