"""Every name that a program can depend on, by where it stands."""

import contextlib
import importlib
import inspect
import io
import json
import re
from collections import defaultdict
from pathlib import Path

from pydantic import BaseModel

import ovbench
from ovbench.cli.main import main
from ovbench.schema.finding import CODES
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import Trial
from tests.release.commands import commands, option_groups

ROOT = Path(__file__).parents[2]
FROZEN = Path(__file__).with_name("frozen")
SURFACE = FROZEN / "surface.json"
# Their keys are data: the names of libraries, properties, tasks and settings.
_FREE_FORM = {
    "differences",
    "evidence",
    "exporter_versions",
    "null_reasons",
    "properties",
    "settings",
    "tasks",
    "variables",
    "versions",
}


def declared():
    """What can be read off the code."""
    names = defaultdict(set)
    for place, name in (*_api(), *_options(), *_finding_codes(), *_stored_keys()):
        names[place].add(name)
    return names


def printed(model, scratch):
    """The keys that --json prints, for the frozen results and for this IR folder."""
    results = FROZEN / "1"
    calls = [
        *(["report", results / name, "--out", scratch / name] for name in ("run", "quality", "load", "tune")),
        ["compare", results / "run"],
        ["history", FROZEN, "--out", scratch / "history"],
        *(
            ["report", FROZEN / "2" / name, "--out", scratch / name]
            for name in ("embedding", "reranking", "speech")
        ),
        ["report", FROZEN / "3" / "profile", "--out", scratch / "profile"],
        ["list", results],
        ["doctor", model],
        ["export", model],
        ["devices"],
        ["cache", "list"],
    ]
    names = defaultdict(set)
    for words in calls:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main([*map(str, words), "--json"])
        for place, name in _keys(json.loads(output.getvalue()), f"{words[0]} --json:"):
            names[place].add(name)
    return names


def _api():
    for name in ovbench.__all__:
        yield "API", name
        thing = getattr(ovbench, name)
        if inspect.isfunction(thing):
            yield from _parameters(name, thing)
        elif issubclass(thing, Exception):
            yield from ((f"API {name} is a", base.__name__) for base in thing.__mro__[1:-2])
        elif not issubclass(thing, BaseModel):
            for member in (member for member in vars(thing) if not member.startswith("_")):
                yield f"API {name}", member
                if inspect.isfunction(method := getattr(thing, member)):
                    yield from _parameters(f"{name}.{member}", method)


def _parameters(name, function):
    parameters = inspect.signature(function).parameters.values()
    for position, one in enumerate(parameters):
        where = "" if one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD) else f"{position}: "
        yield f"API {name}()", where + str(one.replace(annotation=one.empty))
    required = [one.name for one in parameters if one.default is one.empty]
    yield f"API {name}()", f"without a default: {' '.join(required)}"


def _options():
    for name, one in commands():
        yield "commands", name
        for option in (option for group in option_groups(one).values() for option in group):
            yield from ((f"options of {name}", flag) for flag in option.names if flag.startswith("-"))
    flags = (ROOT / "ovbench/features/llm_bench/flags.py").read_text(encoding="utf-8")
    yield from (("options of llm-bench", flag) for flag in re.findall(r'"(--?[a-z_]+)"', flags))


def all_codes():
    for path in (ROOT / "ovbench").rglob("*.py"):
        if " = Code(" in path.read_text(encoding="utf-8"):
            importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    return list(CODES.values())


def _finding_codes():
    return [("finding codes", code.name) for code in all_codes()]


def _stored_keys():
    for file, kind in (("run.json:", RunRecord), ("trials.jsonl:", Trial)):
        schema = kind.model_json_schema()
        yield from _schema_keys(schema, file, schema["$defs"])


def _schema_keys(schema, place, definitions):
    """The keys, and the words that a key may have as its value. Those of a plan are a plan file's too."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield from ((place, f"= {word}") for word in schema.get("enum", ()))
    if "const" in schema:
        yield place, f"= {schema['const']}"
    for key, inner in schema.get("properties", {}).items():
        yield place, key
        yield from _schema_keys(inner, f"{place} {key}", definitions)
    within = (schema.get("items"), schema.get("additionalProperties"))
    for inner in (*within, *schema.get("anyOf", ()), *schema.get("oneOf", ())):
        if isinstance(inner, dict):
            yield from _schema_keys(inner, place, definitions)


def _keys(value, place):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, place)
    elif isinstance(value, dict):
        if place.endswith(": rows"):
            place += f" of {value['kind']}"
        for key, inner in value.items():
            yield place, key
            if key not in _FREE_FORM:
                yield from _keys(inner, f"{place} {key}")
