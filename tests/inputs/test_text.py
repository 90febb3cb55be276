"""Decoding: a file gives the text that was saved, or says what was guessed, or is refused."""

import gzip
from pathlib import Path

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from ovbench.inputs.text import read_user_text
from ovbench.schema.errors import GuessedEncodingWarning, InputError
from ovbench.schema.input_limits import MAX_FILE_BYTES, MAX_LINES
from tests.fuzzing import examples

pytestmark = pytest.mark.filterwarnings("error::ovbench.schema.errors.GuessedEncodingWarning")
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("text")

    def read(data: bytes, encoding: str | None = None) -> str:
        path = tmp_path / "f.txt"
        path.write_bytes(data)
        return read_user_text(path, encoding)

    return read


PIECES = ["Hi", "é", "Größe", "🙂", "你好", "日本", "Привет", "{}[];", "x = 1;", "½", "€", "“", "\n", " "]
DECLARATION = "# coding: cp1251\n"
unicode_texts = st.lists(
    st.sampled_from([*PIECES, DECLARATION])
    | st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")
).map("".join)


@seed(1)
@examples(6)
@given(
    unicode_texts,
    st.sampled_from([("", "utf-8"), *(("\ufeff", saved) for saved in ("utf-8", *WIDE))]),
    st.sampled_from([None, "cp1250", "gbk", "utf-16-le"]),
)
def test_unicode_comes_back_exactly_and_unsaid_whatever_encoding_is_named(read, text, form, named):
    mark, saved = form
    assert read((mark + text).encode(saved), named) == text


@pytest.mark.parametrize("encoding", WIDE)
@pytest.mark.parametrize("text", ["Hi", "Größe 🙂\nzwei\n", "一个问题\n上海在哪里？\n", "Привет\nмир"])
def test_wide_unicode_without_a_mark_needs_its_name(read, text, encoding):
    assert read(text.encode(encoding), encoding) == text
    with pytest.raises(InputError, match="--encoding"):
        read(text.encode(encoding))


@pytest.mark.parametrize("line_end", ["\r\n", "\r", "\r\r\n"])
def test_line_ends(read, line_end):
    assert read(f"a{line_end}b\u2028c{line_end}".encode()) == "a\nb\u2028c\n"


def test_files_joined_on_windows(read):
    assert read("a\r\n".encode("utf-8-sig") + "b\r\n".encode("utf-8-sig") + b"\x1a") == "a\nb\n"


@pytest.mark.parametrize(
    ("text", "encoding", "name"),
    [
        ("Wie groß ist Köln?", "cp1252", "Windows-1252"),
        ("„groß“ und „süß“", "cp1252", "Windows-1252"),
        ("It’s 20°C – “warm”…", "cp1252", "Windows-1252"),
        ("¿Qué año es?", "cp1252", "Windows-1252"),
        ("Quelle est la capitale de la Suède ?", "cp1252", "Windows-1252"),
        ("中国的首都是哪座城市？", "gbk", "GBK"),
        ("東京はどこですか", "shift_jis", "Shift-JIS"),
        ("Почему небо голубое?", "cp1251", "Windows-1251"),
    ],
)
def test_a_legacy_encoding_is_guessed_and_said(read, text, encoding, name):
    with pytest.warns(GuessedEncodingWarning, match="--encoding") as said:
        assert read(f"prompt\r\n{text}\r\n".encode(encoding)) == f"prompt\n{text}\n"
    assert f'f.txt is not Unicode, and was read as {name}. Line 2 reads "{text}".' in str(said[0].message)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("«\xa0café\xa0» à 5 €", "cp1252"),
        ("SÃO João, MAÇÃ", "Windows-1252"),
        ("Hyvää päivää", "latin1"),
        ("台灣的首都", "big5"),
        ("한국의 수도는?", "cp949"),
        ("Proszę o krótką odpowiedź", "cp1250"),
        ("Türkiye'nin başkenti", "cp1254"),
        ("Wie groß ist Köln?", "mac_roman"),
        ("Wie groß ist Köln?", "cp850"),
    ],
)
def test_a_guess_that_may_be_wrong_shows_its_line_and_can_be_overruled(read, text, encoding):
    data = f"Hello\n{text}\n".encode(encoding)
    with pytest.warns(GuessedEncodingWarning) as said:
        guessed = read(data).split("\n")[1]
    assert f'Line 2 reads "{guessed}"' in str(said[0].message)
    assert read(data, encoding) == f"Hello\n{text}\n"


@pytest.mark.parametrize(
    "data", ["Größe\n".encode() + "Köln\n".encode("cp1252"), "ok\ncafé".encode()[:-1], b"\xef\xbb\xbfK\xf6ln"]
)
def test_damaged_utf8_is_never_read_unsaid(read, data):
    with pytest.warns(GuessedEncodingWarning):
        read(data)
    with pytest.raises(InputError, match="neither Unicode nor utf-8, or it is binary or damaged"):
        read(data, "utf-8")


def test_a_long_line_is_shown_where_it_is_in_doubt(read):
    with pytest.warns(GuessedEncodingWarning, match="Köln"):
        read(("Tell me more. " * 50 + "Wie groß ist Köln?").encode("cp1252"))


@pytest.mark.parametrize("name", ["cp9999", "base64", "a\0b"])
def test_an_unknown_encoding(read, name):
    with pytest.raises(InputError, match="there is no encoding"):
        read(b"Hello", name)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("ok\nno".encode("utf-16")[:-1], "binary or damaged"),
        (bytes(range(256)), "binary or damaged"),
        (b"stray NULs\n\0here", r"line 2: the control character U\+0000"),
        (bytes(64), r"line 1: the control character U\+0000"),
        ("東京".encode("iso2022_jp"), r"line 1: the control character U\+001B"),
        (b"PK\x03\x04\x14\0", "is a workbook"),
        (gzip.compress(b"Hello", mtime=0)[:-9], "is a damaged or cut-off gzip file"),
        (gzip.compress(b"Hello", mtime=0)[:-8] + bytes(8), "is a damaged or cut-off gzip file"),
        (gzip.compress(b"", mtime=0)[:10] + b"\xff" * 9, "is a damaged or cut-off gzip file"),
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
    ],
    ids=["size", "lines"],
)
def test_limits(read, unit, limit, cause):
    assert len(read(unit * limit)) == len(unit) * limit
    for data in (unit * (limit + 1), gzip.compress(unit * (limit + 1), 1)):
        with pytest.raises(InputError, match=cause):
            read(data)


def test_unreadable_paths(tmp_path: Path):
    with pytest.raises(InputError, match="is a folder"):
        read_user_text(tmp_path)
    with pytest.raises(InputError, match=r"cannot read .*gone\.txt: No such file"):
        read_user_text(tmp_path / "gone.txt")
