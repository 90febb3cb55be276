"""GenAI's own template engine beside Jinja. ovbench renders with Jinja, but applications meet that engine."""

from datetime import datetime

from ovbench.pipelines.text.chat_template import render
from ovbench.pipelines.text.checks.facts import ANSWER, QUESTION
from ovbench.schema.base import Frozen
from ovbench.schema.case import Message
from ovbench.schema.errors import InputError, gist
from ovbench.worker.calls import WorkerState

# The engine counts, trims and changes the case of bytes, where Jinja does so for characters.
_CONVERSATION = (
    Message(role="user", content=QUESTION),
    Message(role="assistant", content=ANSWER),
    Message(role="user", content="Und die von Österreich? 谢谢。"),
)


class EngineFault(Frozen):
    jinja: str
    runtime: str = ""
    error: str | None = None


def engine_fault(state: WorkerState) -> EngineFault | None:
    prompter = getattr(state.backend, "prompter", None)
    for messages in (_CONVERSATION[:1], _CONVERSATION) if prompter and prompter.template else ():
        assert prompter
        try:
            # The engine always writes the real date.
            expected = render(prompter.template, messages, prompter.named_tokens, now=datetime.now())
        except InputError:
            return None
        try:
            found = prompter.tokenizer.apply_chat_template([one.model_dump() for one in messages], True)
        except (RuntimeError, ValueError) as error:
            return EngineFault(
                jinja=expected, error=gist(error).rpartition("error: ")[2].partition(" at row ")[0]
            )
        if found != expected:
            return EngineFault(jinja=expected, runtime=found)
    return None
