"""The word error rate as Whisper's authors publish it.

Both texts go through their normalisers first, and scripts without spaces are scored by character. The
reference is what was really said, and the hypothesis is what the model wrote.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import regex

UNSPACED_LETTER = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# The library whisper_normalizer adds these replacements to Whisper's own, so they are taken out.
_ADDED_RULES = (r"\bkinda\b", r"\bsorta\b", r"\bdunno\b", r"\bcause\b")
# Arabic and Hebrew are written with or without their vowel points.
_OPTIONAL_MARKS = regex.compile(r"(?<=[\p{Arabic}\p{Hebrew}])\p{Mn}+")


class ErrorRate(NamedTuple):
    share: float
    unit: Literal["word", "character"]


def error_rate(reference: str, hypothesis: str, language: str | None) -> ErrorRate | None:
    """Return the error rate of a hypothesis, or None if the reference has no word."""
    import jiwer

    is_english = _is_english(reference, language)
    reference_words = normalised_words(reference, is_english)
    hypothesis_words = normalised_words(hypothesis, is_english)
    if not reference_words:
        return None
    if _is_unspaced(reference_words):
        share = jiwer.cer("".join(reference_words), "".join(hypothesis_words))
        return ErrorRate(float(share), "character")
    share = jiwer.wer(" ".join(reference_words), " ".join(hypothesis_words))
    return ErrorRate(float(share), "word")


def has_words(text: str, language: str | None) -> bool:
    """Tell whether a letter or a digit is left of a text after normalising."""
    words = normalised_words(text, _is_english(text, language))
    return any(map(str.isalnum, "".join(words)))


def normalised_words(text: str, is_english: bool) -> list[str]:
    """Split a text into words after Whisper's normaliser, which drops case, punctuation and the like."""
    # A word processor curls apostrophes, and the normaliser knows only straight ones.
    text = text.replace("’", "'")
    if not is_english:
        # In lower case, this Turkish letter would become an i with a separate dot.
        text = text.replace("İ", "I")
        text = _OPTIONAL_MARKS.sub("", text)
    # The normaliser fails on a number of over 4,300 digits, which a looping model can write. So a space is
    # put after every 1,000 digits.
    text = regex.sub(r"\d{1000}", r"\g<0> ", text)
    normalise = _normaliser(is_english)
    return normalise(text).split()


@functools.cache
def _normaliser(is_english: bool) -> Callable[[str], str]:
    from whisper_normalizer.basic import BasicTextNormalizer
    from whisper_normalizer.english import EnglishTextNormalizer

    # Whisper's own normaliser turns each combining mark into a space, which cuts a Hindi word apart and
    # loses its vowels.
    normaliser: Callable[[str], str] = BasicTextNormalizer(preserve_marks=True)
    if is_english:
        english = EnglishTextNormalizer()
        for pattern in _ADDED_RULES:
            english.replacers.pop(pattern, None)
        normaliser = english
    return normaliser


def _is_english(text: str, language: str | None) -> bool:
    """Tell whether a text is English. Without a `language`, it is if it has only the letters A to Z."""
    if language:
        return language == "en"
    return all(letter.isascii() for letter in text if letter.isalpha())


def _is_unspaced(words: list[str]) -> bool:
    """Tell whether the letters of scripts without spaces outnumber the words of other scripts."""
    other_text, unspaced_letter_count = regex.subn(UNSPACED_LETTER, " ", " ".join(words))
    return bool(unspaced_letter_count > len(other_text.split()))
