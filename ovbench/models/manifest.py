"""The file in which an export says how it was made. It travels with the folder, so it holds no path."""

from pathlib import Path

from pydantic import ConfigDict

from ovbench.schema.base import Frozen
from ovbench.schema.model import Recipe

MANIFEST = "ovbench_export.json"


class Manifest(Frozen):
    # A folder from a later release still loads.
    model_config = ConfigDict(extra="ignore")

    name: str
    hub_id: str | None
    revision: str | None
    origin: str
    """Tells sources apart: a hash of the Hub id or of the folder's path."""
    request: str
    """A hash of the source's content and of the recipe that was asked for."""
    recipe: Recipe
    """As applied."""
    notes: tuple[str, ...] = ()
    """The choices that were made for the user, to be said again whenever the export is used."""


def read_manifest(folder: Path) -> Manifest | None:
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
