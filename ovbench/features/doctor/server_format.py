"""Check how a server frames its prompts: its chat template, its BOS token and its stop set.

The stop set is the set of end tokens, at which generation stops. A marker is a special token of a template,
such as <|im_end|>. `facts` say what the server's tokenizer and template do, and are None if it does not
tokenize on request. `chat_tokens` and `raw_tokens` are the prompt tokens that it reports for QUESTION, an
easy question, as a chat and as a completion without a template. They are None if it reports none. Each
check writes into `notes`, with `record` or `skip`.
"""

import re
from collections.abc import Iterator

from ovbench.features.doctor.answers import (
    Answer,
    Probe,
    answers_well,
    bad_answers,
    new_tokens,
    other_template_is_better,
)
from ovbench.features.doctor.model import Reference
from ovbench.features.doctor.notes import Notes
from ovbench.features.doctor.server_client import ServerClient
from ovbench.pipelines.text.chat_template import render
from ovbench.pipelines.text.checks import templates, tokens
from ovbench.pipelines.text.checks.facts import QUESTION, ChatTemplate, PromptFacts
from ovbench.pipelines.text.checks.quick import CONVERSATION
from ovbench.pipelines.text.checks.remedies import Commands, has_error
from ovbench.pipelines.text.checks.templates import TemplateResults
from ovbench.schema.backend import TurnInput
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding
from ovbench.schema.text import excerpt

NO_TOKENIZER = "this server does not lend its tokenizer"
# A server leaves special tokens out of the text, so only the role's name is left of a new turn.
_NEXT_TURN = re.compile(
    r"(?:<\|(?:im_end|eot_id|end)\|>|<end_of_turn>|</s>"
    r"|\n(?:user|assistant|model)\n|\n(?:### )?(?:User|Human):)(?=\s*\S)"
)
# As few as two extra tokens can be a whole template: [INST] and [/INST].
_MOST_EXTRA_TOKENS_WITHOUT_TEMPLATE = 1
# The bare ChatML that llama-server silently uses for a file that has no template.
_FALLBACK_TEMPLATE = re.compile(
    r"\{%- for message in messages -%\}\n  \{\{- '<\|im_start\|>'.{,200}", re.DOTALL
)


class ServerFormatChecks:
    """The checks "template", "BOS" and "stop set". They need the server's answers to be in `notes` first."""

    def __init__(
        self,
        client: ServerClient,
        facts: PromptFacts | None,
        reference: Reference,
        commands: Commands,
        notes: Notes,
    ) -> None:
        self._client = client
        self._facts = facts
        self._reference = reference
        self._commands = commands
        self._notes = notes

    def run(self, chat_tokens: int | None, raw_tokens: int | None) -> None:
        """Make the three checks. An error in the tokenizer or the template hides those that come after it."""
        notes = self._notes
        if notes.has_error(tokens.TOKENIZER_MISMATCH):
            notes.skip("the tokenizer has to be right first", "template", "BOS", "stop set")
            return

        if chat_tokens and raw_tokens and self._applies_no_template(chat_tokens, raw_tokens):
            finding = templates.NO_CHAT_TEMPLATE.finding(
                f"A question is {chat_tokens} tokens as a chat and {raw_tokens} as a completion, so the "
                "server puts no template around it. Expect empty answers, or text that runs on from the "
                "question.",
                chat_tokens=chat_tokens,
                raw_tokens=raw_tokens,
            )
            notes.record("template", [finding])
        elif self._facts:
            self._check_visible_template(self._facts, chat_tokens)
        elif chat_tokens:
            self._check_template_by_counts(chat_tokens, raw_tokens)
        else:
            notes.skip("this server reports no token counts", "template", "BOS")

        if notes.has_error(templates.NO_CHAT_TEMPLATE, templates.WRONG_CHAT_TEMPLATE):
            notes.skip("the template has to be right first", "BOS", "stop set")
        else:
            self._check_stop_set()

    def _applies_no_template(self, chat_tokens: int, raw_tokens: int) -> bool:
        """Tell whether a chat is hardly longer than a completion, or its prompt is the bare question."""
        if chat_tokens - raw_tokens <= _MOST_EXTRA_TOKENS_WITHOUT_TEMPLATE:
            return True
        facts = self._facts
        if not facts or not facts.chat:
            return False
        return facts.chat.prompt.removeprefix(facts.bos_text).strip() == QUESTION

    def _check_visible_template(self, facts: PromptFacts, chat_tokens: int | None) -> None:
        """Check the template and the BOS on a server that shows the prompt which it makes of a chat."""
        results = self._try_templates(facts)
        findings = list(templates.template_findings(facts, self._commands, results))
        uses_fallback = _FALLBACK_TEMPLATE.fullmatch(self._client.description.chat_template or "")
        # The fallback is no fault where the reference's template comes to the same.
        agrees_with_reference = self._reference.template and not findings
        if uses_fallback and not agrees_with_reference:
            works = results.own_works and "<|im_start|>" in facts.tokens and not has_error(findings)
            findings = [_fallback_finding(works)]
        self._notes.record("template", findings)
        if not facts.chat or has_error(findings):
            return

        self._notes.record("BOS", tokens.bos_findings(facts, self._commands))
        # What the server shows of a prompt need not be what it runs.
        shown_tokens = len(facts.chat.prompt_ids)
        if facts.bos_comes_from_both and chat_tokens == shown_tokens + 1:
            self._notes.findings += _count_findings(
                chat_tokens, shown_tokens, "its own tokenizer", may_double_bos=True
            )

    def _check_template_by_counts(self, chat_tokens: int, raw_tokens: int | None) -> None:
        """Compare the length of the server's chat prompt with that of the reference's, if there is one."""
        notes = self._notes
        prompt = self._reference_prompt()
        tokenizer = self._reference.tokenizer
        if not prompt or not tokenizer:
            notes.skip(f"{NO_TOKENIZER}; give --reference", "template", "BOS")
            if raw_tokens:
                detail = f"there is one, of {chat_tokens - raw_tokens} tokens; it cannot be seen"
                notes.record("template", detail=detail)
            return

        declared = self._reference.declared
        tokenizer_adds_bos = raw_tokens == len(tokenizer.encode(QUESTION)) + 1 or declared.adds_bos
        bos = declared.bos_token or ""
        template_writes_bos = bos != "" and prompt.startswith(bos)
        findings = _count_findings(
            chat_tokens,
            len(tokenizer.encode(prompt)),
            "the reference",
            may_double_bos=tokenizer_adds_bos and template_writes_bos,
        )
        notes.record("template", findings, "by counts alone")
        notes.record("BOS", detail="by counts alone")

    def _reference_prompt(self) -> str:
        """Render QUESTION in the reference's template. Return "" if there is none, or it does not render."""
        declared = self._reference.declared
        named_tokens = {"bos_token": declared.bos_token or "", "eos_token": declared.eos_token or ""}
        try:
            return render(self._reference.template or "", CONVERSATION[:1], named_tokens)
        except InputError:
            return ""

    def _try_templates(self, facts: PromptFacts) -> TemplateResults:
        """If the easy questions get bad answers, ask them in each other template until one does better."""
        own_answers = self._notes.question_answers
        if not bad_answers(own_answers):
            return TemplateResults(own_works=not all(answer.is_unjudged for answer in own_answers))
        own_prompt = facts.chat.prompt if facts.chat else None
        for template in facts.alternatives:
            if not template.prompt_ids or template.prompt == own_prompt:
                continue
            answers = [self._ask_as_completion(answer.probe, template, facts) for answer in own_answers]
            change = f"{template.name}, as a completion"
            cured = answers_well(answers)
            self._notes.add_experiment("template", change, own_answers[0], answers[0], cured)
            if other_template_is_better(answers, own_answers, lead=None):
                return TemplateResults(better=template, works={template.name: True})
        return TemplateResults()

    def _ask_as_completion(self, probe: Probe, template: ChatTemplate, facts: PromptFacts) -> Answer:
        """Put a probe into a template here, and have the server complete it up to that template's end."""
        prompt = template.prompt.replace(QUESTION, probe.text)
        completion = TurnInput(token_ids=tuple(self._client.encode(prompt)), templated=False)
        end_markers = tokens.end_markers(template, facts)
        stop_tokens = tuple(str(facts.tokens[marker]) for marker in end_markers)
        return self._client.ask(probe, completion, stop_tokens=stop_tokens)

    def _check_stop_set(self) -> None:
        """Judge by its answers whether the server stops at the end of a turn.

        Its stated end tokens would not do: llama-server also stops at tokens that it knows by name, and tells
        nobody.
        """
        notes = self._notes
        if finding := self._try_stopping_at_end_marker() or self._next_turn_finding():
            notes.record("stop set", [finding])
        elif any(answer.ended for answer in notes.question_answers):
            notes.record("stop set", detail="its turns end")
        elif finding := self._endless_answer_finding():
            notes.record("stop set", [finding])
        else:
            limits = [answer.probe.new_tokens for answer in notes.question_answers]
            limit = max(limits, default=new_tokens(QUESTION))
            notes.skip(f"no answer ended within {limit} tokens", "stop set")

    def _try_stopping_at_end_marker(self) -> Finding | None:
        """Ask each question again with the end markers as stop tokens, and report one that ends sooner."""
        facts = self._facts
        if not facts or not facts.chat:
            return None
        markers = tokens.end_markers(facts.chat, facts)
        if not markers:
            return None
        for before in self._notes.question_answers:
            after = self._ask_as_completion(before.probe, facts.chat, facts)
            if _runs_past(before, after):
                self._notes.add_experiment("stop set", f"stop at {markers[0]}", before, after, cured=True)
                message = (
                    f'The model ends its turn with "{excerpt(markers[0])}", and the server lets it run '
                    "on past its answer."
                )
                return tokens.END_TOKEN_NOT_STOP.finding(message, end_token=markers[0], text=before.shown)
        return None

    def _next_turn_finding(self) -> Finding | None:
        """Report the first answer whose text goes on into another turn, or return None."""
        for answer in self._notes.question_answers:
            if match := _NEXT_TURN.search(answer.output.answer.lstrip()):
                marker = excerpt(match[0].strip())
                message = f'After its answer the model writes "{marker}" and goes on with another turn.'
                return tokens.END_TOKEN_NOT_STOP.finding(message, text=answer.shown)
        return None

    def _endless_answer_finding(self) -> Finding | None:
        """Report the first answer that is right and had room to end, given that none of them ended."""
        for answer in self._notes.question_answers:
            if answer.is_right and not answer.lacks_room:
                message = (
                    "The model answers easy questions, but ends none of its turns within "
                    f"{answer.output.token_count} tokens. Unless it is just wordy, the server does not stop "
                    "at its end token."
                )
                return tokens.END_TOKEN_NOT_STOP.with_severity("warning").finding(message, text=answer.shown)
        return None


def _fallback_finding(works: bool) -> Finding:
    cause = "llama-server uses its built-in ChatML, as it does when a file has no chat template."
    if works:
        effect = "Easy questions still work, but the model's own system prompt and tool format are missing."
        return templates.NO_CHAT_TEMPLATE.with_severity("warning").finding(f"{cause} {effect}")
    effect = "That is not the prompt that this model was trained on."
    return templates.NO_CHAT_TEMPLATE.with_severity("error").finding(f"{cause} {effect}")


def _count_findings(
    counted: int, expected: int, expected_by: str, *, may_double_bos: bool
) -> Iterator[Finding]:
    """Report a chat prompt in which the server counts other than the `expected` number of tokens.

    `may_double_bos` says that the template writes a BOS, and that the tokenizer would add one too.
    """
    counts = f"The server counts {counted} tokens in a chat prompt of which {expected_by} makes {expected}"
    if may_double_bos and counted == expected + 1:
        message = f"{counts}. The template writes a BOS and the tokenizer adds one, so the model gets two."
        yield tokens.DOUBLE_BOS.finding(message, input_tokens=counted, expected=expected)
    elif counted != expected:
        message = f"{counts}, so it uses another template or adds a system prompt."
        yield templates.WRONG_CHAT_TEMPLATE.with_severity("warning").finding(
            message, input_tokens=counted, expected=expected
        )


def _runs_past(answer: Answer, stopped: Answer) -> bool:
    """Tell whether `answer` begins like `stopped`, which ended with its turn, and then goes on."""
    is_longer = answer.output.token_count > stopped.output.token_count + 1
    # `output.answer` leaves out the thought, which some formats close with the marker that ends a turn.
    begins_alike = answer.output.answer.strip().startswith(stopped.output.answer.strip())
    return stopped.sound_and_ended and is_longer and begins_alike
