"""What a model's folder or GGUF file states, and the faults in that. An unreadable file states nothing."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ovbench.models.config import Config, read_json_object
from ovbench.models.ir import read_ir
from ovbench.models.recipe import read_manifest
from ovbench.models.source import is_hub_id
from ovbench.pipelines.text.checks.facts import Declared, Ids
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.schema.finding import Code, Finding
from ovbench.schema.model import LocalModel

_WORDS = ("the", "and", "ing", "The", "water", "world")
TEMPLATE_KEY = "tokenizer.chat_template"
EOS_KEY = "tokenizer.ggml.eos_token_id"
# Well beyond what publishers ship: temperatures up to 1, repetition penalties up to 1.2.
_HARMFUL: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: value > 1.3,
    "repetition_penalty": lambda value: not 0.95 <= value <= 1.3,
    "presence_penalty": lambda value: not 0 <= value < 2,
    "frequency_penalty": lambda value: not 0 <= value < 1,
    "no_repeat_ngram_size": lambda value: value in (1, 2),
    "min_new_tokens": lambda value: value >= 16,
    "max_new_tokens": lambda value: value < 16,
    "ignore_eos": bool,
}

SAMPLING_DEFAULTS = Code(
    "sampling-defaults",
    "warning",
    "gibberish",
    "`generation_config.json` sets a temperature or repetition penalty above 1.3, or another extreme value. "
    "ovbench ignores these defaults, but applications inherit them.",
    "Remove them with `doctor --fix`.",
    check="sampling defaults",
)
GGUF_MISREAD = Code(
    "gguf-misread",
    "warning",
    "worse",
    "OpenVINO GenAI loads the GGUF file but [ignores or rounds part of it](models.md#gguf). The timings "
    "hold, but the text and the scores do not.",
    "Serve the file with llama-server, or export the original model.",
    check="files",
)


def read_declared(folder: Path) -> Declared:
    """Of a folder, or of a GGUF file that can be read."""
    if folder.is_file():
        from ovbench.models.gguf.model import read_gguf
        from ovbench.pipelines.text.checks.gguf import declared_in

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


def harmful_defaults(generation: Mapping[str, Any]) -> dict[str, float]:
    samples = generation.get("do_sample") and generation.get("top_k") != 1
    return {
        key: value
        for key, harmful in _HARMFUL.items()
        if isinstance(value := generation.get(key), int | float)
        and harmful(value)
        and (samples or key != "temperature")
    }


def sampling_findings(generation: Mapping[str, Any], commands: Commands) -> Iterator[Finding]:
    if harmful := harmful_defaults(generation):
        stated = " and ".join(f"{key} to {str(value).lower()}" for key, value in harmful.items())
        yield SAMPLING_DEFAULTS.finding(
            f"generation_config.json sets {stated}. ovbench ignores that, but applications inherit "
            "it, and get rambling, garbled or cut answers from a sound model.",
            commands.fix(),
            settings={key: str(value) for key, value in harmful.items()},
        )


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


def misreading_findings(model: LocalModel) -> list[Finding]:
    """Empty for a model that is no GGUF file."""
    if model.info.format != "gguf":
        return []
    from ovbench.models.gguf.model import read_gguf, serve_instead
    from ovbench.pipelines.text.checks.gguf import misreadings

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
