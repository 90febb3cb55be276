"""Made-up reports in the formats of llm_bench and llama-bench, so that every figure is known."""

import csv
import io
import json

from ovbench import read_results

HEADER = [
    *("iteration", "model", "framework", "device", "pretrain_time(s)", "initial_sys_mem(MiB)"),
    *("initial_rss_mem(MiB)", "compile_max_rss_mem(MiB)", "compile_max_sys_mem(MiB)"),
    *("compile_max_increase_rss_mem(MiB)", "compile_max_increase_sys_mem(MiB)", "input_size", "infer_count"),
    *("generation_time(s)", "output_size", "latency(ms)", "1st_latency(ms)", "2nd_avg_latency(ms)"),
    *("precision", "max_rss_mem(MiB)", "max_sys_mem(MiB)", "max_increase_rss_mem(MiB)"),
    *("max_increase_sys_mem(MiB)", "prompt_idx", "chat_idx", "1st_infer_latency(ms)"),
    *("2nd_infer_avg_latency(ms)", "num_beams", "batch_size", "tokenization_time", "detokenization_time"),
    *("result_md5", "start", "end"),
]
JSON_KEYS = {
    "iteration": "iteration",
    "input_size": "input_size",
    "infer_count": "infer_count",
    "output_size": "output_size",
    "generation_time": "generation_time(s)",
    "latency": "latency(ms)",
    "first_latency": "1st_latency(ms)",
    "second_avg_latency": "2nd_avg_latency(ms)",
    "first_infer_latency": "1st_infer_latency(ms)",
    "second_infer_avg_latency": "2nd_infer_avg_latency(ms)",
    **{key: key for key in ("tokenization_time", "detokenization_time", "prompt_idx", "chat_idx")},
    **{key: key for key in ("result_md5", "start", "end")},
}
"""The keys of a result in their order, each with its column."""


def line(number, ttft_ms=120.5, step_ms=12.25, inputs=40, outputs=32, batch=1, **cells):
    """As llm_bench writes it with GenAI, which divides a step's time by the batch."""
    whole_ms = ttft_ms + step_ms * (outputs - 1)
    return {
        "iteration": number,
        "model": "wren-1b",
        "framework": "ov",
        "device": "cpu",
        "pretrain_time(s)": "" if number or cells.get("prompt_idx") else 2.75,
        "input_size": inputs * batch,
        "infer_count": outputs,
        "generation_time(s)": round(whole_ms / 1000, 5),
        "output_size": outputs * batch,
        "latency(ms)": round(whole_ms / outputs, 5),
        "1st_latency(ms)": ttft_ms,
        "2nd_avg_latency(ms)": round(step_ms / batch, 5) if outputs > 1 else "NA",
        "prompt_idx": 0,
        "num_beams": 1,
        "batch_size": batch,
        "tokenization_time": 0.625,
        "result_md5": [f"{number:032x}"] * batch,
        "start": f"2026-01-02T03:04:{number:02}.500000",
    } | cells


def one_run(**figures):
    """A slow warm-up, and three iterations of which the median is the default of `line`."""
    return [line(0, **figures | {"ttft_ms": 1450.5}), *(line(number, **figures) for number in (1, 2, 3))]


def csv_text(lines, header=HEADER, **dialect):
    average = lines[-1] | {"iteration": "avg", "1st_latency(ms)": 999.5}
    text = io.StringIO()
    writer = csv.DictWriter(text, header, extrasaction="ignore", **dialect)
    writer.writeheader()
    writer.writerows([*lines, average, {}, {"iteration": "latency: a note, with 2 figures in 1 cell"}])
    return text.getvalue()


def json_text(lines):
    metadata = {key: lines[0].get(key, "") for key in ("model", "framework", "device", "precision")}
    results = [
        {key: -1 if one.get(column) == "NA" else one.get(column, "") for key, column in JSON_KEYS.items()}
        for one in lines
    ]
    return json.dumps(
        {
            "metadata": metadata | {key: lines[0][key] for key in ("num_beams", "batch_size")},
            "perfdata": {"compile_time": lines[0]["pretrain_time(s)"], "results": results},
        }
    )


def llama_test(n_prompt, n_gen, time_ms, **fields):
    return {
        "build_commit": "abc1234",
        "build_number": 9000,
        "cpu_info": "Some CPU",
        "backends": "CPU",
        "model_filename": "models/wren-Q8_0.gguf",
        "model_type": "llama 1B Q8_0",
        "n_threads": 4,
        "n_batch": 2048,
        "n_prompt": n_prompt,
        "n_gen": n_gen,
        "n_depth": 0,
        "test_time": "2026-01-02T03:04:05Z",
        "avg_ts": 1.5,
        "samples_ns": [round(time_ms * scale * 1e6) for scale in (0.9, 1, 1.5)],
    } | fields


def written(folder, text, name="report.csv", encoding="utf-8"):
    (folder / name).write_text(text, encoding=encoding, newline="")
    return folder / name


def imported(folder, text, **how):
    return read_results(written(folder, text, **how))


def by_code(results):
    return {finding["code"]: finding for finding in results.findings}
