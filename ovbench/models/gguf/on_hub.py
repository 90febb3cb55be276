"""Which GGUF files of a Hub repository are meant."""

import difflib
import re
from collections.abc import Collection

from ovbench.models.source import HUB_PREFIX, part_names
from ovbench.schema.errors import InputError
from ovbench.schema.text import listed

_SHOWN = 12
_NO_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)
# Likely to load, and closest to the original first.
_PREFERRED = ("q8_0", "-f16", ".f16", "fp16", "q6_k", "q4_0")


def split_file(typed: str) -> tuple[str, str | None]:
    """ORG/REPO and the file in ORG/REPO/FILE.gguf."""
    found = re.fullmatch(r"([^/]+/[^/]+)/(.+\.gguf)", typed)
    return (found[1], found[2]) if found else (typed, None)


def gguf_models(names: Collection[str]) -> list[str]:
    """The first part of each."""
    files = (name for name in names if name.endswith(".gguf") and not _NO_MODEL.search(name))
    return sorted({part_names(name)[0] for name in files})


def choose_files(hub_id: str, wanted: str | None, sizes: dict[str, int]) -> dict[str, int]:
    models = gguf_models(sizes)
    if wanted is None and len(models) > 1:
        likely = next((name for mark in _PREFERRED for name in models if mark in name.lower()), models[0])
        raise InputError(
            f"the repository {hub_id} holds {len(models)} GGUF models: {listed(models, _SHOWN)}.",
            f"Name one, as in {HUB_PREFIX}{hub_id}/{likely}",
        )
    parts = part_names(wanted or models[0])
    if missing := next((name for name in parts if name not in sizes), None):
        near = difflib.get_close_matches(missing, set(models) - {parts[0]}, n=1, cutoff=0)
        raise InputError(
            f"the repository {hub_id} has no file {missing}.",
            f"Did you mean {HUB_PREFIX}{hub_id}/{near[0]}?" if near else "Check the repository's name.",
        )
    return {name: sizes[name] for name in parts}
