"""Every key that can hold a number has its true unit, in charts and in the workbook."""

import io
import re

import openpyxl
import pytest

from ovbench.analysis.analyse import analyse
from ovbench.analysis.catalogue import metric_of
from ovbench.report.charts.described import described_chart
from ovbench.report.charts.style import house_style
from ovbench.report.contents import Report
from ovbench.report.workbook import workbook
from ovbench.schema.model import Footprint
from tests.builders import stored, timed
from tests.report.samples import FIXED, quality, sweep, under_load, variant

# The first pattern that fits a key gives its unit.
UNITS = {
    r".*_ms": "ms",
    r".*_tok_s": "tokens/s",
    r".*_gb_s": "GB/s",
    r".*_gflop_s": "GFLOP/s",
    r".*_s": "s",
    r".*_rps|rate": "requests/s",
    r".*_mb": "MiB",
    r"joules_per_token": "J",
    r"image_size": "pixels",
    r"group_size": "weights",
    r"kl_.*|mean_log_likelihood": "nats",
    r".*(_share|_rate|repeat_4gram|distinct_\d)|slo_attainment|acc|acc_norm|top1_agreement|perplexity_change"
    r"|greedy_identical": "share",
    r".*(_tokens|longest_run|loop_period|loop_start)|end_token_at|(cached_)?depth|window|stride"
    r"|greedy_first_difference": "tokens",
}


def true_unit(key):
    figure = re.sub(r"_(low|high|stderr)$", "", key)
    return next((unit for pattern, unit in UNITS.items() if re.fullmatch(pattern, figure)), "")


@pytest.mark.parametrize("result", [sweep(), quality(with_speed=True), under_load()], ids=[*"123"])
def test_every_key_has_its_unit(result):
    keys = {key for row in analyse(result).exported_values for key in row}
    assert {key: metric_of(key).unit for key in keys} == {key: true_unit(key) for key in keys}


def with_footprint():
    one = variant("int8")
    model = one.model.model_copy(
        update={"footprint": Footprint(bytes_per_token=10**8, layer_parameters=10**8)}
    )
    return stored(timed(one.model_copy(update={"model": model}), FIXED))


@pytest.mark.parametrize(
    ("result", "x", "y", "unit", "top"),
    [
        (with_footprint, "input_tokens", "weights_gb_s", "(GB/s, ", "10"),
        (with_footprint, "input_tokens", "prefill_gflop_s", "(GFLOP/s, ", "100"),
        (with_footprint, "input_tokens", "decode_tok_s_high", "(tokens/s, ", "100"),
        (under_load, "concurrency", "slo_attainment", "(%, ", "100"),
    ],
)
def test_an_axis_says_the_unit_and_counts_in_it(result, x, y, unit, top):
    with house_style():
        (axes,) = described_chart(analyse(result()), x, y, None)[1].figure.axes
    assert unit in " ".join(axes.get_ylabel().split())
    highest = max(axes.lines[0].get_ydata())
    assert float(axes.yaxis.get_major_formatter()(highest)) == pytest.approx(float(top), rel=0.1)


@pytest.mark.parametrize("result", [quality(with_speed=True), under_load()], ids=["quality", "load"])
def test_the_workbook_shows_shares_and_nothing_else_as_percent(result):
    book = openpyxl.load_workbook(io.BytesIO(workbook(Report(analyse(result)), [])))
    formats = {
        column[0].value: column[1].number_format
        for sheet in book.worksheets[1:]
        for column in sheet.columns
        if column[1].data_type == "n" and column[1].value is not None
    }
    shares = {heading for heading in formats if heading.endswith("(%)")}
    assert shares
    assert {key for key, form in formats.items() if "%" in form} == shares
