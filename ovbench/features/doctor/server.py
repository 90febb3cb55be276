"""Examine a model that only a server can be asked about."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ovbench.features.doctor import server_signs as servers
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
from ovbench.features.doctor.model import Original
from ovbench.features.doctor.notes import LOOP_BREAKERS, Notes, failed, not_checked, passed
from ovbench.features.doctor.server_signs import read_server
from ovbench.features.doctor.session import TIMEOUT_S
from ovbench.features.doctor.source import render_with_jinja
from ovbench.features.quality.worker import score
from ovbench.pipelines.text.checks import templates
from ovbench.pipelines.text.checks import tokens as bos
from ovbench.pipelines.text.checks import tokens as stops
from ovbench.pipelines.text.checks.facts import QUESTION, Chat, Reading
from ovbench.pipelines.text.checks.remedies import Commands, has_error
from ovbench.pipelines.text.checks.settings import overflow_finding
from ovbench.pipelines.text.checks.templates import Contest
from ovbench.pipelines.text.checks.tokens import tokenizer_findings
from ovbench.pipelines.text.protocols import Span
from ovbench.schema.backend import Prepared
from ovbench.schema.case import Message, Prompt, Workload
from ovbench.schema.errors import OvbenchError
from ovbench.schema.progress import Progress
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker, WorkerLostError

_NO_TOKENIZER = "this server does not lend its tokenizer"
_UNSEEN = {
    "files": "a server's files cannot be seen",
    "versions": "they are the server's own",
    "sampling defaults": "a server's are not read; ovbench sends its own",
    "weights": "a server's tensors cannot be read",
    "perplexity": "a server is scored only to explain bad answers; use `ovbench quality`",
    "quantization": "for a server, use `ovbench quality --reference`",
    "device": "the server chose it",
}


@dataclass(frozen=True)
class _Count:
    """The tokens of QUESTION as the server reports them; None where it does not."""

    chat: int | None
    raw: int | None


class ServerExamination:
    def __init__(self, worker: Worker, original: Original, commands: Commands, progress: Progress) -> None:
        """`worker` is open on the server."""
        self._worker, self._original, self._commands, self._progress = worker, original, commands, progress
        self._described = worker.backend.describe()
        assert self._described.server
        self._served = self._described.server
        self._reading: Reading | None = None
        self.notes = Notes(checks={name: not_checked(name, why) for name, why in _UNSEEN.items()})

    def run(self, prompts: Sequence[str]) -> None:
        try:
            self._progress.status("questioning the server's tokenizer and template")
            if self._served.has_tokenizer:
                self._reading = read_server(self._worker, self._served, self._original)
            self._tokenizer()
            self._progress.status("asking the server")
            if count := self._count_question():
                self._ask_all(prompts)
                self._prompt_format(count)
                self._judge_answers()
        except OvbenchError as error:
            self.notes.findings.append(servers.failure_finding(error.cause))
        self.notes.findings = list(map(servers.for_a_server, self.notes.findings))

    def _ask(
        self, probe: Probe, prepared: Prepared | None = None, **changes: Any
    ) -> tuple[Answer, int | None]:
        """As a chat unless told, with the prompt's tokens as the server counted them."""
        workload = Workload(
            prompt=Prompt(id="probe", turns=(probe.text,)), max_new_tokens=probe.new_tokens, **changes
        )
        chat = Prepared(token_ids=(), templated=True, messages=(Message(role="user", content=probe.text),))
        made = self._worker.within(TIMEOUT_S).call(calls.generate, workload, prepared or chat).payload
        estimated = made.exchange and made.exchange.counts_estimated
        return Answer(probe, made.outputs[0], made.outputs[0].text), None if estimated else made.input_tokens

    def _raw_tokens(self, text: str) -> int | None:
        try:
            return self._ask(Probe(text, (), 1), Prepared(token_ids=(), templated=False, text=text))[1]
        except WorkerLostError:
            raise
        except OvbenchError:
            # Many servers have only the chat endpoint.
            return None

    def _count_question(self) -> _Count | None:
        """None where the server cannot chat for want of a template."""
        raw = self._raw_tokens(QUESTION)
        try:
            return _Count(self._ask(Probe(QUESTION, (), 1))[1], raw)
        except OvbenchError as error:
            if raw is None or "template" not in error.cause.lower():
                raise
            self.notes.record(passed("template"), [servers.refusal_finding(error.cause)])
            return None

    def _ask_all(self, prompts: Sequence[str]) -> None:
        holds, too_long = self._served.model.context_length, []
        lead = len(self._reading.chat.prompt_ids) if self._reading and self._reading.chat else 0
        for text in dict.fromkeys([*prompts, *QUESTIONS]):
            tokens = (
                lead + len(self._worker.tokenizer.encode(text)) - len(self._worker.tokenizer.encode(QUESTION))
                if lead
                else 0
            )
            if holds and tokens >= holds:
                too_long.append(overflow_finding(text, tokens, holds))
            else:
                room = min(new_tokens(text), holds - tokens) if holds else new_tokens(text)
                answer, _ = self._ask(Probe(text, (), room, QUESTIONS.get(text), templated=True))
                self.notes.answers = (*self.notes.answers, answer)
        unknown = not_checked("context", "this server does not say how long it is")
        self.notes.record(passed("context", f"{holds:,} tokens") if holds else unknown, too_long)

    def _tokenizer(self) -> None:
        source = self._original.tokenizer
        if source is None:
            why = "the reference's cannot be read" if self._commands.reference else "needs --reference"
            self.notes.skip(why, "tokenizer")
        elif self._reading:
            found = tokenizer_findings(self._reading, self._commands, has_source=True)
            self.notes.record(passed("tokenizer", f"agrees with {source.name}"), found)
        elif None in (sent := [self._raw_tokens(text) for text in (*EVERYDAY, *SENTENCES)]):
            self.notes.skip(f"{_NO_TOKENIZER}, or count a completion's tokens", "tokenizer")
        else:
            counts = [
                (text, count or 0, len(source.encode(text)))
                for text, count in zip((*EVERYDAY, *SENTENCES), sent, strict=True)
            ]
            # A BOS is one more in every text.
            bos_tokens = int(all(count > expected for _, count, expected in counts))
            wrong = [
                (text, count - bos_tokens, own) for text, count, own in counts if count - bos_tokens != own
            ]
            check = passed("tokenizer", f"by counts alone, since {_NO_TOKENIZER}")
            self.notes.record(check, [servers.token_count_finding(*one) for one in wrong[:1]])

    def _prompt_format(self, count: _Count) -> None:
        if self.notes.has_error("tokenizer-mismatch"):
            return self.notes.skip("the tokenizer has to be right first", "template", "BOS", "stop set")
        if (
            count.chat
            and count.raw
            and (found := [*servers.bare_chat_findings(count.chat, count.raw, self._reading)])
        ):
            self.notes.record(passed("template"), found)
        elif self._reading:
            self._shown_template(self._reading, count)
        else:
            self._counted_template(count)
        if self.notes.has_error("no-chat-template", "wrong-chat-template"):
            return self.notes.skip("the template has to be right first", "BOS", "stop set")
        return self._stop_set()

    def _shown_template(self, reading: Reading, count: _Count) -> None:
        contest = self._contest(reading)
        found = list(templates.template_findings(reading, self._commands, contest))
        # It is no fault where the reference's template comes to the same.
        if servers.is_fallback(self._described.chat_template) and (found or not self._original.template):
            works = contest.own_works and "<|im_start|>" in reading.tokens and not has_error(found)
            found = [servers.fallback_finding(works=works)]
        self.notes.record(passed("template"), found)
        if has_error(found) or not reading.chat:
            return
        found = list(bos.bos_findings(reading, self._commands))
        if count.chat and not found:
            ids = reading.chat.prompt_ids
            twice = reading.leading_bos(ids) == 1 == reading.leading_bos(reading.added_ids)
            # What the server shows of a prompt need not be what it runs.
            counted_so = servers.count_findings(count.chat, len(ids), "its own tokenizer", bos_twice=twice)
            found = [one for one in counted_so if one.code == "double-bos"]
        self.notes.record(passed("BOS"), found)

    def _counted_template(self, count: _Count) -> None:
        source, template, declared = (
            self._original.tokenizer,
            self._original.template,
            self._original.declared,
        )
        ends = (declared.bos_token or "", declared.eos_token or "")
        prompt = template and render_with_jinja(template, [Message(role="user", content=QUESTION)], *ends)
        if not count.chat:
            self.notes.skip("this server reports no token counts", "template", "BOS")
        elif source and prompt:
            adds_bos = count.raw == len(source.encode(QUESTION)) + 1 or declared.adds_bos
            twice = adds_bos and prompt.startswith(declared.bos_token or "\0")
            found = servers.count_findings(
                count.chat, len(source.encode(prompt)), "the reference", bos_twice=twice
            )
            self.notes.record(passed("template", "by counts alone"))
            self.notes.record(passed("BOS", "by counts alone"), found)
        else:
            self.notes.skip(f"{_NO_TOKENIZER}; give --reference", "template", "BOS")
            if count.raw:
                self.notes.record(
                    passed("template", f"there is one, of {count.chat - count.raw} tokens; it cannot be seen")
                )

    def _contest(self, reading: Reading) -> Contest:
        """Other templates are tried as completions, and only where the server's own does badly."""
        ours = self.notes.questions
        if not any(symptoms(ours)):
            return Contest(own_works=True)
        for rival in reading.alternatives:
            if rival.prompt_ids and not (reading.chat and rival.prompt == reading.chat.prompt):
                theirs = [self._complete(answer.probe, rival, reading) for answer in ours]
                change = f"{rival.name}, as a completion"
                self.notes.tried("template", change, ours[0], theirs[0], answers_well(theirs))
                if does_better(theirs, ours, None):
                    return Contest(rival, {rival.name: True})
        return Contest()

    def _complete(self, probe: Probe, chat: Chat, reading: Reading) -> Answer:
        ids = tuple(self._worker.tokenizer.encode(chat.prompt.replace(QUESTION, probe.text)))
        ends = tuple(str(reading.tokens[marker]) for marker in stops.end_markers(chat, reading))
        return self._ask(probe, Prepared(token_ids=ids, templated=False), stop_tokens=ends)[0]

    def _stop_set(self) -> None:
        """By what happens: llama-server also stops at tokens that it knows by name, and tells nobody."""
        reading, questions = self._reading, self.notes.questions
        if reading and reading.chat and (markers := stops.end_markers(reading.chat, reading)):
            for before in questions:
                after = self._complete(before.probe, reading.chat, reading)
                if servers.runs_past(before, after):
                    self.notes.tried("stop set", f"stop at {markers[0]}", before, after, True)
                    return self.notes.record(
                        passed("stop set"), [servers.overrun_finding(before, markers[0])]
                    )
        found = [one for answer in questions for one in servers.next_turn_findings(answer)][:1]
        if found or any(answer.ended for answer in questions):
            return self.notes.record(passed("stop set", "its turns end"), found)
        answered = [one for one in questions if not one.misses and not one.is_thinking]
        check = not_checked("stop set", f"no answer ended within {new_tokens(QUESTION)} tokens")
        return self.notes.record(check, map(servers.endless_finding, answered[:1]))

    def _perplexity(self) -> None:
        if not self._reading:
            return self.notes.skip(_NO_TOKENIZER, "perplexity")
        self._progress.status("scoring plain sentences")
        start, sentences = (
            self._reading.added_ids,
            [self._worker.tokenizer.encode(text) for text in SENTENCES],
        )
        try:
            spans = [Span(ids=(*start, *ids), scored=len(ids) - 1) for ids in sentences]
            scores = self._worker.within(TIMEOUT_S).call(score, spans).log_probs
        except OvbenchError as error:
            return self.notes.skip(error.cause, "perplexity")
        ours = weights.fluency(scores, SENTENCE_BYTES)
        right = all(answer.sound for answer in self.notes.questions)
        found = list(weights.on_its_own(ours, 0, None, self._commands, answers_right=right or None))
        return self.notes.record(
            (failed if found else passed)("perplexity", f"{ours} on plain sentences"), found
        )

    def _judge_answers(self) -> None:
        # llama-server scores at decoding speed, which for a large model takes minutes.
        if any(symptoms(self.notes.answers)) and not self.notes.explained:
            self._perplexity()
        # A plain server ignores a penalty.
        breakers = ["temperature"] if self._served.kind == "plain" else LOOP_BREAKERS
        self.notes.judge_answers(
            lambda probe, **changes: self._ask(probe, **changes)[0], self._commands, breakers
        )
