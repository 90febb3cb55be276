"""Read the metadata and the list of tensors at the start of a GGUF file.

The gguf package's own reader makes two numpy arrays for each string, and takes 5 s for 49,000 tokens.
"""

import functools
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ovbench.schema.input_limits import MAX_DESCRIPTION_BYTES, MAX_GGUF_ENTRIES, MAX_GGUF_ITEMS

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
# The numbers by which GGUF states the type of a value.
UINT32 = 4
STRING = 8
_ARRAY = 9
_STRUCT_CODES_BY_TYPE = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_MAX_AXES = 4
_DEFAULT_ALIGNMENT = 32
# The pre-tokenizers that add a BOS token unless the file says otherwise.
_BOS_BY_DEFAULT = ("llama-bpe", "llama3", "tekken")


class UnreadableGgufError(ValueError):
    """A file is not sound GGUF. The message fits after the file's name, as in "is empty"."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    """Its shape with the slowest axis first, as in numpy."""
    type: str
    """Its type as llama.cpp names it: F16, Q8_0, Q4_K."""
    offset: int
    """Where its data begins, counted from the start of the file."""
    size_bytes: int | None
    """The size of its data, or None for a type that the gguf package does not know."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: tuple[Tensor, ...]
    entries: dict[str, slice]
    """For each key of the metadata, the bytes of the file that hold the key and its value."""
    tensor_list: slice
    """Where the list of tensors lies in the file."""
    alignment: int
    """The tensors' data begins at the next multiple of this after the list."""


class _TensorEntry(NamedTuple):
    """An item in the file's list of tensors."""

    name: str
    shape: tuple[int, ...]
    type_number: int
    offset: int
    """Where its data begins, counted from the start of all tensors' data."""


def read_header(path: Path) -> Header:
    """Read a file's header. Raise OSError, or UnreadableGgufError, also where the weights are cut short."""
    stat = path.stat()
    return _read_checked_header(path, stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns))


def read_settings(path: Path) -> dict[str, Any]:
    """Read the metadata, with its lists of strings, such as the vocabulary, left empty.

    This is for a process whose memory is being measured.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Parser(data, keep_string_lists=False).metadata()


def wanted_bos(metadata: dict[str, Any]) -> int | None:
    """Return the id of the BOS token that the model expects before a raw text, or None if it expects none."""
    # Older files of Llama 3 do not say so, and are known by their pre-tokenizer.
    adds_by_default = metadata.get("tokenizer.ggml.pre") in _BOS_BY_DEFAULT
    adds_bos = metadata.get("tokenizer.ggml.add_bos_token", adds_by_default)
    token = metadata.get("tokenizer.ggml.bos_token_id")
    return token if adds_bos and isinstance(token, int) else None


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


@functools.lru_cache(maxsize=8)
def _read_checked_header(path: Path, size_bytes: int, _file_times: tuple[int, int]) -> Header:
    """Parse the header, and check that the file holds all tensors. The times are for the cache's key."""
    if not size_bytes:
        raise UnreadableGgufError("is empty")
    if not is_gguf(path):
        raise UnreadableGgufError("is not a GGUF file: it does not begin with those four letters")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = _Parser(data).header()
    tensor_ends = [tensor.offset + (tensor.size_bytes or 0) for tensor in header.tensors]
    needed = max(tensor_ends, default=0)
    if size_bytes < needed:
        raise UnreadableGgufError(f"is cut short: {size_bytes:,} of {needed:,} bytes")
    return header


class _Parser:
    """A reader that moves once through a file's header. Call either `metadata` or `header`, once."""

    def __init__(self, data: mmap.mmap, *, keep_string_lists: bool = True) -> None:
        self._data = data
        self._keep_string_lists = keep_string_lists
        self._position = len(_MAGIC)
        self._tensor_count = 0
        self._list_item_count = 0
        self._spans_by_key: dict[str, slice] = {}

    def metadata(self) -> dict[str, Any]:
        version = self._uint32()
        if version not in _VERSIONS:
            # With its bytes swapped, a small number has nothing in its lower half.
            is_big_endian = version != 0 and version & 0xFFFF == 0
            problem = "is big-endian" if is_big_endian else f"has format version {version}"
            raise UnreadableGgufError(f"{problem}, and only little-endian versions 2 and 3 can be read")
        self._tensor_count, key_count = self._numbers("Q", 2)
        if self._tensor_count + key_count > MAX_GGUF_ENTRIES:
            raise self._damaged(f"it claims more than {MAX_GGUF_ENTRIES:,} keys and tensors")
        metadata = {}
        for _ in range(key_count):
            start = self._position
            key = self._string()
            value_type = self._uint32()
            metadata[key] = self._value(value_type)
            self._spans_by_key[key] = slice(start, self._position)
        return metadata

    def header(self) -> Header:
        metadata = self.metadata()
        list_start = self._position
        tensor_entries = [self._tensor_entry() for _ in range(self._tensor_count)]
        list_end = self._position
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment <= 0:
            raise self._damaged("its alignment is no positive number")
        padding = -list_end % alignment
        data_start = list_end + padding
        tensors = tuple(_tensor(entry, data_start) for entry in tensor_entries)
        return Header(metadata, tensors, self._spans_by_key, slice(list_start, list_end), alignment)

    def _tensor_entry(self) -> _TensorEntry:
        name = self._string()
        axis_count = self._uint32()
        if axis_count > _MAX_AXES:
            raise self._damaged(f"a tensor has {axis_count:,} axes")
        # GGUF has the fastest axis first.
        shape = self._numbers("Q", axis_count)[::-1]
        type_number = self._uint32()
        offset = self._uint64()
        return _TensorEntry(name, shape, type_number, offset)

    def _value(self, value_type: int) -> Any:
        if value_type == STRING:
            return self._string()
        if value_type == _ARRAY:
            return self._list()
        return self._numbers(self._struct_code(value_type))[0]

    def _list(self) -> tuple[Any, ...]:
        item_type = self._uint32()
        count = self._uint64()
        self._list_item_count += count
        if self._list_item_count > MAX_GGUF_ITEMS:
            raise self._damaged(f"its lists claim more than {MAX_GGUF_ITEMS:,} items")
        if item_type != STRING:
            return self._numbers(self._struct_code(item_type), count)
        if self._keep_string_lists:
            return tuple(self._string() for _ in range(count))
        # The strings have to be read anyway, to find where the list ends.
        for _ in range(count):
            self._string()
        return ()

    def _struct_code(self, value_type: int) -> str:
        if value_type not in _STRUCT_CODES_BY_TYPE:
            raise self._damaged(f"a value has the unknown type {value_type}")
        return _STRUCT_CODES_BY_TYPE[value_type]

    def _uint32(self) -> int:
        return int.from_bytes(self._take(4), "little")

    def _uint64(self) -> int:
        return int.from_bytes(self._take(8), "little")

    def _numbers(self, struct_code: str, count: int = 1) -> tuple[Any, ...]:
        size_bytes = count * struct.calcsize(f"<{struct_code}")
        return struct.unpack(f"<{count}{struct_code}", self._take(size_bytes))

    def _string(self) -> str:
        size_bytes = self._uint64()
        return self._take(size_bytes).decode(errors="replace")

    def _take(self, size_bytes: int) -> bytes:
        """Return the next bytes, and move past them."""
        start = self._position
        self._position += size_bytes
        if self._position > len(self._data):
            raise UnreadableGgufError("is cut short or damaged: its metadata runs past the end of the file")
        if self._position > MAX_DESCRIPTION_BYTES:
            raise UnreadableGgufError(f"is damaged: its header is over {MAX_DESCRIPTION_BYTES >> 20} MiB")
        return self._data[start : self._position]

    def _damaged(self, reason: str) -> UnreadableGgufError:
        return UnreadableGgufError(f"is damaged near byte {self._position:,}: {reason}")


def _tensor(entry: _TensorEntry, data_start: int) -> Tensor:
    """Work out a tensor's type, size and place in the file, in which the data begins at `data_start`."""
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

    offset = data_start + entry.offset
    try:
        tensor_type = GGMLQuantizationType(entry.type_number)
    except ValueError:
        return Tensor(entry.name, entry.shape, f"type {entry.type_number}", offset, size_bytes=None)
    values_per_block, bytes_per_block = GGML_QUANT_SIZES[tensor_type]
    blocks = math.prod(entry.shape) // values_per_block
    return Tensor(entry.name, entry.shape, tensor_type.name, offset, blocks * bytes_per_block)
