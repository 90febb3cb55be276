"""Reports of llm_bench and llama-bench as rows."""

import json
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovbench import read_results
from ovbench.features.llm_bench.csv_reader import read_number
from ovbench.schema.errors import InputError
from tests.commands import program
from tests.features.llm_bench.reports import (
    HEADER,
    by_code,
    csv_text,
    imported,
    json_text,
    line,
    llama_test,
    one_run,
    written,
)

PLAIN = csv_text(one_run())
FIGURES = {
    "source": "llm_bench",
    "label": "wren-1b (llm_bench)",
    "device": "CPU",
    "trials": 3,
    "input_tokens": 40,
    "output_tokens": 32,
    "ttft_ms": 120.5,
    "tpot_ms": 12.25,
    "e2e_ms": pytest.approx(500.25, abs=0.001),
    "load_s": 2.75,
    "first_request_ttft_ms": 1450.5,
}
both_formats = pytest.mark.parametrize("write", [csv_text, json_text])


def with_decimal_commas(text):
    return re.sub(r"(?<=\d)\.(?=\d)", ",", text)


def picked(row, keys):
    return {key: row[key] for key in keys}


@both_formats
def test_a_report_is_marked_with_its_source_and_what_it_lacks(tmp_path, write):
    results = imported(tmp_path, write(one_run()), name="no-extension")
    (row,) = results.rows
    assert picked(row, FIGURES) == FIGURES
    assert {row[key] for key in ("text", "weights", "itl_p99_ms", "repeat_4gram", "cache", "threads")} == {
        None
    }
    assert list(by_code(results)) == ["imported-result"]
    assert "output text" in by_code(results)["imported-result"]["evidence"]["lacks"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PLAIN, "utf-8-sig"),
        (csv_text(one_run(), delimiter="\t"), "utf-16"),
        (csv_text(one_run(), quoting=1), "utf-8"),
        (with_decimal_commas(csv_text(one_run(), delimiter=";")), "cp1252"),
        (with_decimal_commas(csv_text(one_run(), delimiter=";")).replace("1450,5", "1.450,5"), "utf-8"),
        (PLAIN.replace("1450.5", '"1,450.50"'), "utf-8"),
        ("sep=,\nMarch results,,\n\n" + PLAIN, "utf-8"),
        (re.sub(r",+\r\n", "\n", PLAIN), "utf-8"),
        (csv_text(one_run(notes="hot, loud,\nslow, odd"), header=["notes", *reversed(HEADER)]), "utf-8"),
        (csv_text(one_run()[::-1]), "utf-8"),
        (csv_text(one_run(start="1/2/2026 3:04", chat_idx="#N/A")), "utf-8"),
        (PLAIN + PLAIN, "utf-8"),
    ],
    ids=[
        *("bom", "unicode text", "all quoted", "german", "german thousands", "thousands", "title"),
        *("short rows", "moved columns", "sorted", "local dates", "pasted twice"),
    ],
)
def test_a_csv_that_went_through_a_spreadsheet_reads_the_same(tmp_path, text, encoding):
    (row,) = imported(tmp_path, text, encoding=encoding).rows
    assert picked(row, FIGURES) == FIGURES


@settings(max_examples=50)
@given(st.integers(0, 10**12), st.sampled_from([".,", ",.", ", ", ".'"]), st.booleans())
def test_a_number_comes_back_from_any_spelling(thousandths, marks, grouped):
    cell = format(thousandths / 1000, ",.3f" if grouped else ".3f").translate(str.maketrans(".,", marks))
    assert read_number(cell, marks[0]) == thousandths / 1000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2\n", "no benchmark report"),
        (",".join(HEADER), "holds no measurement"),
        (PLAIN.replace("12.25", "12. Dez"), r'line 2: 2nd_avg_latency\(ms\) is "12. Dez"'),
        (PLAIN.replace("120.5", '"120,5"'), "writes numbers in two ways"),
        (PLAIN.replace("120.5", "120500"), "line 3 contradicts itself"),
        (PLAIN.replace("\n2,", "\ntwo,"), 'line 4: the iteration is "two"'),
        (PLAIN.replace("\n2,wren", '\n2,"wren'), "quote"),
        (PLAIN.replace("precision", "model"), "two columns"),
        (csv_text(one_run(output_size="")), "output_size is missing"),
        (csv_text(one_run(batch_size=0)), 'batch_size is "0'),
        (csv_text([line(1, chat_idx=0, prompt_idx=1, ttft_ms=1.5, inputs=1)]), "lacks a turn"),
        (PLAIN + csv_text([line(0, model="auk")]), "only warm-ups of auk"),
        (json_text(one_run())[:-20], "damaged JSON"),
        (json_text(one_run(model="\ud800")), "damaged JSON.*surrogates"),
        ('{"perfdata": {}}', "lacks the metadata"),
        ('{"hello": 1}', "not that of llm_bench"),
        (json.dumps([llama_test(0, 0, 5)]), "both 0"),
        (json.dumps([llama_test(8, 0, 0)]), "test 1: samples_ns"),
    ],
    ids=lambda value: value[:25],
)
def test_a_damaged_report_is_refused_with_the_place(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        imported(tmp_path, text)


@both_formats
def test_its_batch_throughput_is_corrected(tmp_path, write):
    results = imported(tmp_path, write(one_run(batch=4, step_ms=20.0)))
    expected = {"batch": 4, "input_tokens": 40, "tpot_ms": 20, "decode_tok_s": 50, "total_tok_s": 200}
    assert picked(results.rows[0], expected) == expected
    assert by_code(results)["imported-figure-corrected"]["evidence"]["claimed_tok_s"] == [800]


@both_formats
def test_a_step_of_prompt_lookup_is_not_taken_for_a_token(tmp_path, write):
    eight_steps = line(1, step_ms=10.0, outputs=41, infer_count=9) | {"2nd_avg_latency(ms)": 50.0}
    results = imported(tmp_path, write([eight_steps]))
    assert results.rows[0]["tpot_ms"] == 10
    assert by_code(results)["imported-figure-corrected"]["evidence"]["claimed_tok_s"] == [20]


def test_the_overhead_of_a_short_call_is_not_taken_for_decoding(tmp_path):
    results = imported(tmp_path, csv_text([line(1, outputs=2) | {"2nd_avg_latency(ms)": 9.5}]))
    assert (results.rows[0]["tpot_ms"], list(by_code(results))) == (9.5, ["imported-result"])


@both_formats
def test_one_token_has_no_decode_speed(tmp_path, write):
    (row,) = imported(tmp_path, write(one_run(outputs=1))).rows
    assert (row["ttft_ms"], row["tpot_ms"], row["decode_tok_s"]) == (120.5, None, None)


@pytest.mark.parametrize(("ttft_ms", "cached"), [(14.5, True), (840.5, False)])
def test_a_prompt_from_the_cache_is_pointed_out(tmp_path, ttft_ms, cached):
    text = csv_text(one_run(inputs=470, ttft_ms=ttft_ms, result_md5=["a" * 32]))
    assert ("imported-prompt-cached" in by_code(imported(tmp_path, text))) == cached


@both_formats
def test_joined_reports_are_rounds_and_other_models_stay_apart(tmp_path, write):
    text = write(one_run()) + write(one_run(step_ms=12.75)) + write(one_run(precision="INT4"))
    assert [(row["label"], row["processes"], row["tpot_ms"]) for row in imported(tmp_path, text).rows] == [
        ("wren-1b (llm_bench)", 2, pytest.approx((12.25 * 12.75) ** 0.5)),
        ("wren-1b INT4 (llm_bench)", 1, 12.25),
    ]


@pytest.mark.parametrize("write", [json.dumps, lambda tests: "\n".join(map(json.dumps, tests))])
def test_each_kind_of_llama_bench_test_gives_only_what_it_timed(tmp_path, write):
    tests = [llama_test(64, 0, 200), llama_test(0, 16, 160), llama_test(64, 16, 400)]
    results = imported(tmp_path, write([*tests, llama_test(64, 0, 250, n_depth=100)]))
    keys = ("prompt_id", "input_tokens", "ttft_ms", "prefill_tok_s", "decode_tok_s", "e2e_ms")
    assert {tuple(row[key] for key in keys) for row in results.rows} == {
        ("pp64", 64, 200, 320, None, None),
        ("tg16", 0, None, None, 100, None),
        ("pp64+tg16", 64, None, None, None, 400),
        ("pp64", 164, 250, 256, None, None),
    }
    assert {(row["source"], row["weights"], row["threads"]) for row in results.rows} == {
        ("llama-bench", "Q8_0", 4)
    }
    assert "random token ids" in by_code(results)["imported-result"]["message"]


def test_llama_bench_settings_make_cases_of_their_own(tmp_path):
    tests = [
        llama_test(0, 16, 160),
        llama_test(0, 16, 80, n_batch=512, backends="Blas, RPC", cpu_info=None),
        llama_test(0, 16, 40, backends="SYCL"),
    ]
    rows = imported(tmp_path, json.dumps(tests)).rows
    assert len({row["case"] for row in rows}) == 3
    assert {(row["device"], row["decode_tok_s"]) for row in rows} == {
        ("CPU", 100),
        ("CPU", 200),
        ("SYCL", 400),
    }


def test_the_real_llama_bench_is_read(tiny_gguf, tmp_path):
    command = [
        program("llama-bench"),
        "-m",
        tiny_gguf,
        "-p",
        "8",
        "-n",
        "4",
        "-r",
        "1",
        "-t",
        "1",
        "-o",
        "json",
    ]
    text = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=300).stdout
    reading, writing = read_results(written(tmp_path, text, "real.json")).rows
    stated = [test["avg_ts"] for test in json.loads(text)]
    assert [reading["prefill_tok_s"], writing["decode_tok_s"]] == pytest.approx(stated)
