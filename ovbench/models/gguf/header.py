"""Read the metadata and the list of tensors at the start of a GGUF file.

The gguf package's own reader makes two numpy arrays for each string, and takes 5 s for 49,000 tokens.
"""

import functools
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.schema.input_limits import MAX_DESCRIPTION_BYTES, MAX_GGUF_ENTRIES, MAX_GGUF_ITEMS

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
UINT32, STRING, _ARRAY = 4, 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_MAX_AXES = 4
_BOS_BY_DEFAULT = ("llama-bpe", "llama3", "tekken")


class UnreadableGgufError(ValueError):
    """Its text fits after the file's name."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    """The slowest axis first, as in numpy."""
    type: str
    """As llama.cpp names it: F16, Q8_0, Q4_K."""
    offset: int
    """From the start of the file."""
    size_bytes: int | None
    """None for a type that the gguf package does not know."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: tuple[Tensor, ...]
    entries: dict[str, slice]
    """Where each key lies in the file, with its value."""
    tensor_list: slice
    alignment: int


def read_header(path: Path) -> Header:
    """Raises UnreadableGgufError, also where the weights are cut short, or OSError."""
    stat = path.stat()
    return _read(path, stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns))


def read_settings(path: Path) -> dict[str, Any]:
    """The metadata without its lists of strings, which a measuring process should not hold in memory."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Parser(data, keep_lists=False).metadata()


def wanted_bos(metadata: dict[str, Any]) -> int | None:
    """The token that the model expects before a raw text. Older files of Llama 3 leave it to be known."""
    adds = metadata.get("tokenizer.ggml.add_bos_token", metadata.get("tokenizer.ggml.pre") in _BOS_BY_DEFAULT)
    token = metadata.get("tokenizer.ggml.bos_token_id")
    return token if adds and isinstance(token, int) else None


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


@functools.lru_cache(maxsize=8)
def _read(path: Path, size_bytes: int, _version: tuple[int, int]) -> Header:
    if not size_bytes:
        raise UnreadableGgufError("is empty")
    if not is_gguf(path):
        raise UnreadableGgufError("is not a GGUF file: it does not begin with those four letters")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = _Parser(data).header()
    needed = max((tensor.offset + (tensor.size_bytes or 0) for tensor in header.tensors), default=0)
    if size_bytes < needed:
        raise UnreadableGgufError(f"is cut short: {size_bytes:,} of {needed:,} bytes")
    return header


class _Parser:
    def __init__(self, data: mmap.mmap, *, keep_lists: bool = True) -> None:
        self._data = data
        self._keep_lists = keep_lists
        self._at = len(_MAGIC)
        self._tensor_count = self._item_count = 0
        self._entries: dict[str, slice] = {}

    def metadata(self) -> dict[str, Any]:
        (version,) = self._numbers("I")
        if version not in _VERSIONS:
            kind = "is big-endian" if version and not version & 0xFFFF else f"has format version {version}"
            raise UnreadableGgufError(f"{kind}, and only little-endian versions 2 and 3 can be read")
        self._tensor_count, key_count = self._numbers("Q", 2)
        if self._tensor_count + key_count > MAX_GGUF_ENTRIES:
            raise self._damaged(f"it claims more than {MAX_GGUF_ENTRIES:,} keys and tensors")
        metadata = {}
        for _ in range(key_count):
            start, key = self._at, self._string()
            metadata[key] = self._value(*self._numbers("I"))
            self._entries[key] = slice(start, self._at)
        return metadata

    def header(self) -> Header:
        metadata = self.metadata()
        listed_at = self._at
        entries = [self._tensor_entry() for _ in range(self._tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0:
            raise self._damaged("its alignment is no positive number")
        start = self._at + -self._at % alignment
        tensors = tuple(_tensor(*entry, start) for entry in entries)
        return Header(metadata, tensors, self._entries, slice(listed_at, self._at), alignment)

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, (axes,) = self._string(), self._numbers("I")
        if axes > _MAX_AXES:
            raise self._damaged(f"a tensor has {axes:,} axes")
        return name, self._numbers("Q", axes)[::-1], self._numbers("I")[0], self._numbers("Q")[0]

    def _value(self, kind: int) -> Any:
        if kind == STRING:
            return self._string()
        if kind != _ARRAY:
            return self._numbers(self._code(kind))[0]
        (kind,), (count,) = self._numbers("I"), self._numbers("Q")
        self._item_count += count
        if self._item_count > MAX_GGUF_ITEMS:
            raise self._damaged(f"its lists claim more than {MAX_GGUF_ITEMS:,} items")
        if kind != STRING:
            return self._numbers(self._code(kind), count)
        return tuple(text for text in (self._string() for _ in range(count)) if self._keep_lists)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._damaged(f"a value has the unknown type {kind}")
        return _NUMBERS[kind]

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(f"<{code}")))

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _take(self, size_bytes: int) -> bytes:
        start, self._at = self._at, self._at + size_bytes
        if self._at > len(self._data):
            raise UnreadableGgufError("is cut short or damaged: its metadata runs past the end of the file")
        if self._at > MAX_DESCRIPTION_BYTES:
            raise UnreadableGgufError(f"is damaged: its header is over {MAX_DESCRIPTION_BYTES >> 20} MiB")
        return self._data[start : self._at]

    def _damaged(self, reason: str) -> UnreadableGgufError:
        return UnreadableGgufError(f"is damaged near byte {self._at:,}: {reason}")


def _tensor(name: str, shape: tuple[int, ...], type_number: int, offset: int, start: int) -> Tensor:
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

    try:
        kind = GGMLQuantizationType(type_number)
    except ValueError:
        return Tensor(name, shape, f"type {type_number}", start + offset, None)
    block, block_bytes = GGML_QUANT_SIZES[kind]
    return Tensor(name, shape, kind.name, start + offset, math.prod(shape) // block * block_bytes)
