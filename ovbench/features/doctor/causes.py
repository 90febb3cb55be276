"""The faults that only `doctor` finds, and the order in which it tells all faults.

A `Code` is a kind of finding. Its arguments are its name, its usual severity, the symptom under which the
manual lists it, its cause and its cure. `check` names the check of `doctor` that it fails.
"""

from collections.abc import Iterable

from ovbench.analysis.findings import ATTENTION_FALLBACK, CASE_FAILED
from ovbench.features.quality.findings import QUANTIZATION_DAMAGE
from ovbench.pipelines.text.checks.files import GGUF_MISREAD, SAMPLING_DEFAULTS
from ovbench.pipelines.text.checks.templates import NO_CHAT_TEMPLATE, TEMPLATE_CONFLICT, WRONG_CHAT_TEMPLATE
from ovbench.pipelines.text.checks.tokens import (
    DOUBLE_BOS,
    END_TOKEN_NOT_STOP,
    MISSING_BOS,
    STOP_SET_CONFLICT,
    TOKENIZER_MISMATCH,
)
from ovbench.pipelines.text.findings import FORCED_LENGTH, GREEDY_LOOP
from ovbench.schema.errors import BrokenModelError, StatelessModelError, UnsupportedGgufError
from ovbench.schema.finding import CODES, Code, Finding, most_important_first

INCOMPLETE_EXPORT = Code(
    "incomplete-export",
    severity="error",
    symptom="fails",
    cause="A file of the model is missing, is cut short, or is a Git LFS pointer.",
    cure="Export the model again. If only the tokenizer is affected, `doctor --fix` rebuilds it.",
    check="files",
)
GGUF_UNSUPPORTED = Code(
    "gguf-unsupported",
    severity="error",
    symptom="fails",
    cause="OpenVINO GenAI does not support the GGUF file's [architecture, tokenizer or weight "
    "type](models.md#gguf).",
    cure="Run the `llama-server` command that is printed, and give ovbench its address as the model.",
    check="files",
)
STATELESS_MODEL = Code(
    "stateless-model",
    severity="error",
    symptom="fails",
    cause="The model keeps no KV cache, because it was exported with `--disable-stateful` or `--task "
    "text-generation`.",
    cure="Export it again with `ovbench export`.",
    check="files",
)
VERSION_MISMATCH = Code(
    "version-mismatch",
    severity="warning",
    symptom="fails",
    cause="The installed OpenVINO packages are of different releases, or the model was converted by a newer "
    "release, or its tokenizer by one older than 2024.5.",
    cure="Upgrade `openvino-genai`, or export the model again.",
    check="versions",
)
CONTEXT_OVERFLOW = Code(
    "context-overflow",
    severity="error",
    symptom="gibberish",
    cause="The prompt fills the model's context and leaves no room for an answer. The runtime does not "
    "check this.",
    cure="Shorten the prompt, or use a model with a longer context.",
    check="context",
)
BROKEN_WEIGHTS = Code(
    "broken-weights",
    severity="error",
    symptom="gibberish",
    cause="A tensor holds NaN or infinity, is blank or mere noise, or no longer fits its int8 scales. Or the "
    "perplexity is absurd, is poor while easy answers are wrong, or exceeds the reference's by more than the "
    "weight format explains. This is only a warning if the perplexity is merely poor and no reference was "
    "given.",
    cure="Export the model again. To settle a warning, give `--reference`.",
    check="weights",
)
DEVICE_MISMATCH = Code(
    "device-mismatch",
    severity="error",
    symptom="gibberish",
    cause="On this device the model fails, overflows (`!!!!`) or writes other text, while on the CPU at f32 "
    "it is right.",
    cure="Add the `--set` option that `doctor` found. If it found none, try another driver or device.",
    check="device",
)
UNEXPLAINED = Code(
    "unexplained",
    severity="warning",
    symptom="worse",
    cause="The output is bad, and no check or experiment explains it. The finding lists what was ruled out.",
    cure="Run `doctor` again with `--reference`, and try the same prompt on the original model.",
    check="answers",
)

# A fault stands before those that it can bring about.
_CAUSES_FIRST = (
    INCOMPLETE_EXPORT,
    STATELESS_MODEL,
    GGUF_UNSUPPORTED,
    TOKENIZER_MISMATCH,
    BROKEN_WEIGHTS,
    DEVICE_MISMATCH,
    CONTEXT_OVERFLOW,
    WRONG_CHAT_TEMPLATE,
    END_TOKEN_NOT_STOP,
    CASE_FAILED,
    GREEDY_LOOP,
    FORCED_LENGTH,
    NO_CHAT_TEMPLATE,
    GGUF_MISREAD,
    MISSING_BOS,
    DOUBLE_BOS,
    SAMPLING_DEFAULTS,
    QUANTIZATION_DAMAGE,
    STOP_SET_CONFLICT,
    TEMPLATE_CONFLICT,
    ATTENTION_FALLBACK,
    VERSION_MISMATCH,
    UNEXPLAINED,
)
CAUSES_OF_BAD_ANSWERS = (
    WRONG_CHAT_TEMPLATE,
    END_TOKEN_NOT_STOP,
    STOP_SET_CONFLICT,
    MISSING_BOS,
    DOUBLE_BOS,
    BROKEN_WEIGHTS,
    QUANTIZATION_DAMAGE,
    GGUF_MISREAD,
)
"""These faults explain any bad answer, even at the level of a warning."""


def code_of(finding: Finding) -> Code:
    return CODES[finding.code]


def code_for_error(error: BrokenModelError) -> Code:
    """Return the kind of finding for an error that keeps a model from loading."""
    if isinstance(error, StatelessModelError):
        return STATELESS_MODEL
    if isinstance(error, UnsupportedGgufError):
        return GGUF_UNSUPPORTED
    return INCOMPLETE_EXPORT


def root_cause_first(findings: Iterable[Finding]) -> list[Finding]:
    """Sort findings by severity, and within one severity put causes before their effects."""
    return most_important_first(sorted(findings, key=_causal_rank))


def _causal_rank(finding: Finding) -> int:
    for rank, code in enumerate(_CAUSES_FIRST):
        if finding.is_of(code):
            return rank
    return len(_CAUSES_FIRST)
