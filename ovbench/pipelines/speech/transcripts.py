"""Read the words of a --transcript file: plain text, SRT or WebVTT subtitles, or Whisper's JSON.

The word error rate is counted against these words. `read_user_text` has made every line end a "\\n".
"""

import html
import json
import re
from itertools import groupby
from pathlib import Path

from ovbench.inputs.records import checked_text
from ovbench.inputs.text import format_suffix, read_user_text, without_fence
from ovbench.pipelines.speech.word_errors import has_words
from ovbench.schema.errors import InputError

_TIME = r"(?:\d+:)?\d\d?:\d\d?(?:[.,]\d+)?"
_TIMING = rf"[ \t]*{_TIME}[ \t]*-->[ \t]*{_TIME}.*$"
# A cue is one subtitle. The number of an SRT cue stands above its timing, at times with an empty line
# between them.
_CUE_START = re.compile(rf"^(?:[ \t]*\d+[ \t]*\n\n?)?{_TIMING}", re.MULTILINE)
# A reading aid in <rt>, a tag such as <i>, or a style such as {\an8}.
_MARKUP = re.compile(r"<rt>[^<]*|<[^<>\n]*>|\{\\[^{}\n]*\}")
# A name in capitals at the start of a line, as in "- MARY: ".
_SPEAKER = re.compile(r"^[-> ]*[A-Z][A-Z.'_]+\d*(?: [A-Z\d]+)?: ")
_JSON_START = re.compile(r'\[?\s*\{\s*"')
_TIME_OF_A_WORD = re.compile(f"<{_TIME}>")


def read_transcript(path: Path, encoding: str | None, language: str | None) -> str:
    """Return the spoken text in a file, whose format is told by its content, or by a name in .json.

    Raise InputError if no word would be left to score, by the rules for `language`.
    """
    text = without_fence(read_user_text(path, encoding)).strip()
    if _JSON_START.match(text) or format_suffix(path) == ".json":
        text = _text_field(text, path)
    elif _CUE_START.search(text):
        text = "\n".join(_subtitle_lines(text))
    if not has_words(text, language):
        raise InputError(
            f"{path} holds no word.", "Write into it what is said. Text in brackets does not count."
        )
    return text


def _text_field(content: str, path: Path) -> str:
    """Return the "text" of Whisper's JSON. Raise InputError for other or damaged JSON, or a blank text."""
    fix = "Save what is said as plain text or as subtitles."
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not one object with a "text", since its JSON is invalid: {error}.', fix
        ) from None
    match value:
        case {"text": str(text)}:
            return checked_text(text, f'"text" in {path}').strip()
    raise InputError(f'{path} is JSON, but not one object with a "text".', fix)


def _subtitle_lines(subtitles: str) -> list[str]:
    """Return the spoken lines of subtitles, without timings, markup, speakers and scrolled repeats."""
    header, *cues = _CUE_START.split(subtitles)
    lines = []
    for cue in cues:
        if "WEBVTT" in header:
            # After an empty line come notes, styles and the name of the next cue.
            spoken, _, _ = cue.partition("\n\n")
        else:
            spoken = cue
        for line in spoken.splitlines():
            plain = html.unescape(_MARKUP.sub("", line)).strip()
            if words := _SPEAKER.sub("", plain):
                lines.append(words)
    if _TIME_OF_A_WORD.search(subtitles):
        # Captions that appear word by word, as YouTube's do, show each line again as it scrolls up.
        return [line for line, _ in groupby(lines)]
    return lines
