"""Check that the chat template lays a prompt out as the model was trained.

The rules go by `PromptFacts`, in which `chat` is the template in effect and `alternatives` are others that
might replace it. Each was rendered on the conversation of QUESTION and ANSWER. A "marker" is text such as
<|im_end|>, with which a template opens or closes a turn. The "reference" is the model given as --reference.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ovbench.pipelines.text.checks.facts import ANSWER, MARKER, QUESTION, ChatTemplate, PromptFacts
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.pipelines.text.prompting import common_prefix_length
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import excerpt

_CHAT_MODEL_NAME = re.compile(r"(?<![a-z])instruct(?![a-z])|-it(?![a-z])|\db-chat(?![a-z])", re.IGNORECASE)
_TURN_END_TOKEN = re.compile(r"turn|eot|im_end", re.IGNORECASE)
_CHARACTERS_BEFORE_A_DIFFERENCE = 12

NO_CHAT_TEMPLATE = Code(
    "no-chat-template",
    severity="error",
    symptom="empty",
    cause="A chat model has no chat template, so it gets bare text. This is only info for a base model, or "
    "when `--raw` is used on a chat model.",
    cure="Give a template with `--chat-template FILE`, or repair a copy with `doctor --fix`.",
    check="template",
)
WRONG_CHAT_TEMPLATE = Code(
    "wrong-chat-template",
    severity="error",
    symptom="empty",
    cause="The chat template fails, drops the message, has no generation prompt, uses another model family's "
    "markers, or differs from the reference's. This is only a warning if the markers are foreign but easy "
    "questions still work.",
    cure="Give the right template with `--chat-template FILE`, or repair a copy with `doctor --fix`.",
    check="template",
)
TEMPLATE_CONFLICT = Code(
    "template-conflict",
    severity="warning",
    symptom="empty",
    cause="A template file differs from the template inside `openvino_tokenizer.xml`, which is the one that "
    "is used. Or GenAI's template engine fails on a valid template, or renders it differently from Jinja.",
    cure="Try the template that you want with `--chat-template FILE`. The engine affects only applications.",
    check="template",
)


@dataclass(frozen=True)
class TemplateResults:
    """What `doctor` saw when it ran the model with each template. The defaults say that nothing was run."""

    better: ChatTemplate | None = None
    """Another template with which the model does clearly better."""
    works: dict[str, bool] = field(default_factory=dict)
    """Whether easy questions work with each other template that was run, by its name."""
    own_works: bool = False
    """Whether easy questions work with the template in effect."""
    own_is_likeliest: bool = False
    """Whether the template in effect works, and no other gives a right answer a higher probability.
    That is a sign that the model was tuned on it."""


def template_findings(facts: PromptFacts, commands: Commands, results: TemplateResults) -> Iterator[Finding]:
    """Yield a finding if there is no chat template, or if the one in effect is wrong."""
    chat = facts.chat
    substitute = replacement(facts, results)
    remedy = _remedy(chat, substitute, commands, results)
    evidence = {}
    if substitute:
        evidence = {"replacement": substitute.name, "replacement_prompt": substitute.prompt}
    if chat is None and (sign := _sign_of_chat_tuning(facts, commands, results)):
        yield NO_CHAT_TEMPLATE.finding(
            f"This is a chat model ({sign}), but it has no chat template. It gets bare questions, "
            "and gives empty or poor answers.",
            remedy,
            sign=sign,
            **evidence,
        )
    elif chat is None:
        yield NO_CHAT_TEMPLATE.with_severity("info").finding(
            "There is no chat template, as is normal for a base model: it continues text, "
            "and does not answer questions.",
            "",
        )
    elif reason := _why_wrong(chat, facts, results):
        if results.own_works and not _outright_fault(chat):
            effect = "Easy questions still work."
            code = WRONG_CHAT_TEMPLATE if facts.reference else WRONG_CHAT_TEMPLATE.with_severity("warning")
        else:
            effect = "Expect empty answers, loops or ignored questions."
            code = WRONG_CHAT_TEMPLATE
        yield code.finding(f"The chat template {reason}. {effect}", remedy, prompt=chat.prompt, **evidence)


def overridden_file_findings(facts: PromptFacts, commands: Commands) -> Iterator[Finding]:
    """Yield a finding if a file of the model holds a template that renders unlike the one in effect."""
    chat = facts.chat
    if not chat:
        return
    for template in facts.alternatives:
        if template.kind != "file" or template.continued == chat.continued:
            continue
        remedy = ""
        if template.name.endswith(".jinja"):
            remedy = f"If the file's is the one you want:\n{_run_with_file(template, commands)}"
        yield TEMPLATE_CONFLICT.finding(
            f"{template.name} holds another template than the one in effect, and OpenVINO GenAI "
            "ignores it: the template inside openvino_tokenizer.xml wins over every file.",
            remedy,
            prompt=chat.prompt,
            ignored_prompt=template.prompt,
        )


def raw_prompt_finding() -> Finding:
    return NO_CHAT_TEMPLATE.with_severity("info").finding(
        "--raw sends bare text to a model that has a chat template. The timings hold, but a chat "
        "model may answer badly or not at all.",
        "Leave out --raw to judge its answers.",
    )


def replacement(facts: PromptFacts, results: TemplateResults) -> ChatTemplate | None:
    """Choose the template that should replace the one in effect, or return None if all others are faulty.

    The reference's comes first, then one that was seen to do better, and then the most trusted other one.
    """
    for template in facts.alternatives:
        # One of the kind "bos" is the template in effect again, with only its first token mended.
        if template.kind == "bos" or _outright_fault(template) or facts.leading_bos(template.prompt_ids) > 1:
            continue
        if template.kind == "reference":
            return template
        if results.better:
            return results.better
        if not _foreign_markers(template, facts):
            return template
    return None


def first_difference(found: str, expected: str) -> str:
    """Quote two texts from a little before the place where they first differ."""
    start = max(0, common_prefix_length(found, expected) - _CHARACTERS_BEFORE_A_DIFFERENCE)
    return f'it has "{excerpt(found[start:], 48)}" for "{excerpt(expected[start:], 48)}"'


def _remedy(
    chat: ChatTemplate | None, substitute: ChatTemplate | None, commands: Commands, results: TemplateResults
) -> str:
    """Say how to mend a missing or wrong template. `substitute` is the one that would replace `chat`."""
    if chat and chat.kind == "option":
        return "Correct that file, or use the model's own template."
    if substitute is None:
        return commands.fix_from_original()
    # A widespread format is only a stand-in for the original's template.
    was_seen_to_fail = results.works.get(substitute.name) is False
    if substitute.kind == "format" and (commands.origin or was_seen_to_fail):
        return commands.fix_from_original()
    if substitute.kind == "file" and substitute.name.endswith(".jinja"):
        return f"Use the folder's other template:\n{_run_with_file(substitute, commands)}\n{commands.fix()}"
    return commands.fix()


def _run_with_file(template: ChatTemplate, commands: Commands) -> str:
    """Return the command that runs the model with a template file of its own folder."""
    return commands.run("--chat-template", str(commands.folder / template.name))


def _why_wrong(chat: ChatTemplate, facts: PromptFacts, results: TemplateResults) -> str | None:
    """Complete the sentence "The chat template ..." with what is wrong with it, or return None."""
    if fault := _outright_fault(chat):
        return fault
    if facts.reference and not facts.reference.error:
        rendered = facts.without_bos(chat.continued)
        expected = facts.without_bos(facts.reference.continued)
        if rendered == expected:
            return None
        return f"is not the reference's: {first_difference(rendered, expected)}"
    foreign = _foreign_markers(chat, facts)
    if foreign and not results.own_is_likeliest:
        return (
            f"writes {' and '.join(foreign[:2])}, which this vocabulary lacks, though the model's own tokens "
            f"are those of the {facts.native_formats[0].name} format"
        )
    if results.better:
        return f"does not suit the model, which does clearly better with {results.better.name}"
    return None


def _outright_fault(chat: ChatTemplate) -> str | None:
    """Say what is wrong with a template whatever the model, or return None."""
    if chat.error:
        return f"cannot be used: {chat.error.rstrip('.')}"
    if QUESTION not in chat.prompt:
        return "leaves out the user's message"
    if chat.missing_header:
        return f'has no generation prompt: the prompt should end with "{excerpt(chat.missing_header)}"'
    return None


def _foreign_markers(chat: ChatTemplate, facts: PromptFacts) -> list[str]:
    """List the markers that a template writes although they are not tokens of this model.

    A marker that is several tokens is no fault by itself. So the list is empty unless the model was trained
    on a known format, and the template does not use that format.
    """
    native_formats = facts.native_formats
    if not native_formats:
        return []
    if any(turn_format.user.strip() in chat.prompt for turn_format in native_formats):
        return []
    written = MARKER.findall(chat.continued.replace(ANSWER, ""))
    return [marker for marker in dict.fromkeys(written) if marker not in facts.tokens]


def _sign_of_chat_tuning(facts: PromptFacts, commands: Commands, results: TemplateResults) -> str | None:
    """Name a sign that a model without a template was tuned for chat, or return None if there is none."""
    if facts.reference:
        return "the reference has a template"
    if results.better:
        return f"it answers and ends its turn in {results.better.name}"
    if _TURN_END_TOKEN.search(facts.eos_text):
        return f'its end token is "{facts.eos_text}"'
    for name in (commands.origin, commands.name):
        if name and _CHAT_MODEL_NAME.search(name):
            return f"it is called {name}"
    return None
