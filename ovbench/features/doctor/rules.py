"""The rules that need no weights and that only `doctor` applies. `run` has the others in its own checks."""

import re
from collections.abc import Iterator, Mapping

from ovbench.analysis.findings import ATTENTION_FALLBACK
from ovbench.features.doctor.causes import CONTEXT_OVERFLOW, VERSION_MISMATCH
from ovbench.features.doctor.worker import EngineFault
from ovbench.pipelines.text.checks.facts import PromptFacts
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.pipelines.text.checks.templates import TEMPLATE_CONFLICT, first_difference
from ovbench.pipelines.text.checks.tokens import DOUBLE_BOS, STOP_SET_CONFLICT, stop_evidence, where_it_stops
from ovbench.pipelines.text.findings import WRONG_POSITIONS
from ovbench.schema.finding import Finding
from ovbench.schema.model import ModelInfo
from ovbench.schema.text import excerpt

_STACK = ("openvino", "openvino-genai", "openvino-tokenizers")


def attention_findings(model: ModelInfo) -> Iterator[Finding]:
    if model.cache_layout and not model.cache_layout.pageable:
        yield ATTENTION_FALLBACK.finding(
            "The graph has no fused attention, so PagedAttention cannot take it and SDPA runs. It "
            "has no prefix cache, guessing or continuous batching.",
            "Its output is not harmed. A newer optimum-intel may export it with fused attention.",
        )
    if model.paging_loses_positions:
        yield WRONG_POSITIONS.finding(
            "The graph ignores position_ids, so PagedAttention would put a whole prompt at one position. "
            "ovbench runs it with SDPA, but OpenVINO GenAI by itself takes PagedAttention.",
            'In your application, give the pipeline ATTENTION_BACKEND="SDPA".',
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
                commands.export("Export it with the installed release"),
                exported=dict(exported),
                installed=installed[name],
            )
            return


def overflow_finding(prompt: str, tokens: int, context_length: int) -> Finding:
    return CONTEXT_OVERFLOW.finding(
        f'The prompt "{excerpt(prompt, 40)}" is {tokens:,} tokens, but this model holds '
        f"{context_length:,} with its answer. Beyond that it gives garbage or nothing.",
        input_tokens=tokens,
        context_length=context_length,
    )


def engine_findings(fault: EngineFault | None) -> Iterator[Finding]:
    if fault is None:
        return
    if fault.error:
        what = f"cannot run it: {fault.error.rstrip('.')}"
    else:
        what = f"renders it differently from Jinja: {first_difference(fault.runtime, fault.jinja)}"
    yield TEMPLATE_CONFLICT.finding(
        f"The chat template is valid, but OpenVINO GenAI's template engine {what}. ovbench renders it with "
        "Jinja, as transformers does. An application that leaves that to GenAI meets this fault.",
        "In the application, render the prompt with Jinja and set apply_chat_template=False, or give "
        "set_chat_template a simpler template.",
        runtime=fault.error or fault.runtime,
        jinja=fault.jinja,
    )


def caller_findings(facts: PromptFacts) -> Iterator[Finding]:
    if facts.bos_comes_from_both:
        yield DOUBLE_BOS.at("info").finding(
            f'The template writes "{facts.bos_text}" and the tokenizer adds it too. ovbench sends '
            "one; a program that encodes the rendered text with the defaults sends two.",
            "Encode templated text with add_special_tokens=False.",
            bos_token_id=facts.bos_id,
        )


def stale_file_findings(facts: PromptFacts) -> Iterator[Finding]:
    """A file may list fewer end tokens than are in effect; one that lists none of them is out of step."""
    stale = [name for name, ids in facts.declared.stops.items() if not facts.stops.keys() & set(ids)]
    if stale and facts.stops:
        stated = " and ".join(f"{name} says {list(facts.declared.stops[name])}" for name in stale)
        yield STOP_SET_CONFLICT.at("info").finding(
            f"Generation stops {where_it_stops(facts)}, but {stated}. OpenVINO GenAI is not misled; "
            "a program that takes its end token from there is.",
            f"Make the end token in {' and '.join(stale)} one of those in effect.",
            **stop_evidence(facts),
        )


def _release(version: str) -> tuple[int, int] | None:
    found = re.match(r"(\d{4})\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else None
