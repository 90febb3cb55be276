"""A user's text file, decoded as it was saved. What could be misread is refused instead."""

import codecs
import difflib
import re
from pathlib import Path

from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_FILE_BYTES, MAX_LINE_CHARS, MAX_LINES

_SAVE_AS_UTF8 = 'Save it as UTF-8 text (in Excel, as "CSV UTF-8").'
# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook, a document or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF file",
    b"{\\rtf": "a rich text (RTF) file",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
# German, French, Spanish and Catalan, Portuguese, Italian, Nordic.
_ALPHABETS = ("äöüßé", "àâçéèêëîïôùûüœ", "áéíóúñüàèòçï", "áàâãçéêíóôõú", "àèéìòù", "åäöæøé")
_LOWER = "".join(sorted(set("".join(_ALPHABETS))))
_UPPER = _LOWER.replace("ß", "").upper()
_ACCENTED = _LOWER + _UPPER
_LETTER = f"A-Za-z{_ACCENTED}"
_JOINERS = "’‘´–—…·×®™\xa0\xad"
_SIGNS = "€£¥¢§¶©°±²³¹¼½¾µªº÷¡¿•"
_QUOTES = "„“”«»‹›"
_MISSPELLING = re.compile(
    "|".join(
        (
            rf"[^\x00-\x7f{_ACCENTED}{_JOINERS}{_SIGNS}{_QUOTES}]",
            rf"[{_SIGNS}{_QUOTES}](?<=[{_LETTER}].)[{_LETTER}]",  # a sign inside a word
            rf"[{_SIGNS}]{{2}}",
            rf"“[{_ACCENTED}](?![ {_LETTER}”])",  # how many Shift-JIS pairs read
            rf"[{_UPPER}](?<=[a-z{_LOWER}].)",  # a capital inside a word
            rf"[{_ACCENTED}](?<![{_LETTER}].)[{_JOINERS}{_SIGNS}](?<!\xa0)",  # a lone letter, then a sign
            rf"[{_ACCENTED}](?<![{_LETTER}].)[{_ACCENTED}]++(?![A-Za-z])",  # a word of accents alone
            "ì[a-z]",  # Czech ě; in Italian the letter only ends a word
            "[ÃÂ](?![A-Z])(?<![A-ZÇ].)(?![gmn])",  # all that is left of a cut UTF-8 character
        )
    )
)
_WORD = re.compile(f"[{_LETTER}]+")


def read_user_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """The file's text, with no byte order mark and with "\\n" for every line end."""
    data = _read_bytes(path, max_bytes)
    for signature, kind in _NOT_TEXT.items():
        if data.startswith(signature):
            raise InputError(f"{path} is {kind}, not plain text.", _SAVE_AS_UTF8)
    # `copy a+b` on Windows ends its output with Ctrl-Z.
    text = _unix_lines(_decode(data, path)).removesuffix("\x1a")
    if control := _CONTROL.search(text):
        raise InputError(
            f"{path}, line {line_at(text, control.start())}: the control character "
            f"U+{ord(control[0]):04X} suggests a binary or damaged file.",
            f"Remove the character if this is text. {_SAVE_AS_UTF8}",
        )
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} has more than {MAX_LINES:,} lines.", "Split it into smaller files.")
    # Files that were joined end to end have a mark at the start of each part.
    lines = [line.lstrip("\ufeff") for line in text.split("\n")]
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_CHARS:
            raise InputError(
                f"{path}, line {number}: the line is longer than {MAX_LINE_CHARS:,} characters.",
                "Shorten it, or spread it over several lines.",
            )
    return "\n".join(lines)


def line_at(text: str, offset: int) -> int:
    return _unix_lines(text[:offset]).count("\n") + 1


def _unix_lines(text: str) -> str:
    # CR CR LF is what Python's csv module writes on Windows to a file opened without newline="".
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder.", "Name a file in it.")
        with path.open("rb") as file:
            # A bounded read, not a size check: a pipe has no size.
            data = file.read(max_bytes + 1)
    except FileNotFoundError as error:
        near = nearest_path(path)
        fix = f"Did you mean {near}?" if near and near != path else "Check the path."
        raise InputError(f"cannot read {path}: {error.strerror}.", fix) from error
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}.",
            "Check the path and its permissions, and close any program that holds the file open.",
        ) from error
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than {max_bytes >> 20} MiB.", "Split it into smaller files.")
    return data


def _decode(data: bytes, path: Path) -> str:
    marked = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), None)
    if not marked and b"\0" in data:
        # Latin-1 keeps the NUL, which the caller then refuses with its line.
        return _unmarked_wide_text(data) or data.decode("latin-1")
    try:
        return data.decode(marked or "UTF-8")
    except UnicodeDecodeError as error:
        if not marked:
            return _windows_1252(data, path, error.start)
        before = data[: error.start].decode(marked)
        raise _damaged(path, line_at(before, len(before)), marked) from error


def _unmarked_wide_text(data: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark. Only the right byte order shows line ends or mostly ASCII."""
    readings = []
    for encoding in ("UTF-32-LE", "UTF-32-BE", "UTF-16-LE", "UTF-16-BE"):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        line_ends = text.count("\n") + text.count("\r")
        ascii_share = len(text.encode("ascii", "ignore")) / len(text)
        if not _CONTROL.search(text) and (ascii_share > 0.5 or (line_ends and not _is_narrow_text(data))):
            readings.append((line_ends, ascii_share, text))
    return max(readings)[2] if readings else None


def _is_narrow_text(data: bytes) -> bool:
    """One-byte text with a stray NUL also decodes as UTF-16, into Chinese nonsense."""
    rest = data.replace(b"\0", b"")
    text = rest.decode("UTF-8", "ignore")
    return len(text.encode()) > 0.9 * len(rest) and not _CONTROL.search(text)


def _windows_1252(data: bytes, path: Path, first_bad_byte: int) -> str:
    text = data.decode("cp1252", "replace")
    # „groß“ and « café » end in bytes that happen to be valid UTF-8. Any other valid sequence is meant.
    rest = re.sub(rb"(?<=[A-Za-z\xe9\xf6\xfc])[\xdf\xe0\xe9][\x85\x91-\x94\x96\x97\xa0\xab\xbb]+", b" ", data)
    readable = rest.decode("UTF-8", "ignore")
    good_bytes = len(readable.encode()) - len(readable.encode("ascii", "ignore"))
    bad_bytes = len(rest) - len(readable.encode())
    western = reads_as_western(text)
    if good_bytes > 2 * bad_bytes or (good_bytes and western):
        raise _damaged(path, line_at(text, first_bad_byte), "UTF-8")
    if not western:
        raise InputError(
            f"{path}, line {line_at(text, first_bad_byte)}: the text is not UTF-8, and does not read as "
            "Windows-1252 either. It is damaged, or in another encoding such as GBK or Shift-JIS.",
            _SAVE_AS_UTF8,
        )
    return text


def _damaged(path: Path, line: int, encoding: str) -> InputError:
    return InputError(
        f"{path}, line {line}: the file is {encoding}, but this line holds bytes that are not.",
        "Retype the damaged characters and save the file as UTF-8.",
    )


def reads_as_western(text: str) -> bool:
    if _MISSPELLING.search(text):
        return False
    accents = ({letter for letter in word.lower() if letter > "z"} for word in set(_WORD.findall(text)))
    return all(any(used.issubset(alphabet) for alphabet in _ALPHABETS) for used in accents)


def nearest_path(path: Path) -> Path | None:
    """Correct each part of the path in turn."""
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
    return found
