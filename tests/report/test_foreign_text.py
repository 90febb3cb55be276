"""Labels, prompts and outputs stay text, whatever they hold."""

import csv
import io

import openpyxl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.text import Text

from ovbench.analysis.analyse import analyse
from ovbench.cli.main import main
from ovbench.report.chart_files import charts_for
from ovbench.report.charts.style import house_style
from ovbench.report.charts.wrapping import wrap_labels
from ovbench.report.contents import Report
from ovbench.report.markdown import summary_markdown
from ovbench.report.page import render_page
from ovbench.report.tables import to_csv, trial_records
from ovbench.report.workbook import workbook
from ovbench.schema.text import printable
from tests.builders import save
from tests.report.samples import HOSTILE, hostile

PIECES = [
    *"=+-@#*_`~|\\<>[]()!$&\"',;: \t\r\n\0\x1b\u202e\ufffe你a1",
    *(
        "1. ",
        "    ",
        "## ",
        "---",
        "```",
        "<b>",
        "</script>",
        "<!--",
        "&amp;",
        "http://a.b",
        "<r>",
        "</r>",
        "{=1}",
    ),
]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)


def report_with(text):
    return Report(analyse(hostile(text)))


def markdown_parts(text):
    blocks = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(summary_markdown(report_with(text)))
    )
    inlines = [[part for part in block.children or () if part.type != "text"] for block in blocks]
    shape = [(block.type, [part.type for part in own]) for block, own in zip(blocks, inlines, strict=True)]
    return shape, ["".join(part.content for part in block.children or ()) for block in blocks]


@settings(max_examples=60)
@given(texts)
@example(HOSTILE)
@example("1. a")
@example("## a")
@example("    a")
def test_markdown_keeps_its_structure_and_the_text(text):
    (shape, cells), (plain_shape, _) = markdown_parts(text), markdown_parts("a")
    assert shape == plain_shape
    assert printable(text).replace("\n", " ").strip() in cells


@settings(max_examples=15)
@given(texts)
@example(HOSTILE)
def test_the_page_gains_no_tag(text):
    assert render_page(report_with(text), []).count("<") == render_page(report_with("a"), []).count("<")


@given(texts)
@example(HOSTILE)
def test_csv_gives_the_text_back_and_starts_no_formula(text):
    ((cell, number),) = list(csv.reader(io.StringIO(to_csv([{"text": text, "n": -1.5}]), newline="")))[1:]
    assert not cell.lstrip().startswith(tuple("=+-@"))
    assert cell in (before + text.replace("\0", "\\x00") for before in ("", "'"))
    assert number == "-1.5"


@settings(max_examples=8)
@given(texts)
@example(HOSTILE)
@example("<r><t>a</r>")
@example("{=1}")
@example("http://a.b")
@example("=" * 40_000)
def test_the_workbook_has_no_formula_and_no_link(text):
    report = report_with(text)
    book = openpyxl.load_workbook(io.BytesIO(workbook(report, trial_records(report.analysed))))
    cells = [cell for sheet in book for line in sheet for cell in line]
    assert {(cell.data_type, cell.hyperlink) for cell in cells} <= {("s", None), ("n", None), ("b", None)}
    label = next(own[1] for own in zip(*book["Speed"].values, strict=True) if own[0] == "Case")
    assert label.replace("_xFFFE_", "\ufffe").rstrip()[:30_000] == printable(text).rstrip()[:30_000]


def test_charts_draw_dollars_as_dollars():
    with house_style():
        charts = [chart for _, chart in charts_for(report_with("_$\\frac{$")) if chart]
        for chart in charts:
            # As mathtext, this would not parse.
            chart.render("svg")
            assert any("_$\\frac{$" in text.get_text() for text in chart.figure.findobj(Text))
    assert len(charts) == 2


@given(st.lists(st.text("ab 你\n", max_size=70), max_size=6), st.integers(6, 30), st.integers(1, 3))
def test_shortened_names_stay_apart_and_within_their_lines(names, width, lines):
    shown = wrap_labels(names, width, lines)
    assert len(set(shown)) == len(set(names))
    assert all(name.count("\n") < lines for name in shown)


@pytest.mark.parametrize("options", [[], ["--where", f"label={HOSTILE}"], ["--baseline", f"{HOSTILE}!"]])
def test_the_terminal_obeys_nothing(tmp_path, capsys, options):
    main(["report", str(save(hostile(HOSTILE), tmp_path / "r")), "--out", str(tmp_path / "out"), *options])
    shown = "".join(capsys.readouterr())
    assert "\x1b" not in shown
    assert "[red]" in shown
