"""What shows without a transcript that a text is wrong: a loop, and words where nobody speaks."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

import regex

from ovbench.pipelines.speech.hearing import WINDOW_S
from ovbench.pipelines.speech.word_errors import UNSPACED_LETTER
from ovbench.schema.trial import Segment, Transcription

# No word is longer than 30 letters, so "hahaha..." falls into pieces that repeat.
_WORD = regex.compile(rf"{UNSPACED_LETTER}|(?:(?!{UNSPACED_LETTER})\w['’]?){{1,30}}")
# People repeat themselves too, but neither so often nor so fast.
_LOOP_CYCLES = 10
_MOST_LETTERS_PER_S = 30
# The 448 tokens of a window cannot hold a longer phrase twice.
_LONGEST_PHRASE = 224
_LEAST_RANGE_OF_SPEECH_DB = 4


class Loop(NamedTuple):
    phrase: list[str]
    cycles: int
    after_s: float
    """The start of the segment in which it begins."""


def plain_words(text: str) -> list[str]:
    """Split a text without normalising it, which would drop "um um um" and join "one one one"."""
    words: list[str] = []
    for piece in text.casefold().split():
        words += _WORD.findall(piece) or list(piece)
    return words


def find_loop(heard: Transcription, transcript: str | None) -> Loop | None:
    """Find the first phrase that repeats within a window as speech does not, unless it was really said so."""
    segments = heard.segments or (Segment(start_s=0, end_s=heard.audio_s, text=heard.text),)
    words_by_segment = [plain_words(segment.text) for segment in segments]
    all_words = list(chain(*words_by_segment))
    most_letters = _MOST_LETTERS_PER_S * min(WINDOW_S, heard.audio_s)
    words_before = 0
    for index, segment in enumerate(segments):
        window_words = list(chain(*words_by_segment[index : _end_of_window(segments, index)]))
        for start, period, cycles in _repeats(window_words):
            # What begins in a later segment has a window of its own.
            if start >= len(words_by_segment[index]):
                continue
            phrase = window_words[start : start + period]
            is_too_often = cycles >= _LOOP_CYCLES and not segment.sound_repeats
            is_too_fast = cycles * len("".join(phrase)) > most_letters
            if not (is_too_often or is_too_fast):
                continue
            repeats = slice(words_before + start + period, words_before + start + cycles * period)
            if not (transcript and _were_said(all_words, repeats, transcript)):
                return Loop(phrase, cycles, segment.start_s)
        words_before += len(words_by_segment[index])
    return None


def find_invented(heard: Transcription) -> Segment | None:
    """Find the first segment that has words although its sound is steady, as silence and hiss are."""
    for segment in heard.segments:
        range_db = segment.loudness_range_db
        if range_db is not None and range_db < _LEAST_RANGE_OF_SPEECH_DB and has_letters(segment.text):
            return segment
    return None


def has_letters(text: str) -> bool:
    return any(map(str.isalnum, text))


def _end_of_window(segments: Sequence[Segment], first: int) -> int:
    """Give the index of the first segment that ends beyond the window which begins with `first`."""
    end = first + 1
    while end < len(segments) and segments[end].end_s <= segments[first].start_s + WINDOW_S:
        end += 1
    return end


def _repeats(words: Sequence[str]) -> Iterator[tuple[int, int, int]]:
    """Give the start, the length and the count of each phrase that stands several times in a row."""
    for period in range(1, min(len(words) // 2, _LONGEST_PHRASE) + 1):
        comes_again = [word == later for word, later in zip(words, words[period:], strict=False)]
        start = 0
        for is_repeat, run in groupby(comes_again):
            length = len(list(run))
            if is_repeat and length >= period:
                yield start, period, 1 + length // period
            start += length


def _were_said(words: Sequence[str], repeats: slice, transcript: str) -> bool:
    """Tell whether the words are nearer to the transcript with the repeats than without them."""
    import jiwer

    said = " ".join(plain_words(transcript))
    without_repeats = [*words[: repeats.start], *words[repeats.stop :]]
    return bool(jiwer.wer(said, " ".join(words)) < jiwer.wer(said, " ".join(without_repeats)))
