"""Check how a local model's prompts are framed: its chat template, its BOS token and its stop set.

The stop set is the set of end tokens, at which generation stops. A marker is a special token of a template,
such as <|im_end|>. Each check writes into `notes`: `record` if it was made, and `skip` if it was not. Where a
`session` with the running model is given, experiments confirm what the files suggest.
"""

import math
from collections.abc import Sequence

from ovbench.features.doctor import rules
from ovbench.features.doctor.answers import Answer, answers_well, bad_answers, other_template_is_better
from ovbench.features.doctor.model import InspectedModel
from ovbench.features.doctor.notes import Notes
from ovbench.features.doctor.session import ProbeSession, Scores
from ovbench.pipelines.text.checks import templates, tokens
from ovbench.pipelines.text.checks.facts import ChatTemplate
from ovbench.pipelines.text.checks.remedies import has_error
from ovbench.pipelines.text.checks.templates import TemplateResults
from ovbench.schema.finding import Finding
from ovbench.schema.text import excerpt

_PRE_TOKENIZER_KEY = "tokenizer.ggml.pre"


class PromptFormatChecks:
    """The checks "template", "BOS" and "stop set". They need the model's answers to be in `notes` first."""

    def __init__(self, inspected: InspectedModel, notes: Notes) -> None:
        self._inspected = inspected
        self._facts = inspected.facts
        self._commands = inspected.commands
        self._notes = notes
        self.template_results = TemplateResults()
        """What running other chat templates has shown."""

    def run(self, session: ProbeSession | None, scores: Scores) -> None:
        """Make the three checks. An error in the tokenizer or the template hides those that come after it."""
        notes = self._notes
        facts = self._facts
        # A tokenizer that only splits words wrongly still encodes markers rightly, so the checks go on.
        if notes.has_error(tokens.TOKENIZER_MISMATCH) and not self._misreads_word_splitting():
            notes.skip("the tokenizer has to be right first", "template", "BOS", "stop set")
            return

        if session:
            self.template_results = self._try_templates(session, scores.template_leads)
        template_findings = list(templates.template_findings(facts, self._commands, self.template_results))
        notes.record("template", template_findings)
        if not facts.chat:
            notes.skip("there is none", "template")
        if has_error(template_findings):
            notes.skip("the template has to be right first", "BOS", "stop set")
            return
        notes.findings += templates.overridden_file_findings(facts, self._commands)
        notes.findings += rules.engine_findings(self._inspected.engine_fault)

        notes.record("BOS", tokens.bos_findings(facts, self._commands, needed=scores.needs_bos))
        notes.findings += rules.double_bos_risk_findings(facts)
        self._check_stop_set(session)

    def _misreads_word_splitting(self) -> bool:
        """Tell whether the runtime is known to misread a GGUF file's rule for splitting text into words."""
        for finding in self._notes.findings:
            if _PRE_TOKENIZER_KEY in finding.evidence.get("misread", ()):
                return True
        return False

    def _try_templates(self, session: ProbeSession, leads: dict[str, float]) -> TemplateResults:
        """Ask the easy questions in each other template, until one does better than the model's own.

        `leads` has, by template name, the gain over the model's own in a right answer's log-probability.
        A template is not tried if the questions, in it or in the model's own, are too long for the context.
        """
        chat = self._inspected.chat
        other_templates = self._inspected.other_templates
        own_answers = self._notes.question_answers
        if other_templates and not chat:
            raw_questions = self._inspected.questions(None)
            own_answers = [session.ask(probe) for probe in raw_questions if probe.fits]
        # Without an answer of its own to judge, no other template can be said to do better.
        if all(answer.is_unjudged for answer in own_answers):
            return TemplateResults()
        if any(answer.output.thinking_tokens for answer in own_answers):
            # A model that thinks first finds an answer unlikely right after its prompt, and that is no fault.
            leads = {}

        works_by_name: dict[str, bool] = {}
        for template in other_templates:
            probes = self._inspected.questions(template)
            if not all(probe.fits for probe in probes):
                continue
            end_ids = self._end_ids(template)
            stop_tokens = tuple(str(token) for token in end_ids)
            answers = [session.ask(probe, stop_tokens=stop_tokens) for probe in probes]
            if all(answer.is_unjudged for answer in answers):
                continue
            works = answers_well(answers)
            works_by_name[template.name] = works
            if chat:
                is_better = other_template_is_better(answers, own_answers, leads.get(template.name))
            else:
                # Without a template to beat, the sign of a chat model is that it ends its turn in this one.
                is_better = works and any(answer.ids[-1] in end_ids for answer in answers)

            index = _index_to_show(own_answers)
            needed_no_cure = answers_well(own_answers) and not is_better
            cured = None if needed_no_cure else works
            self._notes.add_experiment("template", template.name, own_answers[index], answers[index], cured)
            if is_better:
                return TemplateResults(better=template, works=works_by_name)

        own_works = chat is not None and not bad_answers(own_answers)
        own_is_likeliest = own_works and all(lead <= 0 for lead in leads.values())
        return TemplateResults(works=works_by_name, own_works=own_works, own_is_likeliest=own_is_likeliest)

    def _end_ids(self, template: ChatTemplate) -> list[int]:
        """Return the ids of the markers that end an answer in a template, as far as the model has them."""
        ids = [self._facts.true_id(marker) for marker in tokens.end_markers(template, self._facts)]
        vocab_size = self._facts.vocab_size or math.inf
        return [token for token in ids if token < vocab_size]

    def _check_stop_set(self, session: ProbeSession | None) -> None:
        facts = self._facts
        if session:
            findings = self._try_stop_set(session)
        else:
            findings = list(tokens.stop_findings(facts, self._commands))
        findings += tokens.ordinary_stop_findings(facts, self._commands)
        if not findings:
            findings = list(rules.stale_file_findings(facts))
        end_tokens = " ".join(excerpt(text) for text in facts.stops.values())
        self._notes.record("stop set", findings, end_tokens)

    def _try_stop_set(self, session: ProbeSession) -> list[Finding]:
        """Judge by the model's answers whether generation stops where the template ends a turn."""
        facts = self._facts
        chat = self._inspected.chat
        if chat is None:
            return []
        if not tokens.end_markers(chat, facts):
            return self._try_stop_string(session, chat)
        marker = tokens.end_marker_not_in_stops(facts)
        if marker is None:
            return []

        marker_id = facts.true_id(marker)
        answers = self._notes.answers
        for answer in answers:
            # Some formats close a thought with the marker that also ends a turn.
            if marker_id in answer.ids[answer.output.thinking_tokens : -1]:
                after = session.ask(answer.probe, stop_tokens=(str(marker_id),))
                self._notes.add_experiment("stop set", f"stop at {marker}", answer, after, cured=after.ended)
                return list(tokens.stop_findings(facts, self._commands, overruns=True))

        if tokens.only_opens_a_turn(marker, chat) and any(answer.ended for answer in answers):
            return []
        # No answer ran past the marker. One that was cut off might yet have, so that is unknown (None).
        all_ended = all(answer.ended for answer in answers)
        overruns = False if all_ended else None
        return list(tokens.stop_findings(facts, self._commands, overruns=overruns))

    def _try_stop_string(self, session: ProbeSession, chat: ChatTemplate) -> list[Finding]:
        """Look for an answer that runs past the plain text with which a template ends a turn."""
        first_line, _, _ = chat.between_turns.strip().partition("\n")
        stop_string = first_line.strip()
        if not stop_string:
            return []
        for answer in self._notes.answers:
            _, _, overrun = answer.output.answer.partition(stop_string)
            if not overrun.strip():
                continue
            after = session.ask(answer.probe, stop_strings=(stop_string,))
            change = f"stop at the text {stop_string}"
            self._notes.add_experiment("stop set", change, answer, after, cured=after.ended)
            finding = tokens.END_TOKEN_NOT_STOP.with_severity("warning").finding(
                f'The model wrote "{excerpt(stop_string)}", which follows an answer in its template, and '
                "went on. That is plain text to this tokenizer, so no stop token can catch it.",
                f"Stop at that text:\n{self._commands.run('--stop-string', stop_string)}",
                stop_string=stop_string,
            )
            return [finding]
        return []


def _index_to_show(answers: Sequence[Answer]) -> int:
    """Return the index of the first answer that is not sound, or 0 if all are."""
    for index, answer in enumerate(answers):
        if not answer.sound:
            return index
    return 0
