"""The records of the Berkeley Function Calling Leaderboard (BFCL).

A record's "question" is a list of turns, each a list of messages. Its tools are in "function", or else in a
file for each of its "involved_classes".
"""

import json
from pathlib import Path

from ovbench.inputs.messages import TURN_FIELDS, is_message_list
from ovbench.inputs.records import Fields, is_empty, shown
from ovbench.inputs.text import read_user_text
from ovbench.schema.errors import InputError

_TOOLS_FOLDER = "multi_turn_func_doc"
_FILES_BY_CLASS = {
    "GorillaFileSystem": "gorilla_file_system",
    "MathAPI": "math_api",
    "MessageAPI": "message_api",
    "TicketAPI": "ticket_api",
    "TradingBot": "trading_bot",
    "TravelAPI": "travel_booking",
    "TwitterAPI": "posting_api",
    "VehicleControlAPI": "vehicle_control",
    "WebSearchAPI": "web_search",
}
# BFCL names types as Python, Java and JavaScript do. A server that makes a grammar of them refuses those.
_NAMES_BY_JSON_TYPE = {
    "object": ("object", "dict", "hashmap", "hashtable"),
    "array": ("array", "list", "tuple", "arraylist", "queue", "stack"),
    "integer": ("integer", "long", "short", "byte", "bigint"),
    "number": ("number", "float", "double"),
    "boolean": ("boolean", "bool"),
}
_ANOTHER_FILE = "Use another of BFCL's files."


def is_bfcl_record(fields: Fields) -> bool:
    question = fields.get("question")
    if not fields.keys().isdisjoint(TURN_FIELDS):
        return False
    return isinstance(question, list) and any(map(is_message_list, [question, *question]))


def as_plain_record(record: Fields, folder: Path) -> Fields:
    """Rewrite a record with the usual fields. `folder` is that of its file."""
    fields = dict(record)
    if not is_empty(fields.get("missed_function")):
        raise InputError('with "missed_function", the tools change from turn to turn.', _ANOTHER_FILE)
    functions = fields.pop("function", None)
    classes = fields.get("involved_classes")
    if functions is None and isinstance(classes, list):
        del fields["involved_classes"]
        functions = _functions_of_classes(classes, folder)
    if isinstance(functions, dict):
        functions = [functions]
    if isinstance(functions, list):
        functions = [_with_json_types(function) for function in functions]
    if functions:
        fields["functions"] = functions
    conversation = _conversation_fields(fields.pop("question"))
    return fields | conversation


def _conversation_fields(question: object) -> Fields:
    """Return a single turn as "messages", and several as "turns", which the model answers one by one."""
    assert isinstance(question, list)
    if is_message_list(question):
        return {"messages": question}
    if len(question) == 1:
        return {"messages": question[0]}
    turns = []
    for number, turn in enumerate(question, 1):
        match turn:
            case [{"role": "user", "content": text}]:
                turns.append(text)
            case _:
                raise InputError(
                    f'turn {number} of "question" is {shown(turn)}, not one message of the user.',
                    'Write the conversation as "messages".',
                )
    return {"turns": turns}


def _functions_of_classes(classes: list[object], folder: Path) -> list[object]:
    functions = []
    for name in map(str, classes):
        if name not in _FILES_BY_CLASS:
            raise InputError(f"the tools of the class {shown(name)} are not known.", _ANOTHER_FILE)
        file = folder / _TOOLS_FOLDER / f"{_FILES_BY_CLASS[name]}.json"
        if not file.is_file():
            raise InputError(
                f"the tools of {name} are in {file}, which is missing.",
                f"Put BFCL's folder {_TOOLS_FOLDER} beside the file.",
            )
        lines = read_user_text(file, None).split("\n")
        if not any(map(str.strip, lines)):
            raise InputError(f"{file} is empty.", "Download it again.")
        try:
            functions += [json.loads(line) for line in lines if line.strip()]
        except (ValueError, RecursionError):
            raise InputError(f"{file} is not JSON Lines.", "Download it again.") from None
    return functions


def _with_json_types(function: object) -> object:
    if isinstance(function, dict) and "parameters" in function:
        return function | {"parameters": _json_schema(function["parameters"])}
    return function


def _json_schema(written: object) -> object:
    """Give a parameter, and those within it, the types of JSON Schema."""
    if not isinstance(written, dict):
        return written
    schema = dict(written)
    if isinstance(schema.get("type"), str):
        schema["type"] = _json_type(schema["type"])
    if "items" in schema:
        schema["items"] = _json_schema(schema["items"])
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {name: _json_schema(inner) for name, inner in schema["properties"].items()}
    return schema


def _json_type(written: str) -> str:
    """Name a type as JSON Schema does. Any other, such as "any" or "char", is a string, as it is to BFCL."""
    for json_type, names in _NAMES_BY_JSON_TYPE.items():
        if written.lower() in names:
            return json_type
    return "string"
