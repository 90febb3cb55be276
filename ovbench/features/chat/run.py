"""Hold a conversation with a model turn by turn, and store it as an ordinary result.

The model runs in a worker process, which a `CaseSession` holds. Each answer is stored as one trial. The
questions and settings are stored as a `Workload`, whose prompt grows by one turn with each question.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.speed_rows import build_rows
from ovbench.pipelines.text.conversation import answer_message, opening_messages
from ovbench.pipelines.text.run import WARM_UP_TOKENS
from ovbench.pipelines.text.workloads import expand_workloads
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
    """A conversation with one model.

    A change to the system prompt, the limit or the history starts a new stored Workload, so that each one
    stays a true record of what was sent.
    """

    def __init__(self, prepared: PreparedCase, run: Run) -> None:
        self.folder = run.folder
        self.case = prepared.case
        self.recorder = run.recorder
        self._progress = run.request.progress
        (workload,) = prepared.workloads.values()
        # Only the settings of this workload are used, and not its prompt.
        self._settings = workload.model_copy(update={"interactive": True})
        self._history: list[Message] = []
        # The stored workload that the next turn continues, or None if it starts a new one.
        self._workload_id: str | None = None
        self._session = CaseSession(prepared, run.recorder, run.request.plan.timeout)
        # The warm-up is kept here and stored with the next turn, since a stored trial needs a workload.
        self._warm_up: Measured | None = None

    @property
    def system(self) -> str | None:
        """The user's system prompt, or None if there is none."""
        return self._settings.formatting.system

    @property
    def max_new_tokens(self) -> int:
        return self._settings.max_new_tokens

    @property
    def context_limit(self) -> int | None:
        """The most tokens that the conversation can hold, or None if that is not known."""
        # An NPU takes no longer prompt than it was compiled for, and a prompt holds the whole chat.
        compiled_limit = int(self._session.description.requested.get("MAX_PROMPT_LEN", 0))
        limits = [limit for limit in (compiled_limit, self.case.model.context_length) if limit]
        return min(limits, default=None)

    def load(self) -> None:
        """Load the model in a worker, and warm it up with a short generation."""
        self._progress.status(f"getting {self.case.label} ready")
        worker = self._session.load()
        settings = self._settings.model_copy(update={"mode": "fixed", "max_new_tokens": WARM_UP_TOKENS})
        if self.case.model.format == "server":
            # Not every server has an endpoint for text without a template.
            turn_input = worker.backend.prepare(settings, [Message(role="user", content=_WARM_UP_TEXT)])
            self._warm_up = self._session.generate(settings, turn_input)
            worker.backend.forget()
        else:
            token_ids = tuple(worker.tokenizer.encode(_WARM_UP_TEXT))
            turn_input = TurnInput(token_ids=token_ids, templated=False)
            self._warm_up = self._session.generate(settings, turn_input)

    def close(self) -> None:
        self._session.close()

    def ask(self, question: str, on_text: Callable[[str], None]) -> SpeedRow:
        """Send a question, pass each piece of the answer to `on_text`, and return the figures of this turn.

        Raise TooLongError if the context is full. After any error the conversation is as it was. A failure
        is stored, unless it is an InputError, and a worker that was lost is replaced at the next turn.
        """
        started_at = timestamp()
        try:
            if not self._session.loaded:
                self.load()
            turn_input = self._make_input(self._settings, question)
            measured = self._session.generate(self._settings, turn_input, on_text)
        except TooLongError as error:
            raise TooLongError(f"the context is full: {error.cause}") from None
        except InputError:
            raise
        except OvbenchError as error:
            self.record_failure(question, error)
            if isinstance(error, WorkerLostError):
                self.close()
            raise
        trial = self._record_turn(question, started_at, measured)
        self._history.append(Message(role="user", content=question))
        self._history.append(answer_message(measured.payload.outputs[0]))
        this_turn_alone = Stored(self.recorder.writer.record, (trial,))
        return build_rows(this_turn_alone)[0]

    def record_failure(self, question: str, error: OvbenchError) -> None:
        """Store a turn that got no answer. The conversation goes on without it, in a new workload."""
        self._record_turn(question, timestamp(), as_failure(error, "generate"))
        self._workload_id = None

    def cancel(self) -> None:
        """Stop the answer that is being generated."""
        if worker := self._session.loaded:
            worker.cancel()

    def reset(self) -> None:
        """Forget the whole conversation, but keep the settings."""
        self._history = []
        self._workload_id = None

    def drop_oldest(self, turns: int) -> int:
        """Forget up to this many of the oldest questions with their answers, and return how many that was."""
        dropped_turns = min(turns, len(self._history) // 2)
        self._history = self._history[2 * dropped_turns :]
        self._workload_id = None
        return dropped_turns

    def set_limit(self, max_new_tokens: int) -> None:
        """Set the length of the longest answer, which must leave room for a prompt."""
        context_length = self.case.model.context_length
        if context_length and max_new_tokens >= context_length:
            raise InputError(
                f"this model holds {context_length:,} tokens with the prompt.", "Give a lower limit."
            )
        self._settings = self._settings.model_copy(update={"max_new_tokens": max_new_tokens})
        self._workload_id = None

    def set_system(self, system: str | None) -> None:
        """Set the system prompt, or remove it with None."""
        formatting = self._settings.formatting.model_copy(update={"system": system})
        settings = self._settings.model_copy(update={"formatting": formatting})
        if not self._session.loaded:
            self.load()
        # Formatting a dummy question makes a template with no system role raise now, not at the next turn.
        with contextlib.suppress(TooLongError):
            self._make_input(settings, "Hello")
        self._settings = settings
        self._workload_id = None

    def _make_input(self, settings: Workload, question: str) -> TurnInput:
        """Turn the system prompt, the history and a new question into the input of the model."""
        messages = [*opening_messages(settings), *self._history, Message(role="user", content=question)]
        return self._session.make_input(settings, messages)

    def _record_turn(self, question: str, started_at: str, outcome: Measured | Failure) -> Trial:
        """Add the question to the stored workload, or start a new one with it, and store the turn's trial."""
        writer = self.recorder.writer
        workloads = writer.record.workloads
        if self._workload_id:
            prompt_so_far = workloads[self._workload_id].prompt
            prompt = prompt_so_far.model_copy(update={"turns": (*prompt_so_far.turns, question)})
        else:
            prompt = Prompt(id=f"chat{len(workloads) + 1}", turns=(question,), history=tuple(self._history))
        self._workload_id = prompt.id
        workload = self._settings.model_copy(update={"prompt": prompt})
        writer.update(workloads=workloads | {prompt.id: workload})

        trial_fields = {"workload_id": prompt.id, "turn": len(prompt.turns), "started_at": started_at}
        if self._warm_up:
            self._session.record(self._warm_up, phase="warm-up", **trial_fields)
            self._warm_up = None
        return self._session.record(outcome, **trial_fields)


@contextlib.contextmanager
def open_chat(request: RunRequest) -> Iterator[Chat]:
    """Load the model, make the result folder, and provide the conversation.

    The request's plan gives the model and its settings. Its prompt only stands in while those are checked.
    """
    # A limit that filled the context would leave no room for a second turn.
    workloads = expand_workloads(request.plan, may_raise_limit=False)
    with open_run(request, workloads, folder_prefix="chat-") as run:
        _check_single_setting(run.expansion)
        run.prepare()
        (prepared,) = run.prepared.cases
        # The model is loaded for a conversation whose length is not known in advance.
        demand = prepared.demand.model_copy(update={"keep_history": True, "open_ended": True})
        chat = Chat(replace(prepared, demand=demand), run)
        with contextlib.closing(chat):
            chat.load()
            schedule = Schedule(rounds=1, repeats=1)
            record = run.record.model_copy(update={"workloads": {}, "plan": None, "schedule": schedule})
            run.start(record)
            yield chat


def _check_single_setting(expansion: Expansion) -> None:
    if len(expansion.cases) * len(expansion.workloads) > 1:
        raise InputError("a chat has one model with one setting.", "Give each option a single value.")
