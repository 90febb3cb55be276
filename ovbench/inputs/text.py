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

_UNICODE_ENCODINGS = ("ascii", "utf_8", "utf_16", "utf_32")
# The code pages that can be guessed, with the names that users know. Adding one makes the guess worse for
# these: with Windows-1250 in the list, French is misread.
_LEGACY_ENCODINGS = {
    "cp1252": "Windows-1252",
    "cp1251": "Windows-1251",
    "gb18030": "GBK",
    "cp932": "Shift-JIS",
}
ZIP_START = b"PK\x03\x04"
_GZIP_START = b"\x1f\x8b"
_OTHER_KINDS_BY_SIGNATURE = {
    ZIP_START: "a workbook, a document or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF file",
    b"{\\rtf": "a rich text (RTF) file",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*[mK]")
_QUOTED_CHARS_PER_SIDE = 60
_SAVE_AS_UTF8 = 'Save it as UTF-8 text (in Excel, as "CSV UTF-8").'
_NAME_THE_ENCODING = "name its encoding, as in --encoding cp1250"


def read_user_text(
    path: Path, encoding: str | None = None, *, max_bytes: int = MAX_FILE_BYTES, drop_colours: bool = False
) -> str:
    """Return a file's text, with no byte order mark and with "\\n" for every line end.

    `encoding` is for a file that is not Unicode. Without it, one is guessed, and a warning says which.
    `drop_colours` removes a terminal's colour codes, which would be refused as control characters.
    """
    return as_text(read_bytes(path, max_bytes), path, encoding, drop_colours=drop_colours)


def as_text(data: bytes, path: Path, encoding: str | None, *, drop_colours: bool = False) -> str:
    """Do what `read_user_text` does, for bytes that were read already. `path` is only for messages."""
    for signature, kind in _OTHER_KINDS_BY_SIGNATURE.items():
        if data.startswith(signature):
            raise InputError(f"{path} is {kind}, not plain text.", _SAVE_AS_UTF8)

    text, used_encoding = _decode(data, path, encoding)
    # CR CR LF is what Python's csv module writes on Windows to a file opened without newline="".
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joined files have a byte order mark before each part, and `copy a+b` on Windows appends Ctrl-Z.
    text = re.sub(r"(?m)^\ufeff+", "", text).removesuffix("\x1a")
    if drop_colours:
        text = _COLOUR_CODE.sub("", text)

    if control := _CONTROL_CHARACTER.search(text):
        raise InputError(
            f"{path}, line {line_at(text, control.start())}: the control character "
            f"U+{ord(control[0]):04X} suggests a binary or damaged file.",
            f"Remove the character if this is text. UTF-16 without a byte order mark needs --encoding "
            f"utf-16-le. {_SAVE_AS_UTF8}",
        )
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} has more than {MAX_LINES:,} lines.", "Split it into smaller files.")
    if not encoding and used_encoding in _LEGACY_ENCODINGS:
        message = _guessed_encoding_message(text, path, _LEGACY_ENCODINGS[used_encoding])
        warnings.warn(message, GuessedEncodingWarning, stacklevel=1)
    return text


def note(text: str) -> None:
    """Tell the user something about an input that is no error, as a warning."""
    warnings.warn(text, InputWarning, stacklevel=1)


def format_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, in lower case: ".csv" for "A.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def line_at(text: str, offset: int) -> int:
    """Return the number of the line, counted from 1, in which this offset lies."""
    return text.count("\n", 0, offset) + 1


def without_fence(text: str) -> str:
    """Drop the Markdown code fence around a file pasted from a chat. Line numbers stay as they were."""
    opening = re.match(r"(\s*+)```\w*+ *+(?=\n)", text)
    if opening and text.rstrip().endswith("\n```"):
        leading_space = opening[1]
        body = text[opening.end() :].rstrip().removesuffix("```")
        return leading_space + body
    return text


def nearest_path(path: Path) -> Path | None:
    """Suggest an existing path for a mistyped one, by correcting each of its parts in turn.

    None means that nothing is close enough, or that the path needs no correction.
    """
    corrected = Path()
    try:
        for part in path.parts:
            if (corrected / part).exists():
                corrected /= part
                continue
            names_by_lower_case = {entry.name.lower(): entry.name for entry in corrected.iterdir()}
            close_names = difflib.get_close_matches(part.lower(), names_by_lower_case, n=1, cutoff=0.75)
            if not close_names:
                return None
            corrected /= names_by_lower_case[close_names[0]]
    except (OSError, ValueError):
        return None
    return corrected if corrected != path else None


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Read a user's file, unpacked if it is gzip, and refuse one of more than `max_bytes`."""
    with open_user_file(path) as file:
        # A bounded read, not a size check: a pipe has no size, and gzip hides it.
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than {max_bytes >> 20} MiB.", "Split it into smaller files.")
    return data


@contextmanager
def open_user_file(path: Path) -> Iterator[BufferedIOBase]:
    """Open a file for reading bytes, unpacked if it is gzip. A failure to open or read is an InputError."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder.", "Name a file in it.")
        with path.open("rb") as file:
            if file.peek(2).startswith(_GZIP_START):
                yield gzip.GzipFile(fileobj=file)
            else:
                yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged or cut-off gzip file.", "Fetch or pack it again.") from error
    except FileNotFoundError as error:
        suggestion = nearest_path(path)
        fix = f"Did you mean {suggestion}?" if suggestion else "Check the path."
        raise InputError(f"cannot read {path}: {error.strerror}.", fix) from error
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}.",
            "Check the path and its permissions, and close any program that holds the file open.",
        ) from error


def _decode(data: bytes, path: Path, encoding: str | None) -> tuple[str, str]:
    """Return the text and the name of its encoding. Valid Unicode wins, even over the user's `encoding`."""
    from charset_normalizer import from_bytes

    if encoding:
        candidates = [*_UNICODE_ENCODINGS, codec_name(encoding)]
    else:
        candidates = [*_UNICODE_ENCODINGS, *_LEGACY_ENCODINGS]
    # With no threshold, the library keeps every decoding that is valid, however odd its text looks.
    decodings = from_bytes(data, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    if not decodings:
        tried = f"neither Unicode nor {encoding}" if encoding else "in no encoding that is recognised"
        raise InputError(
            f"{path} is {tried}, or it is binary or damaged.",
            f"If it is text, {_NAME_THE_ENCODING}. {_SAVE_AS_UTF8}",
        )
    # The library's first choice for short UTF-8, such as "½", is often a code page. A NUL is never text.
    # So a decoding without NULs is preferred, and among those one that is Unicode.
    best = min(
        decodings, key=lambda decoding: ("\0" in str(decoding), decoding.encoding not in _UNICODE_ENCODINGS)
    )
    # Several encodings can give this text, as both Windows code pages do for curly quotes. Name the first.
    for name in candidates:
        if name in best.could_be_from_charset:
            return str(best), name
    return str(best), best.encoding


def _guessed_encoding_message(text: str, path: Path, encoding_name: str) -> str:
    """Say which encoding was guessed, and quote the first line beyond ASCII so the user can check it."""
    non_ascii = re.search(r"[^\x00-\x7f]", text)
    offset = non_ascii.start() if non_ascii else 0
    _, _, line_start = text[:offset].rpartition("\n")
    line_end, _, _ = text[offset:].partition("\n")
    # In a long line, the character in doubt comes in the middle of the quote.
    if len(line_start) > _QUOTED_CHARS_PER_SIDE:
        kept_chars = _QUOTED_CHARS_PER_SIDE - len("...")
        line_start = f"...{line_start[-kept_chars:]}"
    line = excerpt(line_start + line_end, 2 * _QUOTED_CHARS_PER_SIDE)
    return (
        f"{path} is not Unicode, and was read as {encoding_name}. "
        f'Line {line_at(text, offset)} reads "{line}". '
        f"If that is wrong, {_NAME_THE_ENCODING}, or save it as UTF-8."
    )
