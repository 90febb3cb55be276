"""Which checks passed, which failed, and which could not be made."""

from collections.abc import Mapping, Sequence
from typing import Literal

from ovbench.schema.base import Frozen
from ovbench.schema.finding import Finding

_CODES = {
    "files": (
        "incomplete-export",
        "stateless-model",
        "gguf-unsupported",
        "gguf-misread",
        "attention-fallback",
    ),
    "versions": ("version-mismatch",),
    "tokenizer": ("tokenizer-mismatch",),
    "template": ("wrong-chat-template", "no-chat-template", "template-conflict"),
    "BOS": ("double-bos", "missing-bos"),
    "stop set": ("end-token-not-stop", "stop-set-conflict"),
    "sampling defaults": ("sampling-defaults",),
    "context": ("context-overflow",),
    "weights": ("broken-weights",),
    "perplexity": (),
    "quantization": ("quantization-damage",),
    "device": ("device-mismatch",),
    "answers": ("case-failed", "unexplained"),
}


class Check(Frozen):
    name: str
    status: Literal["passed", "failed", "not checked"]
    detail: str | None = None
    """What was found, or why nothing was."""


def passed(name: str, detail: str | None = None) -> Check:
    return Check(name=name, status="passed", detail=detail)


def failed(name: str, detail: str) -> Check:
    return Check(name=name, status="failed", detail=detail)


def not_checked(name: str, why: str) -> Check:
    return Check(name=name, status="not checked", detail=why)


def settle(made: Mapping[str, Check], findings: Sequence[Finding], why_not: str) -> list[Check]:
    """Every check in order. A finding fails its check, and one that was never reached is not checked."""
    faults = [finding.code for finding in findings if finding.severity != "info"]
    return [
        next(
            (failed(name, code) for code in faults if code in codes),
            made.get(name) or not_checked(name, why_not),
        )
        for name, codes in _CODES.items()
    ]
