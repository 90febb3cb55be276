"""Is the prompt laid out as the model was trained?"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ovbench.pipelines.text.checks.facts import ANSWER, MARKER, QUESTION, ChatTemplate, PromptFacts
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import excerpt

_TUNED_NAME = re.compile(r"(?<![a-z])instruct(?![a-z])|-it(?![a-z])|\db-chat(?![a-z])", re.IGNORECASE)
_TURN_END = re.compile(r"turn|eot|im_end", re.IGNORECASE)

NO_CHAT_TEMPLATE = Code(
    "no-chat-template",
    "error",
    "empty",
    "A chat model has no chat template, so it gets bare text. This is only info for a base model, or when "
    "`--raw` is used on a chat model.",
    "Give a template with `--chat-template FILE`, or repair a copy with `doctor --fix`.",
    check="template",
)
WRONG_CHAT_TEMPLATE = Code(
    "wrong-chat-template",
    "error",
    "empty",
    "The chat template fails, drops the message, has no generation prompt, uses another model family's "
    "markers, or differs from the reference's. This is only a warning if the markers are foreign but easy "
    "questions still work.",
    "Give the right template with `--chat-template FILE`, or repair a copy with `doctor --fix`.",
    check="template",
)
TEMPLATE_CONFLICT = Code(
    "template-conflict",
    "warning",
    "empty",
    "A template file differs from the template inside `openvino_tokenizer.xml`, which is the one that is "
    "used. Or GenAI's template engine fails on a valid template, or renders it differently from Jinja.",
    "Try the template that you want with `--chat-template FILE`. The engine affects only applications.",
    check="template",
)


@dataclass(frozen=True)
class TemplateResults:
    """What running the templates showed. The default is for when nothing was run."""

    better: ChatTemplate | None = None
    works: dict[str, bool] = field(default_factory=dict)
    """By the name of each other template that was run."""
    own_works: bool = False
    own_is_likeliest: bool = False
    """A model finds a right answer likeliest after the template that it was tuned on."""


def template_findings(facts: PromptFacts, commands: Commands, results: TemplateResults) -> Iterator[Finding]:
    chat, other = facts.chat, replacement(facts, results)
    remedy = _remedy(chat, other, commands, results)
    evidence = {"replacement": other.name, "replacement_prompt": other.prompt} if other else {}
    if chat is None and (sign := _sign_of_chat_tuning(facts, commands, results)):
        yield NO_CHAT_TEMPLATE.finding(
            f"This is a chat model ({sign}), but it has no chat template. It gets bare questions, "
            "and gives empty or poor answers.",
            remedy,
            sign=sign,
            **evidence,
        )
    elif chat is None:
        yield NO_CHAT_TEMPLATE.at("info").finding(
            "There is no chat template, as is normal for a base model: it continues text, "
            "and does not answer questions.",
            "",
        )
    elif reason := _why_wrong(chat, facts, results):
        works = results.own_works and not _fault(chat)
        effect = (
            "Easy questions still work." if works else "Expect empty answers, loops or ignored questions."
        )
        yield WRONG_CHAT_TEMPLATE.at("warning" if works and not facts.reference else "error").finding(
            f"The chat template {reason}. {effect}", remedy, prompt=chat.prompt, **evidence
        )


def overridden_file_findings(facts: PromptFacts, commands: Commands) -> Iterator[Finding]:
    chat = facts.chat
    for other in facts.alternatives:
        if chat and other.kind == "file" and other.continued != chat.continued:
            trial = commands.run("--chat-template", str(commands.folder / other.name))
            yield TEMPLATE_CONFLICT.finding(
                f"{other.name} holds another template than the one in effect, and OpenVINO GenAI "
                "ignores it: the template inside openvino_tokenizer.xml wins over every file.",
                f"If the file's is the one you want:\n{trial}" if other.name.endswith(".jinja") else "",
                prompt=chat.prompt,
                ignored_prompt=other.prompt,
            )


def raw_prompt_finding() -> Finding:
    return NO_CHAT_TEMPLATE.at("info").finding(
        "--raw sends bare text to a model that has a chat template. The timings hold, but a chat "
        "model may answer badly or not at all.",
        "Leave out --raw to judge its answers.",
    )


def replacement(facts: PromptFacts, results: TemplateResults) -> ChatTemplate | None:
    """The most trusted template that has no fault of its own."""
    for other in facts.alternatives:
        if other.kind == "bos" or _fault(other) or facts.leading_bos(other.prompt_ids) > 1:
            continue
        if other.kind == "reference":
            return other
        if results.better:
            return results.better
        if not _foreign_markers(other, facts):
            return other
    return None


def first_difference(found: str, expected: str) -> str:
    start = max(0, len(os.path.commonprefix([found, expected])) - 12)  # noqa: RUF071 - these are no paths
    return f'it has "{excerpt(found[start:], 48)}" for "{excerpt(expected[start:], 48)}"'


def _remedy(
    chat: ChatTemplate | None, other: ChatTemplate | None, commands: Commands, results: TemplateResults
) -> str:
    """`other` is the template that would replace `chat`."""
    if chat and chat.kind == "option":
        return "Correct that file, or use the model's own template."
    if other is None or (
        other.kind == "format" and (commands.origin or results.works.get(other.name) is False)
    ):
        return commands.fix_from_original()
    if other.kind == "file" and other.name.endswith(".jinja"):
        trial = commands.run("--chat-template", str(commands.folder / other.name))
        return f"Use the folder's other template:\n{trial}\n{commands.fix()}"
    return commands.fix()


def _why_wrong(chat: ChatTemplate, facts: PromptFacts, results: TemplateResults) -> str | None:
    if fault := _fault(chat):
        return fault
    if facts.reference and not facts.reference.error:
        ours, theirs = facts.without_bos(chat.continued), facts.without_bos(facts.reference.continued)
        return f"is not the reference's: {first_difference(ours, theirs)}" if ours != theirs else None
    foreign = _foreign_markers(chat, facts)
    if foreign and not results.own_is_likeliest:
        return (
            f"writes {' and '.join(foreign[:2])}, which this vocabulary lacks, though the model's own tokens "
            f"are those of the {facts.native_formats[0].name} format"
        )
    if results.better:
        return f"does not suit the model, which does clearly better with {results.better.name}"
    return None


def _fault(chat: ChatTemplate) -> str | None:
    if chat.error:
        return f"cannot be used: {chat.error.rstrip('.')}"
    if QUESTION not in chat.prompt:
        return "leaves out the user's message"
    if chat.missing_header:
        return f'has no generation prompt: the prompt should end with "{excerpt(chat.missing_header)}"'
    return None


def _foreign_markers(chat: ChatTemplate, facts: PromptFacts) -> list[str]:
    """Markers that fall into pieces are no fault, unless the model has whole ones that go unused."""
    native = facts.native_formats
    if not native or any(known.user.strip() in chat.prompt for known in native):
        return []
    written = MARKER.findall(chat.continued.replace(ANSWER, ""))
    return [marker for marker in dict.fromkeys(written) if marker not in facts.tokens]


def _sign_of_chat_tuning(facts: PromptFacts, commands: Commands, results: TemplateResults) -> str | None:
    if facts.reference:
        return "the reference has a template"
    if results.better:
        return f"it answers and ends its turn in {results.better.name}"
    if _TURN_END.search(facts.eos_text):
        return f'its end token is "{facts.eos_text}"'
    named = [name for name in (commands.origin, commands.name) if name and _TUNED_NAME.search(name)]
    return f"it is called {named[0]}" if named else None
