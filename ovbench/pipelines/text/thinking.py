"""Fit a workload to a model that may think before it answers: check --thinking, and make room for thought.

All of this runs before the weights are loaded. The worker has the model's tokenizer open, or is the client of
its server. A local model is judged by its chat template. Few servers show theirs, so a server is asked a
short question instead.
"""

import functools

from ovbench.pipelines.text.conversation import first_question
from ovbench.pipelines.text.thought import ends_with_closed_thought, names_marks, opened_marks
from ovbench.pipelines.text.workloads import with_thinking
from ovbench.schema.case import Prompt, Workload
from ovbench.schema.errors import InputError, OvbenchError, UnavailableError
from ovbench.schema.model import ModelInfo
from ovbench.schema.trial import Generation
from ovbench.worker.supervisor import Worker, WorkerLostError

THINKING_LIMIT = 4096
"""The default limit of eos mode for a model that thinks."""
_PROBE = Prompt(id="thinking", turns=("What is 17 times 23? Give only the number.",))
# Enough for the opening mark and the first words of a thought.
_PROBE_TOKENS = 16
# Enough for the closing mark, which is the only sign of a thought that an unseen template opened.
_LONG_PROBE_TOKENS = 1024
# The others show their template, or always send thought apart.
_MAY_LEAVE_THOUGHT_UNMARKED = ("plain", "model-server")


class Thinker:
    """Answers questions about the thinking of the model that a worker has open, each only once."""

    def __init__(self, worker: Worker, model: ModelInfo, timeout_s: float) -> None:
        self._worker = worker
        self._model = model
        self._timeout_s = timeout_s
        self._reply_by_probe: dict[str, Generation | None] = {}

    def check(self, workload: Workload) -> None:
        """Raise InputError if the workload asks of the model's thinking what cannot be had."""
        if workload.thinking is not None and not self._has_switch(workload):
            raise InputError(
                f"the chat template of {self._model.name} has no switch for thinking.",
                "Leave out --thinking. --template-var sets any other variable, such as reasoning_effort=low.",
            )
        if workload.prompt.json_schema and self._model.runs_in_worker:
            self._check_schema(workload)

    def with_room_for_thought(self, workload: Workload, input_tokens: int) -> Workload | None:
        """Return the workload with a limit that lets the model answer, or None if it is to keep its own."""
        if not workload.has_default_length or not self._thinks(workload):
            return None
        limit = THINKING_LIMIT
        if self._model.context_length:
            room = self._model.context_length - input_tokens
            # The model's own answers stay in a conversation, so its turns share that room.
            answers_held = 1 if workload.is_replay else len(workload.prompt.turns)
            limit = min(limit, room // answers_held)
        if limit <= workload.max_new_tokens:
            return None
        return workload.model_copy(update={"max_new_tokens": limit})

    def _check_schema(self, workload: Workload) -> None:
        """Refuse a schema where it would bind the thought, since its grammar holds from the first token."""
        if workload.thinking or opened_marks(self._prompt_text(workload)):
            raise InputError(
                f"{self._model.name} is to think first, and a JSON Schema would hold its thought instead of "
                "its answer.",
                "Give --thinking off if the model has that switch, or leave out the schema.",
            )

    def _has_switch(self, workload: Workload) -> bool:
        on = with_thinking(workload, thinking=True)
        off = with_thinking(workload, thinking=False)
        try:
            return self._prompt_text(on) != self._prompt_text(off)
        except UnavailableError:
            # This server does not show its template.
            return self._server_has_switch(on, off)

    def _server_has_switch(self, on: Workload, off: Workload) -> bool:
        when_off = self._probed(off)
        if not when_off:
            # This server fails for another reason, which its trials will give.
            return True
        when_on = self._probed(on)
        if not when_on or _has_thought(when_off):
            return False
        # A thought that the template opens looks like an answer at first, but its prompt has other tokens.
        return _has_thought(when_on) or when_on.input_tokens != when_off.input_tokens

    def _thinks(self, workload: Workload) -> bool:
        if workload.thinking is not None:
            return workload.thinking
        if workload.formatting.raw:
            return bool(opened_marks(workload.prompt.turns[0]))
        if not self._model.runs_in_worker:
            return _has_thought(self._probed(workload))
        if workload.prompt.json_schema:
            # Its grammar holds from the first token, so no thought can come before the answer.
            return False
        template = workload.formatting.chat_template or self._own_template
        if not names_marks(template):
            return False
        prompt = self._prompt_text(workload)
        prompt_when_on = self._prompt_text(with_thinking(workload, thinking=True))
        prompt_when_off = self._prompt_text(with_thinking(workload, thinking=False))
        if prompt_when_on != prompt_when_off:
            return prompt != prompt_when_off
        return not ends_with_closed_thought(prompt)

    @functools.cached_property
    def _own_template(self) -> str:
        return self._worker.backend.describe().chat_template or ""

    def _prompt_text(self, workload: Workload) -> str:
        return self._worker.tokenizer.render(workload.formatting, first_question(workload))

    def _probed(self, workload: Workload) -> Generation | None:
        """Return the start of the server's reply to a short question, in the workload's formatting."""
        probe = Workload(
            prompt=_PROBE,
            # Each prompt of a file may have other tools, and none of them is worth a request of its own.
            formatting=workload.formatting.model_copy(update={"tools": None}),
            thinking=workload.thinking,
            max_new_tokens=_PROBE_TOKENS,
        )
        if probe.id not in self._reply_by_probe:
            reply = self._send(probe)
            if reply and self._may_hide_a_thought(reply):
                reply = self._send(probe.model_copy(update={"max_new_tokens": _LONG_PROBE_TOKENS})) or reply
            self._reply_by_probe[probe.id] = reply
        return self._reply_by_probe[probe.id]

    def _may_hide_a_thought(self, reply: Generation) -> bool:
        """Tell whether a reply that was cut without a sign of thought may have been one all the same."""
        if _has_thought(reply) or reply.outputs[0].finish_reason != "length":
            return False
        server = self._worker.backend.describe().server
        return bool(server and server.kind in _MAY_LEAVE_THOUGHT_UNMARKED)

    def _send(self, probe: Workload) -> Generation | None:
        """Send a probe to the server. If that fails, return None, and leave it for the trials to report."""
        backend = self._worker.backend
        try:
            prepared = backend.prepare(probe, first_question(probe))
            return backend.generate(probe, prepared.model_copy(update={"silence_limit_s": self._timeout_s}))
        except WorkerLostError:
            raise
        except OvbenchError:
            return None


def _has_thought(generation: Generation | None) -> bool:
    return bool(generation and generation.outputs[0].thinking_tokens)
