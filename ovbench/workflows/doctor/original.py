"""What --reference gives to compare with."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ovbench.analysis.diagnosis.facts import Declared
from ovbench.models.exporter import exporter_id
from ovbench.models.resolve import Source, materialize, tokenizer_files
from ovbench.schema.errors import InputError
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress
from ovbench.workflows.doctor.folder import read_declared, stated_template
from ovbench.workflows.doctor.source import SourceTokenizer


@dataclass(frozen=True)
class Original:
    """Empty without --reference."""

    declared: Declared = field(default_factory=Declared)
    tokenizer: SourceTokenizer | None = None
    template: str | None = None
    model: LocalModel | None = None
    """None where only its small files were read."""

    @classmethod
    def read(cls, place: Path) -> Self:
        declared = read_declared(place)
        return cls(declared, SourceTokenizer.read(place), stated_template(place, declared))

    @classmethod
    def with_weights(cls, source: Source, progress: Progress) -> Self:
        """Without them where they need the exporter, and that is not installed."""
        try:
            model = materialize(source, Recipe(weights="fp16") if source.needs_export else None, progress)
        except InputError:
            if not source.needs_export or exporter_id():
                raise
            return cls.read(tokenizer_files(source, progress))
        return replace(cls.read(model.path), model=model)

    @property
    def ir_folder(self) -> Path | None:
        return self.model.path if self.model and self.model.info.format == "ir" else None
