"""The real command on real models."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import ovbench as api
from ovbench.cli.main import main
from tests.commands import OVBENCH, is_gone, on_a_terminal, ovbench, ovbench_json, stored_trials, wait_until
from tests.tiny_models import SMOL

ROW_KEYS = """id label model device weights threads batch prompt_id mode trials input_tokens output_tokens
finish_reason end_token_at ttft_ms tpot_ms decode_tok_s total_tok_s prefill_tok_s e2e_ms itl_p50_ms itl_p99_ms
load_s peak_rss_mb repeat_4gram loop_period loop_start text"""
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals or a pseudo-terminal")


@pytest.mark.usefixtures("smol_hf")
def test_from_a_hub_id_to_tables_and_plots(tmp_path):
    done = ovbench("run", SMOL, "--repeats", 1, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert "The capital of France is Paris." in done.stdout
    assert "forced-length" in done.stdout
    assert "trial 1 of 6" in done.stderr
    assert "\x1b" not in done.stderr + done.stdout

    (folder,) = (tmp_path / "results").iterdir()
    names = {"run.json", "trials.jsonl", "summary.csv", "trials.csv", "summary.md", "plots", "report.html"}
    assert {path.name for path in folder.iterdir()} == names | {
        ".ovbench-report",
        "overview.csv",
        "summary.xlsx",
    }
    moved = shutil.move(folder, tmp_path / "moved 结果")
    rows = {(row["prompt_id"], row["mode"]): row for row in ovbench_json("report", moved)["rows"]}
    assert all(set(ROW_KEYS.split()) <= row.keys() for row in rows.values())
    lengths = {key: (row["output_tokens"], row["end_token_at"]) for key, row in rows.items()}
    assert (lengths["capital", "eos"], lengths["capital", "fixed"]) == ((8, 8), (128, 8))
    assert (lengths["story", "eos"], rows["story", "eos"]["finish_reason"]) == ((128, None), "length")
    assert (rows["capital", "eos"]["weights"], rows["capital", "eos"]["model"]) == ("int8", SMOL)
    assert 200 < rows["capital", "eos"]["peak_rss_mb"] < 1000


def test_json_is_all_that_stdout_holds_and_report_repeats_it(tiny_ir, tmp_path):
    options = [
        "--input-tokens",
        "40,64",
        "--batch",
        2,
        "--device",
        "auto",
        "--max-new-tokens",
        5,
        "--mode",
        "fixed",
    ]
    printed = ovbench_json("run", f"mine={tiny_ir}", *options, "--rounds", 2, "--out", tmp_path / "r")
    seen = [
        (row["label"], row["device"], row["input_tokens"], row["output_tokens"]) for row in printed["rows"]
    ]
    assert seen == [("mine", "AUTO", 40, 5), ("mine", "AUTO", 64, 5)]
    assert printed["rows"][0]["total_tok_s"] == pytest.approx(2 * printed["rows"][0]["decode_tok_s"])
    assert ovbench_json("report", tmp_path / "r") == printed
    command = json.loads((tmp_path / "r" / "run.json").read_text())["command"]
    assert command[:2] + command[3:5] == ["ovbench", "run", "--input-tokens", "40,64"]


def test_the_python_api(tiny_ir, tmp_path):
    plan = api.Plan(models=tiny_ir, prompt="Hello", max_new_tokens=[2, 3], mode="fixed", repeats=1)
    results = api.run(plan, out=tmp_path / "r")
    assert list(results.frame()["output_tokens"]) == [2, 3]
    assert list(results.trial_frame()["phase"]) == ["warm-up", "measured", "measured"]
    assert api.read_results(tmp_path / "r").rows == results.rows
    assert all(getattr(api, name) for name in api.__all__)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device", "tpu"], 'no device "TPU" here. It has CPU'),
        (["-p", "  "], "prompt 1"),
        (["--repeats", "0"], "--repeats cannot be 0"),
        (["--max-new-tokens", "-5"], "--max-new-tokens cannot be -5"),
        (["--batch", "1,x"], "--batch cannot be x"),
        (["--threads", ""], "--threads"),
        (["--timeout", "nan"], "--timeout cannot be nan"),
        (["--mode", "forever"], "'fixed', 'eos' or 'both'"),
        (["--max-new-tokens", "2048"], "this model holds 2,048"),
        (["--input-tokens", "2000"], "2,000 tokens and 128 more"),
        (["--raw", "--system", "Be brief."], "--raw"),
        (["--top-k", "5"], "--temperature"),
        (["--set", "KV_CACHE_PRECISON=f16"], "nearest one is KV_CACHE_PRECISION"),
        (["--set", "KV_CACHE_PRECISION=tiny"], "refuses KV_CACHE_PRECISION=tiny"),
        (["--set", "KV_CACHE_PRECISION"], "KEY=VALUE"),
        (["--prompts", "sumarize"], "summarize"),
        (["--repeat-count", "3"], "--repeat-count"),
        (["./no/such/folder"], "no/such/folder"),
        (["--out", "a-file"], "it is a file"),
        (["--out", "a-file/below"], "cannot write results"),
        (["--threads", "1", "2"], "A list takes commas"),
        (["--weights", "int8", "int4"], "A list takes commas"),
        (["Why is the sky blue?"], "put -p before it"),
    ],
)
def test_bad_input_is_refused_with_exit_2(tiny_ir, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a-file").touch()
    assert main(["run", str(tiny_ir), *words]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("error: ")) == ("", 1)
    assert [path.name for path in tmp_path.iterdir()] == ["a-file"]


@pytest.mark.parametrize(
    ("words", "advice"), [(["run", "plan.toml"], "ovbench sweep"), (["sweep", "."], "ovbench run")]
)
def test_a_plan_and_a_model_are_sent_to_their_own_command(words, advice, capsys):
    assert main(words) == 2
    assert advice in capsys.readouterr().err


@pytest.fixture
def long_run(tiny_ir, tmp_path):
    words = ["run", tiny_ir, "-p", "Hi", "--mode", "fixed", "--max-new-tokens", 400, "--repeats", 10_000]
    command = [*OVBENCH, *map(str, words), "--out", tmp_path / "r"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as parent:
        try:
            wait_until(lambda: len(stored_trials(tmp_path / "r")) >= 3)
            yield parent, psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()


@posix_only
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_keeps_finished_trials_and_leaves_no_process(long_run, tmp_path, how):
    parent, workers = long_run
    parent.send_signal(how)
    complaint = parent.communicate(timeout=30)[1]
    assert (parent.returncode, len(workers), is_gone(workers[0])) == (130, 1, True)
    assert "Traceback" not in complaint
    assert "ovbench report" in complaint
    results = api.read_results(tmp_path / "r")
    assert results.rows[0]["trials"] >= 2
    assert "incomplete-run" in [finding["code"] for finding in results.findings]


def test_the_worker_is_light_and_ends_when_the_parent_is_killed(long_run):
    parent, (worker,) = long_run
    libraries = " ".join(mapped.path for mapped in worker.memory_maps())
    assert "openvino" in libraries
    assert not [
        name for name in ("torch", "pandas", "matplotlib", "scipy") if f"{os.sep}{name}{os.sep}" in libraries
    ]
    assert "openvino" not in " ".join(mapped.path for mapped in psutil.Process(parent.pid).memory_maps())
    parent.kill()
    assert wait_until(lambda: is_gone(worker), timeout_s=20)


@posix_only
def test_a_terminal_gets_a_progress_bar_with_an_eta(tiny_ir, tmp_path):
    options = ("--max-new-tokens", 8, "--rounds", 2, "--out", tmp_path / "r")
    with on_a_terminal("run", tiny_ir, *options) as (terminal, process):
        shown = terminal.read()
        assert process.wait() == 0
    assert "━" in shown
    assert "ETA 0:" in shown


@pytest.mark.parametrize("words", [["--help"], ["run", "--help"]])
def test_help_imports_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "ovbench", *words]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {
        "openvino",
        "torch",
        "pandas",
        "matplotlib",
        "numpy",
        "pydantic",
        "huggingface_hub",
    }


def test_devices_lists_the_cpu_with_versions():
    listed = ovbench_json("devices")
    assert listed["devices"][0]["name"] == "CPU"
    assert listed["versions"]["openvino"] in ovbench("devices").stdout


@pytest.mark.parametrize("kind", ["GPU", "NPU"])
@pytest.mark.usefixtures("smol_hf")
def test_on_a_real_device(kind, tmp_path):
    if not any(device["name"].startswith(kind) for device in ovbench_json("devices")["devices"]):
        pytest.skip(f"this machine has no {kind} that OpenVINO can use")
    options = ["--device", kind.lower(), "-p", "What is the capital of France?", "--max-new-tokens", 200]
    fixed, eos = ovbench_json("run", SMOL, *options, "--out", tmp_path / "r")["rows"]
    assert "Paris" in eos["text"]
    assert (fixed["output_tokens"], fixed["cache"]) == (200, "cold")
    assert fixed["execution_device"].startswith(kind)


def test_a_broken_model_is_marked_in_run_and_a_remedy_can_be_tried(smol_ir, tmp_path):
    broken = shutil.copytree(smol_ir, tmp_path / "broken")
    (broken / "generation_config.json").write_text('{"eos_token_id": 0}')
    options = [
        "-p",
        "What is the capital of France?",
        "--mode",
        "eos",
        "--max-new-tokens",
        12,
        "--repeats",
        1,
    ]
    printed = ovbench_json("run", broken, *options, "--out", tmp_path / "a")
    (row,) = printed["rows"]
    assert (printed["findings"][0]["code"], printed["findings"][0]["rows"]) == (
        "end-token-not-stop",
        [row["id"]],
    )
    assert (row["output_tokens"], "end-token-not-stop" in row["warnings"]) == (12, True)
    (row,) = ovbench_json("run", broken, *options, "--stop-token", "<|im_end|>", "--out", tmp_path / "b")[
        "rows"
    ]
    assert (row["output_tokens"], "end-token-not-stop" in row["warnings"]) == (8, False)


def test_a_template_file_that_the_runtime_ignores_is_marked_in_run(tiny_ir, tmp_path):
    edited = shutil.copytree(tiny_ir, tmp_path / "edited")
    (edited / "chat_template.jinja").write_text("Q: {{ messages[-1].content }} A:")
    options = ["-p", "Hi", "--mode", "fixed", "--max-new-tokens", 2, "--repeats", 1]
    (row,) = ovbench_json("run", edited, *options, "--out", tmp_path / "r")["rows"]
    assert "template-conflict" in row["warnings"]
