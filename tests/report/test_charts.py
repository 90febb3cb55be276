"""Which charts are drawn, and that they show the rows' figures."""

import re
import subprocess
import sys
from itertools import combinations

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba

from ovbench import InputError
from ovbench.analysis.analyse import analyse
from ovbench.analysis.merging import analyse_together
from ovbench.features.load.charts import load_chart
from ovbench.features.quality.charts import pareto_front
from ovbench.report.chart_files import charts_for
from ovbench.report.charts.described import described_chart
from ovbench.report.charts.style import house_style
from ovbench.report.contents import Report
from ovbench.report.write import may_have_charts
from ovbench.schema.case import Speculation
from tests.builders import case, generation, save, stored, timed, workload
from tests.report.samples import FIXED, VARIANTS, both_modes, quality, speeds, sweep, under_load, variant

pytestmark = pytest.mark.charts

LENGTHS = [workload(f"in{length}", mode="fixed", input_tokens=length) for length in (32, 256, 2048)]
GAPS = ["itl_p99_ms"]
ALONG_THE_OUTPUT = {"token_latency", "repetition"}


@pytest.fixture(autouse=True)
def _styled():
    with house_style():
        yield


def charts(result, baseline=None, columns=()):
    return {name: chart for name, chart in charts_for(Report(analyse(result), baseline, columns)) if chart}


def near(*values):
    return pytest.approx(values, rel=0.03)


def texts(artist):
    return [" ".join(text.get_text().split()) for text in artist.texts]


def lines(axes):
    """By the place of their series in the legend."""
    return [(tuple(line.get_xdata()), tuple(line.get_ydata())) for line in reversed(axes.lines)]


def test_one_case_shows_each_mode_and_marks_the_end_token():
    assert charts(both_modes()).keys() == {"speed", "repetition"}
    drawn = charts(both_modes(), columns=GAPS)
    assert drawn.keys() == {"speed", *ALONG_THE_OUTPUT}
    decode, ttft = drawn["speed"].figure.axes
    assert [bar.get_width() for bar in (*decode.patches, *ttft.patches)] == pytest.approx([100, 50, 100, 90])
    fixed, eos, end = drawn["token_latency"].figure.axes[0].lines
    assert (set(fixed.get_ydata()), list(eos.get_xdata()), end.get_xdata()[0]) == ({10}, [2, 3, 4], 4)
    repeated = drawn["repetition"].figure.axes[0].lines[0].get_ydata()
    assert (repeated[9], repeated[10], repeated[-1]) == (0, 100 / 8, 100)


@pytest.mark.parametrize(
    ("ids", "columns", "expected"),
    [(range(20, 60), (), set()), (range(20, 60), GAPS, {"token_latency"}), ([7, 8] * 20, (), {"repetition"})],
)
def test_a_single_row_is_said_to_have_charts_just_when_it_has(ids, columns, expected):
    result = stored(timed(case(), FIXED, ids=tuple(ids)))
    assert charts(result, columns=columns).keys() == expected
    assert may_have_charts(Report(analyse(result), None, columns)) == bool(expected)


def test_a_report_without_charts_does_not_import_matplotlib(tmp_path):
    save(stored(timed(case(), FIXED)), tmp_path / "one")
    script = "import sys, ovbench; ovbench.read_results('one').write_report()\n"
    script += "print('matplotlib' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True)
    assert done.stdout.strip() == b"False"
    assert (tmp_path / "one" / "report.html").exists()


def test_bars_carry_intervals_and_the_speed_up_over_the_baseline():
    decode, _ = charts(speeds({"a": 20, "b": 40, "c": 80}), "b")["cases"].figure.axes
    assert texts(decode)[3:] == ["a", "b", "c"]
    assert tuple(float(text.split()[1][1:-2]) for text in texts(decode)[:3:2]) == near(0.5, 2)
    for bar, text in zip(decode.patches, decode.texts, strict=False):
        assert text.xy[0] == bar.get_width()
    for bar, ((low, _), (high, _)) in zip(decode.patches, decode.collections[0].get_segments(), strict=True):
        assert 0.9 * bar.get_width() < low < bar.get_width() < high < 1.1 * bar.get_width()
    assert decode.get_xlabel() == "tokens/s, higher is better"


def test_threads_and_lengths_get_their_curves_and_nothing_else():
    drawn = charts(sweep(["int8"], (1, 4, 16), LENGTHS))
    by_length = {f"{figure}_by_input_length" for figure in ("decode", "prefill", "ttft")}
    assert drawn.keys() == {"cases", "speed_by_threads", *by_length}
    assert lines(drawn["decode_by_input_length"].figure.axes[0])[1] == ((32, 256, 2048), near(100, 100, 100))
    assert lines(drawn["prefill_by_input_length"].figure.axes[0])[0][1] == near(1000, 1000, 1000)
    assert lines(drawn["speed_by_threads"].figure.axes[0]) == [((1, 4, 16), near(50, 100, 200))]
    (ttft,) = drawn["ttft_by_input_length"].figure.axes
    assert lines(ttft) == [((32, 256, 2048), near(32, 256, 2048))] * 3
    assert (ttft.get_xscale(), ttft.get_yscale()) == ("log", "log")
    assert "(ms, lower is better)" in " ".join(ttft.get_ylabel().split())


def test_more_cases_than_curves_can_show_get_a_heat_map():
    cells = (
        charts(sweep(["int8"], range(1, 18), LENGTHS))["heat_map"].figure.axes[0].collections[0].get_array()
    )
    assert tuple(cells.flat) == near(*[32, 256, 2048] * 17)


def test_memory_is_drawn_where_it_differs():
    assert "memory" not in charts(sweep(["int8"]))
    bars = charts(sweep(threads=(1,)))["memory"].figure.axes[0].patches
    assert [bar.get_width() for bar in bars] == [430, 380]


def test_the_title_of_curves_singles_out_none_of_several():
    several = charts(sweep(threads=(1, 4)))["speed_by_threads"].title
    assert re.fullmatch(r"Decode speed by threads: \S+ to 1\d\d tokens/s over all lines", several)
    assert charts(sweep(["int8"], (1, 4)))["speed_by_threads"].title.endswith("with threads 1 to 4")


def test_each_device_s_own_defaults_do_not_split_a_heat_map():
    entries = [
        entry
        for weights in VARIANTS
        for settings in ({"threads": 8}, {"device": "GPU"})
        for entry in timed(variant(weights, **settings), FIXED, 50 + len(settings.get("device", "")) / 3)
    ]
    cells, _ = charts(stored(entries))["heat_map"].figure.axes
    (mesh,) = cells.collections
    assert tuple(mesh.get_array().flat) == near(*[50] * 8)
    assert mesh.norm(mesh.get_array()).min() > 0.85, "2% apart is nearly one colour"


def test_a_setting_and_its_property_are_one_axis():
    entries = [
        (case(threads=threads, properties={"ATTENTION_BACKEND": attention}), FIXED, generation())
        for attention in ("PA", "SDPA")
        for threads in (1, 2)
    ]
    analysed = analyse(stored(entries))
    for key in ("attention", "ATTENTION_BACKEND"):
        cells, _ = described_chart(analysed, "threads", key, "decode_tok_s")[1].figure.axes
        assert cells.collections[0].get_array().count() == 4


def test_intervals_of_two_series_do_not_hide_each_other():
    (axes,) = charts(sweep())["speed_by_threads"].figure.axes
    one, other = (
        spans.get_transform().transform(spans.get_segments()[0])[0, 0] for spans in axes.collections
    )
    assert 3 < abs(one - other) < 10


def test_guessed_tokens_share_the_time_of_their_step():
    guessed = generation(ids=tuple(range(20, 26)), step_times_ms=[100, 112, 124], step_tokens=[1, 4, 1])
    lookup = case(speculation=Speculation(tokens=3, lookup_ngram=3))
    axes = charts(stored([(lookup, FIXED, guessed)]), columns=GAPS)["token_latency"].figure.axes[0]
    assert lines(axes) == [((5, 6), (3, 12))]


def test_batch_and_depth_get_a_panel_for_each_other():
    works = [workload(mode="fixed", batch=batch, depth=depth) for batch in (1, 4) for depth in (0, 1000)]
    drawn = charts(sweep(["int8"], [1], works))
    assert [lines(axes) for axes in drawn["speed_by_depth"].figure.axes] == [[((0, 1000), near(50, 25))]] * 2
    assert [axes.get_title("left") for axes in drawn["speed_by_batch"].figure.axes] == [
        "depth=0",
        "depth=1000",
    ]


@pytest.mark.parametrize(("with_speed", "costs"), [(True, (80, 50, 25)), (False, (80, 130, 260))])
def test_the_pareto_front_leaves_out_what_is_beaten_in_both(with_speed, costs):
    (axes,) = charts(quality(with_speed=with_speed))["quality"].figure.axes
    assert lines(axes)[-1] == (near(*costs), near(26, 20.2, 20))
    named = ["q4_0: 28.00", "fp16: 20.00", "int8: 20.20", "int4: 26.00"]
    assert texts(axes) == named


def test_a_case_keeps_its_colour_in_every_chart():
    drawn = charts(quality(with_speed=True), columns=GAPS)
    bars = [bar.get_facecolor() for bar in drawn["cases"].figure.axes[0].patches]
    curves = [to_rgba(line.get_color()) for line in drawn["token_latency"].figure.axes[0].lines]
    dots = {
        line.get_ydata()[0]: line
        for line in drawn["quality"].figure.axes[0].lines
        if len(line.get_ydata()) == 1
    }
    assert bars == curves == [to_rgba(dots[score].get_color()) for score in sorted(dots)]
    assert len(set(bars)) == 4


def test_equal_points_are_both_on_the_front():
    assert pareto_front([(1, 1), (2, 2), (2, 2), (2, 1), (0, 3)]) == [4, 1, 2]


def test_load_is_latency_against_throughput():
    (name, chart), (second, _) = charts(under_load()).items()
    assert second == "timeline"
    limit, missed, curve = lines(chart.figure.axes[0])
    assert (name, curve) == ("load", (near(100, 400, 1600), near(50, 200, 800)))
    assert (missed, limit[1]) == ((near(1600), near(800)), (200, 200))
    assert texts(chart.figure.axes[0]) == ["1", "4", "16"]


def test_sixty_long_names_neither_overlap_nor_leave_the_picture():
    names = {
        f"通义千问指令微调-DeepSeek-R1-Distill-Qwen-14B-Instruct-{n}-abliterated-v2": n for n in range(1, 61)
    }
    _, chart = next(charts_for(Report(analyse(speeds(names, repeats=1)))))
    chart.render("png")
    figure = chart.figure
    renderer, decode = FigureCanvasAgg(figure).get_renderer(), figure.axes[0]
    assert len(set(texts(decode)[60:])) == 60
    boxes = [part.get_window_extent(renderer) for part in (*decode.texts, *figure.texts, *figure.legends)]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_a_caption_tells_what_that_chart_s_names_leave_out():
    both = analyse_together({"speed": sweep(["int4"], (1, 2), label="timed"), "load": under_load(["loaded"])})
    drawn = {name: chart.figure for name, chart in charts_for(Report(both)) if chart}
    assert texts(drawn["cases"])[1].startswith("timed · int4 · CPU · Some CPU · OpenVINO 2026.4.1")
    assert texts(drawn["load"])[1].startswith("loaded · int8")


def test_characters_without_a_font_are_told():
    assert charts(speeds({"é\U0010fffd": 1, "b": 1}))["cases"].missing_glyphs() == {"\U0010fffd"}


def test_x_y_and_hue_make_lines_bars_a_scatter_or_a_heat_map():
    def drawn(x, y, hue):
        name, chart = described_chart(analyse(sweep(threads=(1, 4))), x, y, hue)
        return name, chart.figure.axes[0], chart.figure

    name, axes, figure = drawn("threads", "tpot-ms", "weights")
    assert (name, texts(figure.legends[0])[:2]) == ("tpot_ms_by_threads_and_weights", ["int8", "int4"])
    assert lines(axes) == [((1, 4), near(20, 10)), ((1, 4), near(12.5, 6.25))]
    assert tuple(bar.get_width() for bar in drawn("weights", None, "threads")[1].patches) == near(
        50, 100, 80, 160
    )
    assert [x for (x,), _ in lines(drawn("peak_rss_mb", None, None)[1])] == [430, 430, 380, 380]
    assert tuple(drawn("threads", "weights", "decode_tok_s")[1].collections[0].get_array().flat) == near(
        50, 100, 80, 160
    )


def test_quality_and_load_keys_can_be_drawn_too():
    _, chart = described_chart(analyse(quality(with_speed=False)), None, "perplexity", None)
    assert tuple(bar.get_width() for bar in chart.figure.axes[0].patches) == near(
        *(v[2] for v in VARIANTS.values())
    )
    _, chart = described_chart(analyse(under_load()), "concurrency", "goodput_rps", None)
    assert lines(chart.figure.axes[0]) == [((1, 4, 16), near(10, 40, 0))]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (("thread", None, None), '--x: no row has a key "thread"'),
        ((None, None, "colour"), '--hue: no row has a key "colour"'),
        (("threads", "weights", None), "--y weights is not a number"),
        (("threads", "device_memory_mb", None), "no row has a value for each of threads, device_memory_mb"),
    ],
)
def test_a_chart_that_cannot_be_drawn_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        described_chart(analyse(sweep()), *keys)


def test_only_a_chart_that_needs_more_fonts_gets_them(monkeypatch):
    monkeypatch.setattr("ovbench.report.charts.style._fonts", lambda: ["DejaVu Sans", "STIXGeneral"])
    for label, fonts in (("é", 1), ("\N{MATHEMATICAL SCRIPT CAPITAL A}", 2)):
        chart = charts(speeds({label: 1, "b": 1}))["cases"]
        chart.render("svg")
        assert (len(chart.figure.texts[1].get_fontfamily()), chart.missing_glyphs()) == (fonts, set())


def test_a_limit_that_is_off_the_scale_is_not_in_the_legend():
    rows = analyse(under_load()).of_kind("load")
    legends = []
    for ms in (200, 9000):
        for row in rows:
            row.values["slo"] = {"ttft_ms": ms}
        legends.append(texts(load_chart(rows, "").figure.legends[0]))
    assert ["limit of the SLO" in legend for legend in legends] == [True, False]


def test_a_baseline_that_no_case_met_has_no_speed_up():
    cases = [case("old", threads=1), case("old", threads=2), case("new", threads=2)]
    result = stored(
        [entry for rate, one in enumerate(cases, 1) for entry in timed(one, FIXED, rate, noise=0)]
    )
    decode, _ = charts(result, "old")["cases"].figure.axes
    assert texts(decode)[:3] == ["1.00", "2.00", "3.00 (1.50×)"]
