"""ovbench changes only what it can prove that it wrote."""

import os
import re
import shutil
import time
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from matplotlib.figure import Figure

import ovbench
from ovbench.schema.errors import InputError
from ovbench.store.report_files import DERIVED_NAMES, ReportFiles
from ovbench.store.writer import claim_folder
from tests.builders import case, generation, save, stored, workload

RELEASED_REPORT = Path(__file__).with_name("released_report")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(tmp_path):
    return save(stored([(case(), workload(), generation())]), tmp_path / "r")


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", DERIVED_NAMES)
def test_a_clash_is_refused_before_measuring(tmp_path, name, resume):
    for own in (name, ".lock"):
        (tmp_path / own).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="would be written over"), claim_folder(tmp_path, "x", resume=resume):
        pass
    assert contents(tmp_path) == before


def test_resume_leaves_another_tools_folder_as_it_is(run_scripted, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/run.json").write_text('{"tool": "other"}')
    (tmp_path / "out/trials.jsonl").write_text('{"a": 1}\nthe last line')
    before = contents(tmp_path / "out")
    with pytest.raises(InputError):
        run_scripted(resume=True)
    assert contents(tmp_path / "out") == before


def test_resume_refuses_to_write_over_notes_in_an_unfinished_run(folder):
    (folder / "summary.md").write_text("my notes")
    with pytest.raises(InputError, match=r"summary\.md would be"), claim_folder(folder, "x", resume=True):
        pass


@pytest.mark.charts
def test_a_report_spares_files_that_came_after_the_last_one(folder):
    ovbench.read_results(folder).write_report()
    (folder / "plots").mkdir(exist_ok=True)
    for name in ("summary.json", "plots/cases.png", "plots/speed.svg"):
        (folder / name).write_text("mine")
    before = contents(folder)
    ovbench.read_results(folder).write_report()
    with pytest.raises(InputError, match=r"summary\.json would be written over"):
        ovbench.read_results(folder).write_report(all_formats=True)
    assert contents(folder) == before


@pytest.mark.charts
def test_a_report_that_is_written_again_later_has_the_same_bytes(folder):
    ovbench.read_results(folder).write_report(all_formats=True)
    before = contents(folder)
    # Dates in files count whole seconds.
    time.sleep(1.1)
    ovbench.read_results(folder).write_report(all_formats=True)
    assert contents(folder) == before


def as_it_is(folder):
    pass


def without_hidden_files(folder):
    (folder / ".ovbench-report").unlink(missing_ok=True)


def without_hashes(folder):
    """As format 2 left a report, whose list has only names."""
    page, listed = folder / "report.html", folder / ".ovbench-report"
    page.write_bytes(re.sub(rb'<meta name="files"[^>]*>', b"", page.read_bytes()))
    listed.write_bytes(re.sub(rb"\t[0-9a-f]{16}", b"", listed.read_bytes()))


def with_only_its_page(folder):
    """As format 1 left a report."""
    without_hashes(folder)
    without_hidden_files(folder)


PROOFS = [as_it_is, without_hidden_files, without_hashes, with_only_its_page]


def write_users_file(path):
    if path.suffix == ".xlsx":
        pd.DataFrame({"Conclusion": ["ship it"]}).to_excel(path, sheet_name="Summary", engine="xlsxwriter")
    elif path.suffix == ".json":
        path.write_text('{"results": "good", "rows": []}')
    else:
        path.write_text("case,speed\nmine,1\n")


@pytest.mark.parametrize("proof", PROOFS)
@pytest.mark.parametrize("name", ["summary.xlsx", "summary.json"])
def test_a_users_own_summary_outlives_resume_and_report(run_scripted, proof, name):
    folder = run_scripted().write_report()
    proof(folder)
    write_users_file(folder / name)
    mine = (folder / name).read_bytes()
    resumed = run_scripted(resume=True)
    resumed.write_report()
    with pytest.raises(InputError, match=f"{name} would be written over, and "):
        resumed.write_report(all_formats=True)
    assert (folder / name).read_bytes() == mine


@pytest.mark.parametrize("proof", PROOFS)
@pytest.mark.parametrize("name", ["summary.csv", "trials.csv", "overview.csv", "summary.md", "summary.xlsx"])
def test_a_file_in_the_place_of_ours_is_not_written_over(folder, proof, name):
    ovbench.read_results(folder).write_report(all_formats=True)
    proof(folder)
    write_users_file(folder / name)
    before = contents(folder)
    with pytest.raises(InputError, match=f"{name} would be written over"):
        ovbench.read_results(folder).write_report(all_formats=True)
    assert contents(folder) == before


@pytest.mark.parametrize("proof", PROOFS)
def test_a_sheet_that_was_added_to_our_workbook_is_kept(folder, proof, recwarn):
    ovbench.read_results(folder).write_report(all_formats=True)
    proof(folder)
    book = openpyxl.load_workbook(folder / "summary.xlsx")
    book.create_sheet("Pivot")
    book.save(folder / "summary.xlsx")
    ovbench.read_results(folder).write_report()
    assert "Pivot" in openpyxl.load_workbook(folder / "summary.xlsx").sheetnames
    assert not (folder / "summary.json").exists()
    is_named = any("summary.xlsx was changed" in str(warning.message) for warning in recwarn)
    assert is_named == (proof in (as_it_is, without_hidden_files))


@pytest.mark.parametrize("proof", PROOFS)
def test_notes_that_were_added_to_our_summary_are_kept(folder, proof):
    ovbench.read_results(folder).write_report()
    proof(folder)
    an_hour_ago = time.time() - 3600
    for name in contents(folder):
        os.utime(folder / name, (an_hour_ago, an_hour_ago))
    with (folder / "summary.md").open("a") as summary:
        summary.write("The fan was broken.")
    with pytest.raises(InputError, match=r"summary\.md would be written over"):
        ovbench.read_results(folder).write_report()
    assert (folder / "summary.md").read_bytes().endswith(b"broken.")


@pytest.mark.charts
@pytest.mark.parametrize("proof", PROOFS)
def test_our_own_files_are_known_and_a_users_chart_is_not(tmp_path, proof):
    entries = [(case(label), workload(), generation()) for label in "ab"]
    folder = ovbench.read_results(save(stored(entries), tmp_path / "r")).write_report(all_formats=True)
    proof(folder)
    Figure().savefig(folder / "plots/cases.svg")
    mine = (folder / "plots/cases.svg").read_bytes()
    files = ReportFiles(folder)
    for name in contents(folder):
        files.remove(name.as_posix())
    left = {name.as_posix() for name in contents(folder)}
    assert left == {".ovbench-report", "run.json", "trials.jsonl", "plots/cases.svg"}
    assert (folder / "plots/cases.svg").read_bytes() == mine


def test_a_released_report_is_known_file_by_file(tmp_path):
    folder = shutil.copytree(RELEASED_REPORT, tmp_path / "report")
    derived = {name.as_posix() for name in contents(folder)}
    assert {"overview.csv", "plots/cases.png"} < derived
    files = ReportFiles(folder)
    for name in derived:
        files.write(name, "new")
    assert {(folder / name).read_text() for name in derived} == {"new"}


@pytest.mark.parametrize("proof", [as_it_is, without_hidden_files])
def test_an_edited_page_is_kept(folder, proof):
    ovbench.read_results(folder).write_report()
    proof(folder)
    page = folder / "report.html"
    page.write_bytes(page.read_bytes().replace(b"<body>", b"<body>The fan was broken."))
    with pytest.raises(InputError, match=r"report\.html would be written over, and was changed"):
        ovbench.read_results(folder).write_report()
    assert b"The fan was broken." in page.read_bytes()


def test_a_report_that_was_copied_over_an_older_one_is_still_ours(folder, tmp_path):
    ovbench.read_results(folder).write_report()
    newer = save(stored([(case("newer"), workload(), generation())]), tmp_path / "newer")
    ovbench.read_results(newer).write_report()
    shutil.copytree(newer, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
    ovbench.read_results(folder).write_report(all_formats=True)
    assert "newer" in (folder / "summary.json").read_text()


def test_other_line_ends_are_no_edit(tmp_path):
    ReportFiles(tmp_path).write("summary.md", "a\nb\n")
    (tmp_path / "summary.md").write_bytes(b"a\r\nb\r\n")
    ReportFiles(tmp_path).write("summary.md", "new")
    assert (tmp_path / "summary.md").read_text() == "new"


def test_a_file_is_still_ours_where_a_kill_came_between_the_list_and_the_file(tmp_path):
    ReportFiles(tmp_path).write("summary.md", "first")
    ReportFiles(tmp_path).write("summary.md", "second")
    (tmp_path / "summary.md").write_text("first")
    ReportFiles(tmp_path).write("summary.md", "third")
    assert (tmp_path / "summary.md").read_text() == "third"


def test_a_list_cannot_name_a_file_outside_the_report(tmp_path):
    (tmp_path / "r").mkdir()
    ReportFiles(tmp_path / "r").write("plots/a.png", "same", transient=True)
    (tmp_path / "thesis.txt").write_text("same")
    listed = tmp_path / "r/.ovbench-report"
    listed.write_text(listed.read_text().replace("plots/a.png", "plots/../../thesis.txt"))
    ReportFiles(tmp_path / "r").remove_stale()
    assert (tmp_path / "thesis.txt").exists()
