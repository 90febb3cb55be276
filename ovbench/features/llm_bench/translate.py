"""Translate the flags of llm_bench into a Plan, which is what `ovbench run` makes of its own options.

`flags` is the parsed command line of `ovbench llm-bench`. The functions that are named `_..._values` each
return some fields of the Plan, where None leaves a field at its default.
"""

import json
import os
from argparse import Namespace
from pathlib import Path, PurePath
from typing import Any

from ovbench.features.llm_bench.formats import PRECISION_FOLDER, without_none
from ovbench.features.llm_bench.ignored_flags import drop_ignored, flag_defaults, refuse_unsupported
from ovbench.features.llm_bench.inputs import is_templated, prompts_of
from ovbench.features.llm_bench.iterations import Heading
from ovbench.features.llm_bench.tasks import CHAT, TASKS
from ovbench.inputs.text import read_user_text, without_fence
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_PLAN_BYTES
from ovbench.schema.model import KIND_NAMES, LANGUAGE_KINDS, Kind
from ovbench.schema.plan import MTP, Plan, parse_plan, parse_settings, split_label
from ovbench.schema.scheduler import Scheduler
from ovbench.schema.text import excerpt

_SPECULATION_KEYS = (
    "num_assistant_tokens",
    "assistant_confidence_threshold",
    "tree_depth",
    "branching_factor",
)
_LAYOUT_FOLDERS = {"pytorch", "ov", "dldt", "compressed_weights"}
"""The folders that llm_bench's layout puts between a model's name and its precision."""
FLAG_BY_PLAN_FIELD = {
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
    "pooling": "--embedding_pooling",
    "cooldown": "--memory_consumption_cooldown",
    "lora_mode": "--lora_mode",
    "draft_model": "--draft_model",
    "draft_device": "--draft_device",
    "tree_depth": "tree_depth in --sd_generation_config",
    "branching_factor": "branching_factor in --sd_generation_config",
}
"""The flag of llm_bench for each field of a Plan whose option in `ovbench run` is spelled otherwise."""


def to_plan(flags: Namespace, kind: Kind | None = None) -> Plan:
    """Make the plan that the flags ask for. `kind` is the kind of the model, or None if that is not known.

    This also changes `flags`. It sets `flags.task`, resets each ignored flag to its default, and puts a note
    about each of those in `flags.notes`.
    """
    flags.task = _choose_task(flags, kind)
    defaults = flag_defaults(flags)
    flags.notes = drop_ignored(flags, defaults)
    refuse_unsupported(flags, defaults)
    task_kind = TASKS[flags.task].kind
    properties = _load_properties(flags)
    values: dict[str, object] = {
        "models": _labelled_model(flags),
        "device": flags.device,
        "set": properties,
        "prompt": None if task_kind == "speech" else prompts_of(flags),
        "batch": flags.batch_size,
        "pooling": flags.embedding_pooling,
        "order": "by-prompt" if flags.subsequent else "interleaved",
        # Speech, embedding and reranking models warm up only as part of their first trial, so they need one
        # even with -n 0. For a language model, `_generation_values` replaces this.
        "repeats": flags.num_iters or 1,
        "rounds": 1,
        "cooldown": flags.memory_consumption_cooldown or None,
        "timeout": flags.timeout,
        "encoding": flags.encoding,
    }
    if task_kind in LANGUAGE_KINDS:
        values |= _generation_values(flags)
    return parse_plan(without_none(values), name=_flag_of_plan_field)


def _flag_of_plan_field(field: str) -> str:
    return FLAG_BY_PLAN_FIELD.get(field, f"--{field}")


def heading_of(flags: Namespace) -> Heading:
    """Return the model, framework, device and precision that every line of a report repeats.

    llm_bench reads all but the device from the model's path. llama-2-7b/pytorch/ov/FP16 gives the model
    llama-2-7b, the framework ov(pytorch) and the precision FP16.
    """
    label, model = split_label(flags.model)
    typed_folders = PurePath(model).parts
    precisions = [folder for folder in typed_folders if PRECISION_FOLDER.fullmatch(folder)]

    other_folders = []
    for folder in PurePath(os.path.abspath(model)).parts:  # noqa: PTH100
        is_precision = folder in precisions or PRECISION_FOLDER.fullmatch(folder.upper())
        if not is_precision and folder.lower() not in _LAYOUT_FOLDERS:
            other_folders.append(folder)
    name = other_folders[-1]

    framework = "ov"
    if name in typed_folders[:-1]:
        folder_after_name = typed_folders[typed_folders.index(name) + 1]
        framework = f"ov({folder_after_name})"
    precision = precisions[-1] if precisions else ""
    return Heading(model=label or name, framework=framework, device=flags.device, precision=precision)


def _labelled_model(flags: Namespace) -> str:
    """Return the model for the plan, as NAME=PATH where its folder has a poor name for a label, like FP16."""
    heading = heading_of(flags)
    label, model = split_label(flags.model)
    # The framework is a bare "ov" unless the path has a folder after the model's name.
    path_ends_in_name = heading.framework == "ov"
    if label or path_ends_in_name or "=" in heading.model or not os.path.isdir(model):  # noqa: PTH112
        return str(flags.model)
    return f"{heading.model}={model}"


def _choose_task(flags: Namespace, kind: Kind | None) -> str:
    """Return the task of -t or the default for the kind of model, and refuse one that ovbench cannot run."""
    if flags.framework != "ov":
        raise InputError(
            f"-f/--framework {excerpt(flags.framework)} is not supported.",
            "ovbench runs OpenVINO GenAI only. Give -f ov, or keep llm_bench for this run.",
        )
    assumed_kind = kind or "text"
    default_name = next(name for name, task in TASKS.items() if task.kind == assumed_kind)
    name = flags.task or default_name
    if name not in TASKS:
        raise InputError(f"-t/--task {excerpt(name)} is not supported.", f"These are: {', '.join(TASKS)}.")
    task_kind = TASKS[name].kind
    is_vision_model_on_text = kind == "vision" and task_kind == "text"
    if kind and task_kind != kind and not is_vision_model_on_text:
        raise InputError(
            f"-t/--task {name} is for {KIND_NAMES[task_kind]}, and this is {KIND_NAMES[kind]}.",
            f"Give -t {default_name}, or leave it out.",
        )
    return str(name)


def _load_properties(flags: Namespace) -> dict[str, Any]:
    """Return the OpenVINO properties of --load_config."""
    properties = _read_json_flag(flags, "load_config")
    for key, value in properties.items():
        if not isinstance(value, bool | int | float | str):
            raise InputError(
                f"{excerpt(key)} in --load_config is not supported.",
                "Give each key one value: text, a number, true or false.",
            )
    # An empty CACHE_DIR is how llm_bench says that there is no compile cache.
    if properties.get("CACHE_DIR") == "":
        del properties["CACHE_DIR"]
    return properties


def _generation_values(flags: Namespace) -> dict[str, object]:
    stops_at_end_token = flags.task == CHAT or flags.end_token_stopping
    return {
        **_scheduler_values(flags),
        **_speculation_values(flags),
        **_lora_values(flags),
        "raw": not is_templated(flags),
        "require_template": is_templated(flags),
        "max_input_tokens": flags.num_prefill_tokens,
        "mode": "eos" if stops_at_end_token else "fixed",
        "max_new_tokens": flags.infer_count,
        "beams": flags.num_beams,
        "seed": flags.seed,
        "warm_up": "full",
        "repeats": flags.num_iters,
    }


def _scheduler_values(flags: Namespace) -> dict[str, object]:
    if flags.cb_config is None:
        return {}
    settings = _read_json_flag(flags, "cb_config")
    prefix_cache = settings.pop("enable_prefix_caching", False)
    if not isinstance(prefix_cache, bool):
        raise InputError("enable_prefix_caching in --cb_config is no switch.", "Give it true or false.")
    if prefix_cache and not flags.disable_prompt_permutation:
        raise InputError(
            "enable_prefix_caching in --cb_config needs --disable_prompt_permutation: without that flag, "
            "llm_bench alters the prompt so as to miss the cache.",
            "Add the flag to measure cache hits, or set enable_prefix_caching to false to measure prefill.",
        )
    scheduler = parse_settings(Scheduler, settings, name=lambda key: f"{key} in --cb_config")
    return {"scheduler_config": scheduler, "prefix_cache": prefix_cache}


def _speculation_values(flags: Namespace) -> dict[str, object]:
    """Return the fields for speculative decoding. --sd_generation_config wins over the flags of its keys."""
    config = _read_json_flag(flags, "sd_generation_config")
    for key in config:
        if key not in _SPECULATION_KEYS:
            raise InputError(
                f"{excerpt(key)} in --sd_generation_config is not supported.",
                f"These are: {', '.join(_SPECULATION_KEYS)}.",
            )
    draft_tokens = config.get("num_assistant_tokens", flags.num_assistant_tokens)
    confidence = config.get("assistant_confidence_threshold", flags.assistant_confidence_threshold)
    uses_lookup = flags.max_ngram_size is not None
    if draft_tokens and confidence:
        raise InputError(
            "num_assistant_tokens and assistant_confidence_threshold exclude each other.", "Keep one."
        )
    if flags.draft_model and uses_lookup:
        raise InputError("--draft_model and --max_ngram_size are two ways to draft tokens.", "Keep one.")
    if uses_lookup and draft_tokens is None:
        raise InputError("--max_ngram_size needs num_assistant_tokens.", "Add that setting.")
    # A depth of 0 and a single branch are GenAI's defaults, and mean a chain of draft tokens.
    tree_depth = config.get("tree_depth")
    branching_factor = config.get("branching_factor")
    return {
        "draft_model": _draft_model(flags),
        "tree_depth": None if tree_depth == 0 else tree_depth,
        "branching_factor": None if branching_factor == 1 else branching_factor,
        "draft_device": flags.draft_device,
        # In GenAI, setting one of these two to 0 chooses the other.
        "assistant_tokens": None if confidence else draft_tokens,
        "assistant_confidence": confidence or None,
        "prompt_lookup": uses_lookup or None,
        "lookup_ngram": flags.max_ngram_size,
    }


def _draft_model(flags: Namespace) -> str | None:
    """Return the draft model for the plan. In llm_bench it is always a path, so a folder named mtp wins."""
    typed: str | None = flags.draft_model
    if typed and typed.lower() == MTP and os.path.isdir(typed):  # noqa: PTH112
        return f"./{typed}"
    return typed


def _lora_values(flags: Namespace) -> dict[str, object]:
    if len(flags.lora) > 1:
        raise InputError("--lora with several adapters is not supported.", "Give one, or merge them.")
    if len(flags.lora_alphas) > len(flags.lora):
        raise InputError("--lora_alphas has more values than --lora.", "Give one each.")
    alpha = flags.lora_alphas[0] if flags.lora_alphas else None
    return {"lora": flags.lora, "lora_alpha": alpha, "lora_mode": flags.lora_mode}


def _read_json_flag(flags: Namespace, name: str) -> dict[str, Any]:
    """Parse the value of a flag that takes a JSON object or its file. A flag that is absent gives {}."""
    argument = getattr(flags, name)
    if argument is None:
        return {}
    if os.path.exists(argument):  # noqa: PTH110
        text = without_fence(read_user_text(Path(argument), flags.encoding, max_bytes=MAX_PLAN_BYTES))
        problem_if_invalid = "holds no valid JSON"
    else:
        text = argument
        problem_if_invalid = "is neither a file nor JSON"
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"--{name} {excerpt(argument)} {problem_if_invalid}: {error}.",
            'Write it as {"KEY": "VALUE"}, with double quotes.',
        ) from None
    if not isinstance(value, dict):
        raise InputError(f"--{name} {excerpt(argument)} is no JSON object.", 'Write it as {"KEY": "VALUE"}.')
    return value
