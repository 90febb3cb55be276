"""The tests of what differs on Windows, run by Windows Python under Wine."""

import subprocess
from xml.etree import ElementTree

import pytest

from tests.commands import ROOT

pytestmark = pytest.mark.slow
# Of these, the quick tests run. What only computes is the same on every system, and is not here.
DIFFERS_ON_WINDOWS = (
    # Processes, their pipes, and the counters of the machine
    "tests/runner/test_launch.py",
    "tests/runner/test_run.py",
    "tests/runner/test_sensors.py",
    "tests/analysis/test_noise.py",
    # Locks, renames, links, and the names that a file may have
    "tests/store",
    "tests/runner/test_resume_plan.py",
    "tests/report/test_files.py",
    "tests/features/llm_bench/test_destinations.py",
    # Paths with drives and backslashes
    "tests/inputs/test_plan_paths.py",
    "tests/inputs/test_pictures.py",
    "tests/models/test_locate.py",
    "tests/features/fleet/test_received.py",
    # Encodings, line ends, the console, and the quoting of commands
    "tests/inputs/test_text.py",
    "tests/inputs/test_spreadsheets.py",
    "tests/features/llm_bench/test_log.py",
    "tests/features/profile/test_command.py",
    "tests/cli",
    # Sockets, the event loop and its timer
    "tests/features/servers/test_stream.py",
    "tests/features/load/test_generator.py",
    "tests/features/load/test_workflow.py",
    "tests/features/fleet/test_trust.py",
    # Libraries that are built for each system: FFmpeg, and NumPy under the stored figures
    "tests/pipelines/test_speech.py",
    "tests/release/test_promises.py",
    "tests/release/test_snapshots.py",
)
# Under Wine, Python does not start with a file as its stdout.
LEFT_OUT = "tests/features/fleet/test_trust.py::test_insecure_needs_no_keys"


@pytest.mark.parametrize(
    "chosen",
    [["tests/test_on_windows.py"], [*DIFFERS_ON_WINDOWS, "-m", "not slow", f"--deselect={LEFT_OUT}"]],
    ids=["commands", "parts"],
)
def test_on_windows(windows_python, tmp_path, chosen):
    command = [*windows_python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *chosen]
    # Wine's services would keep a pipe open, and Python does not start there with a file as its stdout.
    silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    report = tmp_path / "report.xml"
    done = subprocess.run([*command, f"--junitxml=Z:{report}"], cwd=ROOT, **silent, timeout=3000, check=False)
    suite = ElementTree.parse(report).find("testsuite")
    faults = [fault.text for tag in ("failure", "error") for fault in suite.iter(tag)]
    assert done.returncode == 0, "\n\n".join(faults)
    assert int(suite.get("tests")) > 10 * int(suite.get("skipped"))
