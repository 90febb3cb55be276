import csv
import re

import pytest
from matplotlib.image import imread

import ovbench
from ovbench.analysis.analysed import analyse
from ovbench.cli.main import main
from ovbench.report.charts.choose import charts_for
from ovbench.report.charts.style import house_style
from ovbench.schema.trial import Failure
from tests.builders import case, generation, save, stored, workload

HOSTILE = '=cmd|x <script>alert(1)</script> $\\frac{$ [red]*a*[/] \x1b[2J 你好\r\n"second", line'
LOOPING = (11, 12, 13, 2, *[7, 8, 9] * 10)


def both_modes():
    return stored(
        [
            (case(), workload(mode="fixed"), generation(100, 10, LOOPING, end=4)),
            (case(), workload(mode="eos"), generation(90, 20, LOOPING[:4], end=4)),
        ]
    )


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_folder_has_tables_plots_and_a_page(tmp_path):
    results = ovbench.read_results(save(both_modes(), tmp_path / "r"))
    results.write_report()
    fixed, eos = read_csv(results.folder / "summary.csv")
    assert list(fixed) == list(results.rows[0]) == list(results.frame().columns)
    assert (fixed["decode_tok_s"], fixed["loop_period"], eos["loop_period"]) == ("100", "3", "")
    assert [line["ttft_ms"] for line in read_csv(results.folder / "trials.csv")] == ["100", "90"]
    assert "| p1 | fixed | 50 | 34 | at 4 | 100.0 |" in (results.folder / "summary.md").read_text()
    for name in ("speed", "token_latency", "repetition"):
        assert imread(results.folder / "plots" / f"{name}.png").std() > 0.05


def test_the_plots_show_the_rows_figures_and_mark_the_end_token():
    with house_style():
        charts = {chart.name: chart.figure for chart in charts_for(analyse(both_modes()))}
    ttft, decode = charts["speed"].axes
    assert [bar.get_width() for bar in ttft.patches] == pytest.approx([100, 90])
    assert [bar.get_width() for bar in decode.patches] == pytest.approx([100, 50])
    fixed, eos, end = charts["token_latency"].axes[0].lines
    assert (set(fixed.get_ydata()), list(eos.get_xdata()), end.get_xdata()[0]) == ({10}, [2, 3, 4], 4)
    repeated = charts["repetition"].axes[0].lines[0].get_ydata()
    assert (repeated[9], repeated[10], repeated[-1]) == (0, 100 / 8, 100)


def test_foreign_text_stays_text_everywhere(tmp_path, capsys):
    entries = [
        (case(label), workload(HOSTILE, HOSTILE, mode="fixed"), generation(ids=LOOPING, end=4, text=HOSTILE))
        for label in (HOSTILE, "plain")
    ]
    folder = save(stored(entries), tmp_path / "r")
    assert main(["report", str(folder)]) == 0
    shown = capsys.readouterr().out
    assert "\x1b" not in shown
    assert "[red]" in shown
    line = read_csv(folder / "summary.csv")[0]
    assert line["text"] == line["label"] == line["prompt_id"] == "'" + HOSTILE
    assert "<script>alert" not in (folder / "report.html").read_text(encoding="utf-8")
    markdown = (folder / "summary.md").read_text(encoding="utf-8")
    assert not re.search(r"(?<!\\)<script", markdown)
    for table in (block for block in markdown.split("\n\n") if block.startswith("|")):
        assert len({len(re.findall(r"(?<!\\)\|", line)) for line in table.splitlines()}) == 1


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
    assert sum("12,345.6" in line and "16,000" in line for line in lines) == 4


def test_long_names_stay_apart_in_plots():
    cases = [
        case("m" * 60, threads=2, properties={"DYNAMIC_QUANTIZATION_GROUP_SIZE": size}) for size in (0, 32)
    ]
    result = stored([(one, workload(), generation()) for one in (*cases, case("other"))])
    with house_style():
        speed, latency, _ = (chart.figure for chart in charts_for(analyse(result)))
    assert len({text.get_text() for text in speed.axes[0].get_yticklabels()}) == 3
    assert len({text.get_text() for text in latency.legends[0].get_texts()}) == 3
