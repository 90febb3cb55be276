"""Commands that can be pasted as a remedy."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ovbench.schema.finding import Finding
from ovbench.schema.model import Format
from ovbench.schema.text import shell_line

TRUST = "--trust-remote-code"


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
    """What the model can be exported from again, where that is known."""
    format: Format = "ir"

    def run(self, *options: str) -> str:
        return shell_line(["ovbench", "run", self.model, *self.options, *options])

    def fix(self, lead: str = "Write a repaired copy") -> str:
        reference = ("--reference", self.reference) if self.reference else ()
        words = ("ovbench", "doctor", self.model, *self.options, *reference)
        return f"{lead}:\n" + shell_line([*words, "--fix", "--out", f"{self.name}-fixed"])

    def compare(self, lead: str = "Compare it with its source", *options: str) -> str:
        words = ("ovbench", "doctor", self.model, *self.options, "--reference", self.origin or "ORIGINAL")
        return self._with_original(lead, *words, *options)

    def fix_from_original(self) -> str:
        return self.compare(
            "Write a copy that is repaired from the source", "--fix", "--out", f"{self.name}-fixed"
        )

    def fix_tokenizer(self, *, has_source: bool) -> str:
        if self.format == "gguf":
            return f"A GGUF file's tokenizer cannot be repaired. {self.export()}"
        if not has_source:
            return self.fix_from_original()
        return self.fix("Write a repaired copy, which takes the export extra or an IR folder as --reference")

    def export(self, lead: str | None = None, recipe: str = "--weights int8") -> str:
        lead = lead or ("Export the original to IR" if self.format == "gguf" else "Export it again")
        words = ("ovbench", "export", self.origin or "ORIGINAL", *recipe.split(), "--out", f"{self.name}-new")
        return self._with_original(lead, *words, *(one for one in self.options if one == TRUST))

    def _with_original(self, lead: str, *words: str) -> str:
        unknown = "" if self.origin else ", with the original's Hub id or folder as ORIGINAL"
        return f"{lead}{unknown}:\n{shell_line(words)}"


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)
