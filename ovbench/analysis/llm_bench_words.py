"""Advice names the options of `ovbench run`. This puts it into the flags of `ovbench llm-bench`."""

import re

from ovbench.schema.finding import Finding
from ovbench.schema.plan import Plan, option_name

COMMAND = ("ovbench", "llm-bench")
FLAG_NAMES = {
    "models": "--model",
    "set": "--load_config",
    "max_new_tokens": "--infer_count",
    "max_input_tokens": "--num_prefill_tokens",
    "repeats": "--num_iters",
    "batch": "--batch_size",
    "beams": "--num_beams",
    "assistant_tokens": "--num_assistant_tokens",
    "assistant_confidence": "--assistant_confidence_threshold",
    "lookup_ngram": "--max_ngram_size",
    "lora_alpha": "--lora_alphas",
    "prompts": "--prompt_file",
    **{key: f"--{key}" for key in ("device", "prompt", "seed", "timeout", "lora", "lora_mode")},
    **{key: f"--{key}" for key in ("draft_model", "draft_device")},
}
"""By the fields of a Plan."""

_WORDING = {option_name(key): flag for key, flag in FLAG_NAMES.items() if key not in ("models", "set")} | {
    "--mode eos": "--end_token_stopping",
    "Leave out --raw": "Add --apply_chat_template",
    "--prefix-cache": "enable_prefix_caching",
    "--raw sends": "By default, llm-bench sends",
}
_OUR_WORDS = re.compile(f"(?:{'|'.join(_WORDING)})(?![\\w-])")
_ONLY_IN_RUN = {option_name(key) for key in Plan.model_fields} - set(FLAG_NAMES.values())
_OPTION = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def in_the_words_of(command: tuple[str, ...] | None, findings: list[Finding]) -> list[Finding]:
    """As they are, unless `command` is llm-bench."""
    if not command or command[:2] != COMMAND:
        return findings
    return [
        one.model_copy(update={"message": _renamed(one.message), "remedy": reworded_advice(one.remedy)})
        for one in findings
    ]


def reworded_advice(advice: str) -> str:
    if "ovbench " in advice:
        return advice
    advice = _renamed(advice)
    foreign = [option for option in dict.fromkeys(_OPTION.findall(advice)) if option in _ONLY_IN_RUN]
    return f"{advice}\nOnly `ovbench run` takes {', '.join(foreign)}." if foreign else advice


def _renamed(text: str) -> str:
    return _OUR_WORDS.sub(lambda found: _WORDING[found[0]], text)
