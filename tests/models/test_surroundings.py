"""Awkward names, a console without Chinese, a working directory that is not ours, and no network."""

import errno
import io
import os
import socket
import subprocess

from huggingface_hub import constants

from ovbench import read_results
from ovbench.cli.console import print_table
from ovbench.cli.main import main
from tests.commands import OVBENCH
from tests.models.common import get


def test_all_at_once(hub, tiny_ir, ir_copy, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "下载 hub"))
    hub.add("acme/tiny-ov", tiny_ir)
    get("acme/tiny-ov")
    model, here, out = ir_copy.rename(tmp_path / "我的 模型"), tmp_path / "工作 目录", tmp_path / "结果 一"
    here.mkdir()
    (here / "提示 词.txt").write_text("你好，世界", encoding="utf-8")
    written_at = here.stat().st_mtime_ns
    words = ["--prompts", "提示 词.txt", "--mode", "fixed", "--max-new-tokens", "8", "--rounds", "1"]
    with socket.socket() as closed:
        # Bound, so that nobody else gets the port, and not listening.
        closed.bind(("127.0.0.1", 0))
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "0",
            "PYTHONIOENCODING": "cp1252",
        }
        command = [*OVBENCH, "run", "acme/tiny-ov", model, *words, "--out", out]
        done = subprocess.run(
            command, capture_output=True, encoding="cp1252", cwd=here, env=os.environ | variables, check=False
        )
    assert done.returncode == 0, done.stderr
    assert "using the cached revision aaaaaaa" in done.stderr
    assert r"\u6211\u7684 \u6a21\u578b" in done.stdout
    assert [(row["label"], row["trials"]) for row in read_results(out).rows] == [
        ("tiny-ov", 3),
        ("我的 模型", 3),
    ]
    assert "你好，世界" in (out / "report.html").read_text(encoding="utf-8")
    assert here.stat().st_mtime_ns == written_at


def test_columns_stay_in_line_where_characters_are_spelled_out(monkeypatch):
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    print_table(["case", "±"], [["模型", "1"], ["größer", "2"]], right=["±"])
    stream.seek(0)
    head, _, *rows = stream.read().splitlines()
    assert [head, *rows] == ["case         |±", r"\u6a21\u578b |1", "größer       |2"]


def test_a_read_only_working_directory_is_refused_with_the_way_out(tiny_ir, tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "mkdir", refuse)
    assert main(["run", str(tiny_ir)]) == 2
    assert "Read-only file system.\nGive --out a folder" in capsys.readouterr().err
