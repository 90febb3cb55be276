"""What `ovbench report` writes, and where."""

import csv
import json
import subprocess
import sys
from xml.etree import ElementTree

import openpyxl
import pytest
from matplotlib.image import imread

import ovbench
from ovbench.analysis.analyse import analyse
from ovbench.cli.main import main
from ovbench.report.contents import Report
from ovbench.report.markdown import summary_markdown
from ovbench.report.results import report_folder
from ovbench.schema.trial import Failure
from tests.builders import case, generation, save, stored, workload
from tests.report.samples import LOOPING, both_modes, quality, speeds, under_load

WITHOUT_RUNTIMES = """
import sys
sys.modules.update(dict.fromkeys(["openvino", "openvino_genai", "torch", "transformers", "huggingface_hub"]))
from ovbench.cli.main import main
sys.exit(main(sys.argv[1:]))
"""


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.charts
def test_the_folder_has_tables_plots_and_a_page(tmp_path):
    results = ovbench.read_results(save(both_modes(), tmp_path / "r"))
    results.write_report()
    fixed, eos = read_csv(results.folder / "summary.csv")
    assert list(fixed) == list(results.rows[0]) == list(results.frame().columns)
    assert (fixed["decode_tok_s"], fixed["loop_period"], eos["loop_period"]) == ("100", "3", "")
    assert [line["ttft_ms"] for line in read_csv(results.folder / "trials.csv")] == ["100", "90"]
    assert "| p1 | fixed | 50 | 34 | at 4 | 100 |" in (results.folder / "summary.md").read_text()
    for name in ("speed", "repetition"):
        assert imread(results.folder / "plots" / f"{name}.png").std() > 0.05


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """Speed, quality and load in one report, made where no runtime can be imported."""
    base = tmp_path_factory.mktemp("merged")
    folders = [save(quality(with_speed=True), base / "weights"), save(under_load(), base / "load")]
    options = ["--out", base / "out", "--baseline", "int8", "--x", "size-mb", "--y", "acc", "--json"]
    command = [sys.executable, "-c", WITHOUT_RUNTIMES, "report", *folders, *options]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert not list(base.glob("[wl]*/summary.*"))
    return base / "out", json.loads(done.stdout)


def test_json_csv_and_the_workbook_hold_the_same_figures(merged):
    out, printed = merged
    assert json.loads((out / "summary.json").read_text()) == printed
    assert [row["id"] for row in read_csv(out / "summary.csv")] == [row["id"] for row in printed["rows"]]
    book = openpyxl.load_workbook(out / "summary.xlsx")
    assert book.sheetnames == [
        "Overview",
        "Summary",
        "Cases",
        "Speed",
        "Quality",
        "Load",
        "Findings",
        "Trials",
    ]
    assert book["Summary"]["B1"].value == printed["conclusion"][0]

    def column(sheet, key):
        return list(next(own[1:] for own in zip(*book[sheet].values, strict=True) if own[0] == key))

    assert [gain and round(gain, 1) for gain in column("Cases", "Decode speed, speed-up (times)")] == [
        0.5,
        None,
        1.6,
        0.8,
    ]
    assert column("Speed", "Decode speed (tokens/s)") == pytest.approx(
        [row["decode_tok_s"] for row in printed["rows"][:4]]
    )
    assert (
        column("Overview", "Size on disk (MiB)")
        == column("Quality", "Size on disk (MiB)")
        == [260, 130, 80, 90]
    )
    assert column("Load", "Meets the SLO") == [True, True, False]
    assert (
        len(column("Trials", "Time to first token (ms)")) == len(read_csv(out / "trials.csv")) == 4 * 6 + 300
    )


def test_every_chart_comes_in_three_formats(merged):
    plots = merged[0] / "plots"
    names = {path.stem for path in plots.iterdir()}
    assert {"cases", "quality", "load", "acc_by_size_mb"} <= names
    for name in names:
        assert imread(plots / f"{name}.png").shape[1] == 1650
        assert ElementTree.parse(plots / f"{name}.svg").getroot().tag.endswith("svg")
        assert (plots / f"{name}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("result", "lines"),
    [
        (
            quality(with_speed=True),
            ["| 3.15x | faster | 80 | +30.0% ±0.0% | 50.0% |"],
        ),
        (quality(with_speed=False), ["## Quality", "| m int4 | int4 | 80 | 26.00 |"]),
        (
            under_load(),
            ["## Under load", "| 4 users | 100 | 0 | 0 | 5 | 10 | 40.00 | 400 | 40.00 | met (100%) |"],
        ),
    ],
    ids=["both", "quality", "load"],
)
def test_each_kind_of_result_has_its_tables(result, lines):
    markdown = summary_markdown(Report(analyse(result)))
    assert [line for line in lines if line not in markdown] == []
    assert ("## Speed" in markdown) == (len(lines) == 1)


@pytest.mark.parametrize("with_speed", [True, False])
def test_the_terminal_shows_a_score_once(tmp_path, capsys, with_speed):
    main(["report", str(save(quality(with_speed=with_speed), tmp_path / "r"))])
    assert sum(" +30.0% " in line for line in capsys.readouterr().out.partition("Ship ")[0].splitlines()) == 1


def test_a_half_written_line_is_a_warning_and_a_newer_format_is_refused(tmp_path, capsys):
    folder = save(
        stored([(case(), workload(), generation(ttft, ids=(1,))) for ttft in (10, 20)]), tmp_path / "r"
    )
    (folder / "trials.jsonl").write_bytes((folder / "trials.jsonl").read_bytes()[:-30])
    assert main(["report", str(folder), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert [(row["trials"], row["ttft_ms"]) for row in printed["rows"]] == [(1, 10)]
    assert "2 warnings (incomplete-run and half-written-trial)" in printed["conclusion"][-1]
    (folder / "run.json").write_text('{"format_version": 99, "all": "different"}')
    assert main(["report", str(save(both_modes(), tmp_path / "good")), str(folder)]) == 2
    assert f"{folder / 'run.json'} has format version 99" in capsys.readouterr().err


def test_a_report_replaces_only_a_report(tmp_path):
    own, other = (save(speeds({"a": 10}), tmp_path / name) for name in ("own", "other"))
    analysed = analyse(speeds({"a": 10}))
    (tmp_path / "summary.csv").write_text("mine")
    for out, cause in {
        other: "is a result folder",
        tmp_path: "written over",
        own / "run.json": "a file",
    }.items():
        with pytest.raises(ovbench.InputError, match=cause):
            ovbench.read_results(own).write_report(out)
    assert report_folder(own, analysed, None) == own


def test_charts_that_no_longer_apply_are_removed(tmp_path):
    ovbench.read_results(save(under_load(), tmp_path / "load")).write_report(
        tmp_path / "out", all_formats=True
    )
    ovbench.read_results(save(stored([]), tmp_path / "empty")).write_report(tmp_path / "out")
    left = {path.name for path in (tmp_path / "out").rglob("*.*")}
    assert left == {
        ".ovbench-report",
        "report.html",
        "summary.csv",
        "summary.md",
        "summary.xlsx",
        "trials.csv",
    }


@pytest.mark.parametrize(
    "payloads",
    [[], [Failure(cause="error", stage="load", message="no")], [generation(ids=(1,))]],
    ids=range(3),
)
def test_results_with_little_in_them_still_report(tmp_path, payloads):
    folder = save(stored([(case(), workload(), payload) for payload in payloads]), tmp_path / "r")
    assert main(["report", str(folder), "--out", str(tmp_path / "elsewhere")]) == 0
    assert len(read_csv(tmp_path / "elsewhere" / "summary.csv")) == len(payloads)
    assert not (folder / "summary.csv").exists()


def test_a_wide_sweep_fits_100_columns_with_every_number_whole(tmp_path, capsys):
    entries = [
        (
            case("A-Rather-Long-Model-Name-7B-Instruct-v0.3", threads=threads),
            workload("a-long-prompt-name", mode="fixed", batch=batch),
            generation(12345.6, ids=LOOPING, end=4, input_tokens=16000),
        )
        for threads in (1, 16)
        for batch in (1, 8)
    ]
    main(["report", str(save(stored(entries), tmp_path / "r"))])
    lines = [line for line in capsys.readouterr().out.splitlines() if str(tmp_path) not in line]
    assert max(map(len, lines)) <= 100
    assert sum("12,300" in line and "16,000" in line for line in lines) == 4


def test_names_too_long_for_the_terminal_s_table_are_listed_above_it(tmp_path, capsys):
    names = [f"DeepSeek-R1-Distill-Qwen-14B-Instruct-abliterated-{size}" for size in ("int4", "int8")]
    entries = [(case(name), workload(mode=mode), generation()) for name in names for mode in ("fixed", "eos")]
    main(["report", str(save(stored(entries), tmp_path / "r")), "--verbose"])
    lines = capsys.readouterr().out.splitlines()
    assert f"case 2: {names[1]}" in lines
    assert [line.split()[:3] for line in lines if " eos " in line] == [["1", "p1", "eos"], ["2", "p1", "eos"]]


def test_the_terminal_cuts_no_setting_in_two(tmp_path, capsys):
    key = "A_PROPERTY_WITH_A_RATHER_LONG_NAME_LIKE_DYNAMIC_QUANTIZATION_GROUP_SIZE"
    entries = [(case(properties={key: size}), workload(), generation()) for size in (32, 64)]
    main(["report", str(save(stored(entries), tmp_path / "r"))])
    tables = capsys.readouterr().out.partition("TPOT and decode speed are")[0]
    assert [line for line in tables.splitlines() if "A_PROP" in line] == [
        f"case 1: {key}=32",
        f"case 2: {key}=64",
    ]
