"""Decoding: a file gives the text that was saved, or an error."""

import gzip
from pathlib import Path

import pytest

from ovbench.inputs.text import read_user_text
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_FILE_BYTES, MAX_LINE_CHARS, MAX_LINES

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def read(tmp_path):
    def read(data: bytes) -> str:
        path = tmp_path / "f.txt"
        path.write_bytes(data)
        return read_user_text(path)

    return read


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("text", ["Hi", "Größe 🙂\nzwei\n", "一个问题\n上海在哪里？\n", "Привет\nмир"])
def test_unicode_encodings(read, text, encoding, mark):
    assert read((mark + text).encode(encoding)) == text


@pytest.mark.parametrize("line_end", ["\r\n", "\r", "\r\r\n"])
def test_line_ends(read, line_end):
    assert read(f"a{line_end}b\u2028c{line_end}".encode()) == "a\nb\u2028c\n"


def test_files_joined_on_windows(read):
    assert read("a\r\n".encode("utf-8-sig") + "b\r\n".encode("utf-8-sig") + b"\x1a") == "a\nb\n"


@pytest.mark.parametrize(
    "text",
    [
        "Wie groß ist Köln?",
        "„groß“ und „süß“",
        "«\xa0café\xa0» à 5 €",
        "It’s 20°C – “warm”…",
        "¿Qué año es?",
        "SÃO João, MAÇÃ",
        "What are ä, ö and ü?",
        "Hyvää päivää",
    ],
)
def test_windows_1252(read, text):
    assert read(text.encode("cp1252")) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("中国的首都是哪座城市？", "gbk"),
        ("Translate 你好", "gbk"),
        ("台灣的首都", "big5"),
        ("東京はどこですか", "shift_jis"),
        ("日本", "shift_jis"),
        ("한국의 수도는?", "cp949"),
        ("Почему небо голубое?", "cp1251"),
        ("Proszę o krótką odpowiedź", "cp1250"),
        ("Jaké je hlavní město?", "cp1250"),
        ("Türkiye'nin başkenti", "cp1254"),
        ("Wie groß ist Köln?", "mac_roman"),
        ("Wie groß ist Köln?", "cp850"),
    ],
)
def test_other_legacy_encodings_are_refused(read, text, encoding):
    with pytest.raises(InputError, match=r"(?s)f\.txt, line 2: .*UTF-8"):
        read(f"Hello\n{text}\n".encode(encoding))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("Größe\n".encode() + "Köln\n".encode("cp1252"), "line 2: the file is UTF-8"),
        ("café\n".encode() + "Köln, Düren, Höxter\n".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("你好\n世界".encode()[:-1], "line 2: the file is UTF-8"),
        ("ok\ncafé".encode()[:-1], "line 2: .* damaged"),
        (b"ok\nbad \xff byte", "line 2: .* damaged"),
        (b"\xef\xbb\xbfok\r\nK\xf6ln", "line 2: the file is UTF-8"),
        ("ok\nno".encode("utf-16")[:-1], "line 2: the file is UTF-16"),
        (b"stray NULs\n\0here", r"line 2: the control character U\+0000"),
        (bytes(64), r"line 1: the control character U\+0000"),
        ("東京".encode("iso2022_jp"), r"line 1: the control character U\+001B"),
        (b"PK\x03\x04\x14\0", "is a workbook"),
        (gzip.compress(b"Hello", mtime=0), "is a gzip archive"),
        (rb"{\rtf1\ansi Hello}", "is a rich text"),
    ],
)
def test_damaged_and_binary_files_are_refused(read, data, cause):
    with pytest.raises(InputError, match=cause):
        read(data)


@pytest.mark.parametrize(
    ("unit", "limit", "cause"),
    [
        (b"a" * 1023 + b"\n", MAX_FILE_BYTES // 1024, "larger than 32 MiB"),
        (b"\n", MAX_LINES, "more than 1,000,000 lines"),
        (b"a", MAX_LINE_CHARS, "line 1: the line is longer than 16,000,000"),
    ],
    ids=["size", "lines", "line-length"],
)
def test_limits(read, unit, limit, cause):
    assert len(read(unit * limit)) == len(unit) * limit
    with pytest.raises(InputError, match=cause):
        read(unit * (limit + 1))


def test_unreadable_paths(tmp_path: Path):
    with pytest.raises(InputError, match="is a folder"):
        read_user_text(tmp_path)
    with pytest.raises(InputError, match=r"cannot read .*gone\.txt: No such file"):
        read_user_text(tmp_path / "gone.txt")
