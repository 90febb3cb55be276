"""Scripts are written against the keys of --json, so the manual lists every one."""

import re

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.analysis.matching import matches_within
from ovbench.features.compare.analysis import compare
from ovbench.features.compare.gate import Criteria
from ovbench.features.compare.report import comparison_json
from ovbench.report.contents import Report
from tests.commands import ROOT
from tests.report.samples import quality, sweep, under_load

# The manual gives these once for all figures, as in KEY_low.
AFFIXES = re.compile(r"^(?:thought|answer|tail)_|_(?:low|high|stderr)$")
LIKE_THE_MEDIAN = re.compile(r"_(?:p90|p99|mean|max)_ms$")


def undocumented(keys, *pages):
    manual = "".join((ROOT / f"docs/reference/{page}.md").read_text("utf-8") for page in pages)
    known = set(re.findall(r"`(\w+)`", manual))
    return [
        key
        for key in keys
        if known.isdisjoint([key, AFFIXES.sub("", key), LIKE_THE_MEDIAN.sub("_p50_ms", key)])
    ]


@pytest.mark.parametrize(
    ("result", "pages"),
    [(sweep(), []), (quality(with_speed=False), ["quality"]), (under_load(), ["load"])],
    ids=["speed", "quality", "load"],
)
def test_the_keys_of_a_row(result, pages):
    assert undocumented(analyse(result).exported_values[0], "metrics", *pages) == []


def test_the_keys_of_a_report():
    printed = Report(analyse(quality(with_speed=True))).as_json("folder")
    summary = [re.sub(r"^(decode_tok_s|ttft_ms)", "KEY", key) for key in printed["standings"][0]]
    assert undocumented([*printed, *printed["findings"][0], *summary], "results") == []


def test_the_keys_of_a_comparison():
    run = analyse(sweep())
    printed = comparison_json(compare([run], matches_within(run, None), Criteria(fail_slower="5%")))
    keys = [*printed, *printed["comparisons"][0], *printed["pairs"][0], *printed["gate"]]
    assert undocumented(keys, "compare") == []
