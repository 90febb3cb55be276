"""Tell a mistyped path from a Hub id, and guess what was meant."""

import os
import re
from pathlib import Path

from ovbench.host.near_paths import nearest_path
from ovbench.models.gguf.on_hub import split_file
from ovbench.models.source import HUB_PREFIX, MODEL_MAY_BE, is_hub_id
from ovbench.schema.errors import InputError


def refuse_mistyped_path(typed: str) -> None:
    """For a MODEL that is not on disk: return only if the Hub should be asked about it."""
    if re.fullmatch(r"[\w.-]{2,}:\d+(/[\w/-]*)?", typed):
        raise InputError(f"{typed} does not exist.", f"For a server, write http://{typed}.")
    path = Path(os.path.expanduser(typed))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    near = nearest_path(path)
    could_be_id = is_hub_id(typed) and not typed.endswith((".xml", ".gguf"))
    hub_id, file = split_file(typed)
    in_local_folder = len(path.parts) > 1 and os.path.isdir(path.parts[0])  # noqa: PTH112
    if could_be_id and not in_local_folder and not (near and _looks_like_model(near)):
        return
    fix = f"Did you mean {near}?" if near else MODEL_MAY_BE
    if could_be_id or (file and is_hub_id(hub_id)):
        fix += f" For the Hub model of that name, write {HUB_PREFIX}{typed}."
    raise InputError(f"{typed} does not exist.", fix)


def models_inside(folder: Path) -> list[Path]:
    """For a folder that is one or two levels above the model."""
    markers = ("*/config.json", "*/openvino_model.xml", "*/*/config.json", "*/*/openvino_model.xml")
    return sorted({marker.parent for pattern in markers for marker in folder.glob(pattern)})


def _looks_like_model(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ("config.json", "openvino_model.xml"))  # noqa: PTH113
