"""llm_bench's console log reads like its CSV, and reports of other tasks are not taken for text."""

from itertools import chain, zip_longest

import pytest

from ovbench.schema.errors import InputError
from tests.features.llm_bench.reports import csv_text, imported, json_text, line, one_run

KEYS = ("label", "device", "trials", "batch", "beams", "turn", "input_tokens", "output_tokens", "load_s")
TIMES = ("ttft_ms", "tpot_ms", "e2e_ms", "generation_peak_rss_mb")


def log_text(lines, task="text_gen"):
    first = lines[0]
    texts = [
        f"==SUCCESS FOUND==: use_case: {task}, model_type: llama, model_Name: {first['model']}",
        "The num_beams is 1, avoid to use the CPU cores",
        rf"Model path=C:\{first['model']}\{first.get('precision', '')}, openvino runtime version: 2026.4",
        "Pipeline initialization time: 2.75s",
        f"Numbeams: {first['num_beams']}, prompt nums: 1",
    ]
    for one in lines:
        chat, batch = f"[C{one['chat_idx']}]" if "chat_idx" in one else "", one["batch_size"]
        unit = f"ms/{batch}tokens" if batch > 1 else "ms/token"
        said = [
            f"Input token size: {one['input_size']}, Output size: {one['output_size']}, "
            f"Infer count: {one['infer_count']}, Generation Time: {one['generation_time(s)']:.2f}s, "
            f"Latency: {one['latency(ms)']:.4f} {unit}",
            f"First token latency: {one['1st_latency(ms)']:.2f} ms, "
            f"other tokens latency: {one['2nd_avg_latency(ms)']:.2f} {unit}, len of input tokens: 1 * 1",
            *([f"Max rss memory cost: {peak:.2f}MBytes, "] if (peak := one.get("max_rss_mem(MiB)")) else []),
            f"Result MD5:{one['result_md5']}",
            "Generated: Output size: 3, Latency: 1.0 ms/token\nand Generation Time: 9.00s",
            f"start: {one['start']}, end: {one['start']}",
        ]
        texts += [f"[{one['iteration'] or 'warm-up'}]{chat}[P{one['prompt_idx']}] {text}" for text in said]
    return "".join(f"[ INFO ] {text}\n" for text in texts) + AVERAGE


AVERAGE = "[ INFO ] [Average] P[0] Input token size: 40, 1st token latency: 999.00 ms\n"
LOG = log_text(one_run())
LINES = LOG.splitlines(keepends=True)


def figures(results):
    return [[row[key] for key in (*KEYS, *TIMES, "processes")] for row in results.rows]


def same(tmp_path, log, table, **how):
    expected = [pytest.approx(row, abs=0.01) for row in figures(imported(tmp_path, table))]
    return figures(imported(tmp_path, log, **how)) == expected


@pytest.mark.parametrize(
    "lines",
    [
        one_run(),
        one_run(batch=4, step_ms=20.0),
        one_run(num_beams=2, precision="INT4", **{"max_rss_mem(MiB)": 512.25}),
        [line(n, prompt_idx=index, inputs=40 + index) for n in range(3) for index in (0, 2)],
        [line(n, chat_idx=0, prompt_idx=turn, inputs=1) for n in range(3) for turn in (0, 1)],
    ],
    ids=["plain", "batch", "settings", "prompts", "chat"],
)
def test_a_log_reads_like_the_csv(tmp_path, lines):
    assert same(tmp_path, log_text(lines), csv_text(lines))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (LOG.replace("\n", "\r\n"), "utf-16"),
        ("".join(f"2026-01-02T03:04:05.1234567Z {one}" for one in LOG.splitlines(keepends=True)), "utf-8"),
        (LOG.replace("[ INFO ]", "[03:04:05] \x1b[32m[ INFO ]\x1b[0m"), "utf-8"),
        (f"It is slow, see:\n```\n$ python benchmark.py\n{LOG}```\nThanks", "utf-8"),
        (LOG + LOG, "utf-8"),
        ("".join(text + text for text in LINES), "utf-8"),
        ("".join(f"{text}12:00:01 {text}" for text in LINES), "utf-8"),
        ("".join(2 * "".join(LINES[at : at + 14]) for at in range(0, len(LINES), 14)), "utf-8"),
        ("".join(LINES[:19]) + LOG, "utf-8"),
        ("".join(LINES[17:]) + LOG, "utf-8"),
        (LOG + "".join(LINES[17:]), "utf-8"),
    ],
    ids=[
        "powershell",
        "timestamps",
        "colours",
        "in a message",
        "twice",
        "each line twice",
        "two handlers",
        "each buffer twice",
        "its start and then all",
        "its end and then all",
        "all and then its end",
    ],
)
def test_a_pasted_log_reads_the_same(tmp_path, text, encoding):
    assert same(tmp_path, text, csv_text(one_run()), encoding=encoding)


def test_runs_in_one_log_are_rounds_or_cases(tmp_path):
    runs = [one_run(), one_run(step_ms=12.75), one_run(model="auk")]
    assert same(tmp_path, "".join(map(log_text, runs)), "".join(map(csv_text, runs)))


@pytest.mark.parametrize("model", ["auk", "wren-1b"])
@pytest.mark.parametrize("prompt", [0, 1])
def test_two_runs_that_share_a_log_are_read_rightly_or_refused(tmp_path, model, prompt):
    other = one_run(model=model, step_ms=30.5, ttft_ms=200.5, prompt_idx=prompt)
    other_log = log_text(other).replace("2.75s", "3.50s")
    expected = figures(imported(tmp_path, LOG + other_log))
    other_lines = other_log.splitlines(keepends=True)
    causes = []
    for head_start in range(len(LINES)):
        pairs = zip_longest(LINES[head_start:], other_lines, fillvalue="")
        text = "".join([*LINES[:head_start], *chain.from_iterable(pairs)])
        try:
            assert figures(imported(tmp_path, text)) == expected
        except InputError as error:
            causes.append(error.cause)
    assert all("several runs are mixed" in cause for cause in causes)
    # Once the first run's last latencies are written, what is left of it cannot be mistaken.
    assert 20 < len(causes) < len(LINES)


OTHER = log_text(one_run(model="auk", step_ms=30.5)).splitlines(keepends=True)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (LINES[5:] + OTHER[5:], "line 26: iteration 0 comes again with other figures"),
        (LINES[:1] + OTHER[:1] + LINES[1:] + OTHER[1:], "parted from the start of their run"),
        (
            LINES[:5] + log_text(one_run(model="auk", prompt_idx=1)).splitlines(keepends=True) + LINES[5:],
            "more prompts than it states",
        ),
        (LINES[:17] + OTHER[:5] + LINES[17:], "line 23: iteration 2 of one run comes after the start"),
    ],
    ids=[
        "without their starts",
        "one loads while the other runs",
        "both load first",
        "one dies while the other runs",
    ],
)
def test_iterations_are_not_given_to_another_run(tmp_path, lines, cause):
    with pytest.raises(InputError, match=cause):
        imported(tmp_path, "".join(lines))


def test_a_run_that_died_before_its_warm_up_costs_the_next_nothing(tmp_path):
    assert same(tmp_path, "".join(OTHER[:5]) + LOG, csv_text(one_run()))


def test_a_log_that_is_cut_anywhere_gives_only_whole_iterations(tmp_path):
    log = log_text(one_run(batch=16, step_ms=20.0))
    begins, ends = log.index("[ INFO ] [3]"), log.index("Result", log.index("[ INFO ] [3]"))
    second = log.index("[ INFO ] [1]")
    parts = [
        *(log[:at] for at in range(begins, ends, 7)),
        *(log[at:] for at in range(second, second + 200, 31)),
    ]
    for part in parts:
        (row,) = imported(tmp_path, part).rows
        assert (row["batch"], row["ttft_ms"], row["tpot_ms"]) == (16, 120.5, 20)
        assert row["trials"] in (2, 3)
    assert (row["label"], row["device"], row["load_s"]) == ("unknown (llm_bench)", "unknown", None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (AVERAGE, "holds no measurement"),
        (LOG.replace("12.25", "12.\n25", 1), "line 6: this iteration lacks a latency"),
        (LOG.replace("120.50", "12050"), "contradicts itself"),
        (LOG + log_text(one_run(), "text_embed"), "holds a run of text_embed"),
        ("[ INFO ] [1][P0] Input token size: 7, Infer count: 1, Generation Time: 0.01s\n", "as in embedding"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_log_that_cannot_be_read_rightly_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        imported(tmp_path, text)


@pytest.mark.parametrize("write", [csv_text, json_text])
@pytest.mark.parametrize(
    ("cells", "task"),
    [
        ({"input_size": "", "latency(ms)": ""}, "speech to text"),
        ({"output_size": ""}, "embedding or reranking"),
        ({"latency(ms)": "", "1st_latency(ms)": "NA", "2nd_avg_latency(ms)": "NA"}, "text to speech"),
    ],
)
def test_the_report_of_another_task_is_refused(tmp_path, write, cells, task):
    with pytest.raises(InputError, match=f"as in {task}, and only reports of text generation"):
        imported(tmp_path, write([one | cells for one in one_run()]))


def test_a_vision_language_run_is_marked(tmp_path):
    table = csv_text(one_run()) + "tokenization_time: a note\n"
    texts = (log_text(one_run(), "visual_text_gen"), table, table + "input_size: a note\n")
    labels = [imported(tmp_path, text).rows[0]["label"] for text in texts]
    assert labels == ["wren-1b (llm_bench, vision)"] * 2 + ["wren-1b (llm_bench)"]
