"""Whether text decoded as Windows-1252 reads like a Western European language.

Nearly any bytes decode as Windows-1252, so success proves nothing. Statistical detectors need more
text than a few prompts hold; spelling rules work on one word, and err towards refusing.
"""

import re

# German, French, Spanish and Catalan, Portuguese, Italian, Nordic.
_ALPHABETS = ("äöüßé", "àâçéèêëîïôùûüœ", "áéíóúñüàèòçï", "áàâãçéêíóôõú", "àèéìòù", "åäöæøé")
_LOWER = "".join(sorted(set("".join(_ALPHABETS))))
_UPPER = _LOWER.replace("ß", "").upper()
_ACCENTED = _LOWER + _UPPER
_LETTER = f"A-Za-z{_ACCENTED}"
_JOINERS = "’‘´–—…·×®™\xa0\xad"
_SIGNS = "€£¥¢§¶©°±²³¹¼½¾µªº÷¡¿•"
_QUOTES = "„“”«»‹›"

_MISSPELLING = re.compile(
    "|".join(
        (
            rf"[^\x00-\x7f{_ACCENTED}{_JOINERS}{_SIGNS}{_QUOTES}]",
            rf"[{_SIGNS}{_QUOTES}](?<=[{_LETTER}].)[{_LETTER}]",  # a sign inside a word
            rf"[{_SIGNS}]{{2}}",
            rf"“[{_ACCENTED}](?![ {_LETTER}”])",  # how many Shift-JIS pairs read
            rf"[{_UPPER}](?<=[a-z{_LOWER}].)",  # a capital inside a word
            rf"[{_ACCENTED}](?<![{_LETTER}].)[{_JOINERS}{_SIGNS}](?<!\xa0)",  # a lone letter, then a sign
            rf"[{_ACCENTED}](?<![{_LETTER}].)[{_ACCENTED}]++(?![A-Za-z])",  # a word of accents alone
            "ì[a-z]",  # Czech ě; in Italian the letter only ends a word
            "[ÃÂ](?![A-Z])(?<![A-ZÇ].)(?![gmn])",  # all that is left of a cut UTF-8 character
        )
    )
)
_WORD = re.compile(f"[{_LETTER}]+")


def reads_as_western(text: str) -> bool:
    if _MISSPELLING.search(text):
        return False
    accents = ({letter for letter in word.lower() if letter > "z"} for word in set(_WORD.findall(text)))
    return all(any(used.issubset(alphabet) for alphabet in _ALPHABETS) for used in accents)
