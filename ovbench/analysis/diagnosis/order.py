"""Causes before their effects."""

from collections.abc import Iterable

from ovbench.schema.finding import Finding, most_important_first

CODES = (
    "incomplete-export",
    "stateless-model",
    "gguf-unsupported",
    "tokenizer-mismatch",
    "broken-weights",
    "device-mismatch",
    "context-overflow",
    "wrong-chat-template",
    "end-token-not-stop",
    "case-failed",
    "greedy-loop",
    "forced-length",
    "no-chat-template",
    "gguf-misread",
    "missing-bos",
    "double-bos",
    "sampling-defaults",
    "quantization-damage",
    "stop-set-conflict",
    "template-conflict",
    "attention-fallback",
    "version-mismatch",
    "unexplained",
)


def root_cause_first(findings: Iterable[Finding]) -> list[Finding]:
    return most_important_first(sorted(findings, key=lambda finding: CODES.index(finding.code)))


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)
