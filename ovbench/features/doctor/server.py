"""Examine a model that only a server can be asked about."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ovbench.analysis.findings import CASE_FAILED
from ovbench.features.doctor import weights
from ovbench.features.doctor.answers import (
    EVERYDAY,
    QUESTIONS,
    SENTENCE_BYTES,
    SENTENCES,
    Answer,
    Probe,
    answers_well,
    does_better,
    new_tokens,
    symptoms,
)
from ovbench.features.doctor.causes import BROKEN_WEIGHTS, CONTEXT_OVERFLOW, code_of
from ovbench.features.doctor.model import Original, read_server_facts
from ovbench.features.doctor.notes import LOOP_BREAKERS, Notes
from ovbench.features.doctor.rules import overflow_finding
from ovbench.features.doctor.session import TIMEOUT_S
from ovbench.features.quality.worker import score
from ovbench.pipelines.text.chat_template import render
from ovbench.pipelines.text.checks import templates, tokens
from ovbench.pipelines.text.checks.facts import QUESTION, ChatTemplate, PromptFacts
from ovbench.pipelines.text.checks.quick import CONVERSATION
from ovbench.pipelines.text.checks.remedies import Commands, has_error
from ovbench.pipelines.text.checks.templates import TemplateResults
from ovbench.pipelines.text.protocols import Span
from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Message, Prompt, Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.progress import Progress
from ovbench.schema.text import excerpt
from ovbench.schema.trial import Generation
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker, WorkerLostError

_NO_TOKENIZER = "this server does not lend its tokenizer"
_UNSEEN = {
    "files": "a server's files cannot be seen",
    "versions": "they are the server's own",
    "sampling defaults": "a server's are not read; ovbench sends its own",
    "weights": "a server's tensors cannot be read",
    "perplexity": "a server is scored only to explain bad answers; use ovbench quality",
    "quantization": "for a server, use ovbench quality --reference",
    "device": "the server chose it",
}


_TEMPLATE = (
    "Start the server with the model's own template: --chat-template-file FILE for llama-server, "
    "--chat-template FILE for vLLM, a TEMPLATE in the Modelfile for Ollama."
)
_REMEDIES = {
    templates.NO_CHAT_TEMPLATE: f"{_TEMPLATE} Measure a base model with ovbench run --raw.",
    templates.WRONG_CHAT_TEMPLATE: _TEMPLATE,
    tokens.DOUBLE_BOS: "Take one BOS out of the server's chat template.",
    tokens.MISSING_BOS: "Make the server's chat template start with the BOS.",
    tokens.TOKENIZER_MISMATCH: "If the server should hold the reference, convert or download its "
    "model again.",
    tokens.END_TOKEN_NOT_STOP: "Make the token that ends a turn an end token of the served model: "
    "tokenizer.ggml.eos_token_id in a GGUF file, or eos_token_id in generation_config.json.",
    BROKEN_WEIGHTS: "Serve a fresh copy of the model, or one with more bits.",
    CONTEXT_OVERFLOW: "Shorten the prompt, or start the server with a longer context.",
}
# A server leaves special tokens out of the text, so only the role's name is left of a new turn.
_NEXT_TURN = re.compile(
    r"(?:<\|(?:im_end|eot_id|end)\|>|<end_of_turn>|</s>"
    r"|\n(?:user|assistant|model)\n|\n(?:### )?(?:User|Human):)(?=\s*\S)"
)
# Two can be a whole template: [INST] and [/INST].
_BARE_TOKENS = 1
# The bare ChatML that llama-server takes, without a word, for a file that has no template.
_FALLBACK = re.compile(r"\{%- for message in messages -%\}\n  \{\{- '<\|im_start\|>'.{,200}", re.DOTALL)


class ServerExamination:
    def __init__(self, worker: Worker, original: Original, commands: Commands, progress: Progress) -> None:
        """`worker` is open on the server."""
        self._worker, self._original, self._commands, self._progress = worker, original, commands, progress
        self._described = worker.backend.describe()
        assert self._described.server
        self._served = self._described.server
        self._facts: PromptFacts | None = None
        self.notes = Notes()

    def run(self, prompts: Sequence[str]) -> None:
        for name, why in _UNSEEN.items():
            self.notes.skip(why, name)
        try:
            self._examine(prompts)
        except OvbenchError as error:
            message = f"A request failed: {error.cause}"
            self.notes.findings.append(CASE_FAILED.finding(message, "See the server's log."))
        self.notes.findings = [_with_server_remedy(finding) for finding in self.notes.findings]

    def _examine(self, prompts: Sequence[str]) -> None:
        self._progress.status("questioning the server's tokenizer and template")
        if self._served.has_tokenizer:
            self._facts = read_server_facts(self._worker, self._served, self._original)
        self._tokenizer()
        self._progress.status("asking the server")
        raw_tokens = self._count_raw(QUESTION)
        try:
            chat_tokens = self._count(QUESTION)
        except OvbenchError as error:
            if raw_tokens is None or "template" not in error.cause.lower():
                raise
            message = f"The server completes text, but has no chat template that it can use: {error.cause}"
            return self.notes.record("template", [templates.NO_CHAT_TEMPLATE.finding(message)])
        self._ask_all(prompts)
        self._prompt_format(chat_tokens, raw_tokens)
        # llama-server scores at decoding speed, which for a large model takes minutes.
        if any(symptoms(self.notes.answers)) and not self.notes.explained:
            self._perplexity()
        # A plain server ignores a penalty.
        breakers = ["temperature"] if self._served.kind == "plain" else LOOP_BREAKERS
        return self.notes.judge_answers(self._ask, self._commands, breakers)

    def _generate(self, text: str, length: int, prepared: TurnInput | None, **changes: Any) -> Generation:
        """As a chat, unless it is `prepared` otherwise."""
        workload = Workload(prompt=Prompt(id="probe", turns=(text,)), max_new_tokens=length, **changes)
        chat = TurnInput(token_ids=(), templated=True, messages=(Message(role="user", content=text),))
        return self._worker.within(TIMEOUT_S).call(calls.generate, workload, prepared or chat).payload

    def _ask(self, probe: Probe, prepared: TurnInput | None = None, **changes: Any) -> Answer:
        output = self._generate(probe.text, probe.new_tokens, prepared, **changes).outputs[0]
        return Answer(probe, output, output.text)

    def _count(self, text: str, prepared: TurnInput | None = None) -> int | None:
        """The prompt's tokens as the server reports them; None where it does not."""
        made = self._generate(text, 1, prepared)
        return None if made.exchange and made.exchange.counts_estimated else made.input_tokens

    def _count_raw(self, text: str) -> int | None:
        try:
            return self._count(text, TurnInput(token_ids=(), templated=False, text=text))
        except WorkerLostError:
            raise
        except OvbenchError:
            # Many servers have only the chat endpoint.
            return None

    def _ask_all(self, prompts: Sequence[str]) -> None:
        notes, holds, encode = self.notes, self._served.model.context_length, self._worker.tokenizer.encode
        lead = len(self._facts.chat.prompt_ids) if self._facts and self._facts.chat else 0
        for text in dict.fromkeys([*prompts, *QUESTIONS]):
            length = lead + len(encode(text)) - len(encode(QUESTION)) if lead else 0
            room = min(new_tokens(text), holds - length) if holds else new_tokens(text)
            if holds and room < 1:
                notes.findings.append(overflow_finding(text, length, holds))
            else:
                probe = Probe(text, (), room, QUESTIONS.get(text), templated=True)
                notes.answers = (*notes.answers, self._ask(probe))
        if holds:
            notes.record("context", (), f"{holds:,} tokens")
        else:
            notes.skip("this server does not say how long it is", "context")

    def _tokenizer(self) -> None:
        source, texts = self._original.tokenizer, (*EVERYDAY, *SENTENCES)
        if source is None:
            why = "the reference's cannot be read" if self._commands.reference else "needs --reference"
            return self.notes.skip(why, "tokenizer")
        if self._facts:
            found = tokens.tokenizer_findings(self._facts, self._commands, has_source=True)
            return self.notes.record("tokenizer", found, f"agrees with {source.name}")
        sent = {text: count for text in texts if (count := self._count_raw(text)) is not None}
        if len(sent) < len(texts):
            return self.notes.skip(f"{_NO_TOKENIZER}, or count a completion's tokens", "tokenizer")
        # A BOS is one more in every text.
        bos = all(sent[text] > len(source.encode(text)) for text in texts)
        for text in texts:
            if (count := sent[text] - bos) != (expected := len(source.encode(text))):
                message = (
                    f"The server's tokenizer is not the reference's: \"{excerpt(text)}\" is {count} tokens "
                    f"there, and {expected} for the reference."
                )
                finding = tokens.TOKENIZER_MISMATCH.finding(
                    message, text=text, found=count, expected=expected
                )
                return self.notes.record("tokenizer", [finding])
        return self.notes.record("tokenizer", (), f"by counts alone, since {_NO_TOKENIZER}")

    def _prompt_format(self, chat_tokens: int | None, raw_tokens: int | None) -> None:
        """The counts are those of QUESTION, as a chat and as a completion."""
        notes, facts = self.notes, self._facts
        if notes.has_error(tokens.TOKENIZER_MISMATCH):
            return notes.skip("the tokenizer has to be right first", "template", "BOS", "stop set")
        shown = facts.chat.prompt.removeprefix(facts.bos_text) if facts and facts.chat else ""
        if (
            chat_tokens
            and raw_tokens
            and (chat_tokens - raw_tokens <= _BARE_TOKENS or shown.strip() == QUESTION)
        ):
            finding = templates.NO_CHAT_TEMPLATE.finding(
                f"A question is {chat_tokens} tokens as a chat and {raw_tokens} as a completion, so the "
                "server puts no template around it. Expect empty answers, or text that runs on from the "
                "question.",
                chat_tokens=chat_tokens,
                raw_tokens=raw_tokens,
            )
            notes.record("template", [finding])
        elif facts:
            self._shown_template(facts, chat_tokens)
        elif chat_tokens:
            self._counted_template(chat_tokens, raw_tokens)
        else:
            notes.skip("this server reports no token counts", "template", "BOS")
        if notes.has_error(templates.NO_CHAT_TEMPLATE, templates.WRONG_CHAT_TEMPLATE):
            return notes.skip("the template has to be right first", "BOS", "stop set")
        return self._stop_set()

    def _shown_template(self, facts: PromptFacts, chat_tokens: int | None) -> None:
        results = self._try_templates(facts)
        found = list(templates.template_findings(facts, self._commands, results))
        # It is no fault where the reference's template comes to the same.
        if _FALLBACK.fullmatch(self._described.chat_template or "") and (
            found or not self._original.template
        ):
            works = results.own_works and "<|im_start|>" in facts.tokens and not has_error(found)
            effect = (
                "Easy questions still work, but the model's own system prompt and tool format are missing."
                if works
                else "That is not the prompt that this model was trained on."
            )
            cause = "llama-server uses its built-in ChatML, as it does when a file has no chat template."
            found = [
                templates.NO_CHAT_TEMPLATE.at("warning" if works else "error").finding(f"{cause} {effect}")
            ]
        self.notes.record("template", found)
        if facts.chat and not has_error(found):
            self.notes.record("BOS", tokens.bos_findings(facts, self._commands))
            # What the server shows of a prompt need not be what it runs.
            shown = len(facts.chat.prompt_ids)
            if facts.bos_comes_from_both and chat_tokens == shown + 1:
                self.notes.findings += _count_findings(shown + 1, shown, "its own tokenizer", bos_twice=True)

    def _counted_template(self, chat_tokens: int, raw_tokens: int | None) -> None:
        notes, original = self.notes, self._original
        bos, eos = original.declared.bos_token or "", original.declared.eos_token or ""
        prompt = None
        with contextlib.suppress(InputError):
            prompt = render(original.template or "", CONVERSATION[:1], {"bos_token": bos, "eos_token": eos})
        if prompt and (source := original.tokenizer):
            adds_bos = raw_tokens == len(source.encode(QUESTION)) + 1 or original.declared.adds_bos
            twice = adds_bos and bool(bos) and prompt.startswith(bos)
            found = _count_findings(chat_tokens, len(source.encode(prompt)), "the reference", bos_twice=twice)
            notes.record("template", found, "by counts alone")
            notes.record("BOS", (), "by counts alone")
        else:
            notes.skip(f"{_NO_TOKENIZER}; give --reference", "template", "BOS")
            if raw_tokens:
                detail = f"there is one, of {chat_tokens - raw_tokens} tokens; it cannot be seen"
                notes.record("template", (), detail)

    def _try_templates(self, facts: PromptFacts) -> TemplateResults:
        """Other templates are tried as completions, and only where the server's own does badly."""
        ours = self.notes.questions
        if not any(symptoms(ours)):
            return TemplateResults(own_works=True)
        for other in facts.alternatives:
            if other.prompt_ids and not (facts.chat and other.prompt == facts.chat.prompt):
                theirs = [self._complete(answer.probe, other, facts) for answer in ours]
                change = f"{other.name}, as a completion"
                self.notes.tried("template", change, ours[0], theirs[0], answers_well(theirs))
                if does_better(theirs, ours, None):
                    return TemplateResults(other, {other.name: True})
        return TemplateResults()

    def _complete(self, probe: Probe, chat: ChatTemplate, facts: PromptFacts) -> Answer:
        ids = tuple(self._worker.tokenizer.encode(chat.prompt.replace(QUESTION, probe.text)))
        ends = tuple(str(facts.tokens[marker]) for marker in tokens.end_markers(chat, facts))
        return self._ask(probe, TurnInput(token_ids=ids, templated=False), stop_tokens=ends)

    def _stop_set(self) -> None:
        """By what happens: llama-server also stops at tokens that it knows by name, and tells nobody."""
        notes, facts, code = self.notes, self._facts, tokens.END_TOKEN_NOT_STOP
        if facts and facts.chat and (markers := tokens.end_markers(facts.chat, facts)):
            for before in notes.questions:
                after = self._complete(before.probe, facts.chat, facts)
                if _runs_past(before, after):
                    notes.tried("stop set", f"stop at {markers[0]}", before, after, True)
                    message = (
                        f'The model ends its turn with "{excerpt(markers[0])}", and the server lets it run '
                        "on past its answer."
                    )
                    return notes.record(
                        "stop set", [code.finding(message, end_token=markers[0], text=before.shown)]
                    )
        for answer in notes.questions:
            if found := _NEXT_TURN.search(answer.output.answer.lstrip()):
                marker = excerpt(found[0].strip())
                message = f'After its answer the model writes "{marker}" and goes on with another turn.'
                return notes.record("stop set", [code.finding(message, text=answer.shown)])
        if any(answer.ended for answer in notes.questions):
            return notes.record("stop set", (), "its turns end")
        for answer in notes.questions:
            if not answer.misses and not answer.is_thinking:
                message = (
                    "The model answers easy questions, but ends none of its turns within "
                    f"{answer.output.token_count} tokens. Unless it is just wordy, the server does not stop "
                    "at its end token."
                )
                return notes.record("stop set", [code.at("warning").finding(message, text=answer.shown)])
        return notes.skip(f"no answer ended within {new_tokens(QUESTION)} tokens", "stop set")

    def _perplexity(self) -> None:
        if not self._facts:
            return self.notes.skip(_NO_TOKENIZER, "perplexity")
        self._progress.status("scoring plain sentences")
        sentences = map(self._worker.tokenizer.encode, SENTENCES)
        spans = [Span(ids=(*self._facts.added_ids, *ids), scored=len(ids) - 1) for ids in sentences]
        try:
            scores = self._worker.within(TIMEOUT_S).call(score, spans).log_probs
        except OvbenchError as error:
            return self.notes.skip(error.cause, "perplexity")
        ours = weights.fluency(scores, SENTENCE_BYTES)
        right = all(answer.sound for answer in self.notes.questions)
        found = list(weights.on_its_own(ours, 0, None, self._commands, answers_right=right or None))
        return self.notes.record("perplexity", found, f"{ours} on plain sentences", failed=bool(found))


def _with_server_remedy(finding: Finding) -> Finding:
    """The remedies for a local model need its files, so a server has its own."""
    remedy = _REMEDIES.get(code_of(finding), finding.remedy)
    return finding.model_copy(update={"remedy": remedy})


def _count_findings(sent: int, expected: int, whose: str, *, bos_twice: bool) -> Iterator[Finding]:
    """`bos_twice` says that the template writes a BOS, and that the tokenizer would add one too."""
    counts = f"The server counts {sent} tokens in a chat prompt of which {whose} makes {expected}"
    if bos_twice and sent == expected + 1:
        message = f"{counts}. The template writes a BOS and the tokenizer adds one, so the model gets two."
        yield tokens.DOUBLE_BOS.finding(message, input_tokens=sent, expected=expected)
    elif sent != expected:
        message = f"{counts}, so it uses another template or adds a system prompt."
        yield templates.WRONG_CHAT_TEMPLATE.at("warning").finding(
            message, input_tokens=sent, expected=expected
        )


def _runs_past(before: Answer, stopped: Answer) -> bool:
    """Whether a request that stops at the end of a turn gives the start of the same text, and less of it."""
    fewer = stopped.output.token_count + 1 < before.output.token_count
    # Not its reasoning, which some formats close with the marker that closes a turn.
    return stopped.good and fewer and before.output.answer.strip().startswith(stopped.shown.strip())
