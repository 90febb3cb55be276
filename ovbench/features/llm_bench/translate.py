"""llm_bench's flags as a Plan. What llm_bench would pass over in silence gets a note."""

import json
import os
from argparse import Namespace
from pathlib import Path, PurePath
from typing import Any

from ovbench.features.llm_bench.flags import IGNORED, REFUSED, parse_flags
from ovbench.features.llm_bench.formats import PRECISION_FOLDER
from ovbench.features.llm_bench.inputs import is_templated, prompts_of
from ovbench.features.llm_bench.iterations import Heading
from ovbench.features.llm_bench.tasks import CHAT, TASKS
from ovbench.inputs.text import read_user_text
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_PLAN_BYTES
from ovbench.schema.model import KIND_NAMES, LANGUAGE_KINDS, Kind
from ovbench.schema.options import option_name
from ovbench.schema.plan import Plan, parse_plan, parse_settings, split_label
from ovbench.schema.scheduler import Scheduler
from ovbench.schema.text import excerpt

_GUESSING_KEYS = ("num_assistant_tokens", "assistant_confidence_threshold")
_NEEDS = {
    "max_ngram_size": ("num_assistant_tokens", "sd_generation_config"),
    **dict.fromkeys(("num_assistant_tokens", "sd_generation_config"), ("draft_model", "max_ngram_size")),
    **dict.fromkeys(("assistant_confidence_threshold", "draft_device", "draft_cb_config"), ("draft_model",)),
    **dict.fromkeys(("lora_alphas", "lora_mode", "empty_lora"), ("lora",)),
    "memory_consumption_dir": ("memory_consumption",),
}
"""A flag does nothing without one of these."""
_GIVES_WAY = {
    "images": ("prompt_file", "media"),
    **dict.fromkeys(("prompt", "media", "chat_iter"), ("prompt_file",)),
}
"""A flag does nothing beside one of these."""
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
    "pooling": "--embedding_pooling",
    "cooldown": "--memory_consumption_cooldown",
    **{key: f"--{key}" for key in ("lora_mode", "draft_model", "draft_device")},
}
"""By the fields of a Plan, where the option of `ovbench run` is another."""


def to_plan(flags: Namespace, kind: Kind | None = None) -> Plan:
    """For a model of that kind, if it is known.

    It also settles `flags`: they get their task, lose what is ignored, and say so in `flags.notes`.
    """
    flags.task = _task(flags, kind)
    flags.notes = _drop_ignored(flags)
    kind, properties = TASKS[flags.task].kind, _json_object(flags, "load_config")
    for key in (key for key, value in properties.items() if not isinstance(value, bool | int | float | str)):
        raise InputError(
            f"{excerpt(key)} in --load_config is not supported.",
            "Give each key one value: text, a number, true or false.",
        )
    values = {
        "models": _labelled(flags),
        "device": flags.device,
        # An empty CACHE_DIR is how llm_bench says that there is no compile cache.
        "set": {key: value for key, value in properties.items() if (key, value) != ("CACHE_DIR", "")},
        "prompt": None if kind == "speech" else prompts_of(flags),
        "batch": flags.batch_size,
        "pooling": flags.embedding_pooling,
        "order": "by-prompt" if flags.subsequent else "interleaved",
        # The warm-up of a plain call comes with its first trial.
        "repeats": flags.num_iters or 1,
        "rounds": 1,
        "cooldown": flags.memory_consumption_cooldown or None,
        "timeout": flags.timeout,
        "encoding": flags.encoding,
        **(_generating(flags) if kind in LANGUAGE_KINDS else {}),
    }
    given = {key: value for key, value in values.items() if value is not None}
    return parse_plan(given, name=lambda key: _FLAG_NAMES.get(key, f"--{key}"))


def heading_of(flags: Namespace) -> Heading:
    """llm_bench reads these from the model's path, as in llama-2-7b/pytorch/ov/FP16."""
    label, model = split_label(flags.model)
    parts = PurePath(model).parts
    precisions = [part for part in parts if PRECISION_FOLDER.fullmatch(part)]
    names = [
        part
        for part in PurePath(os.path.abspath(model)).parts  # noqa: PTH100
        if part.lower() not in _LAYOUT_FOLDERS
        and not PRECISION_FOLDER.fullmatch(part.upper())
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


def _task(flags: Namespace, kind: Kind | None) -> str:
    if flags.framework != "ov":
        raise InputError(
            f"-f/--framework {excerpt(flags.framework)} is not supported.",
            "ovbench runs OpenVINO GenAI only. Give -f ov, or keep llm_bench for this run.",
        )
    usual = next(name for name, task in TASKS.items() if task.kind == (kind or "text"))
    if (name := flags.task or usual) not in TASKS:
        raise InputError(f"-t/--task {excerpt(name)} is not supported.", f"These are: {', '.join(TASKS)}.")
    if kind and TASKS[name].kind not in (kind, "text" if kind == "vision" else kind):
        raise InputError(
            f"-t/--task {name} is for {KIND_NAMES[TASKS[name].kind]}, and this is {KIND_NAMES[kind]}.",
            f"Give -t {usual}, or leave it out.",
        )
    return str(name)


def _drop_ignored(flags: Namespace) -> list[str]:
    """Gives such flags their defaults, and returns a note for each. Refuses what cannot be followed."""
    defaults, notes = vars(parse_flags(["-m", flags.model])), []
    for name, default in defaults.items():
        if getattr(flags, name) != default and (why := _why_ignored(name, flags)):
            notes.append(f"--{name} is ignored: {why}.")
            setattr(flags, name, default)
    for names, fix in REFUSED.items():
        if getattr(flags, names[-1][2:]) is not None:
            raise InputError(f"{'/'.join(names)} is not supported.", fix)
    for name in TASKS[flags.task].refused.split():
        if getattr(flags, name) != defaults[name]:
            raise InputError(
                f"--{name} is not supported for {flags.task}.",
                "Leave it out, or keep llm_bench for this run.",
            )
    if flags.texts and flags.texts_file:
        raise InputError("--texts and --texts_file both give the documents.", "Keep one.")
    return notes


def _why_ignored(name: str, flags: Namespace) -> str | None:
    readers = [key for key, task in TASKS.items() if name in f"{task.flags} {task.refused}".split()]
    if readers and flags.task not in readers:
        return f"llm_bench does not read it for {flags.task}"
    if name in _NEEDS and not any(getattr(flags, other) for other in _NEEDS[name]):
        return f"it does nothing without --{' or --'.join(_NEEDS[name])}"
    if other := next((other for other in _GIVES_WAY.get(name, ()) if getattr(flags, other)), None):
        return f"--{other} takes its place"
    return next((why for names, why in IGNORED.items() if names[-1] == f"--{name}"), None)


def _generating(flags: Namespace) -> dict[str, object]:
    return {
        **_scheduling(flags),
        **_guessing(flags),
        **_adapter(flags),
        "raw": not is_templated(flags),
        "require_template": is_templated(flags),
        "max_input_tokens": flags.num_prefill_tokens,
        "mode": "eos" if flags.task == CHAT or flags.end_token_stopping else "fixed",
        "max_new_tokens": flags.infer_count,
        "beams": flags.num_beams,
        "seed": flags.seed,
        "warm_up": "full",
        "repeats": flags.num_iters,
    }


def _scheduling(flags: Namespace) -> dict[str, object]:
    if flags.cb_config is None:
        return {}
    settings = _json_object(flags, "cb_config")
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
    _refuse_first(
        (tokens and confidence, " and ".join(_GUESSING_KEYS) + " exclude each other.", "Keep one."),
        (draft and lookup, "--draft_model and --max_ngram_size are two ways to guess.", "Keep one."),
        (lookup and tokens is None, "--max_ngram_size needs num_assistant_tokens.", "Add that setting."),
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
    if keys and (other := next((key for key in value if key not in keys), None)) is not None:
        raise InputError(f"{excerpt(other)} in {flag} is not supported.", f"These are: {', '.join(keys)}.")
    return value


def _refuse_first(*rules: tuple[object, str, str]) -> None:
    for broken, cause, fix in rules:
        if broken:
            raise InputError(cause, fix)
