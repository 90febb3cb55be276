"""Write the remedies of findings as commands that a user can paste."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ovbench.schema.finding import Finding
from ovbench.schema.model import Format
from ovbench.schema.text import shell_line

TRUST = "--trust-remote-code"


@dataclass(frozen=True)
class Commands:
    """Writes commands for one model. Most come after a `lead`, a few words that say what they do."""

    model: str
    """The model as the user typed it."""
    name: str
    """The model's short name, from which the folders of repaired copies are named."""
    folder: Path
    options: tuple[str, ...] = ()
    """The options that pick the model out, such as --weights."""
    reference: str | None = None
    """The model that was given as --reference."""
    origin: str | None = None
    """What the model can be exported from again, where that is known."""
    format: Format = "ir"

    def run(self, *options: str) -> str:
        """Return the bare command that runs the model with these further options."""
        return shell_line(["ovbench", "run", self.model, *self.options, *options])

    def fix(self, lead: str = "Write a repaired copy") -> str:
        """Offer `doctor --fix`, which writes a repaired copy of the model."""
        reference = ("--reference", self.reference) if self.reference else ()
        words = ("ovbench", "doctor", self.model, *self.options, *reference)
        return f"{lead}:\n" + shell_line([*words, "--fix", "--out", f"{self.name}-fixed"])

    def compare(self, lead: str = "Compare it with its source", *options: str) -> str:
        """Offer `doctor` with the original model as its reference, and with these further options."""
        words = ("ovbench", "doctor", self.model, *self.options, "--reference", self.origin or "ORIGINAL")
        return self._with_original(lead, *words, *options)

    def fix_from_original(self) -> str:
        """Offer `doctor --fix` with the original model as its reference."""
        return self.compare(
            "Write a copy that is repaired from the source", "--fix", "--out", f"{self.name}-fixed"
        )

    def fix_tokenizer(self, *, has_source: bool) -> str:
        """Offer the repair of a tokenizer. `has_source` says that the one to convert again is at hand."""
        if self.format == "gguf":
            return f"A GGUF file's tokenizer cannot be repaired. {self.export()}"
        if not has_source:
            return self.fix_from_original()
        return self.fix("Write a repaired copy, which takes the export extra or an IR folder as --reference")

    def export(self, lead: str | None = None, recipe: str = "--weights int8") -> str:
        """Offer a new export of the original model, with the options in `recipe`."""
        if not lead:
            lead = "Export the original to IR" if self.format == "gguf" else "Export it again"
        words = ("ovbench", "export", self.origin or "ORIGINAL", *recipe.split(), "--out", f"{self.name}-new")
        trust = [option for option in self.options if option == TRUST]
        return self._with_original(lead, *words, *trust)

    def _with_original(self, lead: str, *words: str) -> str:
        """Join a lead and a command, and explain the placeholder ORIGINAL if the origin is not known."""
        if not self.origin:
            lead += ", with the original's Hub id or folder as ORIGINAL"
        return f"{lead}:\n{shell_line(words)}"


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)
