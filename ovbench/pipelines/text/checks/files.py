"""Read what a model's folder or GGUF file states, and find the faults in that.

A folder's file that is missing or cannot be parsed counts as empty. BOS and EOS are the beginning- and
end-of-sequence tokens.
"""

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

_SAMPLE_WORDS = ("the", "and", "ing", "The", "water", "world")
# The keys of a GGUF file that `doctor` reads and repairs.
TEMPLATE_KEY = "tokenizer.chat_template"
EOS_KEY = "tokenizer.ggml.eos_token_id"
# Well beyond what publishers ship: temperatures up to 1, repetition penalties up to 1.2.
_IS_HARMFUL: dict[str, Callable[[float], bool]] = {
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
    severity="warning",
    symptom="gibberish",
    cause="`generation_config.json` sets a temperature or repetition penalty above 1.3, or another extreme "
    "value. ovbench ignores these defaults, but applications inherit them.",
    cure="Remove them with `doctor --fix`.",
    check="sampling defaults",
)
GGUF_MISREAD = Code(
    "gguf-misread",
    severity="warning",
    symptom="worse",
    cause="OpenVINO GenAI loads the GGUF file but [ignores or rounds part of it](models.md#gguf). The "
    "timings hold, but the text and the scores do not.",
    cure="Serve the file with llama-server, or export the original model.",
    check="files",
)


def read_declared(folder: Path) -> Declared:
    """Read the tokens, templates and defaults that a model states. `folder` may be a readable GGUF file."""
    if folder.is_file():
        from ovbench.models.gguf.model import read_gguf
        from ovbench.pipelines.text.checks.gguf import declared_in

        return declared_in(read_gguf(folder, folder.name))
    config = _read_json(folder / "config.json")
    generation = _read_json(folder / "generation_config.json")
    tokenizer_config = _read_json(folder / "tokenizer_config.json")
    special_tokens = _read_json(folder / "special_tokens_map.json")
    # Parsing the whole of a tokenizer.json would take longer than all other quick checks together.
    tokenizer_json = _read_text(folder / "tokenizer.json")
    added_tokens = _added_tokens(tokenizer_json, tokenizer_config)
    bos = _token_text(special_tokens.get("bos_token") or tokenizer_config.get("bos_token"))
    eos = _token_text(special_tokens.get("eos_token") or tokenizer_config.get("eos_token"))
    config_bos_ids = _as_ids(config.get("bos_token_id"))
    stops = {
        "generation_config.json": _as_ids(generation.get("eos_token_id")),
        "config.json": _as_ids(config.get("eos_token_id")),
        "tokenizer_config.json": _as_ids(added_tokens.get(eos or "")),
        "openvino_tokenizer.xml": _converted_eos(folder),
    }
    return Declared(
        added_tokens=added_tokens,
        words=_sample_word_ids(tokenizer_json),
        bos_token=bos,
        eos_token=eos,
        adds_bos=_adds_bos(tokenizer_json, tokenizer_config, bos),
        config_bos_id=config_bos_ids[0] if config_bos_ids else None,
        stops={name: ids for name, ids in stops.items() if ids},
        templates=_templates(folder, tokenizer_config),
        generation=generation,
        origin=_origin(folder, config),
    )


def harmful_defaults(generation: Mapping[str, Any]) -> dict[str, float]:
    """Pick out the settings of a generation_config.json that are extreme enough to spoil answers."""
    uses_sampling = generation.get("do_sample") and generation.get("top_k") != 1
    harmful = {}
    for key, is_harmful in _IS_HARMFUL.items():
        if key == "temperature" and not uses_sampling:
            continue
        value = generation.get(key)
        if isinstance(value, int | float) and is_harmful(value):
            harmful[key] = value
    return harmful


def sampling_findings(generation: Mapping[str, Any], commands: Commands) -> Iterator[Finding]:
    """Yield a finding if `generation`, the content of generation_config.json, has harmful defaults."""
    if harmful := harmful_defaults(generation):
        settings = {key: str(value) for key, value in harmful.items()}
        stated = " and ".join(f"{key} to {value.lower()}" for key, value in settings.items())
        yield SAMPLING_DEFAULTS.finding(
            f"generation_config.json sets {stated}. ovbench ignores that, but applications inherit "
            "it, and get rambling, garbled or cut answers from a sound model.",
            commands.fix(),
            settings=settings,
        )


def misreading_findings(model: LocalModel) -> list[Finding]:
    """Return one finding on all that GenAI reads wrongly in a GGUF file, or none for any other model."""
    if model.info.format != "gguf":
        return []
    from ovbench.models.gguf.model import read_gguf, serve_instead
    from ovbench.pipelines.text.checks.gguf import misreadings

    file = read_gguf(model.path, model.info.source)
    faults = list(misreadings(file))
    if not faults:
        return []
    descriptions = ". It also ".join(fault.description for fault in faults)
    message = (
        f"OpenVINO GenAI {descriptions}. "
        "The timings hold, but its text and scores are not this file's true ones."
    )
    return [GGUF_MISREAD.finding(message, serve_instead(file), misread=[fault.key for fault in faults])]


def _read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except (OSError, ValueError):
        return ""


def _read_json(path: Path) -> Config:
    try:
        return read_json_object(path)
    except (OSError, ValueError):
        return {}


def _json_value(json_text: str, key: str) -> Any:
    """Parse only the value after the first `key` in a JSON text. Return None if there is none."""
    with contextlib.suppress(ValueError):
        if match := re.search(rf'"{key}"\s*:\s*', json_text):
            value, _ = json.JSONDecoder().raw_decode(json_text, match.end())
            return value
    return None


def _as_ids(value: object) -> Ids:
    """Return the whole numbers in a setting that should be a token id or a list of them."""
    items = value if isinstance(value, list) else [value]
    # A bool would pass `isinstance`.
    return tuple(item for item in items if type(item) is int)


def _token_text(token: object) -> str | None:
    """Return the text of a special token, which a file gives as a string or as an object with `content`."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def _added_tokens(tokenizer_json: str, tokenizer_config: Config) -> dict[str, int]:
    """Return the ids of the added tokens by their text, from tokenizer.json or else from its config."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        if listed := _json_value(tokenizer_json, "added_tokens"):
            return {str(token["content"]): int(token["id"]) for token in listed}
        tokens_by_id = tokenizer_config["added_tokens_decoder"]
        return {str(token["content"]): int(token_id) for token_id, token in tokens_by_id.items()}
    return {}


def _sample_word_ids(tokenizer_json: str) -> dict[str, int]:
    """Look a few common words up in the vocabulary, and return the ids of those that are in it."""
    ids = {}
    for word in _SAMPLE_WORDS:
        # The look-behind skips a token that is a quotation mark and then the word. It stands after the
        # word, which keeps the search fast.
        if match := re.search(rf'"{word}"(?<!\\"{word}"): ?(\d+)', tokenizer_json):
            ids[word] = int(match[1])
    return ids


def _adds_bos(tokenizer_json: str, tokenizer_config: Config, bos: str | None) -> bool:
    """Tell whether the tokenizer puts a BOS before a text, by its config or by its post-processor."""
    if tokenizer_config.get("add_bos_token") is True:
        return True
    post_processor = json.dumps(_json_value(tokenizer_json, "post_processor"))
    rule_with_bos_first = '"single": [{"SpecialToken": {"id": ' + json.dumps(bos)
    return rule_with_bos_first in post_processor


def _converted_eos(folder: Path) -> Ids:
    """Return the EOS id that OpenVINO's converted tokenizer states, or no id."""
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        tokenizer = read_ir(folder / "openvino_tokenizer.xml")
        return (int(tokenizer.rt_info["eos_token_id"]),)
    return ()


def _templates(folder: Path, tokenizer_config: Config) -> dict[str, str]:
    """Return the chat templates by the name of their file, in the order in which those are preferred."""
    stated = {
        "chat_template.jinja": _read_text(folder / "chat_template.jinja").replace("\r\n", "\n"),
        "chat_template.json": _read_json(folder / "chat_template.json").get("chat_template"),
        "tokenizer_config.json": tokenizer_config.get("chat_template"),
    }
    templates = {}
    for file_name, value in stated.items():
        template = _default_in(value) if isinstance(value, list) else value
        if isinstance(template, str) and template.strip():
            templates[file_name] = template
    return templates


def _default_in(named_templates: list[Any]) -> object:
    """Return the template that is named "default" in a list of several, or None."""
    for entry in named_templates:
        if isinstance(entry, dict) and entry.get("name") == "default":
            return entry.get("template")
    return None


def _origin(folder: Path, config: Config) -> str | None:
    """Return the Hub id that the model was exported from, or None if its files do not tell."""
    # Only an export that ovbench made has a manifest.
    if manifest := read_manifest(folder):
        return manifest.hub_id
    candidates = [config.get("_name_or_path")]
    quantization = _read_json(folder / "openvino_config.json").get("quantization_config")
    if isinstance(quantization, dict):
        candidates.append(quantization.get("tokenizer"))
    for name in candidates:
        if isinstance(name, str) and "/" in name and is_hub_id(name):
            return name
    return None
