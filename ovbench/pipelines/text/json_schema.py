"""Which JSON Schemas are taken, and whether an answer follows its own."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import levels_of
from ovbench.schema.text import excerpt
from ovbench.schema.trial import Output

CUT = "it was cut off"
REPEATED = "the server cut it for repeating one token"


def checked_schema(text: str, what: str) -> str:
    """On one line, and with its keys in their order, since the answer is written in that order."""
    from jsonschema import SchemaError
    from referencing.exceptions import Unresolvable

    try:
        schema = json.loads(text)
        if isinstance(schema, dict) and schema.get("type") == "json_schema":
            raise InputError(
                f"{what} is a whole response_format.", 'Give only what stands under its "schema".'
            )
        compact = json.dumps(schema, allow_nan=False)
        validator = _validator(compact)
        if not isinstance(schema, dict) or schema.keys().isdisjoint(validator.VALIDATORS):
            raise InputError(
                f"{what} has no keyword of JSON Schema, so it would allow any answer.",
                'Give the schema itself, such as {"type": "object", "properties": {...}}.',
            )
        for target in _references(schema):
            # The runtime takes any other reference for a schema that allows everything.
            if not target.startswith("#/") and target != "#":
                raise Unresolvable(target)
            validator.evolve(schema={"$ref": target}).is_valid(None)
    except SchemaError as error:
        raise InputError(
            f"{what} is no JSON Schema: at {error.json_path}, {excerpt(error.message, 200)}.", "Correct it."
        ) from None
    except Unresolvable:
        raise InputError(
            f'{what} refers to "{excerpt(target)}", which is no path within it.',
            'Put that part under "$defs", and refer to it as "#/$defs/NAME".',
        ) from None
    except RecursionError:
        raise InputError(f"{what} is nested without end, or too deeply.", "Simplify it.") from None
    except ValueError as error:
        raise InputError(f"{what} is not valid JSON: {error}.", "Correct it.") from None
    return compact


def fault_of(schema: str, output: Output) -> str | None:
    try:
        errors = _validator(schema).iter_errors(json.loads(output.answer, parse_constant=int))
        return next((excerpt(error.message, 120) for error in errors), None)
    except (ValueError, RecursionError):
        if output.finish_reason == "repetition":
            return REPEATED
        is_cut = output.end_token_at is None and output.finish_reason != "stop"
        return CUT if is_cut and output.answer.lstrip()[:1] in '{["' else "it is not JSON"


def _references(schema: object) -> Iterator[str]:
    for level in levels_of(schema):
        yield from (
            one["$ref"] for one in level if isinstance(one, dict) and isinstance(one.get("$ref"), str)
        )


@functools.lru_cache(maxsize=64)
def _validator(text: str) -> Any:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    schema = json.loads(text)
    stated = {"$schema": str(schema.get("$schema"))} if isinstance(schema, dict) else {}
    draft = validators.validator_for(stated, Draft202012Validator)
    draft.check_schema(schema)
    # With no registry of its own, it would download what a reference names.
    return draft(schema, registry=Registry())
