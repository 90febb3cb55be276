"""A finished run's conversations, as its model's chat template writes them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from ovbench.models.resolve import locate, materialize
from ovbench.schema.case import Formatting
from ovbench.schema.errors import OvbenchError
from ovbench.schema.progress import Progress
from ovbench.schema.prompt import Message
from ovbench.schema.record import RunRecord
from ovbench.worker.supervisor import Worker
from ovbench.workflows.servers import runtime_for


@contextlib.contextmanager
def chat_renderer(
    record: RunRecord, typed_model: str, runtime: str
) -> Iterator[Callable[[Sequence[Message]], str | None]]:
    """For the first case. The tokenizer is opened on first use; where that fails, the text is unknown."""
    case = next(iter(record.cases.values()))
    with contextlib.ExitStack() as stack:

        @functools.cache
        def opened() -> Worker:
            worker = stack.enter_context(Worker(runtime_for([typed_model], runtime)))
            worker.open(case, materialize(locate(typed_model), case.model.recipe, Progress()).location)
            return worker

        def render(messages: Sequence[Message]) -> str | None:
            try:
                return opened().render(Formatting(), messages)
            except OvbenchError:
                return None

        yield render
