"""What the files of a sentence-transformers model ask for, as far as OpenVINO GenAI can do it.

Such a model is a list of steps in modules.json, such as a transformer, a pooling and a normalization.
`source` is the model as the user named it, for messages.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, PositiveInt, TypeAdapter

from ovbench.models import config as configs
from ovbench.schema.errors import BrokenModelError, InputError
from ovbench.schema.model import Pooling
from ovbench.schema.text import excerpt

_Content = TypeVar("_Content")

# Dropout does nothing outside training.
_KNOWN_STEPS = ("Transformer", "Pooling", "Normalize", "Dropout")
_POOLINGS: dict[str, Pooling] = {
    "cls": "cls",
    "cls_token": "cls",
    "mean": "mean",
    "mean_tokens": "mean",
    "lasttoken": "last_token",
}
# Arguments for transformers that change neither the tokens of an unpadded text nor the model's arithmetic.
# model_max_length does, but ovbench applies it too.
_HARMLESS_ARGUMENTS = {
    "model_max_length",
    "padding",
    "padding_side",
    "trust_remote_code",
    "dtype",
    "torch_dtype",
    "attn_implementation",
}


class _Step(BaseModel):
    """An item of modules.json."""

    type: str


class _PoolingFile(BaseModel, extra="allow"):
    """The pooling's config. Older releases have a flag for each mode, such as `pooling_mode_cls_token`."""

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True

    def modes(self) -> list[str]:
        """List the pooling modes that are on, in either form of the file. The default is the mean."""
        if isinstance(self.pooling_mode, str):
            return [self.pooling_mode]
        if self.pooling_mode:
            return self.pooling_mode
        flags = [key for key, is_on in (self.model_extra or {}).items() if is_on]
        modes = [key.removeprefix("pooling_mode_") for key in flags if key.startswith("pooling_mode_")]
        return modes or ["mean"]


class _TransformerFile(BaseModel, extra="allow"):
    """The transformer's settings, which are usually in sentence_bert_config.json."""

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, Any] = {}

    def arguments(self) -> dict[str, Any]:
        """Collect what is passed on to transformers, under keys such as `tokenizer_args`."""
        arguments: dict[str, Any] = {}
        for key, group in (self.model_extra or {}).items():
            if key.endswith(("_args", "_kwargs")) and isinstance(group, dict):
                arguments |= group
        return arguments


class _ModelFile(BaseModel):
    """The settings of the whole model, in config_sentence_transformers.json."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


@dataclass(frozen=True)
class EmbedderSettings:
    """How a model turns a text into a vector. The defaults are for a model with none of these files."""

    pooling: Pooling | None = None
    """None where its files name no pooling."""
    normalizes: bool = True
    prompt: str = ""
    lower_case: bool = False
    cuts_long_texts: bool = False
    max_tokens: int | None = None
    """The length to which long texts are cut. None leaves that to the tokenizer and the model's positions."""
    dimensions: int | None = None
    """If this is set, each vector is cut to this length."""

    def text_to_send(self, text: str) -> str:
        """Put the default prompt before a text, and lower its case if the model asks for that."""
        text = self.prompt + text
        if self.lower_case:
            # Letter by letter, as a tokenizer does it. `str.lower` has a rule for a final sigma.
            return "".join(map(str.lower, text))
        return text


def read_embedder_settings(folder: Path, source: str) -> EmbedderSettings:
    """Read the settings in a model's folder, exported or not. Refuse those that GenAI would get wrong."""
    steps = _read_steps(folder, source)
    normalizes = not steps or "Normalize" in steps
    pooling_file = _read_first(folder, (configs.POOLING, configs.EXPORTED_POOLING), _PoolingFile, source)
    pooling = _pooling_of(pooling_file, normalizes, source) if pooling_file else None
    if not steps:
        # Without modules.json, sentence-transformers reads none of its other files.
        return EmbedderSettings(pooling=pooling)

    transformer = (
        _read_first(folder, configs.TRANSFORMER_SETTINGS, _TransformerFile, source) or _TransformerFile()
    )
    _check_transformer(transformer, source)
    model_file = _read_first(folder, (configs.PROMPTS,), _ModelFile, source) or _ModelFile()
    prompt = _default_prompt(model_file, source)
    excludes_prompt = pooling_file is not None and not pooling_file.include_prompt
    # The last token is never part of the prompt, so that pooling gives the same vector either way.
    if prompt and excludes_prompt and pooling != "last_token":
        raise _unsupported_error(source, "leaves its prompt out of its pooling")
    tokenizer_limit = transformer.arguments().get("model_max_length")
    max_tokens = tokenizer_limit if isinstance(tokenizer_limit, int) else transformer.max_seq_length
    return EmbedderSettings(
        pooling=pooling,
        normalizes=normalizes,
        prompt=prompt,
        lower_case=transformer.do_lower_case,
        cuts_long_texts=True,
        max_tokens=max_tokens,
        dimensions=model_file.truncate_dim,
    )


def usual_pooling(config: configs.Config) -> Pooling:
    """Choose the pooling that sentence-transformers gives a model whose files name none."""
    if configs.head_of(config).endswith("ForCausalLM") and config.get("is_causal", True):
        return "last_token"
    return "mean"


def _read_steps(folder: Path, source: str) -> list[str]:
    """List the names of the steps in modules.json, if it exists, and refuse a step that GenAI lacks."""
    names = []
    steps = _read_first(folder, (configs.MODULES,), list[_Step], source) or []
    for step in steps:
        _, _, name = step.type.rpartition(".")
        if name not in _KNOWN_STEPS:
            raise _unsupported_error(source, f"has a {excerpt(name)} step")
        if not step.type.startswith("sentence_transformers."):
            raise _unsupported_error(source, f"runs code of its own, {excerpt(step.type)}")
        names.append(name)
    return names


def _pooling_of(pooling_file: _PoolingFile, normalizes: bool, source: str) -> Pooling:
    """Return GenAI's name for the pooling that the file asks for, and refuse one that it lacks."""
    modes = pooling_file.modes()
    if modes == ["mean_sqrt_len_tokens"] and normalizes:
        # It differs from the mean only by a factor, which normalizing removes.
        return "mean"
    if len(modes) > 1 or modes[0] not in _POOLINGS:
        raise _unsupported_error(source, f"pools by {excerpt(' and '.join(modes))}")
    return _POOLINGS[modes[0]]


def _check_transformer(transformer: _TransformerFile, source: str) -> None:
    """Refuse settings of the transformer step that GenAI cannot follow."""
    if transformer.transformer_task != "feature-extraction":
        raise _unsupported_error(source, f"embeds with the head for {excerpt(transformer.transformer_task)}")
    if "message" in transformer.modality_config:
        raise _unsupported_error(source, "puts each text into its chat template")
    if unknown := transformer.arguments().keys() - _HARMLESS_ARGUMENTS:
        raise _unsupported_error(source, f'passes "{excerpt(min(unknown))}" to transformers')


def _default_prompt(model_file: _ModelFile, source: str) -> str:
    """Return the prompt that the model puts before every text, which is empty for most."""
    name = model_file.default_prompt_name
    if name is None:
        return ""
    # These two always exist, and are empty unless the file fills them.
    prompts = {"query": "", "document": ""} | model_file.prompts
    if name not in prompts:
        raise BrokenModelError(
            f'{configs.PROMPTS} of {source} has no prompt "{excerpt(name)}", which it names as its default.',
            "Add that prompt, or set default_prompt_name to null.",
        )
    return prompts[name] or ""


def _read_first(folder: Path, names: tuple[str, ...], shape: type[_Content], source: str) -> _Content | None:
    """Read the first of these JSON files that exists, as the type `shape`. Return None if none exists."""
    for name in names:
        if not (folder / name).is_file():
            continue
        try:
            content = json.loads(configs.read_description(folder / name))
            return TypeAdapter(shape).validate_python(content)
        except (OSError, ValueError, RecursionError):
            raise BrokenModelError(f"{name} of {source} is damaged.", "Fetch it again.") from None
    return None


def _unsupported_error(source: str, behaviour: str) -> InputError:
    return InputError(
        f"{source} {behaviour}, which OpenVINO GenAI cannot do.",
        "Its vectors would be wrong, so choose another model.",
    )
