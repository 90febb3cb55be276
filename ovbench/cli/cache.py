"""ovbench cache."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

if TYPE_CHECKING:
    from ovbench.models.cache import Entry

app = App(name="cache", help="List or clear the exported models that ovbench keeps.")

_Flag = Annotated[bool, Parameter(negative="", show_default=False)]


@app.default
@app.command(name="list")
def list_exports(*, json: _Flag = False) -> int:
    """List the cached exports, newest first.

    Parameters
    ----------
    json
        Print one JSON object, with each export's folder.
    """
    from ovbench.cli.console import print_json, print_table, print_text
    from ovbench.models.cache import entries
    from ovbench.models.disk import cache_root

    found = entries()
    if json:
        print_json({"cache": str(cache_root()), "exports": [_as_json(entry) for entry in found]})
        return 0
    if found:
        print_table(["model", "weights", "revision", "size", "exported"], [_as_row(entry) for entry in found])
    print_text(f"{_total(found)}{_received()} in {cache_root()}")
    return 0


@app.command
def clear(model: str | None = None, /, *, json: _Flag = False) -> int:
    """Remove cached exports. Hugging Face's own cache of downloads is left alone.

    Parameters
    ----------
    model
        The id, folder or listed name of the model whose exports to remove. Without it, all are removed,
        and what fleets have sent.
    json
        Print one JSON object with what was removed.
    """
    from ovbench.cli.console import print_json, print_text, progress_display
    from ovbench.models import cache

    received = _received() if model is None else ""
    with progress_display() as progress:
        removed = cache.clear(model, progress)
    if json:
        print_json({"removed": [_as_json(entry) for entry in removed]})
    else:
        print_text(f"removed {_total(removed)}{received}")
    return 0


def _received() -> str:
    from ovbench.models.disk import folder_bytes, size_text
    from ovbench.models.received import received_folders

    size_bytes = sum(map(folder_bytes, received_folders()))
    return f" and {size_text(size_bytes)} that fleets sent" if size_bytes else ""


def _total(entries: "list[Entry]") -> str:
    from ovbench.models.disk import size_text

    if not entries:
        return "no exports"
    size = size_text(sum(entry.size_bytes for entry in entries))
    return f"{len(entries)} export{'s' if len(entries) > 1 else ''} ({size})"


def _as_row(entry: "Entry") -> list[str]:
    from ovbench.models.disk import size_text
    from ovbench.models.recipe import as_options

    manifest = entry.manifest
    return [
        entry.model,
        as_options(manifest.recipe).removeprefix("--weights "),
        (manifest.revision or "local")[:7],
        size_text(entry.size_bytes),
        f"{entry.created.astimezone():%Y-%m-%d %H:%M}",
    ]


def _as_json(entry: "Entry") -> dict[str, object]:
    manifest = entry.manifest
    return {
        "model": entry.model,
        "revision": manifest.revision,
        "recipe": manifest.recipe.model_dump(mode="json"),
        "size_bytes": entry.size_bytes,
        "exported": entry.created.isoformat(timespec="seconds"),
        "path": str(entry.folder),
    }
