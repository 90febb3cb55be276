"""Settings, versions and lengths that spoil the output of a sound model."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ovbench.analysis.findings import ATTENTION_FALLBACK
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.schema.finding import Code, Finding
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

CONTEXT_OVERFLOW = Code(
    "context-overflow",
    "error",
    "gibberish",
    "The prompt fills the model's context. The runtime does not check this.",
    "Shorten the prompt.",
    check="context",
)
SAMPLING_DEFAULTS = Code(
    "sampling-defaults",
    "warning",
    "gibberish",
    "`generation_config.json` has a temperature or repetition penalty above 1.3, or a like extreme. ovbench "
    "ignores it; applications inherit it.",
    "`doctor --fix`.",
    check="sampling defaults",
)
VERSION_MISMATCH = Code(
    "version-mismatch",
    "warning",
    "fails",
    "The OpenVINO packages are of different releases, or the model was converted by a newer one or before "
    "2024.5.",
    "Upgrade `openvino-genai`, or export again.",
    check="versions",
)


def attention_findings(model: ModelInfo) -> Iterator[Finding]:
    if model.cache_layout and not model.cache_layout.pageable:
        yield ATTENTION_FALLBACK.finding(
            "The graph has no fused attention, so PagedAttention cannot take it and SDPA runs. It "
            "has no prefix cache, guessing or continuous batching.",
            "Its output is not harmed. A newer optimum-intel may export it with fused attention.",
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


def version_findings(
    installed: Mapping[str, str], exported: Mapping[str, str], commands: Commands
) -> Iterator[Finding]:
    releases = {name: release for name in _STACK if (release := _release(installed.get(name, "")))}
    if len(set(releases.values())) > 1:
        yield VERSION_MISMATCH.finding(
            ", ".join(f"{name} {installed[name]}" for name in releases) + " are not of one release.",
            "Let openvino-genai choose the other two: pip install --upgrade openvino-genai",
            installed={name: installed[name] for name in releases},
        )
    for name, ours in releases.items():
        made = _release(exported.get(name, ""))
        # Tokenizers from before 2024.5 cannot be told to leave out special tokens.
        if made and (made > ours or (name == "openvino-tokenizers" and made < (2024, 5))):
            yield VERSION_MISMATCH.finding(
                f"This model was converted with {name} {made[0]}.{made[1]}, which is too "
                f"{'new' if made > ours else 'old'} for the installed {installed[name]}.",
                commands.export("Export it with the installed release", "int8"),
                exported=dict(exported),
                installed=installed[name],
            )
            return


def overflow_finding(prompt: str, tokens: int, context_length: int) -> Finding:
    return CONTEXT_OVERFLOW.finding(
        f'The prompt "{excerpt(prompt, 40)}" is {tokens:,} tokens, but this model holds '
        f"{context_length:,} with its answer. Beyond that it gives garbage or nothing.",
        "Shorten the prompt, or use a model with a longer context.",
        input_tokens=tokens,
        context_length=context_length,
    )


def _release(version: str) -> tuple[int, int] | None:
    found = re.match(r"(\d{4})\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else None
