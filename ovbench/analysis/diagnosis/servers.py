"""Faults as they show through a server, whose files we cannot see or repair."""

import re
from collections.abc import Iterator

from ovbench.analysis.diagnosis.answers import Answer
from ovbench.analysis.diagnosis.facts import QUESTION, Reading
from ovbench.schema.finding import Finding, Severity
from ovbench.schema.text import excerpt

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
    return _finding("no-chat-template", "warning" if works else "error", message)


def refusal_finding(words: str) -> Finding:
    message = f"The server completes text, but has no chat template that it can use: {words}"
    return _finding("no-chat-template", "error", message)


def bare_chat_findings(chat_tokens: int, raw_tokens: int, reading: Reading | None) -> Iterator[Finding]:
    shown = reading.chat.prompt.removeprefix(reading.bos_text) if reading and reading.chat else ""
    if chat_tokens - raw_tokens <= _BARE_TOKENS or shown.strip() == QUESTION:
        message = (
            f"A question is {chat_tokens} tokens as a chat and {raw_tokens} as a completion, so the server "
            "puts no template around it. Expect empty answers, or text that runs on from the question."
        )
        yield _finding("no-chat-template", "error", message, chat_tokens=chat_tokens, raw_tokens=raw_tokens)


def count_findings(sent: int, expected: int, whose: str, *, bos_twice: bool) -> Iterator[Finding]:
    """`bos_twice` says that the template writes a BOS, and that the tokenizer would add one too."""
    counts = f"The server counts {sent} tokens in a chat prompt of which {whose} makes {expected}"
    if bos_twice and sent == expected + 1:
        message = f"{counts}. The template writes a BOS and the tokenizer adds one, so the model gets two."
        yield _finding("double-bos", "warning", message, input_tokens=sent, expected=expected)
    elif sent != expected:
        message = f"{counts}, so it uses another template or adds a system prompt."
        yield _finding("wrong-chat-template", "warning", message, input_tokens=sent, expected=expected)


def token_count_finding(text: str, sent: int, expected: int) -> Finding:
    message = (
        f"The server's tokenizer is not the reference's: \"{excerpt(text)}\" is {sent} tokens there, "
        f"and {expected} for the reference."
    )
    return _finding("tokenizer-mismatch", "error", message, text=text, found=sent, expected=expected)


def runs_past(before: Answer, stopped: Answer) -> bool:
    """Whether a request that stops at the end of a turn gives the start of the same text, and less of it."""
    fewer = stopped.output.token_count + 1 < before.output.token_count
    # Not its reasoning, which some formats close with the marker that closes a turn.
    return stopped.good and fewer and before.output.answer.strip().startswith(stopped.shown.strip())


def overrun_finding(answer: Answer, marker: str) -> Finding:
    message = (
        f'The model ends its turn with "{excerpt(marker)}", and the server lets it run on past its answer.'
    )
    return _finding("end-token-not-stop", "error", message, end_token=marker, text=answer.shown)


def next_turn_findings(answer: Answer) -> Iterator[Finding]:
    if found := _NEXT_TURN.search(answer.output.answer.lstrip()):
        message = (
            f'After its answer the model writes "{excerpt(found[0].strip())}" and goes on with another turn.'
        )
        yield _finding("end-token-not-stop", "error", message, text=answer.shown)


def endless_finding(answer: Answer) -> Finding:
    message = (
        f"The model answers easy questions, but ends none of its turns within {answer.output.token_count} "
        "tokens. Unless it is just wordy, the server does not stop at its end token."
    )
    return _finding("end-token-not-stop", "warning", message, text=answer.shown)


def failure_finding(cause: str) -> Finding:
    return Finding(
        code="case-failed",
        severity="error",
        message=f"A request failed: {cause}",
        remedy="See the server's log.",
    )


def _finding(code: str, severity: Severity, message: str, **evidence: object) -> Finding:
    return Finding(code=code, severity=severity, message=message, evidence=evidence)
