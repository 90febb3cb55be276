"""Compare OpenVINO GenAI's own chat template engine with Jinja. This runs in the worker process.

ovbench renders templates with Jinja, but an application that uses GenAI gets GenAI's engine. A backend's
`prompter` holds the model's tokenizer and chat template.
"""

from datetime import datetime

from ovbench.pipelines.text.chat_template import render
from ovbench.pipelines.text.checks.facts import ANSWER, QUESTION
from ovbench.schema.base import Frozen
from ovbench.schema.case import Message
from ovbench.schema.errors import InputError, short_message
from ovbench.worker.calls import WorkerState

# The last turn is not ASCII, because GenAI's engine counts, trims and changes case by bytes, and Jinja by
# characters.
_CONVERSATION = (
    Message(role="user", content=QUESTION),
    Message(role="assistant", content=ANSWER),
    Message(role="user", content="Und die von Österreich? 谢谢。"),
)


class EngineFault(Frozen):
    """A conversation that GenAI's engine fails on, or renders differently from Jinja."""

    jinja: str
    """The prompt as Jinja renders it."""
    runtime: str = ""
    """The prompt as the engine renders it. It is empty if the engine failed."""
    error: str | None = None


def engine_fault(state: WorkerState) -> EngineFault | None:
    """Render one question, and then a conversation, with both engines, and return the first fault.

    Return None if they agree, if the model has no template, or if Jinja cannot render it either.
    """
    prompter = getattr(state.backend, "prompter", None)
    if not prompter or not prompter.template:
        return None
    for messages in (_CONVERSATION[:1], _CONVERSATION):
        try:
            # GenAI's engine gives a template the real date, so Jinja must too.
            by_jinja = render(prompter.template, messages, prompter.named_tokens, now=datetime.now())
        except InputError:
            return None
        history = [message.model_dump(exclude_defaults=True) for message in messages]
        add_generation_prompt = True
        try:
            by_engine = prompter.tokenizer.apply_chat_template(history, add_generation_prompt)
        except (RuntimeError, ValueError) as error:
            return EngineFault(jinja=by_jinja, error=_bare_message(error))
        if by_engine != by_jinja:
            return EngineFault(jinja=by_jinja, runtime=by_engine)
    return None


def _bare_message(error: Exception) -> str:
    """Return the engine's message without its prefix and without the place in the template."""
    _, _, message = short_message(error).rpartition("error: ")
    message, _, _ = message.partition(" at row ")
    return message
