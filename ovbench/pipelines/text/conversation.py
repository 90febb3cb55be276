"""Put together the messages that are sent for each turn of a workload."""

from collections.abc import Sequence

from ovbench.schema.case import Message, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.trial import Output


def opening_messages(workload: Workload) -> list[Message]:
    """Return the messages that stand before the first turn: the system prompt and the prompt's history."""
    system = workload.formatting.system
    history = workload.prompt.history
    if not system:
        return list(history)
    if history and history[0].role == "system":
        raise InputError(
            f'prompt "{workload.prompt.id}" has a system prompt of its own.',
            "Leave out --system, or remove that one.",
        )
    return [Message(role="system", content=system), *history]


def first_question(workload: Workload) -> list[Message]:
    """Return the messages of the workload's first turn, with any system prompt and history."""
    return messages_after(workload, answers=())


def messages_after(workload: Workload, answers: Sequence[Message]) -> list[Message]:
    """Return all messages of the turn that follows the model's `answers`. A replay has its own answers."""
    return [*opening_messages(workload), *workload.prompt.messages_after(answers)]


def answer_message(output: Output) -> Message:
    """Make the message that stands for an output in later turns. The template keeps or drops its thought."""
    return Message(role="assistant", content=output.answer, thought=output.thought or None)
