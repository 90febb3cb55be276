"""Commands that can be pasted, and the order in which causes are told."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ovbench.schema.finding import Finding, most_important_first
from ovbench.schema.model import Format
from ovbench.schema.text import shell_line

TRUST = "--trust-remote-code"
_LONGEST_PROMPT = 200
_CAUSES_FIRST = (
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


@dataclass(frozen=True)
class Commands:
    model: str
    """As the user typed it."""
    name: str
    folder: Path
    options: tuple[str, ...] = ()
    """Those that pick the model out, such as --weights."""
    reference: str | None = None
    origin: str | None = None
    format: Format = "ir"

    def run(self, *options: str) -> str:
        return shell_line(["ovbench", "run", self.model, *self.options, *options])

    def run_prompt(self, prompt: str, *options: str) -> str:
        """A long prompt, or one of several lines, would not survive being shown and pasted."""
        fits = prompt.isprintable() and len(prompt) <= _LONGEST_PROMPT
        return self.run(*(("-p", prompt) if fits else ()), *options)

    def doctor(self, *options: str) -> str:
        return shell_line(["ovbench", "doctor", self.model, *self.options, *options])

    def fix(self, lead: str = "Write a repaired copy") -> str:
        reference = ("--reference", self.reference) if self.reference else ()
        return f"{lead}:\n" + self.doctor(*reference, "--fix", "--out", f"{self.name}-fixed")

    def with_original(self, lead: str, *words: str) -> str:
        """A command in which ORIGINAL is filled in, or else explained."""
        if self.origin is None:
            return f"{lead}, with the original's Hub id or folder as ORIGINAL:\n{shell_line(words)}"
        return f"{lead}:\n" + shell_line(self.origin if word == "ORIGINAL" else word for word in words)

    def compare(self, lead: str = "Compare it with its source", *options: str) -> str:
        words = ("ovbench", "doctor", self.model, *self.options, "--reference", "ORIGINAL", *options)
        return self.with_original(lead, *words)

    def fix_from_original(self) -> str:
        return self.compare(
            "Write a copy that is repaired from the source", "--fix", "--out", f"{self.name}-fixed"
        )

    def fix_tokenizer(self, *, has_source: bool) -> str:
        if self.format == "gguf":
            return self.export(
                "A GGUF file's tokenizer cannot be repaired. Export the original to IR", "int8"
            )
        if not has_source:
            return self.fix_from_original()
        return self.fix("Write a repaired copy, which takes the export extra or an IR folder as --reference")

    def export(self, lead: str, weights: str) -> str:
        if self.format == "gguf":
            lead = lead.replace("xport it again", "xport the original to IR")
        words = ("ovbench", "export", "ORIGINAL", "--weights", weights, "--out", f"{self.name}-new")
        return self.with_original(lead, *words, *(one for one in self.options if one == TRUST))


def root_cause_first(findings: Iterable[Finding]) -> list[Finding]:
    places = {code: place for place, code in enumerate(_CAUSES_FIRST)}
    return most_important_first(sorted(findings, key=lambda finding: places.get(finding.code, len(places))))


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)
