"""Examine a model that only a server can be asked about.

Each step writes into `notes`: `record` for a check that was made, and `skip` for one that was not. If the
server lends its tokenizer (it tokenizes text on request), `PromptFacts` says what the tokenizer and the chat
template do. Otherwise the checks go by the token counts that the server reports for chats, which have the
template, and for completions, which do not.
"""

from collections.abc import Sequence

from ovbench.analysis.findings import CASE_FAILED
from ovbench.features.doctor import weights
from ovbench.features.doctor.answers import (
    EVERYDAY,
    QUESTIONS,
    SENTENCE_BYTES,
    SENTENCES,
    all_right,
    bad_answers,
    make_probe,
)
from ovbench.features.doctor.causes import BROKEN_WEIGHTS, CONTEXT_OVERFLOW, code_of
from ovbench.features.doctor.model import Reference
from ovbench.features.doctor.notes import LOOP_BREAKERS, Notes
from ovbench.features.doctor.rules import overflow_finding
from ovbench.features.doctor.server_client import ServerClient
from ovbench.features.doctor.server_format import NO_TOKENIZER, ServerFormatChecks
from ovbench.features.doctor.source import SourceTokenizer
from ovbench.pipelines.text.checks import templates, tokens
from ovbench.pipelines.text.checks.facts import QUESTION, PromptFacts
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.pipelines.text.protocols import Span
from ovbench.schema.errors import OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.progress import Progress
from ovbench.schema.text import excerpt
from ovbench.worker.supervisor import Worker

_WHY_SKIPPED_BY_CHECK = {
    "files": "a server's files cannot be seen",
    "versions": "they are the server's own",
    "sampling defaults": "a server's are not read; ovbench sends its own",
    "weights": "a server's tensors cannot be read",
    "perplexity": "a server is scored only to explain bad answers; use ovbench quality",
    "quantization": "for a server, use ovbench quality --reference",
    "device": "the server chose it",
}
_TEMPLATE_REMEDY = (
    "Start the server with the model's own template: --chat-template-file FILE for llama-server, "
    "--chat-template FILE for vLLM, a TEMPLATE in the Modelfile for Ollama."
)
_REMEDIES = {
    templates.NO_CHAT_TEMPLATE: f"{_TEMPLATE_REMEDY} Measure a base model with ovbench run --raw.",
    templates.WRONG_CHAT_TEMPLATE: _TEMPLATE_REMEDY,
    tokens.DOUBLE_BOS: "Take one BOS out of the server's chat template.",
    tokens.MISSING_BOS: "Make the server's chat template start with the BOS.",
    tokens.TOKENIZER_MISMATCH: "If the server should hold the reference, convert or download its "
    "model again.",
    tokens.END_TOKEN_NOT_STOP: "Make the token that ends a turn an end token of the served model: "
    "tokenizer.ggml.eos_token_id in a GGUF file, or eos_token_id in generation_config.json.",
    BROKEN_WEIGHTS: "Serve a fresh copy of the model, or one with more bits.",
    CONTEXT_OVERFLOW: "Shorten the prompt, or start the server with a longer context.",
}


class ServerExamination:
    """One examination of a served model. After `run`, its outcome is in `notes`."""

    def __init__(self, worker: Worker, reference: Reference, commands: Commands, progress: Progress) -> None:
        """`worker` must be open on the server."""
        self._client = ServerClient(worker)
        self._reference = reference
        self._commands = commands
        self._progress = progress
        self._facts: PromptFacts | None = None
        """This stays None for a server that does not lend its tokenizer."""
        self.notes = Notes()

    def run(self, prompts: Sequence[str]) -> None:
        """Make every check that a server allows. The user's `prompts` are asked besides the built-in ones."""
        for name, why in _WHY_SKIPPED_BY_CHECK.items():
            self.notes.skip(why, name)
        try:
            self._examine(prompts)
        except OvbenchError as error:
            message = f"A request failed: {error.cause}"
            self.notes.findings.append(CASE_FAILED.finding(message, "See the server's log."))
        self.notes.findings = [_with_server_remedy(finding) for finding in self.notes.findings]

    def _examine(self, prompts: Sequence[str]) -> None:
        client = self._client
        notes = self.notes
        self._progress.status("questioning the server's tokenizer and template")
        if client.served.has_tokenizer:
            self._facts = client.prompt_facts(self._reference)
        self._check_tokenizer()

        self._progress.status("asking the server")
        raw_tokens = client.count_completion_tokens(QUESTION)
        try:
            chat_tokens = client.count_chat_tokens(QUESTION)
        except OvbenchError as error:
            if raw_tokens is None or "template" not in error.cause.lower():
                raise
            message = f"The server completes text, but has no chat template that it can use: {error.cause}"
            notes.record("template", [templates.NO_CHAT_TEMPLATE.finding(message)])
            return
        self._ask_prompts(prompts)
        format_checks = ServerFormatChecks(client, self._facts, self._reference, self._commands, notes)
        format_checks.run(chat_tokens, raw_tokens)

        # llama-server scores at decoding speed, which for a large model takes minutes.
        if bad_answers(notes.answers) and not notes.explains_bad_answers:
            self._check_perplexity()
        # A "plain" server, which is one of no known kind, ignores a repetition penalty.
        breakers = ["temperature"] if client.served.kind == "plain" else LOOP_BREAKERS
        notes.judge_answers(client.ask, self._commands, breakers)

    def _check_tokenizer(self) -> None:
        """Compare the server's tokenizer with the reference's."""
        source = self._reference.tokenizer
        if source is None:
            why = "the reference's cannot be read" if self._commands.reference else "needs --reference"
            self.notes.skip(why, "tokenizer")
        elif self._facts:
            findings = tokens.tokenizer_findings(self._facts, self._commands, has_source=True)
            self.notes.record("tokenizer", findings, f"agrees with {source.name}")
        else:
            self._check_tokenizer_by_counts(source)

    def _check_tokenizer_by_counts(self, source: SourceTokenizer) -> None:
        """Compare how many tokens the server reports for some texts with how many the reference makes."""
        texts = (*EVERYDAY, *SENTENCES)
        server_counts = {}
        for text in texts:
            count = self._client.count_completion_tokens(text)
            if count is not None:
                server_counts[text] = count
        if len(server_counts) < len(texts):
            self.notes.skip(f"{NO_TOKENIZER}, or count a completion's tokens", "tokenizer")
            return

        source_counts = {text: len(source.encode(text)) for text in texts}
        # If the server counts more tokens in every text, it is taken to add a BOS.
        adds_bos = all(server_counts[text] > source_counts[text] for text in texts)
        bos_count = 1 if adds_bos else 0
        for text, expected in source_counts.items():
            count = server_counts[text] - bos_count
            if count != expected:
                message = (
                    f"The server's tokenizer is not the reference's: \"{excerpt(text)}\" is {count} tokens "
                    f"there, and {expected} for the reference."
                )
                finding = tokens.TOKENIZER_MISMATCH.finding(
                    message, text=text, found=count, expected=expected
                )
                self.notes.record("tokenizer", [finding])
                return
        self.notes.record("tokenizer", detail=f"by counts alone, since {NO_TOKENIZER}")

    def _ask_prompts(self, prompts: Sequence[str]) -> None:
        """Ask the user's prompts and the easy questions. One that is too long fails the check "context"."""
        notes = self.notes
        context_length = self._client.served.model.context_length
        for text in dict.fromkeys([*prompts, *QUESTIONS]):
            prompt_tokens = self._estimate_chat_tokens(text)
            room = context_length - prompt_tokens if context_length else None
            probe = make_probe(text, (), room, templated=True)
            if context_length and not probe.fits:
                notes.findings.append(overflow_finding(text, prompt_tokens, context_length))
                continue
            notes.answers = (*notes.answers, self._client.ask(probe))

        if context_length:
            notes.record("context", detail=f"{context_length:,} tokens")
        else:
            notes.skip("this server does not say how long it is", "context")

    def _estimate_chat_tokens(self, text: str) -> int:
        """Return the length of a text inside the chat template, or 0 if the template cannot be seen."""
        chat = self._facts.chat if self._facts else None
        if not chat or not chat.prompt_ids:
            return 0
        text_tokens = len(self._client.encode(text))
        # `prompt_ids` are those of QUESTION inside the template.
        template_tokens = len(chat.prompt_ids) - len(self._client.encode(QUESTION))
        return template_tokens + text_tokens

    def _check_perplexity(self) -> None:
        """Judge the weights by the server's perplexity on a few plain sentences."""
        if not self._facts:
            self.notes.skip(NO_TOKENIZER, "perplexity")
            return
        self._progress.status("scoring plain sentences")
        spans = []
        for sentence in SENTENCES:
            ids = self._client.encode(sentence)
            spans.append(Span(ids=(*self._facts.added_ids, *ids), scored=len(ids) - 1))
        try:
            scores = self._client.score(spans)
        except OvbenchError as error:
            self.notes.skip(error.cause, "perplexity")
            return

        fluency = weights.fluency(scores, SENTENCE_BYTES)
        answers_right = all_right(self.notes.question_answers) or None
        # A served model is judged without its size and weight format, by the mildest limit.
        findings = list(
            weights.findings_without_reference(
                fluency, parameters=0, weights=None, commands=self._commands, answers_right=answers_right
            )
        )
        self.notes.record("perplexity", findings, f"{fluency} on plain sentences", failed=bool(findings))


def _with_server_remedy(finding: Finding) -> Finding:
    """Swap in the remedy for a server, if there is one, since the usual remedies need the model's files."""
    remedy = _REMEDIES.get(code_of(finding), finding.remedy)
    return finding.model_copy(update={"remedy": remedy})
