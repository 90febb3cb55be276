"""Find what a plan names: its models and its LoRA adapters. Make the workloads that suit those models.

A workload is what is asked of a loaded model, such as a prompt with its lengths. No weights are fetched yet.
A pipeline is the code for one kind of model, such as speech, and all models of a plan must share one. A
`Source` says where a model is. Its `runs_in_worker` is false for a model on a server. In a list of draft
models or adapters, NONE asks for a case without one, and MTP drafts with each model's own head.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbench.models.adapter import locate_adapter
from ovbench.models.heads import has_mtp_head, no_mtp_head_error
from ovbench.models.resolve import locate_for
from ovbench.models.source import Source
from ovbench.runner.kinds import checked_kinds
from ovbench.runner.pipeline import pipeline_for
from ovbench.runner.plan_size import refuse_too_many
from ovbench.schema.case import Adapter, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.plan import DRAFT_WORDS, MTP, NONE, Plan, split_label


@dataclass(frozen=True)
class Located:
    """The inputs of a plan. Models and adapters stand under the names that were typed."""

    workloads: Sequence[Workload]
    sources: dict[str, Source]
    """Where each model comes from. The draft models are included."""
    adapters: dict[str, tuple[Adapter, Path]]
    """Each LoRA adapter and its file."""


def locate_inputs(plan: Plan, workloads: Sequence[Workload] | None = None) -> Located:
    """Find the plan's models, and have their pipeline make the workloads.

    A caller may bring `workloads` instead. Unless those have recordings or documents, every model has to be a
    language model. If all models are on servers, no draft models or adapters are looked for.

    Raise InputError if the plan is too large, or if its models and options are for different kinds.
    """
    least_workloads = len(workloads) if workloads else 1
    refuse_too_many(plan, least_workloads)
    if workloads is None:
        sources = _locate_models(plan, any_kind=True)
        kinds = checked_kinds(plan, sources)
        workloads = pipeline_for(kinds[0]).workloads(plan, kinds)
        refuse_too_many(plan, len(workloads))
    elif any(workload.audio or workload.documents for workload in workloads):
        to_rerank = any(workload.documents for workload in workloads)
        sources = _locate_models(plan, any_kind=True, to_rerank=to_rerank)
        checked_kinds(plan, sources)
    else:
        sources = _locate_models(plan, any_kind=False)

    only_servers = not any(source.runs_in_worker for source in sources.values())
    if only_servers:
        return Located(workloads, sources, adapters={})
    _refuse_idle_drafting_options(plan)
    sources |= _locate_drafts(plan, sources)
    return Located(workloads, sources, _locate_adapters(plan))


def _locate_models(plan: Plan, *, any_kind: bool, to_rerank: bool = False) -> dict[str, Source]:
    """Find the plan's models, each given as MODEL or LABEL=MODEL.

    Without `any_kind`, they have to be language models. `to_rerank` has them taken as rerankers.
    """
    sources = {}
    for model in plan.models:
        _, typed = split_label(model)
        if typed not in sources:
            sources[typed] = locate_for(plan, typed, any_kind=any_kind, to_rerank=to_rerank)
    return sources


def _refuse_idle_drafting_options(plan: Plan) -> None:
    """Refuse a setting of speculative decoding that no case would use.

    The Plan cannot do this, since stored plans may have one, and have to open.
    """
    given = plan.model_dump(exclude_defaults=True)
    has_draft = any(typed.lower() != NONE for typed in plan.draft_model)
    has_lookup = any(plan.prompt_lookup)
    if "assistant_tokens" in given and not (has_draft or has_lookup):
        raise InputError(
            "--assistant-tokens does nothing without speculative decoding.",
            "Add --draft-model or --prompt-lookup, or leave it out.",
        )
    if "lookup_ngram" in given and not has_lookup:
        raise InputError(
            "--lookup-ngram does nothing without prompt lookup.", "Add --prompt-lookup, or leave it out."
        )


def _locate_drafts(plan: Plan, models: dict[str, Source]) -> dict[str, Source]:
    """Find the draft models for speculative decoding. One that is also among `models` is not sought again."""
    drafts = {}
    for typed in plan.draft_model:
        if typed.lower() == MTP:
            _require_mtp_head(models)
        if typed.lower() in DRAFT_WORDS:
            continue
        drafts[typed] = models.get(typed) or locate_for(plan, typed, may_be_head=True)
        if not drafts[typed].runs_in_worker:
            raise InputError("a server cannot be a draft model.", "Give --draft-model a model's files.")
    return drafts


def _require_mtp_head(models: dict[str, Source]) -> None:
    """Raise unless some model has an MTP head. Beside one that has, the others only skip that case."""
    local_models = [source for source in models.values() if source.runs_in_worker]
    if not any(has_mtp_head(source) for source in local_models):
        raise no_mtp_head_error(local_models[0])


def _locate_adapters(plan: Plan) -> dict[str, tuple[Adapter, Path]]:
    """Check the LoRA adapters, which are local files. `lora_alpha` replaces each one's own scale."""
    named = [typed for typed in plan.lora if typed.lower() != NONE]
    return {typed: locate_adapter(typed, plan.lora_alpha) for typed in named}
