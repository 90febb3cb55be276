"""Check a user's JSON Schema, and whether an answer follows it."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import levels_of
from ovbench.schema.text import excerpt
from ovbench.schema.trial import Output

# Two of the faults that `fault_of` returns, which callers tell from the rest.
CUT = "it was cut off"
REPEATED = "the server cut it for repeating one token"


def checked_schema(text: str, subject: str) -> str:
    """Return a JSON Schema's text on one line, or raise an InputError in which it is called `subject`.

    Its keys keep their order, since the answer is written in that order.
    """
    from jsonschema import SchemaError
    from referencing.exceptions import Unresolvable

    try:
        schema = json.loads(text)
        if isinstance(schema, dict) and schema.get("type") == "json_schema":
            raise InputError(
                f"{subject} is a whole response_format.", 'Give only what stands under its "schema".'
            )
        compact = json.dumps(schema, allow_nan=False)
        validator = _validator(compact)
        if not isinstance(schema, dict) or schema.keys().isdisjoint(validator.VALIDATORS):
            raise InputError(
                f"{subject} has no keyword of JSON Schema, so it would allow any answer.",
                'Give the schema itself, such as {"type": "object", "properties": {...}}.',
            )
        for target in _references(schema):
            # The runtime takes any other reference for a schema that allows everything.
            if not target.startswith("#/") and target != "#":
                raise Unresolvable(target)
            # Using a reference raises Unresolvable if it leads nowhere.
            validator.evolve(schema={"$ref": target}).is_valid(None)
    except SchemaError as error:
        raise InputError(
            f"{subject} is no JSON Schema: at {error.json_path}, {excerpt(error.message, 200)}.",
            "Correct it.",
        ) from None
    except Unresolvable:
        raise InputError(
            f'{subject} refers to "{excerpt(target)}", which is no path within it.',
            'Put that part under "$defs", and refer to it as "#/$defs/NAME".',
        ) from None
    except RecursionError:
        raise InputError(f"{subject} is nested without end, or too deeply.", "Simplify it.") from None
    except ValueError as error:
        raise InputError(f"{subject} is not valid JSON: {error}.", "Correct it.") from None
    return compact


def fault_of(schema: str, output: Output) -> str | None:
    """Say why an output's answer does not follow the schema, or return None if it does."""
    try:
        validator = _validator(schema)
        # `int` raises ValueError for NaN and Infinity, which are not JSON.
        answer = json.loads(output.answer, parse_constant=int)
        first_error = next(validator.iter_errors(answer), None)
    except (ValueError, RecursionError):
        return _why_not_json(output)
    if first_error is None:
        return None
    return excerpt(first_error.message, 120)


def _why_not_json(output: Output) -> str:
    if output.finish_reason == "repetition":
        return REPEATED
    is_cut = output.end_token_at is None and output.finish_reason != "stop"
    if output.is_only_thought and not is_cut:
        return "it never left its thought"
    text = output.answer.lstrip()
    starts_like_json = not text or text.startswith(("{", "[", '"'))
    return CUT if is_cut and starts_like_json else "it is not JSON"


def _references(schema: object) -> Iterator[str]:
    """Yield the target of each $ref in a parsed schema, at any depth."""
    for level in levels_of(schema):
        for node in level:
            if isinstance(node, dict) and isinstance(node.get("$ref"), str):
                yield node["$ref"]


@functools.lru_cache(maxsize=64)
def _validator(text: str) -> Any:
    """Build a validator of the draft that a schema states, or else of 2020-12. Raise for a wrong schema."""
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    schema = json.loads(text)
    stated_draft = {"$schema": str(schema.get("$schema"))} if isinstance(schema, dict) else {}
    validator_class = validators.validator_for(stated_draft, default=Draft202012Validator)
    validator_class.check_schema(schema)
    # Without this empty registry, the validator would download what a $ref names.
    return validator_class(schema, registry=Registry())
