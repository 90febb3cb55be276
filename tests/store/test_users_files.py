"""ovbench changes only what it can prove that it wrote."""

import pytest

import ovbench
from ovbench.schema.errors import InputError
from ovbench.store.writer import DERIVED_NAMES, SIGNATURE, ReportFiles, claim_folder
from tests.builders import case, generation, save, stored, workload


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
    for name in ("summary.xlsx", "plots/cases.png", "plots/speed.svg"):
        (folder / name).write_text("mine")
    before = contents(folder)
    ovbench.read_results(folder).write_report()
    with pytest.raises(InputError, match=r"summary\.xlsx would be written over"):
        ovbench.read_results(folder).write_report(all_formats=True)
    assert contents(folder) == before


def test_without_its_list_a_report_is_known_by_its_page(tmp_path):
    (tmp_path / "summary.csv").write_text("old")
    (tmp_path / "report.html").write_text("<p>mine")
    with pytest.raises(InputError, match="not from an earlier report"):
        ReportFiles(tmp_path).write("summary.csv", "new")
    (tmp_path / "report.html").write_text(SIGNATURE)
    ReportFiles(tmp_path).write("summary.csv", "new")
    assert (tmp_path / "summary.csv").read_text() == "new"
