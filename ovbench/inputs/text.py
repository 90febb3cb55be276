"""A user's text file: finding it, reading it within limits, and decoding it."""

import difflib
import gzip
import math
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from ovbench.schema.errors import GuessedEncodingWarning, InputError, InputWarning
from ovbench.schema.input_limits import MAX_FILE_BYTES, MAX_LINES
from ovbench.schema.text import codec_name, excerpt

_UNICODE = ("ascii", "utf_8", "utf_16", "utf_32")
# Each further candidate makes the guess worse for these: with Windows-1250, French is misread.
_LEGACY = {"cp1252": "Windows-1252", "cp1251": "Windows-1251", "gb18030": "GBK", "cp932": "Shift-JIS"}
ZIP_START = b"PK\x03\x04"
_NOT_TEXT = {
    ZIP_START: "a workbook, a document or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF file",
    b"{\\rtf": "a rich text (RTF) file",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_SAVE_AS_UTF8 = 'Save it as UTF-8 text (in Excel, as "CSV UTF-8").'
_NAME_IT = "name its encoding, as in --encoding cp1250"


def read_user_text(
    path: Path, encoding: str | None = None, *, max_bytes: int = MAX_FILE_BYTES, drop_colours: bool = False
) -> str:
    """The file's text, with no byte order mark and with "\\n" for every line end.

    `encoding` is for a file that is not Unicode. Without it, one is guessed, and a warning says which.
    """
    return as_text(read_bytes(path, max_bytes), path, encoding, drop_colours=drop_colours)


def as_text(data: bytes, path: Path, encoding: str | None, *, drop_colours: bool = False) -> str:
    for signature, kind in _NOT_TEXT.items():
        if data.startswith(signature):
            raise InputError(f"{path} is {kind}, not plain text.", _SAVE_AS_UTF8)
    text, taken = _decode(data, path, encoding)
    # CR CR LF is what Python's csv module writes on Windows to a file opened without newline="".
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joined files have a mark at the start of each part, and `copy a+b` on Windows ends with Ctrl-Z.
    text = re.sub(r"(?m)^\ufeff+", "", text).removesuffix("\x1a")
    text = re.sub(r"\x1b\[[\d;]*[mK]", "", text) if drop_colours else text
    if control := _CONTROL.search(text):
        raise InputError(
            f"{path}, line {line_at(text, control.start())}: the control character "
            f"U+{ord(control[0]):04X} suggests a binary or damaged file.",
            f"Remove the character if this is text. UTF-16 without a byte order mark needs --encoding "
            f"utf-16-le. {_SAVE_AS_UTF8}",
        )
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} has more than {MAX_LINES:,} lines.", "Split it into smaller files.")
    if not encoding and taken in _LEGACY:
        warnings.warn(_guess_note(text, path, _LEGACY[taken]), GuessedEncodingWarning, stacklevel=1)
    return text


def note(text: str) -> None:
    warnings.warn(text, InputWarning, stacklevel=1)


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def without_fence(text: str) -> str:
    """Drops the Markdown code fence around a file pasted from a chat. Line numbers stay as they were."""
    opening = re.match(r"(\s*+)```\w*+ *+(?=\n)", text)
    if opening and text.rstrip().endswith("\n```"):
        return opening[1] + text[opening.end() :].rstrip().removesuffix("```")
    return text


def nearest_path(path: Path) -> Path | None:
    """For a path that does not exist, one that does. Each part is corrected in turn."""
    found = Path()
    try:
        for part in path.parts:
            if not (found / part).exists():
                names = {entry.name.lower(): entry.name for entry in found.iterdir()}
                close = difflib.get_close_matches(part.lower(), names, n=1, cutoff=0.75)
                if not close:
                    return None
                found /= names[close[0]]
            else:
                found /= part
    except (OSError, ValueError):
        return None
    return found if found != path else None


def read_bytes(path: Path, max_bytes: int) -> bytes:
    with open_user_file(path) as file:
        # A bounded read, not a size check: a pipe has no size, and gzip hides it.
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than {max_bytes >> 20} MiB.", "Split it into smaller files.")
    return data


@contextmanager
def open_user_file(path: Path) -> Iterator[BufferedIOBase]:
    """Unpacks gzip. A failure to open or to read becomes an InputError."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder.", "Name a file in it.")
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged or cut-off gzip file.", "Fetch or pack it again.") from error
    except FileNotFoundError as error:
        near = nearest_path(path)
        fix = f"Did you mean {near}?" if near else "Check the path."
        raise InputError(f"cannot read {path}: {error.strerror}.", fix) from error
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}.",
            "Check the path and its permissions, and close any program that holds the file open.",
        ) from error


def _decode(data: bytes, path: Path, encoding: str | None) -> tuple[str, str]:
    """The text, and the encoding that was taken."""
    from charset_normalizer import from_bytes

    candidates = [*_UNICODE, *([codec_name(encoding)] if encoding else _LEGACY)]
    # With no threshold, it keeps every reading that is valid, however odd its text looks.
    readings = from_bytes(data, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    if not readings:
        tried = f"neither Unicode nor {encoding}" if encoding else "in no encoding that is recognised"
        raise InputError(
            f"{path} is {tried}, or it is binary or damaged.", f"If it is text, {_NAME_IT}. {_SAVE_AS_UTF8}"
        )
    # Its own first choice for short UTF-8, such as "½", is often a code page. A NUL is never text.
    best = min(readings, key=lambda one: ("\0" in str(one), one.encoding not in _UNICODE))
    # Several can give the same text, as both Windows code pages do for curly quotes.
    alike = [name for name in candidates if name in best.could_be_from_charset]
    return str(best), alike[0] if alike else best.encoding


def _guess_note(text: str, path: Path, name: str) -> str:
    offset = found.start() if (found := re.search(r"[^\x00-\x7f]", text)) else 0
    before, after = text[:offset].rpartition("\n")[2], text[offset:].partition("\n")[0]
    # A long line is shown from a little before the character in doubt.
    line = excerpt((before if len(before) <= 60 else f"...{before[-57:]}") + after, 120)
    return (
        f'{path} is not Unicode, and was read as {name}. Line {line_at(text, offset)} reads "{line}". '
        f"If that is wrong, {_NAME_IT}, or save it as UTF-8."
    )
