"""What a server shows of its tokenizer and template, and the faults that can be told from that."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ovbench.analysis.findings import CASE_FAILED
from ovbench.features.doctor.answers import Answer
from ovbench.features.doctor.model import Original
from ovbench.features.doctor.source import render_with_jinja
from ovbench.pipelines.text.checks.facts import MARKER, QUESTION, Declared, Reading
from ovbench.pipelines.text.checks.reading import read_model
from ovbench.pipelines.text.checks.templates import NO_CHAT_TEMPLATE, WRONG_CHAT_TEMPLATE
from ovbench.pipelines.text.checks.tokens import DOUBLE_BOS, END_TOKEN_NOT_STOP, TOKENIZER_MISMATCH
from ovbench.schema.case import Formatting, Message, Prompt, Workload
from ovbench.schema.description import Description, Served
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding
from ovbench.schema.text import excerpt
from ovbench.worker.supervisor import Worker

_OWN = "the server's template"
_TEMPLATE = (
    "Start the server with the model's own template: --chat-template-file FILE for llama-server, "
    "--chat-template FILE for vLLM, a TEMPLATE in the Modelfile for Ollama."
)
_REMEDIES = {
    "no-chat-template": f"{_TEMPLATE} For a base model, give ovbench --raw.",
    "wrong-chat-template": _TEMPLATE,
    "double-bos": "Take one BOS out of the server's chat template.",
    "missing-bos": "Make the server's chat template start with the BOS.",
    "tokenizer-mismatch": "If the server should hold the reference, convert or download its model again.",
    "end-token-not-stop": "Make the token that ends a turn an end token of the served model: "
    "tokenizer.ggml.eos_token_id in a GGUF file, or eos_token_id in generation_config.json.",
    "broken-weights": "Serve a fresh copy of the model, or one with more bits.",
    "context-overflow": "Shorten the prompt, or start the server with a longer context.",
}
# A server leaves special tokens out of the text, so only the role's name is left of a new turn.
_NEXT_TURN = re.compile(
    r"(?:<\|(?:im_end|eot_id|end)\|>|<end_of_turn>|</s>"
    r"|\n(?:user|assistant|model)\n|\n(?:### )?(?:User|Human):)(?=\s*\S)"
)
# Two can be a whole template: [INST] and [/INST].
_BARE_TOKENS = 1


def read_server(worker: Worker, served: Served, original: Original) -> Reading:
    """Of a server that lends its tokenizer."""
    declared = replace(original.declared, templates={}, stops={})
    asked = _AnyTemplate(worker, served, declared)
    reading = read_model(
        asked, declared, served.model.vocab_size, Formatting(), reference_template=original.template
    )
    reading = original.tokenizer.compared(worker.tokenizer, reading) if original.tokenizer else reading
    # llama-server makes an ordinary token the BOS of a file that names none, and vLLM names none.
    bos_id = reading.bos_id if MARKER.fullmatch(reading.bos_text) else next(iter(reading.added_ids), None)
    return replace(
        reading,
        alternatives=tuple(one for one in reading.alternatives if one.kind in ("reference", "format")),
        bos_id=bos_id,
        bos_text="" if bos_id is None else worker.tokenizer.decode([bos_id], special_tokens=True),
    )


class _AnyTemplate:
    """A server renders only its own template. Others are rendered here."""

    def __init__(self, worker: Worker, served: Served, declared: Declared) -> None:
        self._worker, self._kind = worker, served.kind
        self.encode, self.decode = worker.tokenizer.encode, worker.tokenizer.decode
        described = worker.backend.describe()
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
            return self._lead(messages) + self._worker.tokenizer.render(Formatting(), messages, reply=reply)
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
        sent = self._worker.backend.prepare(workload, messages[:1]).token_ids
        added = len(sent) - len(self.encode(self._worker.tokenizer.render(Formatting(), messages[:1])))
        return self._bos if added and sent[0] == self._described.bos_token_id else ""


def for_a_server(finding: Finding) -> Finding:
    """The same finding, with a remedy that does not need the model's files."""
    return finding.model_copy(update={"remedy": _REMEDIES.get(finding.code, finding.remedy)})


def is_fallback(template: str | None) -> bool:
    """Whether this is the bare ChatML that llama-server takes, without a word, for a file that has none."""
    return bool(
        re.fullmatch(
            r"\{%- for message in messages -%\}\n  \{\{- '<\|im_start\|>'.{,200}", template or "", re.DOTALL
        )
    )


def fallback_finding(*, works: bool) -> Finding:
    effect = (
        "Easy questions still work, but the model's own system prompt and tool format are missing."
        if works
        else "That is not the prompt that this model was trained on."
    )
    message = f"llama-server uses its built-in ChatML, as it does when a file has no chat template. {effect}"
    return NO_CHAT_TEMPLATE.at("warning" if works else "error").finding(message)


def refusal_finding(words: str) -> Finding:
    message = f"The server completes text, but has no chat template that it can use: {words}"
    return NO_CHAT_TEMPLATE.finding(message)


def bare_chat_findings(chat_tokens: int, raw_tokens: int, reading: Reading | None) -> Iterator[Finding]:
    shown = reading.chat.prompt.removeprefix(reading.bos_text) if reading and reading.chat else ""
    if chat_tokens - raw_tokens <= _BARE_TOKENS or shown.strip() == QUESTION:
        message = (
            f"A question is {chat_tokens} tokens as a chat and {raw_tokens} as a completion, so the server "
            "puts no template around it. Expect empty answers, or text that runs on from the question."
        )
        yield NO_CHAT_TEMPLATE.finding(message, chat_tokens=chat_tokens, raw_tokens=raw_tokens)


def count_findings(sent: int, expected: int, whose: str, *, bos_twice: bool) -> Iterator[Finding]:
    """`bos_twice` says that the template writes a BOS, and that the tokenizer would add one too."""
    counts = f"The server counts {sent} tokens in a chat prompt of which {whose} makes {expected}"
    if bos_twice and sent == expected + 1:
        message = f"{counts}. The template writes a BOS and the tokenizer adds one, so the model gets two."
        yield DOUBLE_BOS.finding(message, input_tokens=sent, expected=expected)
    elif sent != expected:
        message = f"{counts}, so it uses another template or adds a system prompt."
        yield WRONG_CHAT_TEMPLATE.at("warning").finding(message, input_tokens=sent, expected=expected)


def token_count_finding(text: str, sent: int, expected: int) -> Finding:
    message = (
        f"The server's tokenizer is not the reference's: \"{excerpt(text)}\" is {sent} tokens there, "
        f"and {expected} for the reference."
    )
    return TOKENIZER_MISMATCH.finding(message, text=text, found=sent, expected=expected)


def runs_past(before: Answer, stopped: Answer) -> bool:
    """Whether a request that stops at the end of a turn gives the start of the same text, and less of it."""
    fewer = stopped.output.token_count + 1 < before.output.token_count
    # Not its reasoning, which some formats close with the marker that closes a turn.
    return stopped.good and fewer and before.output.answer.strip().startswith(stopped.shown.strip())


def overrun_finding(answer: Answer, marker: str) -> Finding:
    message = (
        f'The model ends its turn with "{excerpt(marker)}", and the server lets it run on past its answer.'
    )
    return END_TOKEN_NOT_STOP.finding(message, end_token=marker, text=answer.shown)


def next_turn_findings(answer: Answer) -> Iterator[Finding]:
    if found := _NEXT_TURN.search(answer.output.answer.lstrip()):
        message = (
            f'After its answer the model writes "{excerpt(found[0].strip())}" and goes on with another turn.'
        )
        yield END_TOKEN_NOT_STOP.finding(message, text=answer.shown)


def endless_finding(answer: Answer) -> Finding:
    message = (
        f"The model answers easy questions, but ends none of its turns within {answer.output.token_count} "
        "tokens. Unless it is just wordy, the server does not stop at its end token."
    )
    return END_TOKEN_NOT_STOP.at("warning").finding(message, text=answer.shown)


def failure_finding(cause: str) -> Finding:
    return CASE_FAILED.finding(f"A request failed: {cause}", "See the server's log.")
