"""Find the faults in Whisper's text that show without a transcript: a loop, and words where nobody speaks.

Whisper reads a recording in windows of 30 s. A segment is the text between two of its timestamps.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

import regex

from ovbench.pipelines.speech.hearing import WINDOW_S
from ovbench.pipelines.speech.word_errors import UNSPACED_LETTER
from ovbench.schema.trial import Segment, Transcription

# In a script without spaces, each letter counts as a word.
# No word is longer than 30 letters, so "hahaha..." falls into pieces that repeat.
_WORD = regex.compile(rf"{UNSPACED_LETTER}|(?:(?!{UNSPACED_LETTER})\w['’]?){{1,30}}")
# A phrase is a loop from so many repeats on, or if it needs more letters a second than this.
# People repeat themselves too, but neither so often nor so fast.
_LOOP_CYCLES = 10
_MOST_LETTERS_PER_S = 30
# The 448 tokens of a window cannot hold a longer phrase twice.
_LONGEST_PHRASE = 224
_LEAST_RANGE_OF_SPEECH_DB = 4


class Loop(NamedTuple):
    phrase: list[str]
    """The words that repeat."""
    cycles: int
    after_s: float
    """The start of the segment in which it begins."""


class _Repetition(NamedTuple):
    """A phrase that stands several times in a row. Its start and its length are counted in words."""

    start: int
    length: int
    cycles: int


def plain_words(text: str) -> list[str]:
    """Split a text into words without normalising it, which would drop "um um um" and join "one one one"."""
    words: list[str] = []
    for piece in text.casefold().split():
        # A piece without letters, such as "...", gives a word for each of its characters.
        words += _WORD.findall(piece) or list(piece)
    return words


def find_loop(transcription: Transcription, transcript: str | None) -> Loop | None:
    """Find the first phrase that repeats within a window more often or faster than speech does.

    It does not count if `transcript`, the user's text of what was said, has the repeats too.
    """
    whole_text = Segment(start_s=0, end_s=transcription.audio_s, text=transcription.text)
    segments = transcription.segments or (whole_text,)
    words_by_segment = [plain_words(segment.text) for segment in segments]
    all_words = list(chain.from_iterable(words_by_segment))
    most_letters = _MOST_LETTERS_PER_S * min(WINDOW_S, transcription.audio_s)

    words_before = 0
    for index, segment in enumerate(segments):
        segment_word_count = len(words_by_segment[index])
        window_end = _end_of_window(segments, index)
        window_words = list(chain.from_iterable(words_by_segment[index:window_end]))
        for start, length, cycles in _repetitions(window_words):
            # What begins in a later segment has a window of its own.
            if start >= segment_word_count:
                continue
            phrase = window_words[start : start + length]
            # Where the recording itself is a short clip on repeat, a repeating text is right.
            is_too_often = cycles >= _LOOP_CYCLES and not segment.sound_repeats
            is_too_fast = cycles * len("".join(phrase)) > most_letters
            if not (is_too_often or is_too_fast):
                continue
            loop_start = words_before + start
            later_cycles = slice(loop_start + length, loop_start + cycles * length)
            if transcript and _were_said(all_words, later_cycles, transcript):
                continue
            return Loop(phrase, cycles, segment.start_s)
        words_before += segment_word_count
    return None


def find_hallucination(transcription: Transcription) -> Segment | None:
    """Find the first segment that has words although its sound is steady, as silence and hiss are."""
    for segment in transcription.segments:
        range_db = segment.loudness_range_db
        is_steady = range_db is not None and range_db < _LEAST_RANGE_OF_SPEECH_DB
        if is_steady and has_letters(segment.text):
            return segment
    return None


def has_letters(text: str) -> bool:
    """Tell whether a text has a letter or a digit."""
    return any(map(str.isalnum, text))


def _end_of_window(segments: Sequence[Segment], first: int) -> int:
    """Return the index of the first later segment that ends beyond the window which begins with `first`."""
    window_end_s = segments[first].start_s + WINDOW_S
    end = first + 1
    while end < len(segments) and segments[end].end_s <= window_end_s:
        end += 1
    return end


def _repetitions(words: Sequence[str]) -> Iterator[_Repetition]:
    """Yield each phrase that stands at least twice in a row, the shortest first."""
    longest = min(len(words) // 2, _LONGEST_PHRASE)
    for length in range(1, longest + 1):
        # Where a phrase of this length repeats, each word equals the one that many places later.
        comes_again = [word == later for word, later in zip(words, words[length:], strict=False)]
        start = 0
        for is_repeat, run in groupby(comes_again):
            run_length = len(list(run))
            if is_repeat and run_length >= length:
                # The run counts every cycle but the last, whose words do not come again.
                yield _Repetition(start, length, cycles=1 + run_length // length)
            start += run_length


def _were_said(words: Sequence[str], repeats: slice, transcript: str) -> bool:
    """Tell whether the words are nearer to the transcript with the repeats than without them."""
    import jiwer

    reference = " ".join(plain_words(transcript))
    without_repeats = [*words[: repeats.start], *words[repeats.stop :]]
    errors_with = jiwer.wer(reference, " ".join(words))
    errors_without = jiwer.wer(reference, " ".join(without_repeats))
    return bool(errors_with < errors_without)
