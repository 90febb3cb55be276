"""Write the remedies of findings as commands that a user can paste.

The "original" is the Hugging Face model that the checked model was exported from. Messages also call it the
"source". The "reference" is whatever the user gave as --reference, for `doctor` to compare with and to repair
from. That may be the original, or another export of it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ovbench.schema.finding import Finding
from ovbench.schema.model import Format
from ovbench.schema.text import shell_line

TRUST = "--trust-remote-code"
_PLACEHOLDER = "ORIGINAL"
"""What a command has in place of an original that is not known."""


@dataclass(frozen=True)
class Commands:
    """Writes commands for one model, and runs none. Most follow a `lead`, a few words on what they do."""

    model: str
    """The model as the user typed it."""
    name: str
    """The model's short name, from which the folders of repaired copies are named."""
    folder: Path
    """The model's folder or GGUF file. It is for callers, which name files in it or look into it."""
    options: tuple[str, ...] = ()
    """The options that pick the model out, such as --weights."""
    reference: str | None = None
    """The value of --reference, if the user gave one."""
    origin: str | None = None
    """The original's Hub id or folder, if known. It comes from --reference or from the model's files."""
    format: Format = "ir"

    def run(self, *options: str) -> str:
        """Return the bare command that runs the model with these further options."""
        return shell_line(["ovbench", "run", self.model, *self.options, *options])

    def fix(self, lead: str = "Write a repaired copy") -> str:
        """Offer `doctor --fix`, for a fault that the model's own files or the reference suffice to repair."""
        reference = ("--reference", self.reference) if self.reference else ()
        words = ("ovbench", "doctor", self.model, *self.options, *reference)
        return f"{lead}:\n" + shell_line([*words, "--fix", "--out", f"{self.name}-fixed"])

    def compare(self) -> str:
        """Offer `doctor` with the original as its reference."""
        lead = self._explain_placeholder("Compare it with its source")
        return f"{lead}:\n{self._doctor_with_original()}"

    def fix_from_original(self) -> str:
        """Offer `doctor --fix` with the original as its reference, for a repair that needs its files."""
        lead = self._explain_placeholder("Write a copy that is repaired from the source")
        command = self._doctor_with_original("--fix", "--out", f"{self.name}-fixed")
        return f"{lead}:\n{command}"

    def fix_tokenizer(self, *, has_source: bool) -> str:
        """Offer the repair of OpenVINO's converted tokenizer.

        `has_source` says that the model's folder or the reference holds a sound tokenizer to repair from.
        Without one, the repair needs the original.
        """
        if self.format == "gguf":
            return f"A GGUF file's tokenizer cannot be repaired. {self.export()}"
        if not has_source:
            return self.fix_from_original()
        # Converting a tokenizer needs the optional packages of ovbench[export]. Copying a converted one from
        # a folder in OpenVINO's format (IR) does not.
        return self.fix("Write a repaired copy, which needs the export extra or an IR folder as --reference")

    def export(self, lead: str | None = None, recipe: str = "--weights int8") -> str:
        """Offer a new export of the original, with the options in `recipe`."""
        if not lead:
            lead = "Export the original to IR" if self.format == "gguf" else "Export it again"
        original = self.origin or _PLACEHOLDER
        words = ("ovbench", "export", original, *recipe.split(), "--out", f"{self.name}-new")
        trust = [option for option in self.options if option == TRUST]
        return f"{self._explain_placeholder(lead)}:\n{shell_line([*words, *trust])}"

    def _doctor_with_original(self, *options: str) -> str:
        reference = ("--reference", self.origin or _PLACEHOLDER)
        return shell_line(["ovbench", "doctor", self.model, *self.options, *reference, *options])

    def _explain_placeholder(self, lead: str) -> str:
        """Add to a lead what the placeholder stands for, if the command has one in place of the original."""
        if self.origin:
            return lead
        return f"{lead}, with the original's Hub id or folder as {_PLACEHOLDER}"


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)
