"""Question a server's tokenizer and template, and set them beside the reference's."""

from collections.abc import Sequence
from dataclasses import replace

from ovbench.analysis.diagnosis.facts import Declared, Reading
from ovbench.analysis.diagnosis.formats import MARKER
from ovbench.schema.case import Formatting, Workload
from ovbench.schema.description import Description, Served
from ovbench.schema.errors import InputError
from ovbench.schema.prompt import Message, Prompt
from ovbench.worker.supervisor import Worker
from ovbench.workflows.doctor.original import Original
from ovbench.workflows.doctor.reading import read_model
from ovbench.workflows.doctor.source import render_with_jinja

_OWN = "the server's template"


def read_server(worker: Worker, served: Served, original: Original) -> Reading:
    """Of a server that lends its tokenizer."""
    declared = replace(original.declared, templates={}, stops={})
    asked = _AnyTemplate(worker, served, declared)
    reading = read_model(
        asked, declared, served.model.vocab_size, Formatting(), reference_template=original.template
    )
    reading = original.tokenizer.compared(worker, reading) if original.tokenizer else reading
    # llama-server makes an ordinary token the BOS of a file that names none, and vLLM names none.
    bos_id = reading.bos_id if MARKER.fullmatch(reading.bos_text) else next(iter(reading.added_ids), None)
    return replace(
        reading,
        alternatives=tuple(one for one in reading.alternatives if one.kind in ("reference", "format")),
        bos_id=bos_id,
        bos_text="" if bos_id is None else worker.decode([bos_id], special_tokens=True),
    )


class _AnyTemplate:
    """A server renders only its own template. Others are rendered here."""

    def __init__(self, worker: Worker, served: Served, declared: Declared) -> None:
        self._worker, self._kind = worker, served.kind
        self.encode, self.decode = worker.encode, worker.decode
        described = worker.describe()
        self._described = described.model_copy(update={"chat_template": _OWN})
        own = [
            self.decode([] if one is None else [one])
            for one in (described.bos_token_id, described.eos_token_id)
        ]
        self._bos, self._eos = declared.bos_token or own[0], declared.eos_token or own[1]

    def describe(self) -> Description:
        return self._described

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        if formatting.chat_template == _OWN:
            return self._lead(messages) + self._worker.render(Formatting(), messages, reply=reply)
        text = render_with_jinja(formatting.chat_template or "", messages, self._bos, self._eos, reply=reply)
        if text is None:
            raise InputError("Jinja cannot render it.")
        # vLLM shows its own only as token ids, and their text can have other spaces.
        return self.decode(self.encode(text), special_tokens=True) if self._kind == "vllm" else text

    def _lead(self, messages: Sequence[Message]) -> str:
        """What the chat endpoint puts before the text that the server shows: llama-server's BOS."""
        if self._kind != "llama-server":
            return ""
        workload = Workload(prompt=Prompt(id="probe", turns=(messages[0].content,)), max_new_tokens=1)
        sent = self._worker.prepare(workload, messages[:1]).token_ids
        added = len(sent) - len(self.encode(self._worker.render(Formatting(), messages[:1])))
        return self._bos if added and sent[0] == self._described.bos_token_id else ""
