"""Change the metadata of a GGUF file, and leave every other byte as it is."""

import shutil
import struct
from pathlib import Path

from ovbench.models.gguf.header import STRING, UINT32, read_header

_COUNT_AT = 16


def set_key(path: Path, key: str, value: str | int) -> None:
    header = read_header(path)
    typed = (
        struct.pack("<I", STRING) + _string(value)
        if isinstance(value, str)
        else struct.pack("<II", UINT32, value)
    )
    draft = path.with_name(f"{path.name}.partial")
    with path.open("rb") as old, draft.open("wb") as new:
        start = old.read(header.tensor_list.stop)
        entries = {name: start[span] for name, span in header.entries.items()} | {key: _string(key) + typed}
        new.write(start[:_COUNT_AT] + struct.pack("<Q", len(entries)))
        new.writelines([*entries.values(), start[header.tensor_list]])
        new.write(bytes(-new.tell() % header.alignment))
        old.seek(old.tell() + -old.tell() % header.alignment)
        shutil.copyfileobj(old, new)
    draft.replace(path)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
