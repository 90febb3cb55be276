"""The quick tier and tests/test_on_windows.py, run by Windows Python under Wine."""

import subprocess
from xml.etree import ElementTree

import pytest

from tests.commands import ROOT

pytestmark = pytest.mark.slow
LEFT_OUT = (
    # Wine takes six minutes for these, which mostly start processes or write files.
    "tests/features/doctor/test_dialects.py",
    "tests/features/load/test_streams.py",
    "tests/features/servers/test_runs.py",
    "tests/inputs/test_properties.py",
    # Under Wine, Python does not start with a file as its stdout.
    "tests/features/fleet/test_trust.py::test_insecure_needs_no_keys",
    # It needs the export extra, which is not installed there.
    "tests/release/test_install.py::test_what_is_imported_and_what_is_declared_agree",
    # It needs the library of import-linter, which is not installed there either.
    "tests/test_import_circles.py",
)


@pytest.mark.parametrize(
    "chosen",
    [["tests/test_on_windows.py"], ["-m", "not slow", *(f"--deselect={one}" for one in LEFT_OUT)]],
    ids=["commands", "quick"],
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
