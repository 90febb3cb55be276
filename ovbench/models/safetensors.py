"""The header of a .safetensors file. The library's own reader maps the whole file, and needs a framework."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_LONGEST_HEADER_BYTES = 100_000_000
DAMAGED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
"""The exceptions that reading or using a damaged header can raise."""


def read_header(file: Path) -> tuple[dict[str, Any], int]:
    """Return each tensor's description by its name, and the number of bytes that follow the header."""
    with file.open("rb") as stream:
        # The file starts with the size of its JSON header.
        header_bytes = int.from_bytes(stream.read(8), "little")
        header = stream.read(min(header_bytes, _LONGEST_HEADER_BYTES))
        data_bytes = file.stat().st_size - stream.tell()
    tensors = json.loads(header)
    tensors.pop("__metadata__", None)
    return tensors, data_bytes


def count_values(files: Iterable[Path]) -> int | None:
    """Count the elements of all tensors. Return None if a file is damaged, which the exporter will report."""
    count = 0
    try:
        for file in files:
            tensors, _ = read_header(file)
            count += sum(math.prod(tensor["shape"]) for tensor in tensors.values())
    except DAMAGED:
        return None
    return count
