"""What can be seen on the finished picture, also as a slide."""

from itertools import combinations

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from ovbench.analysis.analyse import analyse
from ovbench.report.chart_files import charts_for
from ovbench.report.charts.style import house_style
from ovbench.report.contents import Report
from ovbench.schema.case import Case
from ovbench.schema.description import Description, Served
from ovbench.schema.model import ModelInfo
from ovbench.schema.trial import Contention, Process
from tests.builders import stored, timed, workload
from tests.report.samples import LOOPING, holding, scores, speeds, under_load, variant

pytestmark = [pytest.mark.slow, pytest.mark.charts]

LENGTHS = [workload(f"in{length}", mode="fixed", input_tokens=length) for length in (32, 256)]
PRECISIONS = {"INFERENCE_PRECISION_HINT": "bf16", "KV_CACHE_PRECISION": "u8"}
LOADING = Process(load_s=1, memory=holding(1), description=Description(backend="", effective=PRECISIONS))
BUSY = Contention(wall_s=1, own_cpu_s=1, other_cpu_s=3)


@pytest.fixture(autouse=True)
def _styled():
    with house_style():
        yield


def long_names(count):
    return [f"DeepSeek-R1-Distill-Qwen-14B-Instruct-abliterated-{number}-v2" for number in range(count)]


def scored_sweep(labels, **more):
    """Neighbours are close in every figure, which is where labels meet."""
    entries = []
    for number, label in enumerate(labels):
        case = variant("int8", label)
        entries += scores(case, 20 + number / 20)[:1]
        for asked in LENGTHS:
            length = asked.input_tokens
            for *entry, fields in timed(
                case, asked, 50 + number, length, noise=0.05, ids=LOOPING, input_tokens=length
            ):
                entries.append((*entry, fields | {"memory": holding(400), "process": LOADING} | more))
    return stored(entries)


def drawn(result, *, as_slide):
    for name, chart in charts_for(Report(analyse(result))):
        if chart:
            yield name, (chart.as_slide() if as_slide else chart).laid_out()


def visible_texts(figure, monkeypatch):
    """Only drawing tells which ticks are in use."""
    boxes = {}
    draw = Text.draw

    def note(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            boxes[text] = text.get_window_extent(renderer).padded(-1)

    with monkeypatch.context() as patch:
        patch.setattr(Text, "draw", note)
        FigureCanvasAgg(figure).draw()
    return boxes


@pytest.mark.parametrize("as_slide", [False, True], ids=["page", "slide"])
@pytest.mark.parametrize("count", [1, 3, 12])
@pytest.mark.parametrize("make", [scored_sweep, under_load])
def test_no_label_overprints_another_or_leaves_the_picture(make, count, as_slide, monkeypatch):
    faults = []
    for name, figure in drawn(make(long_names(count)), as_slide=as_slide):
        boxes = visible_texts(figure, monkeypatch)
        assert len(boxes) > 8
        for a, b in combinations(boxes, 2):
            if boxes[a].overlaps(boxes[b]):
                faults.append((name, a.get_text(), b.get_text()))
        for text, box in boxes.items():
            if not all(figure.bbox.contains(*corner) for corner in box.corners()):
                faults.append((name, text.get_text()))
    assert not faults, faults


@pytest.mark.parametrize("as_slide", [False, True], ids=["page", "slide"])
def test_bars_fill_their_frames_and_hold_their_values_however_wide_the_intervals(as_slide, monkeypatch):
    figure = dict(drawn(speeds({"a": 20, "b": 50, "c": 5}, rounds=2, noise=0.3), as_slide=as_slide))["cases"]
    boxes = visible_texts(figure, monkeypatch)
    assert sum(axes.bbox.width for axes in figure.axes) > 0.85 * figure.bbox.width
    for axes in figure.axes:
        assert max(bar.get_window_extent().width for bar in axes.patches) > 0.8 * axes.bbox.width
        for bar, value in zip(axes.patches, axes.texts, strict=False):
            assert boxes[value].padded(0.1 * figure.dpi).contains(bar.get_window_extent().x1, boxes[value].y0)


def test_values_of_close_points_stand_in_the_order_of_their_points(monkeypatch):
    entries = []
    for label, ttft_ms in {"a": 20.4, "b": 17.8, "c": 18.8}.items():
        for asked, growth in zip(LENGTHS, (1, 4), strict=True):
            entries += timed(
                variant("int8", label), asked, 50, ttft_ms * growth, input_tokens=asked.input_tokens
            )
    figures = dict(drawn(stored(entries), as_slide=False))
    stacked = []
    for name in ("ttft_by_input_length", "prefill_by_input_length"):
        boxes = visible_texts(figures[name], monkeypatch)
        values = [text for text in figures[name].axes[0].texts if text in boxes]
        for a, b in combinations(values, 2):
            if abs(boxes[a].x0 - boxes[b].x0) < boxes[a].width:
                stacked.append((a.xy[1] > b.xy[1], boxes[a].y0 > boxes[b].y0))
    assert stacked
    assert all(point_is_higher == label_is_higher for point_is_higher, label_is_higher in stacked)


def test_a_slide_keeps_what_makes_its_figures_true():
    for name, figure in drawn(scored_sweep(["a", "b"], contention=BUSY), as_slide=True):
        small_print = " ".join(figure.texts[1].get_text().split())
        facts = ["int8", "CPU", "bf16 arithmetic", "u8 KV cache", "tokens in", "34 out", "noisy-machine"]
        if name in ("cases", "decision"):
            facts.append("times as fast as a")
        assert [fact for fact in facts if fact not in small_print] == [], name
        assert not any("warning" in text.get_text() for axes in figure.axes for text in axes.texts)


def test_the_usual_conditions_of_a_slide_take_one_line():
    figure = dict(drawn(speeds({"a": 20, "b": 50}), as_slide=True))["cases"]
    assert figure.texts[1].get_text().count("\n") == 0


def test_beside_a_server_a_chart_says_what_openvino_ran():
    served = ModelInfo(source="http://127.0.0.1:8080", name="s", format="server", content_hash="s")
    described = Description(
        backend="openai", server=Served(kind="llama-server", model=served, model_file="s.gguf")
    )
    entries = []
    for case, process in (
        (variant("int8", "ours"), LOADING),
        (Case(label="theirs", model=served), LOADING.model_copy(update={"description": described})),
    ):
        entries += [(*entry, fields | {"process": process}) for *entry, fields in timed(case, LENGTHS[0], 50)]
    small_print = " ".join(dict(drawn(stored(entries), as_slide=True))["cases"].texts[1].get_text().split())
    assert (
        "with m int8 on CPU · llama-server with s.gguf · bf16 arithmetic, u8 KV cache in OpenVINO"
        in small_print
    )
