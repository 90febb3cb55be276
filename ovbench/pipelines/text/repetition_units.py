"""Split an output into the units in which repetition is counted: its token ids, or else its words."""

import re
from collections.abc import Hashable

from ovbench.pipelines.text import repetition
from ovbench.schema.trial import Output

Units = tuple[Hashable, ...]

# Thai and Lao, Myanmar, Khmer, Japanese kana, and Chinese characters.
_UNSPACED_SCRIPTS = "\\u0e00-\\u0eff\\u1000-\\u109f\\u1780-\\u17ff\\u3040-\\u30ff\\u3400-\\u9fff"
# A word or a single mark. Scripts that put no space between words go by the character.
_TEXT_UNIT = re.compile(rf"[^\W_{_UNSPACED_SCRIPTS}]{{1,32}}|\S|\n")
# A few letters or digits that repeat without a space, often enough to be a loop.
_UNSPACED_RUN = re.compile(rf"([^\W_]{{1,16}}?)\1{{{repetition.MIN_LOOP_TOKENS - 1},}}")


def repetition_units(output: Output) -> repetition.Tokens:
    """Return what repetition is counted in: the token ids, or where a server sent none, the text's words."""
    if output.token_ids is not None:
        return output.token_ids
    return _words_of_part(output.text, is_whole=output.finish_reason == "stop")


def thought_and_answer_units(output: Output, units: Units) -> tuple[Units, Units]:
    """Divide `units`, which are those of the output up to its end token, into its thought and its answer."""
    if not output.thinking_tokens:
        return (), units
    if output.token_ids is not None:
        return units[: output.thinking_tokens], units[output.thinking_tokens :]
    has_stopped = output.finish_reason == "stop"
    thought = _words_of_part(output.thought, is_whole=has_stopped or not output.is_only_thought)
    answer = _words_of_part(output.answer, is_whole=has_stopped)
    return tuple(thought), tuple(answer)


def _words_of_part(text: str, *, is_whole: bool) -> list[str]:
    words = _words(text)
    if is_whole or repetition.find_loop(words):
        return words
    # The limit on output tokens may have cut the last word, which would hide a loop that runs to the end.
    if repetition.find_loop(words[:-1]):
        return words[:-1]
    return words


def _words(text: str) -> list[str]:
    """Split a text into words and marks, and a run such as GGGGGGGG into its repeats."""
    words = []
    position = 0
    for run in _UNSPACED_RUN.finditer(text):
        words += _TEXT_UNIT.findall(text[position : run.start()])
        whole_run, cycle = run[0], run[1]
        words += _TEXT_UNIT.findall(cycle) * (len(whole_run) // len(cycle))
        position = run.end()
    return words + _TEXT_UNIT.findall(text[position:])
