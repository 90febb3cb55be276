r"""Reword a JSON Schema, so that the grammar that GenAI makes of it holds the text that the schema has.

GenAI's xgrammar prints a grammar and reads it again. It prints a character up to U+00FF as \xNN, and reads
every hex digit after that as part of the number, so the "ße" of "größe" becomes U+0DFE. It also pastes keys
into the grammar without escaping them.
"""

import json
import re
from typing import Any

# A character that is printed as \xNN, before one that would be read as a further hex digit.
_MISREAD = re.compile(r"[\x7f-\xff](?=[0-9A-Fa-f])")
# Keywords that hold schemas by name, and keywords that hold plain values and no schemas.
_NAMED_SCHEMAS = ("$defs", "definitions")
_PLAIN_VALUES = ("const", "enum", "default", "examples")
_REGEX_SIGN = re.compile(r"[\^$.*+?\\()\[\]{}|]")
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?P<negation>\^?)(?P<members>(?:\\.|[^\]\\])+)\]", re.DOTALL)
_CHARACTER = r"(?:\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\.|[^\\])"
_CLASS_MEMBER = re.compile(rf"\\[dDsSwW]|{_CHARACTER}(?:-{_CHARACTER})?", re.DOTALL)
# \s counts too, since its last character is the no-break space, U+00A0.
_PRINTED_IN_HEX = re.compile(r"[\x7f-\xff]|\\[sx]|\\u00")
_STARTS_WITH_HEX_DIGIT = re.compile(r"[0-9A-Fa-f]|\\[dw]")
# The last release of GenAI that needs this. A later xgrammar escapes keys by itself, and would take our
# quotes for part of a key.
_LAST_FAULTY_RELEASE = (2026, 4)


def schema_for_genai(schema: str, genai_version: str) -> str:
    """Return the text that makes this release of GenAI write what `schema` asks for."""
    year, release = genai_version.split(".")[:2]
    if (int(year), int(release)) > _LAST_FAULTY_RELEASE:
        return schema
    return json.dumps(_reworded(json.loads(schema)))


def may_be_misread(schema: str) -> bool:
    """Tell whether GenAI's grammar can alter this schema's text if it is given as it stands."""
    parsed = json.loads(schema)
    return bool(_reworded(parsed) != parsed)


def _reworded(schema: Any) -> Any:
    """Return a parsed schema, or a part of one, with its keys, patterns and constants made safe."""
    if isinstance(schema, list):
        return [_reworded(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {keyword: _reworded_keyword(keyword, value) for keyword, value in schema.items()}
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(choices, list) and _has_misread_text(choices):
        # Constants that would be misread become patterns.
        result.pop("const", None)
        result.pop("enum", None)
        result["anyOf"] = [_schema_of_value(choice) for choice in choices]
    return result


def _reworded_keyword(keyword: str, value: Any) -> Any:
    """Reword the value of one keyword of a schema."""
    if keyword in _PLAIN_VALUES:
        return value
    if keyword == "properties" and isinstance(value, dict):
        return {_safe_key(name): _reworded(schema) for name, schema in value.items()}
    if keyword == "patternProperties" and isinstance(value, dict):
        return {_safe_pattern(pattern): _reworded(schema) for pattern, schema in value.items()}
    if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
        return {name: _reworded(schema) for name, schema in value.items()}
    if keyword == "required" and isinstance(value, list):
        return [_safe_key(str(name)) for name in value]
    if keyword == "pattern" and isinstance(value, str):
        return _safe_pattern(value)
    if keyword == "$ref" and isinstance(value, str):
        return re.sub(r"(?<=/properties/)[^/]+", lambda name: _safe_key(name[0]), value)
    return _reworded(value)


def _schema_of_value(value: Any) -> dict[str, Any]:
    """Return a schema that allows only this value. A text that would be misread becomes a pattern.

    The grammar prints each character of a pattern apart, so none runs into the next.
    """
    if not _has_misread_text(value):
        return {"const": value}
    if isinstance(value, str):
        pattern = _REGEX_SIGN.sub(r"\\\g<0>", _json_escaped(value))
        return {"type": "string", "pattern": pattern}
    if isinstance(value, list):
        items = [_schema_of_value(item) for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {_safe_key(name): _schema_of_value(item) for name, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(properties)}


def _has_misread_text(value: Any) -> bool:
    return bool(_MISREAD.search(json.dumps(value, ensure_ascii=False)))


def _safe_key(name: str) -> str:
    """Escape a key for JSON and for the grammar, and start a new literal wherever it would be misread."""
    literal = _json_escaped(_json_escaped(name))
    return _MISREAD.sub(r'\g<0>" "', literal)


def _json_escaped(text: str) -> str:
    """Return a text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _safe_pattern(pattern: str) -> str:
    """Reorder each character class of a regular expression that would be misread."""
    return _ESCAPE_OR_CLASS.sub(_with_hex_digits_first, pattern)


def _with_hex_digits_first(match: re.Match[str]) -> str:
    """Order a character class so that no hex digit follows a character that is printed in hex.

    An escape outside of a class matches too, and is returned as it is.
    """
    members = match["members"] or ""
    if not _PRINTED_IN_HEX.search(members):
        return match[0]
    hex_digits = ""
    rest = ""
    for member in _CLASS_MEMBER.findall(members):
        if _STARTS_WITH_HEX_DIGIT.match(member):
            hex_digits += member
        elif member == "-":
            # In another place it would make a range.
            rest += r"\-"
        else:
            rest += member
    return f"[{match['negation']}{hex_digits}{rest}]"
