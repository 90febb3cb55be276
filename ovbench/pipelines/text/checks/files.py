"""What a model's folder or GGUF file states, read in milliseconds. An unreadable file states nothing."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from ovbench.models.config import Config, read_json_object
from ovbench.models.gguf.header import wanted_bos
from ovbench.models.gguf.model import Gguf, added_tokens, read_gguf
from ovbench.models.gguf.support import misreadings, serve_instead
from ovbench.models.ir import read_ir
from ovbench.models.recipe import read_manifest
from ovbench.models.source import is_hub_id
from ovbench.pipelines.text.checks.facts import Declared, Ids
from ovbench.schema.finding import Code, Finding
from ovbench.schema.model import LocalModel

_WORDS = ("the", "and", "ing", "The", "water", "world")
TEMPLATE_KEY = "tokenizer.chat_template"
PRE_TOKENIZER_KEY = "tokenizer.ggml.pre"
EOS_KEY = "tokenizer.ggml.eos_token_id"

GGUF_MISREAD = Code(
    "gguf-misread",
    "warning",
    "worse",
    "OpenVINO GenAI loads the GGUF file but [ignores or rounds part of it](models.md#gguf). The timings "
    "hold; text and scores do not.",
    "Serve it with llama-server, or export the original.",
    check="files",
)


def read_declared(folder: Path) -> Declared:
    """Of a folder, or of a GGUF file that can be read."""
    if folder.is_file():
        return declared_in(read_gguf(folder, folder.name))
    config, generation, settings, special = (
        _json(folder / f"{name}.json")
        for name in ("config", "generation_config", "tokenizer_config", "special_tokens_map")
    )
    # Parsing the whole of a tokenizer.json would take longer than all other quick checks together.
    source = _text(folder / "tokenizer.json")
    added = _added_tokens(source, settings)
    bos, eos = (_content(special.get(key) or settings.get(key)) for key in ("bos_token", "eos_token"))
    stops = {
        "generation_config.json": _ids(generation.get("eos_token_id")),
        "config.json": _ids(config.get("eos_token_id")),
        "tokenizer_config.json": _ids(added.get(eos or "")),
        "openvino_tokenizer.xml": _converted_eos(folder),
    }
    return Declared(
        added_tokens=added,
        words=_words(source),
        bos_token=bos,
        eos_token=eos,
        adds_bos=_adds_bos(source, settings, bos),
        config_bos_id=next(iter(_ids(config.get("bos_token_id"))), None),
        stops={name: ids for name, ids in stops.items() if ids},
        templates=_templates(folder, settings),
        generation=generation,
        origin=_origin(folder, config),
    )


def stated_template(place: Path, declared: Declared) -> str | None:
    """The one that a model's makers meant, which need not be the one in effect."""
    if place.is_file():
        return read_gguf(place, place.name).get(TEMPLATE_KEY, str)
    converted = None
    with contextlib.suppress(OSError, ValueError):
        converted = read_ir(place / "openvino_tokenizer.xml").rt_info.get("chat_template")
    return next(iter(declared.templates.values()), converted if isinstance(converted, str) else None)


def _text(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except (OSError, ValueError):
        return ""


def _json(path: Path) -> Config:
    try:
        return read_json_object(path)
    except (OSError, ValueError):
        return {}


def _section(source: str, key: str) -> Any:
    with contextlib.suppress(ValueError):
        if found := re.search(rf'"{key}"\s*:\s*', source):
            return json.JSONDecoder().raw_decode(source, found.end())[0]
    return None


def _ids(value: object) -> Ids:
    return tuple(one for one in (value if isinstance(value, list) else [value]) if type(one) is int)


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def _added_tokens(source: str, settings: Config) -> dict[str, int]:
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        if listed := _section(source, "added_tokens"):
            return {str(token["content"]): int(token["id"]) for token in listed}
        return {str(token["content"]): int(key) for key, token in settings["added_tokens_decoder"].items()}
    return {}


def _words(source: str) -> dict[str, int]:
    # Not the entry for a quotation mark and the word. Looking behind last keeps the search fast.
    matches = {word: re.search(rf'"{word}"(?<!\\"{word}"): ?(\d+)', source) for word in _WORDS}
    return {word: int(found[1]) for word, found in matches.items() if found}


def _adds_bos(source: str, settings: Config, bos: str | None) -> bool:
    start = '"single": [{"SpecialToken": {"id": ' + json.dumps(bos)
    return settings.get("add_bos_token") is True or start in json.dumps(_section(source, "post_processor"))


def _converted_eos(folder: Path) -> Ids:
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        return (int(read_ir(folder / "openvino_tokenizer.xml").rt_info["eos_token_id"]),)
    return ()


def _templates(folder: Path, settings: Config) -> dict[str, str]:
    stated = {
        "chat_template.jinja": _text(folder / "chat_template.jinja").replace("\r\n", "\n"),
        "chat_template.json": _json(folder / "chat_template.json").get("chat_template"),
        "tokenizer_config.json": settings.get("chat_template"),
    }
    return {name: text for name, value in stated.items() if (text := _default_template(value))}


def _default_template(value: object) -> str | None:
    if isinstance(value, list):
        named = (entry for entry in value if isinstance(entry, dict) and entry.get("name") == "default")
        value = next(named, {}).get("template")
    return value if isinstance(value, str) and value.strip() else None


def _origin(folder: Path, config: Config) -> str | None:
    if manifest := read_manifest(folder):
        return manifest.hub_id
    quantization = _json(folder / "openvino_config.json").get("quantization_config")
    names = (config.get("_name_or_path"), isinstance(quantization, dict) and quantization.get("tokenizer"))
    return next((name for name in names if isinstance(name, str) and "/" in name and is_hub_id(name)), None)


def declared_in(model: Gguf) -> Declared:
    def text(key: str) -> str | None:
        token = model.get(key, int)
        return model.tokens[token] if token is not None and 0 <= token < len(model.tokens) else None

    return Declared(
        added_tokens=added_tokens(model),
        bos_token=text("tokenizer.ggml.bos_token_id"),
        eos_token=text(EOS_KEY),
        adds_bos=wanted_bos(model.metadata) is not None,
    )


def misreading_findings(model: LocalModel) -> list[Finding]:
    """Empty for a model that is no GGUF file."""
    if model.info.format != "gguf":
        return []
    file = read_gguf(model.path, model.info.source)
    found = list(misreadings(file))
    if not found:
        return []
    return [
        GGUF_MISREAD.finding(
            "OpenVINO GenAI " + ". It also ".join(one.what for one in found) + ". "
            "The timings hold, but its text and scores are not this file's true ones.",
            serve_instead(file),
            misread=[one.key for one in found],
        )
    ]
