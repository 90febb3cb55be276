"""The one table, and that every figure around it agrees with the rows."""

import csv
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ovbench
from ovbench.analysis.analyse import analyse
from ovbench.cli.main import main
from ovbench.cli.show import show_table
from ovbench.report.contents import Report
from ovbench.report.overview import checked_columns
from ovbench.report.page import render_page
from ovbench.schema.description import Description
from ovbench.schema.trial import Process
from tests.builders import HOST, case, generation, save, stored, timed, workload
from tests.report.samples import FIXED, LOOPING, holding, hostile, quality, sweep

LENGTHS = [workload(f"in{length}", input_tokens=length, mode="fixed") for length in (32, 256)]


def formats():
    return sweep(("fp16", "int8", "int4"), threads=(1,), works=LENGTHS)


def by_process(steps_ms):
    return stored(
        [
            (case(), FIXED, generation(step_ms=step), {"round": at, "repeat": repeat, "process_id": str(at)})
            for at, own in enumerate(steps_ms, start=1)
            for repeat, step in enumerate(own, start=1)
        ]
    )


@given(st.lists(st.lists(st.floats(1, 100), min_size=1, max_size=4), min_size=1, max_size=4))
def test_a_rate_is_the_inverse_of_its_time_and_lies_in_its_span(steps_ms):
    (row,) = analyse(by_process(steps_ms)).rows
    assert row["tpot_ms"] * row["decode_tok_s"] == pytest.approx(1000)
    if row["trials"] > 1:
        assert row["tpot_ms_low"] <= row["tpot_ms"] * (1 + 1e-9) <= row["tpot_ms_high"] * (1 + 2e-9)


def test_each_process_counts_once():
    (row,) = analyse(by_process([[10, 11, 90], [40]])).rows
    assert row["tpot_ms"] == pytest.approx(statistics.geometric_mean([11, 40]))


def test_one_process_gives_a_range_and_no_interval():
    report = Report(analyse(by_process([[10, 20, 25]])))
    table = report.overview.table
    assert dict(zip(table.headings, table.cells[0], strict=True))["trials' range"] == "40.0-100"
    assert not any("interval" in heading for one in report.sections for heading in one.tables[0].headings)


def test_every_figure_of_the_overview_and_the_ranking_is_a_rows_own():
    report = Report(analyse(formats()))
    rows = {(row["case"], row["workload"]): row for row in report.analysed.rows}
    base = report.overview.records[0]
    for line, summary in zip(report.overview.records, report.summary_records, strict=True):
        short, long = (rows[line["case"], name] for name in ("in32", "in256"))
        assert (line["ttft_ms@in32"], line["ttft_ms@in256"]) == (short["ttft_ms"], long["ttft_ms"])
        assert (line["tpot_ms"], line["decode_tok_s"]) == (short["tpot_ms"], short["decode_tok_s"])
        assert (summary["ttft_ms"], summary["decode_tok_s"]) == (short["ttft_ms"], short["decode_tok_s"])
        assert line["decode_tok_s_speedup"] == pytest.approx(line["decode_tok_s"] / base["decode_tok_s"])


def test_the_conclusion_gives_the_trade_of_each_format():
    conclusion = Report(analyse(formats())).conclusion
    assert len(conclusion) <= 3
    assert conclusion[1].startswith("Against fp16, int8 has 2.0")
    assert "in 68% of the memory" in conclusion[1].split(";")[1]


@pytest.mark.parametrize(
    ("end", "where", "words"),
    [(4, "tail", "only because fixed mode forced it"), (None, "answer", "b does not")],
)
def test_a_loop_is_marked_and_its_cause_is_named(end, where, words):
    entries = [*timed(case("a"), FIXED, ids=LOOPING, end=end), *timed(case("b"), FIXED, ids=tuple(range(34)))]
    report = Report(analyse(stored(entries)))
    assert [line["loops_in"] for line in report.overview.records] == [where, None]
    assert words in " ".join(report.conclusion)


def test_a_key_of_the_workload_gives_a_line_for_each():
    report = Report(analyse(formats()), columns=checked_columns("input-tokens, peak_rss_mb,ttft_ms"))
    assert [(line["case"], line["input_tokens"]) for line in report.overview.records] == [
        (f"m {weights}", length) for weights in ("fp16", "int8", "int4") for length in (32, 256)
    ]
    assert list(report.overview.records[0]) == ["case", "host", "input_tokens", "peak_rss_mb", "ttft_ms"]


def test_a_mistyped_column_is_refused_with_the_nearest():
    with pytest.raises(ovbench.InputError, match="tpot_ms"):
        checked_columns("tpot")


def test_the_terminal_shows_one_table_unless_verbose(tmp_path, capsys):
    folder = save(formats(), tmp_path / "r")
    assert main(["report", str(folder)]) == 0
    brief = capsys.readouterr().out
    assert main(["report", str(folder), "--verbose"]) == 0
    assert [sum("──" in line for line in out.splitlines()) for out in (brief, capsys.readouterr().out)] == [
        1,
        3,
    ]
    with (folder / "overview.csv").open(encoding="utf-8", newline="") as file:
        assert [float(line["ttft_ms@in256"]) for line in csv.DictReader(file)] == pytest.approx(
            [256] * 3, 0.03
        )


def test_an_overview_csv_of_the_user_beside_an_older_page_is_kept(tmp_path):
    folder = save(formats(), tmp_path / "r")
    (folder / "report.html").write_text('<meta name="generator" content="ovbench 0.1.0">', encoding="utf-8")
    (folder / "overview.csv").write_text("mine", encoding="utf-8")
    assert main(["report", str(folder)]) == 2
    assert (folder / "overview.csv").read_text(encoding="utf-8") == "mine"


def test_a_copy_without_hidden_files_is_reported_again(tmp_path):
    folder = ovbench.read_results(save(formats(), tmp_path / "r")).write_report()
    (folder / ".ovbench-report").unlink()
    assert main(["report", str(folder)]) == 0


@pytest.mark.parametrize(("text", "start"), [("你好", b"\xef\xbb\xbfcase,"), ("hello", b"case,")])
def test_excel_is_told_of_utf_8_where_it_matters(text, start, tmp_path):
    folder = ovbench.read_results(save(hostile(text), tmp_path / "r")).write_report()
    assert (folder / "overview.csv").read_bytes().startswith(start)


def test_a_notebook_shows_the_overview_as_text(tmp_path):
    shown = ovbench.read_results(save(hostile("<script>"), tmp_path / "r"))._repr_html_()
    assert "<td>&lt;script&gt;</td>" in shown
    assert "<script>" not in shown


def test_rows_say_when_and_with_what_they_were_measured():
    rows = analyse(quality(with_speed=True)).all_rows
    assert {(row["date"], row["openvino_version"]) for row in rows} == {("2026-01-01", "2026.4.1")}


@pytest.mark.charts
def test_slides_with_a_title_and_several_figures(tmp_path):
    from PIL import Image

    folder = save(formats(), tmp_path / "r")
    options = ["--x", "input_tokens", "--y", "ttft_ms,tpot_ms", "--title", "Ship $int8$", "--slide"]
    assert main(["report", str(folder), *options]) == 0
    for key in ("ttft_ms", "tpot_ms"):
        drawn = (folder / "plots" / f"{key}_by_input_tokens.svg").read_text(encoding="utf-8")
        assert ">Ship $int8$</text>" in drawn
        assert ("Some CPU" in drawn, "For fixed mode" in drawn) == (True, False)
    for path in (folder / "plots").glob("*.png"):
        with Image.open(path) as picture:
            assert picture.size == (1920, 1080), path.name


def test_a_chart_as_a_figure(tmp_path):
    figure = ovbench.read_results(save(formats(), tmp_path / "r")).chart("input_tokens", "ttft_ms")
    assert [list(line.get_xdata()) for line in figure.axes[0].lines] == [[32, 256]] * 3


@pytest.mark.parametrize(
    ("sent", "codes"), [("[user] Explain", ["no-room-for-a-request"]), ("Explain rain", [])]
)
def test_a_made_up_prompt_is_shown_and_a_cramped_one_is_said(sent, codes):
    report = Report(analyse(stored([(case(), LENGTHS[0], generation(templated=True, made_up_prompt=sent))])))
    assert [finding.code for finding in report.analysed.findings if "room" in finding.code] == codes
    assert f">{sent}</blockquote>" in render_page(report, [])


def test_the_page_has_what_a_signature_needs():
    host = HOST.model_copy(update={"instruction_sets": ("AVX2",), "power_plan": "powersave"})
    precisions = {"INFERENCE_PRECISION_HINT": "bf16", "KV_CACHE_PRECISION": "u8"}
    loading = Process(load_s=1, memory=holding(1), description=Description(backend="", effective=precisions))
    page = render_page(
        Report(analyse(stored([(case(), FIXED, generation(), {"process": loading})], host))), []
    )
    assert "8 GiB, Linux, power plan powersave, AVX2" in page
    assert "inference bf16, KV cache u8" in page
    assert host.id == HOST.id


@pytest.mark.parametrize("width", [40, 60, 72, 80, 100])
def test_a_narrow_terminal_cuts_no_cell(width, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    result = quality(with_speed=True)
    show_table(table := Report(analyse(result)).overview.table)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= width
    for name, *cells in table.cells:
        assert [word for line in lines if line.startswith(name) for word in line.split()[1:]] == " ".join(
            cells
        ).split()


@pytest.mark.parametrize("key", ["decode_tok_s_speedup", "decode_tok_s_verdict", "latency_ms_speedup"])
@pytest.mark.parametrize("others", [[], ["workload"]])
def test_a_comparison_that_a_result_lacks_is_an_empty_column(key, others):
    one_case = analyse(stored(timed(case(), FIXED, 50)))
    overview = Report(one_case, columns=checked_columns(",".join([*others, key]))).overview
    assert [line[-1] for line in overview.table.cells] == ["-"]
    assert [record[key] for record in overview.records] == [None]


def test_the_overviews_own_columns_can_be_chosen():
    columns = checked_columns("decode_tok_s_speedup,perplexity_change")
    assert Report(analyse(quality(with_speed=True)), columns=columns).overview.table.cells[2] == [
        "int4",
        "3.15x",
        "+30.0% ±0.0%",
    ]
