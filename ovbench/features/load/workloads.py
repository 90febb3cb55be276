"""The workloads that a load test sends, and which of them are mixed in one level of load.

A level is one amount of load, such as 4 users. A trace is a file with the times and lengths of real requests.
In `fixed` mode an answer is forced to its full length, and in `eos` mode it stops at an end token.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ovbench.analysis.findings import SETTING_CHANGED
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.schema.base import content_id
from ovbench.schema.case import Prompt, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding
from ovbench.schema.load import Arrival
from ovbench.schema.options import option_name
from ovbench.schema.plan import Plan
from ovbench.schema.text import counted

_TEXT_OPTIONS = (
    "prompt",
    "prompts",
    "prompt_field",
    "sample",
    "input_tokens",
    "depth",
    "max_new_tokens",
    "system",
    "chat_template",
    "template_var",
    "thinking",
    "stop_token",
    "stop_string",
    "json_schema",
)
_SPECULATIVE_OPTIONS = ("draft_model", "prompt_lookup")


def load_workloads(plan: Plan, *, needs_answers: bool = False) -> list[Workload]:
    """Expand the prompts as `ovbench run` does. Without --mode, keep one mode, since they share a level.

    That is `fixed`, unless `run` would measure a prompt only in `eos`, as it does under a schema. It is
    also `eos` with `needs_answers`, since only that mode lets a model think to the end.
    """
    workloads = expand_workloads(plan)
    if "mode" in plan.model_fields_set:
        return workloads
    fixed = [workload for workload in workloads if workload.mode == "fixed"]
    eos = [workload for workload in workloads if workload.mode == "eos"]
    if len(eos) > len(fixed) or (eos and needs_answers):
        return eos
    return fixed


def trace_workload(plan: Plan, file: str, trace: Sequence[Arrival]) -> Workload:
    """Make the one workload that stands for all the requests of a trace.

    It holds what they have in common: the settings, and as `filler` the text that their prompts are made of.
    """
    _refuse_options_beside_a_trace(plan)
    # With a length and no prompt, the plan expands to one workload that holds the built-in text.
    (built_in,) = load_workloads(plan.model_copy(update={"input_tokens": (1,), "raw": True}))
    # The trace's content is part of the workload's id, so that two traces of one name are never mixed up.
    prompt = Prompt(id=Path(file).name, turns=(content_id(*trace),))
    changes = {
        "prompt": prompt,
        "filler": built_in.prompt.turns[0],
        "input_tokens": None,
        "max_new_tokens": 1,
    }
    return built_in.model_copy(update=changes)


def _refuse_options_beside_a_trace(plan: Plan) -> None:
    for key in _TEXT_OPTIONS:
        if key in plan.model_fields_set:
            raise InputError(
                "a trace gives each request its lengths, and its text is made up.",
                f"Leave out {option_name(key)}, or --trace.",
            )
    for key in _SPECULATIVE_OPTIONS:
        if key in plan.model_fields_set:
            raise InputError(
                "the gain from speculative decoding depends on the text, and a trace has none.",
                f"Leave out {option_name(key)}, or --trace.",
            )
    if "mode" in plan.model_fields_set and plan.mode != "fixed":
        raise InputError("a trace fixes the length of each answer.", "Leave out --mode, or --trace.")


def first_turns(workloads: Sequence[Workload]) -> tuple[list[Workload], list[Finding]]:
    """Cut each conversation to its first turn. Return the workloads, and a finding if any was cut."""
    single_turns = []
    for workload in workloads:
        prompt = workload.prompt.model_copy(update={"turns": workload.prompt.turns[:1]})
        single_turns.append(workload.model_copy(update={"prompt": prompt}))
    conversations = {workload.prompt.id for workload in workloads if workload.is_conversation}
    if not conversations:
        return single_turns, []
    note = SETTING_CHANGED.with_severity("info").finding(
        f"Of {counted(len(conversations), 'conversation')}, only the first turn is sent.",
        "To send a later turn, write the earlier ones with their answers as the prompt's messages.",
        key="turns",
        used=1,
    )
    return single_turns, [note]


def mixes_of(workloads: Sequence[Workload]) -> list[tuple[str, ...]]:
    """Group the workloads' ids into mixes. The requests of a level take the workloads of one mix in turn.

    Prompts are mixed, even if each has an output length of its own. Swept lengths and modes are kept apart.
    """
    prompt_ids = {workload.prompt.id for workload in workloads}
    prompts_with_lengths = {(workload.prompt.id, workload.max_new_tokens) for workload in workloads}
    sweeps_output_length = len(prompts_with_lengths) > len(prompt_ids)
    mixes: dict[object, list[str]] = defaultdict(list)
    for workload in workloads:
        output_length = workload.max_new_tokens if sweeps_output_length else None
        settings = (workload.input_tokens, workload.depth, output_length, workload.thinking, workload.mode)
        mixes[settings].append(workload.id)
    return [tuple(workload_ids) for workload_ids in mixes.values()]
