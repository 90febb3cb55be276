"""What the tests of this package share."""

import json
import subprocess
import sys
from pathlib import Path

from ovbench.models.resolve import locate, materialize
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress


class Heard(Progress):
    def __init__(self) -> None:
        self.notes: list[str] = []
        self.statuses: list[str] = []

    def note(self, text: str) -> None:
        self.notes.append(text)

    def status(self, text: str, done: float | None = None, total: float | None = None) -> None:
        self.statuses.append(text)

    @property
    def exported(self) -> bool:
        return any(text.startswith("exporting") for text in self.statuses)


def get(model: Path | str, recipe: Recipe | None = None, **how: bool) -> tuple[LocalModel, Heard]:
    heard = Heard()
    return materialize(locate(str(model), **how), recipe, heard), heard


def edit_config(folder: Path, **changes: object) -> None:
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


def start_ovbench(*words: object) -> subprocess.Popen[str]:
    command = [sys.executable, "-X", "utf8", "-m", "ovbench", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")


def left_in(cache: Path) -> list[Path]:
    return [*cache.glob("exports/*"), *cache.glob("staging/*")]
