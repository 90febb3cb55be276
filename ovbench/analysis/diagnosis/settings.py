"""Settings, versions and lengths that spoil the output of a sound model."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ovbench.analysis.diagnosis.remedies import Commands
from ovbench.schema.finding import Finding
from ovbench.schema.model import ModelInfo
from ovbench.schema.text import excerpt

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
_STACK = ("openvino", "openvino-genai", "openvino-tokenizers")


def attention_findings(model: ModelInfo) -> Iterator[Finding]:
    if model.cache_layout and not model.cache_layout.pageable:
        yield Finding(
            code="attention-fallback",
            severity="warning",
            message="The graph has no fused attention, so PagedAttention cannot take it and SDPA runs. It "
            "has no prefix cache, guessing or continuous batching.",
            remedy="Its output is not harmed. A newer optimum-intel may export it with fused attention.",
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
        yield Finding(
            code="sampling-defaults",
            severity="warning",
            message=f"generation_config.json sets {stated}. ovbench ignores that, but applications inherit "
            "it, and get rambling, garbled or cut answers from a sound model.",
            evidence={"settings": {key: str(value) for key, value in harmful.items()}},
            remedy=commands.fix(),
        )


def version_findings(
    installed: Mapping[str, str], exported: Mapping[str, str], commands: Commands
) -> Iterator[Finding]:
    releases = {name: release for name in _STACK if (release := _release(installed.get(name, "")))}
    if len(set(releases.values())) > 1:
        yield Finding(
            code="version-mismatch",
            severity="warning",
            message=", ".join(f"{name} {installed[name]}" for name in releases) + " are not of one release.",
            evidence={"installed": {name: installed[name] for name in releases}},
            remedy="Let openvino-genai choose the other two: pip install --upgrade openvino-genai",
        )
    for name, ours in releases.items():
        made = _release(exported.get(name, ""))
        # Tokenizers from before 2024.5 cannot be told to leave out special tokens.
        if made and (made > ours or (name == "openvino-tokenizers" and made < (2024, 5))):
            yield Finding(
                code="version-mismatch",
                severity="warning",
                message=f"This model was converted with {name} {made[0]}.{made[1]}, which is too "
                f"{'new' if made > ours else 'old'} for the installed {installed[name]}.",
                evidence={"exported": dict(exported), "installed": installed[name]},
                remedy=commands.export("Export it with the installed release", "int8"),
            )
            return


def overflow_finding(prompt: str, tokens: int, context_length: int) -> Finding:
    return Finding(
        code="context-overflow",
        severity="error",
        message=f'The prompt "{excerpt(prompt, 40)}" is {tokens:,} tokens, but this model holds '
        f"{context_length:,} with its answer. Beyond that it gives garbage or nothing.",
        evidence={"input_tokens": tokens, "context_length": context_length},
        remedy="Shorten the prompt, or use a model with a longer context.",
    )


def _release(version: str) -> tuple[int, int] | None:
    found = re.match(r"(\d{4})\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else None
