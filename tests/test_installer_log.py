"""A failed installer's last lines are shown, and no login of an index or a proxy."""

import subprocess
import sys
from pathlib import Path

import pytest

from ovbench.host.installer_log import ending

START = Path(__file__).parents[1] / "start.py"


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("Looking in indexes: ann:hunter2@host/simple", "Looking in indexes: ***:***@host/simple"),
        ("Location 'hunter2@host/simple/' is ignored", "Location '***@host/simple/' is ignored"),
        ("Failed to parse: http://ann:hunter2@host:80x", "Failed to parse: http://***:***@host:80x"),
        ("invalid value 'http://a:hun#t@er2@host' for", "invalid value 'http://***:***#***@***@host' for"),
    ],
)
def test_a_login_is_hidden(printed, shown):
    assert ending(printed) == shown


@pytest.mark.parametrize(
    "line",
    [
        'File "/opt/python@3.11/lib/x.py", line 3',
        r"Denied: 'C:\Users\ann@corp\x'",
        "Collecting ovbench @ file:///home/ann@corp/ovbench",
    ],
)
def test_a_path_is_no_login(line):
    assert ending(line) == line


def test_a_part_of_a_password_is_hidden_where_its_address_is_cut_off():
    lines = ["Looking in indexes: http://ann:hunter/2@host", *["a frame"] * 20, "Port is no number: 'hunter'"]
    assert ending("\n".join(lines)).splitlines() == [*["a frame"] * 14, "Port is no number: '***'"]


def test_a_proxys_login_is_hidden_without_its_address(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://ann:hunter2@127.0.0.1")
    assert ending("407 hunter2 is wrong") == "407 *** is wrong"


def test_start_hides_a_login_in_its_message_and_its_log_with_no_library_installed(tmp_path):
    log = tmp_path / "install.log"
    log.write_text("Looking in indexes: ann:hunter2@host\n", encoding="utf-8")
    script = (
        "import pathlib, runpy, sys; "
        "print(runpy.run_path(sys.argv[1])['failure_message'](pathlib.Path(sys.argv[2])))"
    )
    said = subprocess.check_output([sys.executable, "-I", "-S", "-c", script, START, log])
    assert said.splitlines()[0] == b"Looking in indexes: ***:***@host"
    assert log.read_text(encoding="utf-8") == "Looking in indexes: ***:***@host\n"
