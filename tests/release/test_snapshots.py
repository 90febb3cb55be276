"""Whole reports of the frozen results, so that any change to one is seen and meant.

After such a change: python -m tests.release.test_snapshots, and read the diff.
"""

import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import ovbench
from tests.features.llm_bench.reports import csv_text, llama_test, one_run, written
from tests.release.surface import FROZEN

SNAPSHOTS = Path(__file__).with_name("snapshots")
FILES = ("summary.json", "summary.csv", "trials.csv", "summary.md")
NAMES = ("run", "failed", "quality", "load", "tune", "fleet", "imported")


def report(name, scratch):
    places = [FROZEN / "1" / name]
    if name == "imported":
        tests = [llama_test(40, 0, 120), llama_test(0, 32, 400)]
        places = [written(scratch, csv_text(one_run())), written(scratch, json.dumps(tests), "llama.json")]
    folder = ovbench.read_results(*places).write_report(scratch / "report", all_formats=True)
    texts = {file: (folder / file).read_text(encoding="utf-8") for file in FILES}
    # The last digits of an interval depend on the platform.
    summary = json.loads(texts["summary.json"], parse_float=lambda text: float(f"{float(text):.8g}"))
    return texts | {"summary.json": json.dumps(summary | {"results": name}, indent=1) + "\n"}


@pytest.mark.parametrize("name", NAMES)
def test_the_report_is_as_it_was(name, tmp_path, monkeypatch):
    # So that commands are quoted alike on Windows.
    monkeypatch.setattr("ovbench.schema.text.sys", SimpleNamespace(platform="linux"))
    for file, text in report(name, tmp_path).items():
        assert text == (SNAPSHOTS / name / file).read_text(encoding="utf-8"), file


if __name__ == "__main__":
    shutil.rmtree(SNAPSHOTS, ignore_errors=True)
    for name in NAMES:
        (SNAPSHOTS / name).mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            for file, text in report(name, Path(scratch)).items():
                (SNAPSHOTS / name / file).write_text(text, encoding="utf-8", newline="\n")
