"""The source knows a kind of finding by its Code, so that a misspelt or renamed one cannot go unnoticed."""

import ast

import pytest

from tests.release.surface import ROOT, all_codes

EXCEPTIONS = (
    "ovbench/features/compare/analysis.py",
    "ovbench/features/compare/cli.py",
    "ovbench/features/compare/gate.py",
    "ovbench/features/tune/report.py",
)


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
        if file in EXCEPTIONS:
            continue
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
