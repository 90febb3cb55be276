"""The word error rate as Whisper's authors publish it: after their normalisers, and by character for
scripts without spaces."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import regex

UNSPACED_LETTER = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# The library has these beside Whisper's own rules.
_ADDED_RULES = (r"\bkinda\b", r"\bsorta\b", r"\bdunno\b", r"\bcause\b")
# Arabic and Hebrew are written with or without their vowel points.
_OPTIONAL_MARKS = regex.compile(r"(?<=[\p{Arabic}\p{Hebrew}])\p{Mn}+")


class ErrorRate(NamedTuple):
    share: float
    unit: Literal["word", "character"]


def error_rate(said: str, heard: str, language: str | None) -> ErrorRate | None:
    """Score what was heard against what was said. The result is None if no word was said."""
    import jiwer

    is_english = _is_english(said, language)
    said_words = normalised_words(said, is_english)
    heard_words = normalised_words(heard, is_english)
    if not said_words:
        return None
    if _is_unspaced(said_words):
        return ErrorRate(float(jiwer.cer("".join(said_words), "".join(heard_words))), "character")
    return ErrorRate(float(jiwer.wer(" ".join(said_words), " ".join(heard_words))), "word")


def has_words(said: str, language: str | None) -> bool:
    words = normalised_words(said, _is_english(said, language))
    return any(map(str.isalnum, "".join(words)))


def normalised_words(text: str, is_english: bool) -> list[str]:
    # A word processor curls apostrophes, and the normaliser knows only straight ones.
    text = text.replace("’", "'")
    if not is_english:
        text = _OPTIONAL_MARKS.sub("", text.replace("İ", "I"))
    # It also fails on a number of over 4,300 digits, which a loop can write.
    text = regex.sub(r"\d{1000}", r"\g<0> ", text)
    return _normaliser(is_english)(text).split()


@functools.cache
def _normaliser(is_english: bool) -> Callable[[str], str]:
    from whisper_normalizer.basic import BasicTextNormalizer
    from whisper_normalizer.english import EnglishTextNormalizer

    # Whisper's own makes a space of each mark, which cuts a Hindi word apart and loses its vowels.
    normaliser: Callable[[str], str] = BasicTextNormalizer(preserve_marks=True)
    if is_english:
        english = EnglishTextNormalizer()
        for pattern in _ADDED_RULES:
            english.replacers.pop(pattern, None)
        normaliser = english
    return normaliser


def _is_english(said: str, language: str | None) -> bool:
    """Where the language is not known, a text counts as English if it has only the letters A to Z."""
    if language:
        return language == "en"
    return all(letter.isascii() for letter in said if letter.isalpha())


def _is_unspaced(words: list[str]) -> bool:
    """Tell whether the letters of scripts without spaces outnumber the words of other scripts."""
    rest, unspaced_letters = regex.subn(UNSPACED_LETTER, " ", " ".join(words))
    return bool(unspaced_letters > len(rest.split()))
