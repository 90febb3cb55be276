"""llm_bench's flags as a Plan. What llm_bench would pass over in silence is refused."""

import json
import os
import re
from argparse import Namespace
from pathlib import Path, PurePath
from typing import Any

from ovbench.features.llm_bench.cli import CHAT_TASK, DEFAULT_PROMPTS
from ovbench.features.llm_bench.iterations import Heading, prompt_id
from ovbench.inputs.prompts import load_prompts, prompts_from_texts
from ovbench.inputs.text import read_user_text
from ovbench.schema.case import Prompt, Scheduler
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_PLAN_BYTES, MAX_TURNS
from ovbench.schema.plan import Plan, option_name, parse_plan, parse_settings, split_label
from ovbench.schema.text import counted, excerpt

_GUESSING_KEYS = ("num_assistant_tokens", "assistant_confidence_threshold")
_PRECISION_FOLDER = re.compile(
    r"(?:(?:OV|PT)_)?FP(?:16|32)(?:-(?:INT[48]\w*|4BIT_\w+))?|INT[48]|INT8_(?:quantized|compressed_weights)"
    r"|PT_compressed_weights|GPTQ_INT4-FP(?:16|32)"
)
_LAYOUT_FOLDERS = {"pytorch", "ov", "dldt", "compressed_weights"}
_FLAG_NAMES = {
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
    **{key: f"--{key}" for key in ("lora_mode", "draft_model", "draft_device")},
}
"""By the fields of a Plan, where the option of `ovbench run` is another."""


def to_plan(flags: Namespace) -> Plan:
    _refuse_other_tasks(flags)
    chat = flags.task == CHAT_TASK
    properties = _json_object(flags, "load_config")
    values = {
        "models": _labelled(flags),
        "device": flags.device,
        # An empty CACHE_DIR is how llm_bench says that there is no compile cache.
        "set": {key: value for key, value in properties.items() if (key, value) != ("CACHE_DIR", "")},
        **_scheduling(flags),
        **_guessing(flags),
        **_adapter(flags),
        "prompt": _prompts(flags),
        "raw": not (chat or flags.apply_chat_template),
        "require_template": chat or flags.apply_chat_template,
        "max_input_tokens": flags.num_prefill_tokens,
        "mode": "eos" if chat or flags.end_token_stopping else "fixed",
        "max_new_tokens": flags.infer_count,
        "batch": flags.batch_size,
        "beams": flags.num_beams,
        "seed": flags.seed,
        "warm_up": "full",
        "order": "by-prompt" if flags.subsequent else "interleaved",
        "repeats": flags.num_iters,
        "rounds": 1,
        "timeout": flags.timeout,
        "encoding": flags.encoding,
    }
    given = {key: value for key, value in values.items() if value is not None}
    return parse_plan(given, name=lambda key: _FLAG_NAMES.get(key, f"--{key}"))


def heading_of(flags: Namespace) -> Heading:
    """llm_bench reads these from the model's path, as in llama-2-7b/pytorch/ov/FP16."""
    label, model = split_label(flags.model)
    parts = PurePath(model).parts
    precisions = [part for part in parts if _PRECISION_FOLDER.fullmatch(part)]
    names = [
        part
        for part in PurePath(os.path.abspath(model)).parts  # noqa: PTH100
        if part.lower() not in _LAYOUT_FOLDERS
        and not _PRECISION_FOLDER.fullmatch(part.upper())
        and part not in precisions
    ]
    after_name = parts[parts.index(names[-1]) + 1 :] if names[-1] in parts else ()
    return Heading(
        model=label or names[-1],
        framework=f"ov({after_name[0]})" if after_name else "ov",
        device=flags.device,
        precision=precisions[-1] if precisions else "",
    )


def flags_note(advice: str) -> str | None:
    """For advice that names options of `ovbench run`: which flags stand for them here."""
    flags = {option_name(key): flag for key, flag in _FLAG_NAMES.items() if key != "models"}
    flags |= {"--mode eos": "--end_token_stopping", "--raw": "the lack of --apply_chat_template"}
    pairs = [f"{option} is {flag}" for option, flag in flags.items() if option in advice]
    here = f" Here, {', and '.join(pairs)}." if pairs else ""
    return f"These options are those of `ovbench run`.{here}" if "--" in advice else None


def _labelled(flags: Namespace) -> str:
    """A folder that is called FP16 would make a poor label."""
    heading, (label, model) = heading_of(flags), split_label(flags.model)
    if label or heading.framework == "ov" or "=" in heading.model or not os.path.isdir(model):  # noqa: PTH112
        return str(flags.model)
    return f"{heading.model}={model}"


def _refuse_other_tasks(flags: Namespace) -> None:
    if flags.framework != "ov":
        raise InputError(
            f"-f/--framework {excerpt(flags.framework)} is not supported.",
            "ovbench runs OpenVINO GenAI only. Give -f ov, or keep llm_bench for this run.",
        )
    if flags.task not in DEFAULT_PROMPTS:
        raise InputError(
            f"-t/--task {excerpt(flags.task)} is not supported.",
            f"ovbench measures text generation only: {', '.join(DEFAULT_PROMPTS)}.",
        )
    chat = flags.task == CHAT_TASK
    _refuse_first(
        (flags.chat_iter is not None and not chat, "--chat_iter is for a chat.", f"Add -t {CHAT_TASK}."),
        (chat and flags.batch_size != 1, "a chat has no -bs/--batch_size.", "Leave it out."),
        (chat and flags.num_prefill_tokens, "a chat has no -np/--num_prefill_tokens.", "Leave it out."),
    )


def _prompts(flags: Namespace) -> list[Prompt]:
    chat, turns = flags.task == CHAT_TASK, 1 if flags.chat_iter is None else flags.chat_iter
    _refuse_first(
        (flags.prompt_file and flags.prompt is not None, "-p and -pf both give the prompts.", "Keep one."),
        (flags.prompt_file and flags.chat_iter, "--chat_iter and -pf both give a chat's turns.", "Keep one."),
        (
            not 0 < turns <= MAX_TURNS,
            f"--chat_iter cannot be {turns}.",
            f"Give 1 to {MAX_TURNS:,}.",
        ),
    )
    if flags.prompt_file:
        prompts = [prompt for file in flags.prompt_file for prompt in load_prompts(file, flags.encoding)]
    else:
        (one,) = prompts_from_texts([DEFAULT_PROMPTS[flags.task] if flags.prompt is None else flags.prompt])
        prompts = [one.model_copy(update={"turns": one.turns * turns})]
    chosen = []
    for index in dict.fromkeys(flags.prompt_index or range(len(prompts))):
        if not 0 <= index < len(prompts):
            raise InputError(
                f"-pi/--prompt_index {index} is not among the {counted(len(prompts), 'prompt')}.",
                f"Give 0 to {len(prompts) - 1}.",
            )
        if len(prompts[index].turns) > 1 and not chat:
            raise InputError(f"prompt {index} is a list of turns.", f"Add -t {CHAT_TASK}.")
        if prompts[index].history and not (chat or flags.apply_chat_template):
            raise InputError(
                f"prompt {index} has a system prompt or earlier messages, which need a chat template.",
                "Add --apply_chat_template, or remove them.",
            )
        chosen.append(prompts[index].model_copy(update={"id": prompt_id(index, chat=chat)}))
    return chosen


def _scheduling(flags: Namespace) -> dict[str, object]:
    if flags.cb_config is None:
        return {}
    settings = _json_object(flags, "cb_config", (*Scheduler.model_fields, "enable_prefix_caching"))
    caching = settings.pop("enable_prefix_caching", False)
    if not isinstance(caching, bool):
        raise InputError("enable_prefix_caching in --cb_config is no switch.", "Give it true or false.")
    if caching and not flags.disable_prompt_permutation:
        raise InputError(
            "enable_prefix_caching in --cb_config needs --disable_prompt_permutation: without that flag, "
            "llm_bench alters the prompt so as to miss the cache.",
            "Add the flag to measure cache hits, or set enable_prefix_caching to false to measure prefill.",
        )
    return {
        "scheduler_config": parse_settings(Scheduler, settings, name=lambda key: f"{key} in --cb_config"),
        "prefix_cache": caching,
    }


def _guessing(flags: Namespace) -> dict[str, object]:
    asked = {key: value for key in _GUESSING_KEYS if (value := getattr(flags, key)) is not None}
    asked |= _json_object(flags, "sd_generation_config", _GUESSING_KEYS)
    tokens, confidence = (asked.get(key) for key in _GUESSING_KEYS)
    draft, lookup = flags.draft_model, flags.max_ngram_size is not None
    needs_draft = "Add --draft_model, or leave it out."
    _refuse_first(
        (tokens and confidence, " and ".join(_GUESSING_KEYS) + " exclude each other.", "Keep one."),
        (draft and lookup, "--draft_model and --max_ngram_size are two ways to guess.", "Keep one."),
        (
            confidence is not None and not draft,
            "--assistant_confidence_threshold is for a draft model.",
            needs_draft,
        ),
        (flags.draft_device and not draft, "--draft_device is for a draft model.", needs_draft),
        (lookup and tokens is None, "--max_ngram_size needs --num_assistant_tokens.", "Add that flag."),
        (
            tokens and not (draft or lookup),
            "--num_assistant_tokens does nothing alone.",
            "Add --draft_model or --max_ngram_size.",
        ),
    )
    return {
        "draft_model": draft,
        "draft_device": flags.draft_device,
        # A 0 beside the other one is GenAI's way to choose that.
        "assistant_tokens": None if confidence else tokens,
        "assistant_confidence": confidence or None,
        "prompt_lookup": lookup or None,
        "lookup_ngram": flags.max_ngram_size,
    }


def _adapter(flags: Namespace) -> dict[str, object]:
    _refuse_first(
        (len(flags.lora) > 1, "--lora with several adapters is not supported.", "Give one, or merge them."),
        (
            len(flags.lora_alphas) > len(flags.lora),
            "--lora_alphas has more values than --lora.",
            "Give one each.",
        ),
        (
            flags.lora_mode and not flags.lora,
            "--lora_mode is for an adapter.",
            "Add --lora, or leave it out.",
        ),
    )
    return {
        "lora": flags.lora,
        "lora_alpha": next(iter(flags.lora_alphas), None),
        "lora_mode": flags.lora_mode,
    }


def _json_object(flags: Namespace, name: str, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """The value of a flag that takes a JSON object or its file. If there are `keys`, it has no others."""
    typed, flag = getattr(flags, name), f"--{name}"
    if typed is None:
        return {}
    is_file = os.path.exists(typed)  # noqa: PTH110
    text = read_user_text(Path(typed), flags.encoding, max_bytes=MAX_PLAN_BYTES) if is_file else typed
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        what = "holds no valid JSON" if is_file else "is neither a file nor JSON"
        raise InputError(
            f"{flag} {excerpt(typed)} {what}: {error}.", 'Write it as {"KEY": "VALUE"}, with double quotes.'
        ) from None
    if not isinstance(value, dict):
        raise InputError(f"{flag} {excerpt(typed)} is no JSON object.", 'Write it as {"KEY": "VALUE"}.')
    for key, setting in value.items():
        if keys and key not in keys:
            raise InputError(f"{excerpt(key)} in {flag} is not supported.", f"These are: {', '.join(keys)}.")
        if not isinstance(setting, bool | int | float | str):
            raise InputError(
                f"{excerpt(key)} in {flag} is not supported.",
                "Give each key one value: text, a number, true or false.",
            )
    return value


def _refuse_first(*rules: tuple[object, str, str]) -> None:
    for broken, cause, fix in rules:
        if broken:
            raise InputError(cause, fix)
