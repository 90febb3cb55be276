"""`ovbench llm-bench` from its flags to its files. The scripted backend's times are known."""

import csv
import hashlib
import json
import re
import shutil

import pytest

from ovbench import read_results
from ovbench.features.llm_bench.advice import advice_in_flags, finding_in_flags
from ovbench.features.llm_bench.flags import parse_flags
from ovbench.features.llm_bench.run import execute_flags
from ovbench.pipelines.text.checks.templates import raw_prompt_finding
from ovbench.report.results import Results
from ovbench.schema.errors import InputError
from tests.commands import ovbench, stored_trials
from tests.features.llm_bench.reports import HEADER, JSON_KEYS, by_code, written

TWO_PROMPTS = '{"prompt": "one two three"}\n{"prompt": "one two three four five"}\n'


def read_reports(folder):
    """The CSV's rows above its legend, and the JSON."""
    with (folder / "r.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["model"]]
    return rows, json.loads((folder / "r.json").read_text(encoding="utf-8"))


def column(rows, name):
    return [row[name] for row in rows]


@pytest.fixture
def llm_bench(scripted_runtime, scripted_ir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Drawing takes longer than all the rest, and the test on a real model does it.
    monkeypatch.setattr(Results, "write_report", lambda self: self.folder)
    written(tmp_path, TWO_PROMPTS, "two.jsonl")

    def run(*words, exit_code=0):
        common = ["-m", scripted_ir, "-ic", 16, "-r", "r.csv", "-rj", "r.json", "--out", "out"]
        assert execute_flags(parse_flags([*map(str, [*common, *words])]), scripted_runtime) == exit_code
        return read_reports(tmp_path)

    return run


def test_the_reports_have_its_columns_keys_and_row_order(llm_bench, tmp_path, capsys):
    rows, report = llm_bench("-pf", "two.jsonl", "-n", 2)

    assert list(rows[0]) == HEADER
    assert column(rows, "iteration") == [*"001122", *["avg", "mini", "median"] * 2]
    assert column(rows, "prompt_idx") == [*"010101", *"000111"]
    assert [bool(cell) for cell in column(rows, "pretrain_time(s)")] == [True] + [False] * 11
    assert {float(cell) for cell in column(rows, "output_size")} == {16}
    # Only the process's first call is slow, and no summary row has it.
    assert list(map(float, column(rows, "1st_latency(ms)"))) == [506, 10, 6, 10, 6, 10, 6, 6, 6, 10, 10, 10]
    assert (rows[2]["generation_time(s)"], rows[2]["latency(ms)"]) == ("0.157", "9.8125")
    assert rows[2]["max_rss_mem(MiB)"] == ""

    assert list(report["metadata"]) == [
        "model",
        "framework",
        "device",
        "precision",
        "num_beams",
        "batch_size",
    ]
    results = report["perfdata"]["results"]
    assert list(results[2]) == [*JSON_KEYS, "second_token_throughput"]
    assert [(one["iteration"], one["prompt_idx"]) for one in results] == [divmod(n, 2) for n in range(6)]
    assert report["perfdata"]["results_averaged"]["first_latency"] == 8

    trials = stored_trials(tmp_path / "out")
    assert [trial["phase"] for trial in trials] == ["warm-up"] * 2 + ["measured"] * 4
    text = trials[2]["payload"]["outputs"][0]["text"]
    assert results[2]["result_md5"] == [hashlib.md5(text.encode()).hexdigest()]
    log = capsys.readouterr().out
    assert "[ INFO ] [warm-up][P1] Input text: one two three four five\n" in log
    assert "[ INFO ] [Average] P[1] Input token size: 5, 1st token latency: 10.00 ms, " in log

    keys = ("prompt_id", "trials", "input_tokens", "output_tokens", "ttft_ms", "tpot_ms", "e2e_ms")
    ours, from_csv, from_json = (
        [[row[key] for key in keys] for row in read_results(tmp_path / name).rows]
        for name in ("out", "r.csv", "r.json")
    )
    assert ours == from_csv == from_json
    from_log = read_results(written(tmp_path, log, "r.log")).rows
    assert [[row[key] for key in keys] for row in from_log] == ours


def test_by_default_only_the_warm_up_runs_and_the_result_says_so(llm_bench, tmp_path):
    rows, report = llm_bench("-ic", 1)
    assert (column(rows, "iteration"), rows[0]["2nd_avg_latency(ms)"]) == (["0"], "NA")
    assert report["perfdata"]["results"][0]["second_avg_latency"] == -1
    assert "results_averaged" not in report["perfdata"]
    assert "warm-up-only" in by_code(read_results(tmp_path / "out"))


def test_subsequent_and_end_token_stopping_do_what_they_say(llm_bench):
    rows, _ = llm_bench("-pf", "two.jsonl", "-pi", 1, 0, "-n", 1, "--subsequent", "--end_token_stopping")
    assert [(row["prompt_idx"], row["iteration"]) for row in rows[:4]] == [*zip("1100", "0101", strict=True)]
    assert column(rows[:4], "start") == sorted(column(rows[:4], "start"))
    assert column(rows[:4], "output_size") == ["4"] * 4


def test_a_batch_counts_once_and_texts_and_memory_are_written_on_request(llm_bench, tmp_path):
    rows, report = llm_bench("-p", "a b", "-bs", 4, "-n", 1, "-mc", 1, "-od", "texts")
    result = report["perfdata"]["results"][1]
    assert (result["input_size"], result["output_size"], len(result["result_md5"])) == (8, 64, 4)
    assert (result["second_avg_latency"], result["second_token_throughput"]) == (10, 400)
    assert read_results(tmp_path / "r.csv").rows[0]["total_tok_s"] == 400
    assert "imported-figure-corrected" not in by_code(read_results(tmp_path / "r.csv"))
    assert [bool(cell) for cell in column(rows[:2], "max_rss_mem(MiB)")] == [True, False]
    (asked,) = (tmp_path / "texts").glob("model_p0_bs3_pid*_input.txt")
    assert asked.read_text(encoding="utf-8") == "a b"
    assert len(list((tmp_path / "texts").glob("*_output.txt"))) == 8


def test_a_chat_has_a_row_for_each_turn_with_what_it_added(llm_bench, tmp_path):
    written(tmp_path, '{"prompt": ["a b c", "d e f g h"]}', "chat.jsonl")
    rows, _ = llm_bench("-t", "text_gen_chat", "-pf", "chat.jsonl", "-n", 1)
    assert [(row["iteration"], row["chat_idx"], row["prompt_idx"]) for row in rows[:4]] == [
        *zip("0011", "0000", "0101", strict=True)
    ]
    assert (rows[2]["input_size"], rows[2]["1st_latency(ms/token)"]) == ("3", "2.0")
    ours, theirs = (
        [(row["turn"], row["input_tokens"], row["ttft_ms"]) for row in read_results(tmp_path / name).rows]
        for name in ("out", "r.csv")
    )
    assert ours == theirs


def test_a_failed_prompt_fails_the_run_and_the_others_are_reported(llm_bench, tmp_path, capsys):
    written(tmp_path, '{"prompt": "raise"}\n{"prompt": "fine"}', "two.jsonl")
    rows, _ = llm_bench("-pf", "two.jsonl", "-n", 1, exit_code=1)
    assert set(column(rows, "prompt_idx")) == {"1"}
    assert "case-failed" in capsys.readouterr().err


def test_a_note_about_an_ignored_flag_goes_to_stderr(llm_bench, capsys):
    llm_bench("--torch_compile_backend", "openvino")
    shown = capsys.readouterr()
    assert "note: --torch_compile_backend is ignored" in shown.err
    assert "torch" not in shown.out


def test_resuming_a_finished_run_writes_the_same_reports_again(llm_bench, tmp_path):
    first = llm_bench("-n", 1)
    (tmp_path / "r.csv").unlink()
    assert llm_bench("-n", 1, "--resume") == first


@pytest.mark.parametrize(
    "words",
    [
        *(["-r", "two.jsonl"], ["-rj", "r.csv"], ["-r", "."], ["-od", "two.jsonl"], ["-r", "two.jsonl/r"]),
        *(["-rj", "out/run.json"], ["-r", "out/summary.csv"]),
    ],
)
def test_a_bad_destination_is_refused_before_measuring(llm_bench, tmp_path, words):
    with pytest.raises(InputError, match=r"overwrite|is a folder|cannot write"):
        llm_bench("-pf", "two.jsonl", *words)
    assert [path.name for path in tmp_path.iterdir()] == ["two.jsonl"]


def test_advice_names_the_flags_of_llm_bench(llm_bench, capsys):
    with pytest.raises(InputError, match=r"Lower --infer_count\.$"):
        llm_bench("-ic", 1_000_000)
    llm_bench("-ic", 64, "--json")
    findings = json.loads(capsys.readouterr().out)["findings"]
    (remedy,) = [finding["remedy"] for finding in findings if finding["code"] == "forced-length"]
    assert "--end_token_stopping" in remedy
    assert "--mode" not in remedy


def test_bare_text_is_not_blamed_on_an_option_that_was_never_typed():
    finding = finding_in_flags(raw_prompt_finding(), parse_flags(["-m", "model"]))
    assert finding.message.startswith("Without --apply_chat_template, ovbench sends bare text")
    assert finding.remedy == "Add --apply_chat_template to judge its answers."


@pytest.mark.parametrize(
    ("advice", "in_flags"),
    [
        ("Lower --batch, --beams or --max-new-tokens.", "Lower --batch_size, --num_beams or --infer_count."),
        ("Lower --depth or --max-new-tokens.", "Lower --infer_count."),
        ("Ask for 9 or more, or use --raw.", "Ask for 9 or more, or leave out --apply_chat_template."),
        ("Try --device CPU --set A_B=f32.", """Try --device CPU --load_config '{"A_B": "f32"}'."""),
        ("Add --rounds.", "Add --rounds.\nThis command lacks --rounds, which `ovbench run` has."),
        ("Try:\novbench run m --raw --batch 2", "Try:\novbench run m --raw --batch 2"),
        ("Use `ovbench run --batch 2 --raw`.", "Use `ovbench run --batch 2 --raw`."),
    ],
)
def test_options_become_flags(advice, in_flags):
    assert advice_in_flags(advice, parse_flags(["-m", "model"])) == in_flags


def test_on_a_real_model_the_prompt_is_neither_altered_nor_cached(tiny_ir, tmp_path):
    words = [
        "-ic",
        6,
        "-n",
        2,
        "-bs",
        2,
        "-p",
        "Count to ten. " * 20,
        "-np",
        70,
        "-r",
        "r.csv",
        "-rj",
        "r.json",
    ]
    done = ovbench("llm-bench", "-m", tiny_ir, *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Prefill Time: " in done.stdout

    results = read_reports(tmp_path)[1]["perfdata"]["results"]
    assert {(one["input_size"], one["output_size"], *one["result_md5"]) for one in results} == {
        (140, 12, *results[0]["result_md5"])
    }
    for one in results:
        assert 0 < one["first_infer_latency"] <= one["first_latency"]
        assert one["second_infer_avg_latency"] > 0 < one["detokenization_time"]
        assert one["second_token_throughput"] == pytest.approx(2000 / one["second_avg_latency"], rel=1e-3)
    (folder,) = (tmp_path / "results").iterdir()
    assert [row["cache"] for row in read_results(folder).rows] == ["cold"]
    assert (folder / "report.html").exists()


def test_a_template_that_the_model_lacks_is_refused(tiny_ir, tmp_path):
    model = shutil.copytree(
        tiny_ir, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja", "tokenizer*")
    )
    for file in model.glob("openvino_*tokenizer.xml"):
        file.write_bytes(re.sub(rb"<\w*chat_template [^>]*>", b"", file.read_bytes()))
    with pytest.raises(InputError, match="this model has none"):
        execute_flags(
            parse_flags(["-m", str(model), "--apply_chat_template", "--out", str(tmp_path / "out")])
        )
