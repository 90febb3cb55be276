"""One look for every chart."""

import functools
import io
import math
import os
import textwrap
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter

from ovbench.analysis.metrics import Metric
from ovbench.report.charts.placing import place_labels
from ovbench.schema.text import printable

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#8C7A00")
MODE_COLOURS = {"fixed": COLOURS[0], "eos": COLOURS[1]}
MODE_NAMES = {"fixed": "fixed length", "eos": "stops at the end token"}
INK, FAINT, MUTED, SHADE = "#222222", "#666666", "#b4bac0", "#eeeeee"
MOST_SERIES = 2 * len(COLOURS)
MOST_PANELS = 9
WIDTH_IN = 11.0
LIMIT_LINE: dict[str, Any] = {"color": INK, "linestyle": ":", "linewidth": 1.2}
_SLIDE_IN = 8.0
_SLIDE_PIXELS = 1920
# The sizes of a slide's small line, in points on a slide of `_SLIDE_IN`.
_LARGEST_SMALL_PRINT, _WRAPPED_SMALL_PRINT, _SMALLEST_SMALL_PRINT = 8.0, 7.0, 5.5
_CHARACTERS_AT_ONE_POINT = 1020
_SLIDE_TITLE_WIDTH, _SLIDE_TITLE_SIZE = 66, 13
_MARKERS = "osD^vPX*"
_TITLE_WIDTH = 84
_CAPTION_WIDTH = 138
_LEGEND_WIDTH = 126
_FONT = "DejaVu Sans"
_FALLBACK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "Hiragino Sans GB"),
    *("WenQuanYi Zen Hei", "WenQuanYi Micro Hei", "Droid Sans Fallback", "Malgun Gothic", "Arial Unicode MS"),
)
# Without a date, the same results give the same bytes.
_SAVING: dict[str, dict[str, Any]] = {
    "png": {"pil_kwargs": {"compress_level": 4}},
    "svg": {"metadata": {"Date": None}},
    "pdf": {"metadata": {"CreationDate": None}},
}
IMAGE_FORMATS = tuple(_SAVING)


class NotebookFigure(Figure):
    """A notebook shows a plain Figure only once pyplot has been used there."""

    def _repr_png_(self) -> bytes:
        with house_style():
            return Chart("", self).render("png")


@dataclass(frozen=True)
class Chart:
    title: str
    figure: Figure
    least_body_in: float = 2.5
    least_width_in: float = 0
    """The sizes below which its labels would meet."""

    def titled(self, title: str) -> "Chart":
        self.figure.texts[0].update(_heading(title))
        return replace(self, title=title)

    def as_slide(self) -> "Chart":
        """16:9, and as narrow as its labels allow. With more dots to the inch, its type is larger."""
        width_in = max(_SLIDE_IN, self.least_width_in)
        while (body_in := self._fit_to_a_slide(width_in)) < self.least_body_in:
            width_in += max(0.2, 16 / 9 * (self.least_body_in - body_in))
        return self

    def _fit_to_a_slide(self, width_in: float) -> float:
        """Give the height that is left for the axes."""
        figure, (heading, caption) = self.figure, self.figure.texts[:2]
        height_in = width_in * 9 / 16
        figure.set_size_inches(width_in, height_in)
        figure.set_dpi(_SLIDE_PIXELS / width_in)
        scale = width_in / _SLIDE_IN
        heading.set(text=label(self.title, _SLIDE_TITLE_WIDTH, 3), fontsize=_SLIDE_TITLE_SIZE * scale)
        heading.set_y(1 - 0.1 / height_in)
        header_in = 0.14 + _height_in(heading)
        caption.update(_small_print(str(caption.get_label()), scale))
        caption.set_y(1 - header_in / height_in)
        header_in += _height_in(caption)
        legend_in = 0.0
        for old in list(figure.legends):
            names = [text.get_text() for text in old.get_texts()]
            old.remove()
            legend_in = _add_legend(figure, old.legend_handles, names)
        body_in = height_in - header_in - legend_in
        figure.set_layout_engine("constrained", rect=(0, legend_in / height_in, 1, body_in / height_in))
        return body_in

    def laid_out(self) -> Figure:
        if engine := self.figure.get_layout_engine():
            # Every further font slows the drawing of every text, so only a chart that needs them gets them.
            for text in self.figure.findobj(Text) if self._missing_from([_FONT]) else ():
                text.set_fontfamily(_fonts())
            renderer = FigureCanvasAgg(self.figure).get_renderer()  # type: ignore[no-untyped-call]
            # Once for all formats. With an engine, each savefig would draw twice.
            engine.execute(self.figure)
            self.figure.set_layout_engine(None)
            for axes in self.figure.axes:
                place_labels(axes, renderer)
        return self.figure

    def render(self, image_format: str) -> bytes:
        image = io.BytesIO()
        self.laid_out().savefig(image, format=image_format, dpi=self.figure.dpi, **_SAVING[image_format])
        return image.getvalue()

    def missing_glyphs(self) -> set[str]:
        """The characters in it that no font of ours can draw."""
        return self._missing_from(_fonts())

    def _missing_from(self, families: Sequence[str]) -> set[str]:
        used = {char for text in self.figure.findobj(Text) for char in text.get_text() if not char.isascii()}
        for family in families:
            font = font_manager.get_font(font_manager.findfont(family)) if used else None
            used = {char for char in used if font and not font.get_char_index(ord(char))}
        return used


@contextmanager
def house_style() -> Iterator[None]:
    """Draw and render inside this."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(
            {
                "text.parse_math": False,
                "font.family": _FONT,
                "font.size": 10,
                "text.color": INK,
                "axes.spines.top": False,
                "axes.spines.right": False,
                "axes.edgecolor": FAINT,
                "axes.titlelocation": "left",
                "axes.titlesize": 11,
                "axes.titley": 1.0,
                "axes.axisbelow": True,
                "grid.color": "#e2e2e2",
                "legend.frameon": False,
                "figure.dpi": 150,
                "figure.constrained_layout.w_pad": 0.1,
                "svg.hashsalt": "ovbench",
                "svg.fonttype": "none",
            }
        )
        # Told once, by `Chart.missing_glyphs`.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def new_figure(
    title: str, captions: Sequence[str], body_in: float, legend: Sequence[tuple[Any, str]] = ()
) -> Figure:
    """`body_in` is the height for the axes. The heading and the legend get theirs besides."""
    captions = list(filter(None, captions))
    caption = "\n".join(label(text, _CAPTION_WIDTH, 4) for text in captions)
    figure = NotebookFigure(figsize=(WIDTH_IN, body_in))
    # Matplotlib before 3.10 hides an entry that starts with an underscore.
    names = labels([name for _, name in legend], _LEGEND_WIDTH // 2 - 7, 2)
    names = [f" {name}" if name.startswith("_") else name for name in names]
    legend_in = _add_legend(figure, [handle for handle, _ in legend], names) if names else 0
    height_in = 0.46 + 0.18 * len(caption.splitlines()) + body_in + legend_in
    figure.set_figheight(height_in)
    figure.set_layout_engine("constrained", rect=(0, legend_in / height_in, 1, body_in / height_in))
    figure.text(0.008, 1 - 0.08 / height_in, "", fontweight="bold", va="top").update(_heading(title))
    figure.text(0.008, 1 - 0.38 / height_in, caption, color=FAINT, va="top", linespacing=1.25)
    # A slide wraps it anew.
    figure.texts[1].set_label(" · ".join(captions))
    return figure


def _small_print(caption: str, scale: float) -> dict[str, Any]:
    """Fit it on one line if smaller type allows that. It makes the figures true, so none of it is cut."""
    size = min(_LARGEST_SMALL_PRINT, _CHARACTERS_AT_ONE_POINT / max(1, _width(caption)))
    if size < _SMALLEST_SMALL_PRINT:
        size = _WRAPPED_SMALL_PRINT
    return {"text": label(caption, math.ceil(_CHARACTERS_AT_ONE_POINT / size), 4), "fontsize": size * scale}


def _height_in(text: Text) -> float:
    return len(text.get_text().splitlines()) * 1.3 * float(text.get_fontsize()) / 72


def _heading(title: str) -> dict[str, Any]:
    """A long one gets smaller type, since a cut could fall within a figure."""
    text = label(title, _CAPTION_WIDTH, 1)
    return {"text": text, "fontsize": 14 * min(1, _TITLE_WIDTH / max(1, _width(text)))}


def _add_legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> float:
    """Returns its height in inches."""
    room = int(_LEGEND_WIDTH * figure.get_figwidth() / WIDTH_IN)
    widest = max(_width(line) for name in names for line in name.split("\n"))
    in_one_line = sum(_width(name) + 7 for name in names) <= room
    columns = len(names) if in_one_line else max(1, min(len(names), room // (widest + 7)))
    figure.legend(handles, names, loc="lower center", ncols=columns)
    name_lines = 1 + max(name.count("\n") for name in names)
    return 0.15 + math.ceil(len(names) / columns) * (0.07 + 0.16 * name_lines)


def grid_shape(panels: int, most_columns: int = 3) -> tuple[int, int]:
    columns = 2 if panels == 4 else min(most_columns, panels)
    return math.ceil(panels / columns), columns


def panel_grid(figure: Figure, panels: int, most_columns: int = 3, **sharing: Any) -> list[Axes]:
    grid = list(figure.subplots(*grid_shape(panels, most_columns), squeeze=False, **sharing).flat)
    for spare in grid[panels:]:
        spare.remove()
    return grid[:panels]


def room_for(cases: int) -> int:
    """All of up to sixty. Where some must be left out anyway, as many as fit a slide."""
    return cases if cases <= 60 else MOST_SERIES


def first_of(shown: int, total: int, what: str) -> str:
    return f"The first {shown} of {total:,} {what}; --where chooses others." if total > shown else ""


def series_style(number: int) -> dict[str, Any]:
    """Shape and dashes tell series apart where colour cannot, as in grey print."""
    if number >= MOST_SERIES:
        return {"color": MUTED, "marker": ".", "linestyle": "-", "linewidth": 0.8, "zorder": 1}
    turn, place = divmod(number, len(COLOURS))
    marker = _MARKERS[(place + 3 * turn) % len(_MARKERS)]
    return {"color": COLOURS[place], "marker": marker, "linestyle": "--" if turn else "-", "linewidth": 1.8}


def axis_title(metric: Metric) -> str:
    unit = "%" if metric.unit == "share" else metric.unit
    notes = ", ".join(filter(None, [unit, metric.better and f"{metric.better} is better"]))
    return f"{metric.title} ({notes})" if notes else metric.title


def tick_format(metric: Metric) -> FuncFormatter:
    scale = 100 if metric.unit == "share" else 1
    return FuncFormatter(lambda value, _: f"{round(value * scale, 9):,.10g}")


def label(text: str, width: int = 28, lines: int = 2) -> str:
    """Wrapped. What is still too long loses its middle, since names differ at their ends."""
    # A NUL after each wide character makes the wrapping count its two columns.
    whole = "".join(char + "\0" * (_width(char) - 1) for char in " ".join(printable(text).split()))
    wrapped = textwrap.wrap(whole, width)
    if len(wrapped) > lines:
        half = (width * lines - 1) // 2
        cut = f"{whole[:half]}…{whole[-half:]}" if len(whole) > width * lines else whole
        wrapped = [cut[start : start + width] for start in range(0, len(cut), width)]
    return "\n".join(wrapped).replace("\0", "")


def labels(texts: Sequence[str], width: int = 28, lines: int = 2) -> list[str]:
    """Like `label`, but texts that differ stay different."""
    distinct = list(dict.fromkeys(texts))
    shared = len(os.path.commonprefix(distinct))  # noqa: RUF071
    attempts = (
        distinct,
        [f"…{text[max(0, shared - 8) :]}" for text in distinct],
        [f"{number}: {text}" for number, text in enumerate(distinct, start=1)],
    )
    for attempt in attempts:
        short = dict(zip(distinct, (label(text, width, lines) for text in attempt), strict=True))
        if len(set(short.values())) == len(distinct):
            break
    return [short[text] for text in texts]


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


@functools.cache
def _fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return [_FONT, *[name for name in _FALLBACK_FONTS if name in installed][:3]]
