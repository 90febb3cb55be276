"""What a stranger gets to read: the first run, the workbook, the page and a notebook."""

import json
import re

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ovbench
from ovbench import registry
from ovbench.analysis.analyse import analyse
from ovbench.analysis.catalogue import metric_of
from ovbench.cli.main import main
from ovbench.report.contents import Report
from ovbench.report.page import render_page
from ovbench.schema.trial import Contention
from tests.builders import case, save, stored, timed, workload
from tests.report.samples import LOOPING, quality, sweep, under_load
from tests.report.test_agreement import RESULTS

ANSWER = "A long answer. " * 30


def first_run(**more):
    entries = []
    for prompt in ("capital", "explain", "story"):
        for mode, ids, tok_s in (("fixed", LOOPING, 50), ("eos", LOOPING[:4], 40)):
            asked = workload(prompt, prompt, mode=mode, max_new_tokens=len(LOOPING))
            for *entry, fields in timed(case(), asked, tok_s, ids=ids, end=4, text=ANSWER, noise=0):
                entries.append((*entry, fields | more))
    return stored(entries)


def printed(capsys, *words):
    assert main(list(map(str, words))) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("more", [{}, {"contention": Contention(wall_s=1, own_cpu_s=1, other_cpu_s=3)}])
def test_a_first_run_is_one_table_within_25_lines(tmp_path, capsys, more):
    lines = printed(capsys, "report", save(first_run(**more), tmp_path / "r")).splitlines()
    assert len(lines) <= 25
    assert max(len(line) for line in lines if str(tmp_path) not in line) <= 100
    assert sum("──" in line for line in lines) == 1
    figures, answer = (" ".join(line.split()) for line in lines if line.startswith("story"))
    assert re.fullmatch(r"story 50 100 ms 50.0 50.0-50.0 loop \d\d% 4 100 ms 40.0 0%", figures)
    assert answer.startswith("story A long answer.")
    assert any("warning: noisy-machine: While" in line for line in lines) == bool(more)
    assert not any(word in line for line in lines for word in ("TTFT", "TPOT"))


def test_verbose_explains_the_notes_of_a_first_run(tmp_path, capsys):
    folder = save(first_run(), tmp_path / "r")
    assert "forced-length." in printed(capsys, "report", folder)
    assert "info: forced-length\n" in printed(capsys, "report", folder, "--verbose")


@pytest.mark.parametrize(
    ("value", "shown"), [(32714.0, "32,700"), (126.94, "127"), (99.97, "100"), (12.34, "12.3"), (0, "0.0")]
)
def test_a_timing_has_three_digits(value, shown):
    assert metric_of("ttft_ms").show(value) == shown


@pytest.mark.parametrize(("value", "shown"), [(1.04, "1.04"), (0.96, "0.960"), (0.051, "0.051"), (0, "0.0")])
def test_a_low_speed_keeps_its_digits(value, shown):
    assert metric_of("decode_tok_s").show(value) == shown


@given(st.floats(10, 1e9))
def test_rounding_moves_a_timing_by_half_a_percent_at_most(value):
    assert float(metric_of("tpot_ms").show(value).replace(",", "")) == pytest.approx(value, rel=0.005001)


def headings(folder):
    book = openpyxl.load_workbook(folder / "summary.xlsx")
    return {sheet.title: [cell.value for cell in sheet[1]] for sheet in book if sheet.title != "Summary"}


@pytest.mark.parametrize("result", [quality(with_speed=True), under_load()], ids=["quality", "load"])
def test_a_run_writes_a_workbook_with_headings_in_words(tmp_path, result):
    sheets = headings(ovbench.read_results(save(result, tmp_path / "r")).write_report())
    assert "Time to first token (ms)" in sheets["Trials"]
    for names in sheets.values():
        assert [name for name in names if re.search(r"_|@|tok s", name)] == []
        assert len(set(names)) == len(names)


def test_the_columns_that_were_asked_for_are_the_only_ones_and_are_remembered(tmp_path, capsys):
    folder = save(sweep(), tmp_path / "r")
    printed(capsys, "report", folder, "--columns", "tpot_ms,peak_rss_mb")
    asked = headings(folder)
    figures = ["Time per output token (ms)", "Peak memory (MiB)"]
    names = ["Case", "Weights", "Threads"]
    assert (asked["Overview"], asked["Speed"]) == ([*names, *figures], [*names, "Workload", "Mode", *figures])
    assert "speed-up" not in printed(capsys, "report", folder)
    assert headings(folder) == headings(ovbench.read_results(folder).write_report(tmp_path / "o")) == asked
    assert "speed-up" in printed(capsys, "report", folder, "--columns", "")
    assert "speed-up" in printed(capsys, "report", folder)


@pytest.mark.parametrize(
    ("result", "title"),
    [
        (first_run(), "m: How fast is it?"),
        (sweep(threads=(1,)), "m: Which weight format is fastest?"),
        (quality(with_speed=True), "m: Which case should be shipped?"),
        (under_load(), "m: How much load can it serve?"),
    ],
)
def test_the_title_of_a_page_names_the_model_and_the_question(result, title):
    page = render_page(Report(analyse(result)), [])
    assert f"<title>{title}</title>" in page
    assert f"<h1>{title}</h1>" in page


@pytest.mark.parametrize("name", RESULTS)
def test_no_sentence_of_ours_has_a_backtick(name):
    report = Report(analyse(RESULTS[name]))
    legends = [section.legend for section in report.sections]
    remedies = [finding.remedy for finding in report.analysed.findings]
    assert [text for text in (*report.conclusion, *legends, *remedies) if "`" in text] == []


def test_a_notebook_shows_a_chart_with_its_title_and_can_list_the_api(tmp_path):
    figure = ovbench.read_results(save(sweep(), tmp_path / "r")).chart("threads", title="Mine")
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert figure.texts[0].get_text() == "Mine"
    assert set(ovbench.__all__) <= set(dir(ovbench))


def test_help_has_each_command_in_a_group_and_the_main_ones_first(capsys):
    grouped = [name for names in registry.HELP_GROUPS.values() for name in names]
    assert sorted(grouped) == sorted(registry.commands())
    assert re.findall(r"^│ ([a-z][\w-]*) ", printed(capsys, "--help"), re.MULTILINE) == grouped


def test_list_says_each_name_once_and_can_be_filtered(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(sweep(threads=(1,)), tmp_path / "formats")
    named = [timed(case(label), workload())[0] for label in ("fp16", "int8", "int4")]
    save(stored(named), tmp_path / "labelled")
    shown = " ".join(printed(capsys, "list").split())
    assert "m in int8, int4 (2 cases)" in shown
    assert "fp16, int8, int4 (3 cases)" in shown
    found = json.loads(printed(capsys, "list", "--match", "FP16", "--match", "complete", "--json"))
    assert [result["folder"] for result in found["results"]] == ["labelled"]
    assert printed(capsys, "list", "--match", "qwen") == "No result matches qwen.\n"
