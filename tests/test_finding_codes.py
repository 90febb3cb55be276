"""A kind of finding has its name and its remedy in its Code, and the source repeats neither."""

import ast
import re

import pytest

from ovbench.features.doctor.causes import CONTEXT_OVERFLOW
from ovbench.features.quality.findings import QUANTIZATION_DAMAGE
from tests.release.surface import ROOT, all_codes


@pytest.fixture(scope="module")
def names():
    # A name of one word, such as "overloaded", is also a plain word and the key of a row.
    return {code.name for code in all_codes() if "-" in code.name}


def is_text(node):
    """Tell whether this is a string literal, or a collection that holds one."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(is_text, node.elts))
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def is_code_field(node):
    return isinstance(node, ast.Attribute) and node.attr == "code"


def lines_with_a_code_as_text(source, names):
    """Find where `.code` is compared with a literal, and where a name stands outside its declaration."""
    lines = set()
    declared = set()
    # The walk meets a call before its arguments.
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Code":
            declared.update(node.args[:1])
        elif isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            if any(map(is_code_field, sides)) and any(map(is_text, sides)):
                lines.add(node.lineno)
        elif isinstance(node, ast.Constant) and node.value in names and node not in declared:
            lines.add(node.lineno)
    return sorted(lines)


def test_no_code_is_compared_or_listed_as_a_string(names):
    places = []
    for path in sorted((ROOT / "ovbench").rglob("*.py")):
        file = path.relative_to(ROOT).as_posix()
        for line in lines_with_a_code_as_text(path.read_text(encoding="utf-8"), names):
            places.append(f"{file}:{line}")
    assert places == [], "Use Finding.is_of or Code.among."


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ('finding.code == "case-faild"', [1]),
        ('"overloaded" != finding.code', [1]),
        ('finding.code in ("overloaded", "unexplained")', [1]),
        ('SPOILERS = {"double-bos"}', [1]),
        ('REMEDIES = {"double-bos": "Take one out."}', [1]),
        ('"broken-output" in row["warnings"]', [1]),
        ('DOUBLE_BOS = Code("double-bos", "warning")', []),
        ("finding.is_of(DOUBLE_BOS)", []),
        ('row["overloaded"]', []),
    ],
)
def test_the_search_tells_a_code_from_other_text(names, source, lines):
    assert lines_with_a_code_as_text(source, names) == lines


def test_a_finding_takes_the_cure_of_its_code_as_plain_text():
    remedy = QUANTIZATION_DAMAGE.with_severity("info").about(["row"], "It is worse.").remedy
    assert remedy.startswith("Use --weights int8, or")
    assert remedy.endswith("gptq wins back some at the same size.")


@pytest.mark.parametrize("remedy", ["Cut it to 2,048 tokens.", ""])
def test_a_remedy_that_is_given_replaces_the_cure(remedy):
    assert CONTEXT_OVERFLOW.finding("It is too long.", remedy).remedy == remedy


def sentences_of_cures():
    sentences = set()
    for code in all_codes():
        sentences.update(re.split(r"(?<=\.) ", code.remedy))
    return sentences


def lines_that_repeat_a_cure(source, sentences):
    """Find where one of these sentences stands outside the declaration of a code."""
    lines = set()
    declared = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Code":
            declared.update(node.args)
            declared.update(keyword.value for keyword in node.keywords)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in declared:
            text = node.value.replace("`", "")
            if any(sentence in text for sentence in sentences):
                lines.add(node.lineno)
    return sorted(lines)


def test_no_cure_is_written_twice():
    sentences = sentences_of_cures()
    places = []
    for path in sorted((ROOT / "ovbench").rglob("*.py")):
        for line in lines_that_repeat_a_cure(path.read_text(encoding="utf-8"), sentences):
            places.append(f"{path.relative_to(ROOT).as_posix()}:{line}")
    assert places == [], "Leave the remedy out, or start it from Code.remedy."


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ('FEW_ITEMS.finding(message, "Score some hundreds of items.")', [1]),
        ('remedy = f"Score some hundreds of items. There are {count}."', [1]),
        ('remedy = f"{FEW_ITEMS.remedy} There are {count}."', []),
        ('FEW_ITEMS = Code("few-items", "Score some hundreds of items.")', []),
        ('FEW_ITEMS = Code("few-items", cure="Score some hundreds of items.")', []),
        ('FEW_ITEMS.finding(message, remedy="Score some hundreds of items.")', [1]),
    ],
)
def test_the_search_tells_a_repeated_cure_from_its_declaration(source, lines):
    assert lines_that_repeat_a_cure(source, sentences_of_cures()) == lines
