"""Deal with the flags of llm_bench that have no effect, or that ovbench cannot follow.

What llm_bench would pass over in silence gets a note. `flags` is the parsed command line, with its `task`
already settled, and a flag's name is its attribute there: the long spelling without the dashes.
"""

from argparse import Namespace
from typing import Any

from ovbench.features.llm_bench.flags import IGNORED, REFUSED, parse_flags
from ovbench.features.llm_bench.tasks import TASKS
from ovbench.schema.errors import InputError

_NEEDS_ONE_OF = {
    "max_ngram_size": ("num_assistant_tokens", "sd_generation_config"),
    "num_assistant_tokens": ("draft_model", "max_ngram_size"),
    "sd_generation_config": ("draft_model", "max_ngram_size"),
    "assistant_confidence_threshold": ("draft_model",),
    "draft_device": ("draft_model",),
    "draft_cb_config": ("draft_model",),
    "lora_alphas": ("lora",),
    "lora_mode": ("lora",),
    "empty_lora": ("lora",),
    "memory_consumption_dir": ("memory_consumption",),
}
"""Each of these flags has an effect only if at least one of the flags in its tuple is given too."""
_OVERRIDDEN_BY = {
    "images": ("prompt_file", "media"),
    "prompt": ("prompt_file",),
    "media": ("prompt_file",),
    "chat_iter": ("prompt_file",),
}
"""Each of these flags has no effect if one of the flags in its tuple is given too."""


def drop_ignored(flags: Namespace, defaults: dict[str, Any]) -> list[str]:
    """Reset each flag that has no effect to its default, and return a note about each."""
    notes = []
    for name, default in defaults.items():
        if getattr(flags, name) == default:
            continue
        if reason := _why_ignored(name, flags):
            notes.append(f"--{name} is ignored: {reason}.")
            setattr(flags, name, default)
    return notes


def refuse_unsupported(flags: Namespace, defaults: dict[str, Any]) -> None:
    """Raise an InputError for a flag that ovbench cannot follow. Call `drop_ignored` first."""
    for spellings, fix in REFUSED.items():
        name = spellings[-1].removeprefix("--")
        if getattr(flags, name) is not None:
            raise InputError(f"{'/'.join(spellings)} is not supported.", fix)
    for name in TASKS[flags.task].refused.split():
        if getattr(flags, name) != defaults[name]:
            raise InputError(
                f"--{name} is not supported for {flags.task}.",
                "Leave it out, or keep llm_bench for this run.",
            )
    if flags.texts and flags.texts_file:
        raise InputError("--texts and --texts_file both give the documents.", "Keep one.")


def flag_defaults(flags: Namespace) -> dict[str, Any]:
    """Return the value that each flag has when only the model is given."""
    return vars(parse_flags(["-m", flags.model]))


def _why_ignored(name: str, flags: Namespace) -> str | None:
    """Say why a flag that was given has no effect. Return None if it has one, or is to be refused."""
    if not _is_read_in_task(name, flags.task):
        return f"llm_bench does not read it for {flags.task}"
    needed_flags = _NEEDS_ONE_OF.get(name)
    if needed_flags and not any(getattr(flags, other) for other in needed_flags):
        return f"it does nothing without --{' or --'.join(needed_flags)}"
    for other in _OVERRIDDEN_BY.get(name, ()):
        if getattr(flags, other):
            return f"--{other} takes its place"
    for spellings, reason in IGNORED.items():
        if spellings[-1] == f"--{name}":
            return reason
    return None


def _is_read_in_task(name: str, task_name: str) -> bool:
    """Tell whether llm_bench reads a flag in a task. A flag that no task lists is read in all of them."""
    listing_tasks = []
    for other_name, task in TASKS.items():
        if name in task.flags.split() or name in task.refused.split():
            listing_tasks.append(other_name)
    return not listing_tasks or task_name in listing_tasks
