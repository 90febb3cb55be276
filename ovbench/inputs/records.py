"""The records of a user's file, and what all their readers share.

A record is one JSON value, one row of a table or one line of text. A reader takes each field that it uses out
of the record. Whatever is left is named in a note, which is a warning to the user.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ovbench.inputs.text import note
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_RECORDS
from ovbench.schema.text import excerpt, listed

Fields = dict[str, object]
"""The values of a record, by field name."""
_SYSTEM_PROMPT_NAME = re.compile(r"sys(tem)?(prompt|message|msg|instructions?|role|content|text)?")
_MOST_NAMED_FIELDS = 50
_LONGEST_WORD_BYTES = 12


class Record(NamedTuple):
    place: str
    """Where a user finds it, such as "line 3"."""
    value: object


@functools.lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """Return a field's name in lower case, or "system" for a name such as "System prompt (optional)"."""
    without_remark = re.sub(r"\([^()]*\)", "", written)
    if _SYSTEM_PROMPT_NAME.fullmatch(bare_name(without_remark)):
        return "system"
    return written.strip().lower()


@functools.lru_cache(maxsize=1024)
def bare_name(name: str) -> str:
    """Drop a name's case, spaces and punctuation, so that "Max Tokens", maxTokens and max_tokens match."""
    return re.sub(r"[\W_]", "", name.lower())


def all_records(records: Iterable[Record], path: Path, noun: str, fix: str) -> list[Record]:
    """List a file's records, and refuse a file that has none or too many.

    `noun` is what the errors call the records, and `fix` is the advice for a file that has none.
    """
    first_records = list(islice(records, MAX_RECORDS + 1))
    if not first_records:
        raise InputError(f"{path} holds no {noun}.", fix)
    if len(first_records) > MAX_RECORDS:
        raise InputError(f"{path} holds more than {MAX_RECORDS:,} {noun}.", "Split it into smaller files.")
    return first_records


def is_empty(value: object) -> bool:
    """Tell whether a value is null, blank text, an empty object, or a list of only such values."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list):
        return all(map(is_empty, value))
    return value is None or value == {}


def is_phrase_of(part: str, text: str) -> bool:
    """Tell whether the text holds the part already. A single word does not count, as it may be chance."""
    phrase = part.strip()
    # Chinese and Japanese have no spaces, so length counts too. It is measured in UTF-8 bytes, since one of
    # their three-byte characters says about as much as three letters.
    is_more_than_a_word = " " in phrase or len(phrase.encode(errors="replace")) > _LONGEST_WORD_BYTES
    return is_more_than_a_word and phrase in text


def filled_names(fields: Mapping[str, object]) -> list[str]:
    """Return the names of the fields that are not empty."""
    return [name for name, value in fields.items() if not is_empty(value)]


def note_unused(place: object, names: Iterable[str]) -> None:
    """Warn the user of the fields at this place that were not used, and name each once."""
    distinct = []
    for name in dict.fromkeys(names):
        distinct.append(shown(name) if name else "one without a name")
    if len(distinct) == 1:
        note(f"{place}: one field is not used: {distinct[0]}.")
    elif distinct:
        note(f"{place}: these fields are not used: {listed(distinct, _MOST_NAMED_FIELDS)}.")


def checked_text(value: object, subject: str) -> str:
    """Return the value if it is valid text and not blank, or else refuse it. `subject` names it in errors."""
    if not isinstance(value, str):
        raise InputError(f"{subject} is {shown(value)}, not text.", "Write it as a string in double quotes.")
    if not value.strip():
        raise InputError(f"{subject} is empty.", "Give it some text, or remove it.")
    if surrogate := re.search(r"[\ud800-\udfff]", value):
        code_point = f"U+{ord(surrogate[0]):04X}"
        raise InputError(
            f"{subject} holds {code_point}, which is half a character or a byte that is not UTF-8.",
            "Retype the character, and use UTF-8.",
        )
    return value


def shown(value: object) -> str:
    """Return the start of a value as JSON spells it, for use in a message."""
    return excerpt(json.dumps(value, ensure_ascii=False, default=str))
