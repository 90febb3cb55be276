"""Is the prompt laid out as the model was trained?"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ovbench.pipelines.text.checks.facts import ANSWER, MARKER, QUESTION, Chat, Format, Reading
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import excerpt

_TUNED_NAME = re.compile(r"(?<![a-z])instruct(?![a-z])|-it(?![a-z])|\db-chat(?![a-z])", re.IGNORECASE)
_TURN_END = re.compile(r"turn|eot|im_end", re.IGNORECASE)

NO_CHAT_TEMPLATE = Code(
    "no-chat-template",
    "error",
    "empty",
    "A chat model has no template, so it gets bare text. Info for a base model, and for `--raw` on a chat "
    "model.",
    "`--chat-template FILE`, or `doctor --fix`.",
    check="template",
)
WRONG_CHAT_TEMPLATE = Code(
    "wrong-chat-template",
    "error",
    "empty",
    "The template fails, drops the message, has no generation prompt, uses another family's markers, or is "
    "not the reference's. A warning where the markers are foreign but easy questions still work.",
    "`--chat-template FILE`, or `doctor --fix`.",
    check="template",
)
TEMPLATE_CONFLICT = Code(
    "template-conflict",
    "warning",
    "empty",
    "A template file differs from the template inside `openvino_tokenizer.xml`, which wins. Or the runtime "
    "renders the template differently from Jinja.",
    "Try the one you want with `--chat-template FILE`.",
    check="template",
)


@dataclass(frozen=True)
class Contest:
    """What running the templates showed. The default is for when nothing was run."""

    better: Chat | None = None
    works: dict[str, bool] = field(default_factory=dict)
    """By the name of each other template that was run."""
    own_works: bool = False
    own_is_likeliest: bool = False
    """A model finds a right answer likeliest after the template that it was tuned on."""


def template_findings(reading: Reading, commands: Commands, contest: Contest) -> Iterator[Finding]:
    chat = reading.chat
    if chat is None:
        yield _no_template(reading, commands, contest)
    elif reason := _why_wrong(chat, reading, contest):
        works = contest.own_works and not _fault(chat)
        mild = works and not any(map(_is_reference, reading.alternatives))
        effect = (
            "Easy questions still work." if works else "Expect empty answers, loops or ignored questions."
        )
        yield WRONG_CHAT_TEMPLATE.at("warning" if mild else "error").finding(
            f"The chat template {reason}. {effect}",
            template_remedy(reading, commands, contest),
            prompt=chat.prompt,
            **replacement_evidence(reading, contest),
        )


def overridden_file_findings(reading: Reading, commands: Commands) -> Iterator[Finding]:
    chat = reading.chat
    for other in reading.alternatives:
        if chat and other.kind == "file" and other.continued != chat.continued:
            trial = commands.run("--chat-template", str(commands.folder / other.name))
            yield TEMPLATE_CONFLICT.finding(
                f"{other.name} holds another template than the one in effect, and OpenVINO GenAI "
                "ignores it: the template inside openvino_tokenizer.xml wins over every file.",
                f"If the file's is the one you want:\n{trial}" if other.name.endswith(".jinja") else "",
                prompt=chat.prompt,
                ignored_prompt=other.prompt,
            )


def engine_findings(chat: Chat, expected: str) -> Iterator[Finding]:
    """`expected` is Jinja's own rendering of the same template."""
    if expected != chat.continued:
        yield TEMPLATE_CONFLICT.finding(
            "OpenVINO GenAI renders the chat template differently from transformers' Jinja: "
            + _first_difference(chat.continued, expected)
            + ".",
            "Write it in simpler Jinja, and give that to `ovbench run` as --chat-template FILE.",
            runtime=chat.continued,
            jinja=expected,
        )


def raw_prompt_finding() -> Finding:
    return NO_CHAT_TEMPLATE.at("info").finding(
        "--raw sends bare text to a model that has a chat template. The timings hold, but a chat "
        "model may answer badly or not at all.",
        "Leave out --raw to judge its answers.",
    )


def replacement(reading: Reading, contest: Contest) -> Chat | None:
    """The most trusted template that has no fault of its own."""
    for other in reading.alternatives:
        if other.kind == "bos" or _fault(other) or reading.leading_bos(other.prompt_ids) > 1:
            continue
        if other.kind == "reference":
            return other
        if contest.better:
            return contest.better
        if not _foreign_markers(other, reading):
            return other
    return None


def replacement_evidence(reading: Reading, contest: Contest) -> dict[str, str]:
    other = replacement(reading, contest)
    return {"replacement": other.name, "replacement_prompt": other.prompt} if other else {}


def template_remedy(reading: Reading, commands: Commands, contest: Contest) -> str:
    if reading.chat and reading.chat.kind == "option":
        return "Correct that file, or use the model's own template."
    other = replacement(reading, contest)
    if other is None or (
        other.kind == "format" and (commands.origin or contest.works.get(other.name) is False)
    ):
        return commands.fix_from_original()
    if other.kind == "file" and other.name.endswith(".jinja"):
        trial = commands.run("--chat-template", str(commands.folder / other.name))
        return f"Use the folder's other template:\n{trial}\n{commands.fix()}"
    return commands.fix()


def native_formats(reading: Reading) -> list[Format]:
    """Base models carry chat markers too. One whose end token closes a format was trained on that format."""
    ends = {reading.eos_text, *reading.stops.values()}
    return [known for known in reading.formats if known.end_token in ends]


def follows(chat: Chat, known: Format) -> bool:
    return known.exchange(QUESTION) in chat.prompt


def _why_wrong(chat: Chat, reading: Reading, contest: Contest) -> str | None:
    if fault := _fault(chat):
        return fault
    for other in reading.alternatives:
        if other.kind == "reference" and not other.error:
            ours, theirs = (_without_bos(one.continued, reading) for one in (chat, other))
            return f"is not the reference's: {_first_difference(ours, theirs)}" if ours != theirs else None
    foreign = _foreign_markers(chat, reading)
    if foreign and not contest.own_is_likeliest:
        return (
            f"writes {' and '.join(foreign[:2])}, which this vocabulary lacks, though the model's own tokens "
            f"are those of the {native_formats(reading)[0].name} format"
        )
    if contest.better:
        return f"does not suit the model, which does clearly better with {contest.better.name}"
    return None


def _is_reference(chat: Chat) -> bool:
    return chat.kind == "reference"


def _fault(chat: Chat) -> str | None:
    if chat.error:
        return f"cannot be used: {chat.error.rstrip('.')}"
    if QUESTION not in chat.prompt:
        return "leaves out the user's message"
    if chat.missing_header:
        return f'has no generation prompt: the prompt should end with "{excerpt(chat.missing_header)}"'
    return None


def _foreign_markers(chat: Chat, reading: Reading) -> list[str]:
    """Markers that fall into pieces are no fault, unless the model has whole ones that go unused."""
    native = native_formats(reading)
    if not native or any(known.user.strip() in chat.prompt for known in native):
        return []
    written = MARKER.findall(chat.continued.replace(ANSWER, ""))
    return [marker for marker in dict.fromkeys(written) if marker not in reading.tokens]


def _no_template(reading: Reading, commands: Commands, contest: Contest) -> Finding:
    sign = _sign_of_chat_tuning(reading, commands, contest)
    if sign is None:
        return NO_CHAT_TEMPLATE.at("info").finding(
            "There is no chat template, as is normal for a base model: it continues text, "
            "and does not answer questions."
        )
    return NO_CHAT_TEMPLATE.finding(
        f"This is a chat model ({sign}), but it has no chat template. It gets bare questions, "
        "and gives empty or poor answers.",
        template_remedy(reading, commands, contest),
        sign=sign,
        **replacement_evidence(reading, contest),
    )


def _sign_of_chat_tuning(reading: Reading, commands: Commands, contest: Contest) -> str | None:
    if any(map(_is_reference, reading.alternatives)):
        return "the reference has a template"
    if contest.better:
        return f"it answers and ends its turn in {contest.better.name}"
    if _TURN_END.search(reading.eos_text):
        return f'its end token is "{reading.eos_text}"'
    named = [name for name in (commands.origin, commands.name) if name and _TUNED_NAME.search(name)]
    return f"it is called {named[0]}" if named else None


def _without_bos(text: str, reading: Reading) -> str:
    while reading.bos_text and text.startswith(reading.bos_text):
        text = text.removeprefix(reading.bos_text)
    return text


def _first_difference(found: str, expected: str) -> str:
    pairs = enumerate(zip(found, expected, strict=False))
    start = next((index for index, (one, other) in pairs if one != other), min(len(found), len(expected)))
    start = max(0, start - 12)
    return f'it has "{excerpt(found[start:], 48)}" for "{excerpt(expected[start:], 48)}"'
