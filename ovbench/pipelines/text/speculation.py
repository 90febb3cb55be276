"""Decide which kinds of speculative decoding OpenVINO GenAI can run, and with what.

Draft tokens come from a lookup in the prompt, from a whole draft model, or from a draft head, which reads the
main model's hidden states. A hybrid model also has linear-attention layers. Each `why_` function returns the
error to show, or None if it finds nothing wrong.
"""

from ovbench.devices import ATTENTION, kind_of
from ovbench.schema.case import Case, Speculation, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.model import HEAD_NAMES


def speculation_conflict(case: Case, speculation: Speculation) -> str | None:
    """Describe the first of the case's settings that its speculative decoding rules out, or return None."""
    draft = speculation.draft
    head = speculation.head
    device_kinds = (kind_of(case.device), kind_of(speculation.draft_device or ""))
    if draft and speculation.lookup_ngram:
        return "a draft model and prompt lookup exclude each other."
    if draft and "NPU" in device_kinds:
        return "with a draft model and an NPU, OpenVINO GenAI misses end tokens and reports wrong timings."
    if case.properties.get(ATTENTION) == "SDPA":
        return "speculative decoding needs PagedAttention, not SDPA."
    if draft and draft.format == "gguf":
        return "OpenVINO GenAI takes only IR as a draft model, not a GGUF file."
    if head and speculation.confidence:
        return f"the {HEAD_NAMES[head]} drafts a fixed number of tokens, and takes no assistant_confidence."
    if head == "dflash" and case.lora:
        return "OpenVINO GenAI takes no LoRA adapter beside a DFlash head."
    if speculation.tree_depth:
        return _tree_conflict(speculation, speculation.tree_depth)
    return None


def _tree_conflict(speculation: Speculation, depth: int) -> str | None:
    if speculation.head != "eagle3":
        return "only an EAGLE-3 head drafts a tree, so tree_depth would be ignored."
    if speculation.tokens < depth:
        return f"a tree_depth of {depth} needs at least as many --assistant-tokens, not {speculation.tokens}."
    return None


def allows_prefix_cache(case: Case) -> bool:
    """Tell whether GenAI can cache prefixes beside the case's speculative decoding, if it has any."""
    if case.speculation is None:
        return True
    return not _is_hybrid(case) and case.speculation.head != "dflash"


def _is_hybrid(case: Case) -> bool:
    layout = case.model.cache_layout
    return bool(layout and layout.state_bytes)


def why_models_cannot_speculate(case: Case, speculation: Speculation) -> InputError | None:
    """Check a case's speculative decoding against what its models turned out to be."""
    if error := _why_draft_is_of_the_wrong_kind(case, speculation):
        return error
    if case.prefix_cache and not allows_prefix_cache(case):
        drafting = (
            "a DFlash head" if speculation.head == "dflash" else "speculative decoding of a hybrid model"
        )
        return InputError(
            f"OpenVINO GenAI has no prefix cache beside {drafting}.", "Leave out --prefix-cache."
        )
    if speculation.confidence and _is_hybrid(case):
        return InputError(
            "OpenVINO GenAI checks only a fixed number of draft tokens in a hybrid model.",
            "Leave out assistant_confidence.",
        )
    return None


def _why_draft_is_of_the_wrong_kind(case: Case, speculation: Speculation) -> InputError | None:
    draft = speculation.draft
    if draft is None:
        return None
    if case.model.kind == "vision" and not draft.head:
        return InputError(
            f"for a vision-language model, OpenVINO GenAI drafts only with a head, and {draft.source} is a "
            "whole model.",
            "Use --draft-model mtp, an EAGLE-3 head that was trained for it, or --prompt-lookup.",
        )
    if case.model.kind != "vision" and draft.kind == "vision":
        return InputError(
            f"OpenVINO GenAI takes neither the vision-language model {draft.source} nor a head of it as the "
            "draft of a model without vision.",
            "Give --draft-model a language model or an EAGLE-3 head.",
        )
    return None


def why_head_cannot_draft(case: Case, workload: Workload, input_tokens: int | None) -> InputError | None:
    """Check a workload against the case's draft head, if it has one. `input_tokens` is None if unknown."""
    draft = case.speculation.draft if case.speculation else None
    if not (case.speculation and draft and draft.head):
        return None
    head = f"the {HEAD_NAMES[draft.head]}"
    if workload.sampling.temperature and (error := _why_only_greedy(case, case.speculation, head)):
        return error
    if draft.head == "dflash":
        if workload.batch > 1:
            return InputError(f"{head} drafts for one sequence at a time.", "Use --batch 1.")
    elif input_tokens == 1:
        return InputError(f"{head} needs a prompt of at least two tokens.", "Give a longer one.")
    if workload.prompt.json_schema and draft.head != "mtp":
        return InputError(
            f"OpenVINO GenAI cannot hold {head} to a JSON Schema, since it has no tokenizer.",
            "Leave out the schema, or use a whole draft model or --prompt-lookup.",
        )
    has_smaller_vocabulary = draft.head == "eagle3" and draft.vocab_size != case.model.vocab_size
    if workload.sampling.repetition_penalty != 1 and has_smaller_vocabulary:
        return InputError(
            f"OpenVINO GenAI cannot apply a repetition penalty to {head}, "
            "which knows only some of the tokens.",
            "Leave out --repetition-penalty.",
        )
    return None


def _why_only_greedy(case: Case, speculation: Speculation, head: str) -> InputError | None:
    """Return the error for a head that cannot sample, or None if it can. `head` is its kind in words."""
    if speculation.head != "eagle3":
        cause = f"OpenVINO GenAI drafts with {head} only in greedy decoding."
    elif speculation.tree_depth:
        cause = "OpenVINO GenAI drafts a tree only in greedy decoding."
    elif case.model.kind == "vision":
        cause = f"OpenVINO GenAI crashes when it samples with {head} of a vision-language model."
    else:
        return None
    return InputError(cause, "Leave out --temperature.")
