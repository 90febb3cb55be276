"""`report` and `compare` on other tools' files."""

import csv
import json

import pytest

from ovbench import read_results
from ovbench.analysis.case_summaries import summarize_cases
from ovbench.cli.main import main
from ovbench.report.results import analysis_of
from tests import builders
from tests.features.llm_bench.reports import csv_text, json_text, llama_test, one_run, written


@pytest.fixture
def ours(tmp_path):
    """50 tokens in and 8 out, at 100 ms and 100 tokens/s."""
    entries = builders.timed(builders.case(), builders.workload(mode="fixed"), noise=0)
    return builders.save(builders.stored(entries), tmp_path / "ours")


@pytest.fixture
def command(capsys, monkeypatch):
    # It would replace the signal handlers of the test run.
    monkeypatch.setattr("ovbench.cli.main._prepare_process", lambda: None)

    def run(*words, exit_code=0):
        code, printed = main([*map(str, words), "--json"]), capsys.readouterr()
        assert code == exit_code, printed.err
        return json.loads(printed.out) if printed.out else printed.err

    return run


def pooled(answer):
    return {one["metric"]: one for one in answer["comparisons"] if one["prompt_id"] is None}


def test_old_results_stand_beside_new_ones_in_a_report(command, ours, tmp_path):
    old = written(tmp_path, csv_text(one_run(inputs=50, outputs=8, model="<b>wren</b>")))
    other = written(tmp_path, json.dumps([llama_test(50, 0, 80), llama_test(0, 8, 64)]), "llama.json")
    answer = command("report", old, other, ours, "--out", tmp_path / "report")
    assert [row["source"] for row in answer["rows"]] == ["llm_bench", "llama-bench", "llama-bench", "ovbench"]
    page = (tmp_path / "report/report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;wren&lt;/b&gt; (llm_bench)" in page
    assert not any(text in page for text in ("<b>wren", "on unknown", "prompts of 0"))
    assert all(f"a report of {tool}" in page for tool in ("llm_bench", "llama-bench"))


def test_one_old_process_gives_a_ratio_but_no_verdict(command, ours, tmp_path):
    old = written(tmp_path, json_text(one_run(inputs=50, outputs=8, step_ms=20.0, ttft_ms=50.0)))
    answer = command("compare", old, ours)
    assert {key: (one["ratio"], one["verdict"]) for key, one in pooled(answer).items()} == {
        "decode_tok_s": (pytest.approx(2), "inconclusive"),
        "ttft_ms": (pytest.approx(2), "inconclusive"),
    }
    assert {"imported-result", "not-comparable", "too-few-rounds"} <= {
        finding["code"] for finding in answer["findings"]
    }
    assert answer["pairs"][0]["output_changed"] is None


def test_joined_reports_give_a_verdict(command, ours, tmp_path):
    runs = [csv_text(one_run(inputs=50, outputs=8, step_ms=step_ms)) for step_ms in (19.5, 20.0, 20.5)]
    decode = pooled(command("compare", written(tmp_path, "".join(runs)), ours))["decode_tok_s"]
    assert (decode["verdict"], decode["a_rounds"], decode["paired"]) == ("faster", 3, False)


def test_two_llama_bench_tests_meet_one_row(command, ours, tmp_path):
    tests = [llama_test(50, 0, 80), llama_test(512, 0, 900), llama_test(0, 8, 64)]
    ratios = pooled(command("compare", written(tmp_path, json.dumps(tests), "llama.json"), ours))
    assert (ratios["ttft_ms"]["ratio"], ratios["decode_tok_s"]["ratio"]) == pytest.approx((1.25, 0.8))


def test_other_lengths_are_not_compared(command, ours, tmp_path):
    error = command("compare", written(tmp_path, csv_text(one_run())), ours, exit_code=2)
    assert "40 in 32 out against 50 in 8 out" in error


def test_files_of_one_model_are_all_named_and_described_once(tmp_path):
    devices = {"a.csv": "cpu", "b.csv": "cpu", "c.csv": "gpu"}
    results = read_results(
        *(written(tmp_path, csv_text(one_run(device=on, start=name)), name) for name, on in devices.items())
    )
    assert [row["case"] for row in results.rows] == [
        f"wren-1b (llm_bench) {on.upper()} [{name}]" for name, on in devices.items()
    ]
    (finding,) = results.findings
    assert (finding["message"][:24], len(finding["rows"])) == ("In a.csv, b.csv, c.csv: ", 3)


@pytest.mark.parametrize("old_first", [True, False])
@pytest.mark.parametrize(
    ("text", "speed_ups"),
    [
        (csv_text(one_run(inputs=50, outputs=8, step_ms=20.0, ttft_ms=50.0)), (2, 0.5)),
        (json.dumps([llama_test(512, 0, 900), llama_test(50, 0, 80), llama_test(0, 8, 64)]), (0.8, 0.8)),
    ],
    ids=["llm_bench", "llama-bench"],
)
def test_a_report_ranks_what_compare_matches(ours, tmp_path, text, speed_ups, old_first):
    places = [written(tmp_path, text), ours]
    if not old_first:
        places.reverse()
        speed_ups = tuple(1 / speed_up for speed_up in speed_ups)
    first, second = summarize_cases(analysis_of(read_results(*places)))
    assert (first.ranked, second.ranked) == (True, True)
    assert tuple(one.speed_up for one in second.comparisons.values()) == pytest.approx(speed_ups)


def test_a_report_does_not_rank_other_lengths(ours, tmp_path):
    summaries = summarize_cases(analysis_of(read_results(ours, written(tmp_path, csv_text(one_run())))))
    assert [summary.ranked for summary in summaries] == [True, False]


def test_an_imported_row_does_not_make_two_prompts_one(ours, tmp_path):
    old = written(tmp_path, csv_text(one_run(inputs=50, outputs=8)))
    entries = builders.timed(builders.case("other"), builders.workload(text="Bye", mode="fixed"))
    other = builders.save(builders.stored(entries), tmp_path / "other")
    summaries = summarize_cases(analysis_of(read_results(old, ours, other)))
    assert [summary.ranked for summary in summaries] == [True, True, False]


@pytest.mark.parametrize("old_first", [True, False])
def test_matched_rows_share_one_ttft_column(ours, tmp_path, old_first):
    old = written(tmp_path, csv_text(one_run(inputs=50, outputs=8, step_ms=20.0, ttft_ms=50.0)))
    places = [old, ours] if old_first else [ours, old]
    read_results(*places).write_report(tmp_path / "both")
    with (tmp_path / "both" / "overview.csv").open(encoding="utf-8-sig") as file:
        lines = list(csv.DictReader(file))
    (key,) = [key for key in lines[0] if key.startswith("ttft_ms@")]
    assert sorted(float(line[key]) for line in lines) == pytest.approx([50, 100])
