"""Every command on Windows, with what is particular to it. tests/emulated runs this file under Wine."""

import json
import os
import subprocess
import sys
import threading
import venv
from pathlib import Path

import psutil
import pytest

from ovbench.host import files
from ovbench.host.children import Messages, end_child, start_child
from ovbench.models.export import _move_in
from ovbench.models.recipe import MANIFEST
from ovbench.report.results import read_results
from ovbench.store.writer import ResultWriter
from tests.commands import OVBENCH, ovbench, ovbench_json, stored_trials, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "win32", reason="it is about Windows")]
ONCE = ("-p", "Größe 你好", "--max-new-tokens", 4, "--mode", "fixed", "--rounds", 1, "--repeats", 1)
# Gives the command a console of its own, and presses Ctrl-C there once its stdin is closed.
PRESS_CTRL_C = """
import ctypes, signal, subprocess, sys
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
signal.signal(signal.SIGINT, lambda *_: None)
command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
sys.stdin.read()
ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)
sys.exit(command.wait())
"""


@pytest.fixture(autouse=True)
def _in_a_chinese_folder(tmp_path, monkeypatch):
    (tmp_path / "结果 a").mkdir()
    monkeypatch.chdir(tmp_path / "结果 a")
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")


def test_every_command(check_ir):
    assert ovbench_json("export", check_ir, "--out", "模型")["weights"] == "int4"
    (row,) = ovbench_json("run", "模型", *ONCE, "--out", "r")["rows"]
    assert (row["output_tokens"], row["attention"], row["peak_rss_mb"] > 50) == (4, "PA", True)
    assert ovbench_json("report", "r")["rows"] == [row]
    assert "r" in ovbench("list").stdout.split()
    assert ovbench_json("history", ".")["results"] == ["r"]
    assert ovbench_json("cache")["exports"] == []
    assert [one["fault"] for one in ovbench_json("devices", "--check")["checks"]] == [None, None]
    Path("plan.toml").write_text("models = ['模型']\nthreads = [1, 2]", encoding="utf-8")
    assert len(ovbench_json("sweep", "plan.toml", "--dry-run")["cases"]) == 2
    assert ovbench_json("compare", "r", "r")["pairs"][0]["output_changed"] is False
    chat = ovbench_json("chat", "模型", "--max-new-tokens", 4, input="你好\nmore\n")
    assert [row["turn"] for row in chat["rows"]] == [1, 2]
    assert ovbench_json("quality", "模型", "--limit", 1, "--window", 64)["rows"][0]["scored_tokens"] == 63
    load = ovbench_json("load", "模型", "--concurrency", 2, "--requests", 4, "--max-new-tokens", 4)
    assert load["rows"][0]["completed"] == 4
    assert ovbench_json("tune", "模型", *ONCE[:4], "--budget", "1s")["rows"][0]["output_tokens"] == 4
    assert json.loads(ovbench("doctor", "模型", "--json").stdout)["findings"][0]["code"] == "broken-weights"
    assert ovbench("llm-bench", "-m", "模型", "-p", "Hi", "-ic", 4, "-n", 1, "-r", "old.csv").returncode == 0
    assert read_results("old.csv").rows[0]["output_tokens"] == 4
    assert ovbench("fleet", "certificates", "keys").returncode == 0


def test_a_cp1252_console_gets_the_table_and_no_traceback(check_ir, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    done = subprocess.run(
        [*OVBENCH, "run", f"模型={check_ir}", *map(str, ONCE)], capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "tokens/s" in done.stdout.decode("cp1252")


@pytest.mark.parametrize("how", ["kill the worker", "kill the parent", "ctrl-c"])
def test_a_stopped_run_leaves_no_process_and_resumes(check_ir, how):
    words = ["run", str(check_ir), "-p", "Hi", "--mode", "fixed", "--max-new-tokens", "1500", "--rounds", "1"]
    words += ["--repeats", "4", "--out", "r"]
    pressing = [sys.executable, "-c", PRESS_CTRL_C] if how == "ctrl-c" else []
    console = subprocess.CREATE_NEW_CONSOLE if pressing else 0
    with subprocess.Popen(
        [*pressing, *OVBENCH, *words], stdin=subprocess.PIPE, creationflags=console
    ) as command:
        wait_until(lambda: len(stored_trials(Path("r"))) >= 2)
        family = psutil.Process(command.pid).children(recursive=True)
        if how == "kill the worker":
            max(family, key=lambda process: process.memory_info().rss).kill()
        elif how == "kill the parent":
            command.kill()
    assert command.returncode == (130 if pressing else 1)
    assert psutil.wait_procs(family, timeout=30)[1] == []
    (row,) = ovbench_json(*words, "--resume")["rows"]
    assert row["trials"] == 4


def test_a_held_run_json_loses_nothing(run_scripted, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "PATIENCE_S", 0.2)
    start, held = ResultWriter.start, []

    def start_and_hold(writer, record):
        start(writer, record)
        held.append((writer.folder / "run.json").open("rb"))

    with monkeypatch.context() as patch:
        patch.setattr(ResultWriter, "start", start_and_hold)
        results = run_scripted()
    held[0].close()
    assert (results.ok, [row["trials"] for row in results.rows]) == (True, [3, 3])
    assert (
        "held run.json open" in next(one for one in results.findings if one["code"] == "file-held")["message"]
    )
    assert "file-held" not in {one["code"] for one in run_scripted(resume=True).findings}
    assert json.loads((tmp_path / "out" / "run.json").read_bytes())["status"] == "complete"


def test_a_table_that_is_open_is_named_and_the_rest_is_written(run_scripted, monkeypatch):
    monkeypatch.setattr(files, "PATIENCE_S", 0.2)
    folder = (results := run_scripted()).write_report()
    (folder / "report.html").unlink()
    with (
        (folder / "summary.csv").open("rb"),
        pytest.warns(UserWarning, match="summary.csv is open in another"),
    ):
        results.write_report()
    assert (folder / "report.html").stat().st_size > 1000


def test_a_file_that_is_held_for_a_moment_is_waited_for():
    Path("a").write_bytes(b"old")
    threading.Timer(0.5, Path("a").open("rb").close).start()  # noqa: SIM115
    files.write_atomically(Path("a"), "new")
    assert Path("a").read_bytes() == b"new"


def test_an_export_that_is_being_scanned_is_not_lost(monkeypatch):
    monkeypatch.setattr(files, "PATIENCE_S", 0.2)
    Path("made").mkdir()
    for name in (MANIFEST, "weights"):
        Path("made", name).write_bytes(b"1")
    # Wine, unlike Windows, renames a folder with an open file in it.
    monkeypatch.setattr(Path, "rename", lambda *_: (_ for _ in ()).throw(PermissionError()))
    _move_in(Path("made"), Path("kept"))
    assert sorted(os.listdir("kept")) == [MANIFEST, "weights"]  # noqa: PTH208


def test_the_interpreter_under_a_launcher_is_gone_too():
    venv.create("env", system_site_packages=True)
    code = "import time; held = open('held', 'wb'); print('{\"ready\": 1}', flush=True); time.sleep(60)"
    Path("holder.py").write_text(code, encoding="utf-8")
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    child = start_child(
        "holder", **streams, environment={"PYTHONPATH": "."}, python=r"env\Scripts\python.exe"
    )
    assert Messages(child).next()
    (interpreter,) = psutil.Process(child.pid).children()
    end_child(child)
    assert not interpreter.is_running()
    Path("held").unlink()
