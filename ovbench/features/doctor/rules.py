"""The rules that need no weights and that only `doctor` applies. Those of `ovbench run` are elsewhere.

Each function gives the findings of one rule. `PromptFacts` holds what a model's files state about its
template and special tokens, beside what the runtime does. `Commands` writes the commands of a remedy.
"""

import re
from collections.abc import Iterator, Mapping

from ovbench.analysis.findings import ATTENTION_FALLBACK
from ovbench.features.doctor.causes import CONTEXT_OVERFLOW, VERSION_MISMATCH
from ovbench.features.doctor.worker import EngineFault
from ovbench.host.installer import upgrade_command
from ovbench.pipelines.text.checks.facts import PromptFacts
from ovbench.pipelines.text.checks.remedies import Commands
from ovbench.pipelines.text.checks.templates import TEMPLATE_CONFLICT, first_difference
from ovbench.pipelines.text.checks.tokens import DOUBLE_BOS, STOP_SET_CONFLICT, stop_evidence, where_it_stops
from ovbench.pipelines.text.findings import WRONG_POSITIONS
from ovbench.schema.finding import Finding
from ovbench.schema.model import ModelInfo
from ovbench.schema.text import excerpt

_OPENVINO_PACKAGES = ("openvino", "openvino-genai", "openvino-tokenizers")
# Tokenizers from before this release cannot be told to leave out special tokens.
_OLDEST_TOKENIZER_RELEASE = (2024, 5)


def attention_findings(model: ModelInfo) -> Iterator[Finding]:
    """Report a graph that PagedAttention cannot take, or would compute wrongly."""
    if model.cache_layout and not model.cache_layout.pageable:
        yield ATTENTION_FALLBACK.finding(
            "The graph has no fused attention, so PagedAttention cannot take it and SDPA runs. It "
            "has no prefix cache, speculative decoding or continuous batching.",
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
    """Report installed packages of mixed releases, and a model converted by a release that does not suit.

    Both mappings give versions by package name: those installed here, and those that converted the model.
    """
    installed_releases = {}
    for package in _OPENVINO_PACKAGES:
        if release := _release(installed.get(package, "")):
            installed_releases[package] = release

    if len(set(installed_releases.values())) > 1:
        versions = {package: installed[package] for package in installed_releases}
        listing = ", ".join(f"{package} {version}" for package, version in versions.items())
        yield VERSION_MISMATCH.finding(
            f"{listing} are not of one release.",
            f"Let openvino-genai choose the other two: {upgrade_command('openvino-genai')}",
            installed=versions,
        )

    for package, installed_release in installed_releases.items():
        export_release = _release(exported.get(package, ""))
        if not export_release:
            continue
        if export_release > installed_release:
            problem = "too new"
        elif package == "openvino-tokenizers" and export_release < _OLDEST_TOKENIZER_RELEASE:
            problem = "too old"
        else:
            continue
        year, number = export_release
        yield VERSION_MISMATCH.finding(
            f"This model was converted with {package} {year}.{number}, which is {problem} for the installed "
            f"{installed[package]}.",
            commands.export("Export it with the installed release"),
            exported=dict(exported),
            installed=installed[package],
        )
        return


def overflow_finding(prompt: str, tokens: int, context_length: int) -> Finding:
    """Make the finding for a prompt that leaves no room in the context for an answer."""
    return CONTEXT_OVERFLOW.finding(
        f'The prompt "{excerpt(prompt, 40)}" is {tokens:,} tokens, but this model holds '
        f"{context_length:,} with its answer. Beyond that it gives garbage or nothing.",
        input_tokens=tokens,
        context_length=context_length,
    )


def engine_findings(fault: EngineFault | None) -> Iterator[Finding]:
    """Report a chat template that OpenVINO GenAI's own template engine fails on, or renders wrongly."""
    if fault is None:
        return
    if fault.error:
        problem = f"cannot run it: {fault.error.rstrip('.')}"
    else:
        problem = f"renders it differently from Jinja: {first_difference(fault.runtime, fault.jinja)}"
    yield TEMPLATE_CONFLICT.finding(
        f"The chat template is valid, but OpenVINO GenAI's template engine {problem}. ovbench renders it "
        "with Jinja, as transformers does. An application that leaves that to GenAI meets this fault.",
        "In the application, render the prompt with Jinja and set apply_chat_template=False, or give "
        "set_chat_template a simpler template.",
        runtime=fault.error or fault.runtime,
        jinja=fault.jinja,
    )


def double_bos_risk_findings(facts: PromptFacts) -> Iterator[Finding]:
    """Point out where another program than ovbench could easily send this model two BOS tokens."""
    if facts.bos_comes_from_both:
        yield DOUBLE_BOS.with_severity("info").finding(
            f'The template writes "{facts.bos_text}" and the tokenizer adds it too. ovbench sends '
            "one; a program that encodes the rendered text with the defaults sends two.",
            "Encode templated text with add_special_tokens=False.",
            bos_token_id=facts.bos_id,
        )


def stale_file_findings(facts: PromptFacts) -> Iterator[Finding]:
    """Report the model's files that list none of the end tokens in effect. Listing only some is fine."""
    if not facts.stops:
        return
    stale_ids_by_file = {}
    for file, ids in facts.declared.stops.items():
        if facts.stops.keys().isdisjoint(ids):
            stale_ids_by_file[file] = list(ids)
    if stale_ids_by_file:
        stated = " and ".join(f"{file} says {ids}" for file, ids in stale_ids_by_file.items())
        yield STOP_SET_CONFLICT.with_severity("info").finding(
            f"Generation stops {where_it_stops(facts)}, but {stated}. OpenVINO GenAI is not misled; "
            "a program that takes its end token from there is.",
            f"Make the end token in {' and '.join(stale_ids_by_file)} one of those in effect.",
            **stop_evidence(facts),
        )


def _release(version: str) -> tuple[int, int] | None:
    """Return the year and number of a version such as "2025.3.0", or None if it has another form."""
    match = re.match(r"(\d{4})\.(\d+)", version)
    if not match:
        return None
    return int(match[1]), int(match[2])
