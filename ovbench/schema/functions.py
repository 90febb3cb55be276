"""Lists of tools and of calls to them, which have one form in OpenAI's API: [{"function": {"name": ...}}].

They are stored as JSON text, because a chat template writes their keys in the order in which they stand.
"""

import json
from typing import Annotated, Any

from pydantic import AfterValidator

Entry = dict[str, Any]
"""One tool or one call. Its "function" has at least a "name"."""


def is_entry(value: object) -> bool:
    match value:
        case {"function": {"name": str(name)}}:
            return bool(name.strip())
    return False


def entries_of(text: str | None) -> list[Entry]:
    """Parse a stored list into new objects, which the caller may change. None is an empty list."""
    entries: list[Entry] = json.loads(text or "[]")
    return entries


def entries_text(entries: list[Entry]) -> str | None:
    """Return a list as it is stored, which is None for an empty one."""
    if not entries:
        return None
    return json.dumps(entries, ensure_ascii=False, allow_nan=False)


def _require_entries(text: str) -> str:
    entries = json.loads(text)
    if not (isinstance(entries, list) and entries and all(map(is_entry, entries))):
        raise ValueError('should be a JSON list such as [{"type": "function", "function": {"name": "a"}}]')
    return text


Functions = Annotated[str, AfterValidator(_require_entries)]
