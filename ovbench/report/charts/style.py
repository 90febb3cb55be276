"""One look for every chart: colours, fonts, the heading and the legend, and slides.

A Matplotlib figure has its heading and a caption at the top, the legend at the bottom, and the body with the
axes between them. Names that end in `_in` are in inches. The width of a text is counted in characters.
"""

import functools
import io
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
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
from ovbench.report.charts.placing import POINTS_PER_INCH, place_labels
from ovbench.report.charts.wrapping import display_width, wrap_label, wrap_labels

LegendEntry = tuple[Any, str]
"""A Matplotlib handle, such as a line or a patch, and the text beside it."""

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#8C7A00")
# A language model is timed in two modes: writing a fixed number of tokens, or stopping at its end token.
MODE_COLOURS = {"fixed": COLOURS[0], "eos": COLOURS[1]}
MODE_NAMES = {"fixed": "fixed length", "eos": "stops at the end token"}
INK = "#222222"
FAINT = "#666666"
MUTED = "#b4bac0"
SHADE = "#eeeeee"
# Each colour is used with a solid line, and again with a dashed one.
MOST_SERIES = 2 * len(COLOURS)
MOST_PANELS = 9
WIDTH_IN = 11.0
LIMIT_LINE: dict[str, Any] = {"color": INK, "linestyle": ":", "linewidth": 1.2}
_MOST_CASES_IN_FULL = 60
_MARKERS = "osD^vPX*"
_LINE_SPACING = 1.3

_TITLE_SIZE = 14
_TITLE_WIDTH = 84
_CAPTION_WIDTH = 138
_LEGEND_WIDTH = 126
_LEGEND_HANDLE_WIDTH = 7

_SLIDE_IN = 8.0
_SLIDE_PIXELS = 1920
_SLIDE_TITLE_WIDTH = 66
# The sizes of a slide's title and caption, in points on a slide of `_SLIDE_IN`.
_SLIDE_TITLE_SIZE = 13
_LARGEST_SMALL_PRINT = 8.0
_WRAPPED_SMALL_PRINT = 7.0
_SMALLEST_SMALL_PRINT = 5.5
# So many characters would fit across such a slide in type of one point.
_CHARACTERS_AT_ONE_POINT = 1020

_FONT = "DejaVu Sans"
_MOST_FALLBACK_FONTS = 3
_FALLBACK_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Microsoft YaHei",
    "PingFang SC",
    "Hiragino Sans GB",
    "WenQuanYi Zen Hei",
    "WenQuanYi Micro Hei",
    "Droid Sans Fallback",
    "Malgun Gothic",
    "Arial Unicode MS",
)
# Without a date, the same results give the same bytes.
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"pil_kwargs": {"compress_level": 4}},
    "svg": {"metadata": {"Date": None}},
    "pdf": {"metadata": {"CreationDate": None}},
}
IMAGE_FORMATS = tuple(_SAVE_OPTIONS)


class NotebookFigure(Figure):
    """A figure that shows itself in a notebook. A plain one does so only once pyplot has been used there."""

    def _repr_png_(self) -> bytes:
        with house_style():
            return Chart("", self).render("png")


@dataclass(frozen=True)
class Chart:
    """A figure from `new_figure` with its title. Its methods change the figure in place."""

    title: str
    figure: Figure
    least_body_in: float = 2.5
    """The height of the body below which its labels would overlap on a slide."""
    least_width_in: float = 0
    """The width of the figure below which its labels would overlap on a slide."""

    def titled(self, title: str) -> "Chart":
        """Give the figure another heading, and return the chart with that title."""
        heading = self.figure.texts[0]
        heading.update(_heading_properties(title))
        return replace(self, title=title)

    def as_slide(self) -> "Chart":
        """Reshape the figure to 16:9, and as few inches as its labels allow.

        A slide has a fixed number of pixels, so fewer inches make its type larger.
        """
        width_in = max(_SLIDE_IN, self.least_width_in)
        body_in = self._fit_to_a_slide(width_in)
        while body_in < self.least_body_in:
            missing_in = self.least_body_in - body_in
            width_in += max(0.2, 16 / 9 * missing_in)
            body_in = self._fit_to_a_slide(width_in)
        return self

    def _fit_to_a_slide(self, width_in: float) -> float:
        """Lay the figure out as a slide of this width, and return the height that is left for the axes."""
        figure = self.figure
        height_in = width_in * 9 / 16
        figure.set_size_inches(width_in, height_in)
        figure.set_dpi(_SLIDE_PIXELS / width_in)
        scale = width_in / _SLIDE_IN

        heading, caption = figure.texts[:2]
        heading.set(
            text=wrap_label(self.title, _SLIDE_TITLE_WIDTH, lines=3), fontsize=_SLIDE_TITLE_SIZE * scale
        )
        heading.set_y(1 - 0.1 / height_in)
        header_in = 0.14 + _height_in(heading)
        unwrapped_caption = str(caption.get_label())
        caption.update(_small_print_properties(unwrapped_caption, scale))
        caption.set_y(1 - header_in / height_in)
        header_in += _height_in(caption)

        legend_in = 0.0
        for old_legend in list(figure.legends):
            names = [text.get_text() for text in old_legend.get_texts()]
            old_legend.remove()
            legend_in = _add_legend(figure, old_legend.legend_handles, names)
        body_in = height_in - header_in - legend_in
        figure.set_layout_engine("constrained", rect=(0, legend_in / height_in, 1, body_in / height_in))
        return body_in

    def laid_out(self) -> Figure:
        """Fix the layout and place the labels, unless that has been done, and return the figure."""
        engine = self.figure.get_layout_engine()
        # The engine is removed below, so a figure without one has been laid out already.
        if not engine:
            return self.figure
        # Every further font slows the drawing of every text, so only a chart that needs them gets them.
        if self._glyphs_missing_from([_FONT]):
            for text in self.figure.findobj(Text):
                text.set_fontfamily(_fonts())
        renderer = FigureCanvasAgg(self.figure).get_renderer()  # type: ignore[no-untyped-call]
        # Lay out once for all formats. While a figure has an engine, each savefig draws it twice.
        engine.execute(self.figure)
        self.figure.set_layout_engine(None)
        for axes in self.figure.axes:
            place_labels(axes, renderer)
        return self.figure

    def render(self, image_format: str) -> bytes:
        image = io.BytesIO()
        figure = self.laid_out()
        figure.savefig(image, format=image_format, dpi=figure.dpi, **_SAVE_OPTIONS[image_format])
        return image.getvalue()

    def missing_glyphs(self) -> set[str]:
        """Return the characters in the chart that none of the fonts in use can draw."""
        return self._glyphs_missing_from(_fonts())

    def _glyphs_missing_from(self, families: Sequence[str]) -> set[str]:
        all_text = "".join(text.get_text() for text in self.figure.findobj(Text))
        missing = {char for char in all_text if not char.isascii()}
        for family in families:
            if not missing:
                break
            font = font_manager.get_font(font_manager.findfont(family))
            missing = {char for char in missing if not font.get_char_index(ord(char))}
        return missing


@contextmanager
def house_style() -> Iterator[None]:
    """Apply our Matplotlib settings in place of the user's. Charts are drawn and rendered inside this."""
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
        # The report has one note on missing glyphs, from `Chart.missing_glyphs`.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def new_figure(
    title: str, captions: Sequence[str], body_in: float, legend: Sequence[LegendEntry] = ()
) -> Figure:
    """Make a figure with a heading, captions and a legend, and `body_in` inches of height for axes."""
    captions = [text for text in captions if text]
    wrapped_caption = "\n".join(wrap_label(text, _CAPTION_WIDTH, lines=4) for text in captions)
    figure = NotebookFigure(figsize=(WIDTH_IN, body_in))
    legend_in = 0.0
    if legend:
        handles = [handle for handle, _ in legend]
        legend_in = _add_legend(figure, handles, _legend_names(legend))

    header_in = 0.46 + 0.18 * len(wrapped_caption.splitlines())
    height_in = header_in + body_in + legend_in
    figure.set_figheight(height_in)
    figure.set_layout_engine("constrained", rect=(0, legend_in / height_in, 1, body_in / height_in))

    # `Chart` finds these two as the figure's first and second text.
    heading = figure.text(0.008, 1 - 0.08 / height_in, "", fontweight="bold", va="top")
    heading.update(_heading_properties(title))
    caption = figure.text(
        0.008, 1 - 0.38 / height_in, wrapped_caption, color=FAINT, va="top", linespacing=1.25
    )
    # A slide wraps the caption anew, from this.
    caption.set_label(" · ".join(captions))
    return figure


def _legend_names(legend: Sequence[LegendEntry]) -> list[str]:
    """Wrap the texts of a legend so that two entries fit side by side."""
    width = _LEGEND_WIDTH // 2 - _LEGEND_HANDLE_WIDTH
    names = []
    for name in wrap_labels([text for _, text in legend], width, lines=2):
        # Matplotlib before 3.10 hides an entry that starts with an underscore.
        prefix = " " if name.startswith("_") else ""
        names.append(prefix + name)
    return names


def _small_print_properties(caption: str, scale: float) -> dict[str, Any]:
    """Return the text and font size of a slide's caption: on one line if smaller type allows, else wrapped.

    The caption says under which conditions the results hold, so it is not shortened to fit one line.
    `scale` is the slide's width over `_SLIDE_IN`.
    """
    size_for_one_line = _CHARACTERS_AT_ONE_POINT / max(1, display_width(caption))
    size = min(_LARGEST_SMALL_PRINT, size_for_one_line)
    if size < _SMALLEST_SMALL_PRINT:
        size = _WRAPPED_SMALL_PRINT
    width = math.ceil(_CHARACTERS_AT_ONE_POINT / size)
    return {"text": wrap_label(caption, width, lines=4), "fontsize": size * scale}


def _height_in(text: Text) -> float:
    line_count = len(text.get_text().splitlines())
    return line_count * _LINE_SPACING * float(text.get_fontsize()) / POINTS_PER_INCH


def _heading_properties(title: str) -> dict[str, Any]:
    """Return a heading's text and font size. A long one shrinks, since a cut could split a number."""
    text = wrap_label(title, _CAPTION_WIDTH, lines=1)
    shrink = min(1, _TITLE_WIDTH / max(1, display_width(text)))
    return {"text": text, "fontsize": _TITLE_SIZE * shrink}


def _add_legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> float:
    """Add a legend at the bottom, in as many columns as fit, and return its height in inches."""
    room = int(_LEGEND_WIDTH * figure.get_figwidth() / WIDTH_IN)
    if sum(display_width(name) + _LEGEND_HANDLE_WIDTH for name in names) <= room:
        columns = len(names)
    else:
        name_lines = "\n".join(names).split("\n")
        column_width = max(map(display_width, name_lines)) + _LEGEND_HANDLE_WIDTH
        columns = max(1, min(len(names), room // column_width))
    figure.legend(handles, names, loc="lower center", ncols=columns)

    lines_per_entry = 1 + max(name.count("\n") for name in names)
    entry_in = 0.07 + 0.16 * lines_per_entry
    return 0.15 + math.ceil(len(names) / columns) * entry_in


def grid_shape(panels: int, most_columns: int = 3) -> tuple[int, int]:
    """Return the grid's lines and columns for so many panels. Four are 2 by 2, whatever the limit."""
    columns = 2 if panels == 4 else min(most_columns, panels)
    return math.ceil(panels / columns), columns


def panel_grid(figure: Figure, panels: int, most_columns: int = 3, **sharing: Any) -> list[Axes]:
    """Add axes for so many panels, and return them in reading order. `sharing` is `sharex` or `sharey`."""
    lines, columns = grid_shape(panels, most_columns)
    grid = list(figure.subplots(lines, columns, squeeze=False, **sharing).flat)
    for spare in grid[panels:]:
        spare.remove()
    return grid[:panels]


def cases_to_show(cases: int) -> int:
    """Return how many cases a chart shows: all if they fit, and otherwise only as many as fit a slide."""
    return cases if cases <= _MOST_CASES_IN_FULL else MOST_SERIES


def first_few_note(shown: int, total: int, plural_noun: str) -> str:
    """Return a note that only the first few of something are shown, or an empty text if all are."""
    if total <= shown:
        return ""
    return f"The first {shown} of {total:,} {plural_noun}; --where chooses others."


def join_notes(notes: Iterable[str]) -> str:
    """Join the sentences that are not empty into one line of a caption."""
    return " ".join(note for note in notes if note)


def series_style(number: int) -> dict[str, Any]:
    """Return the line properties of the series with this index. From MOST_SERIES on, all are thin and grey.

    Markers and dashes tell series apart where colour cannot, as in grey print.
    """
    if number >= MOST_SERIES:
        return {"color": MUTED, "marker": ".", "linestyle": "-", "linewidth": 0.8, "zorder": 1}
    cycle, colour_index = divmod(number, len(COLOURS))
    # The second time round, each colour gets another marker.
    marker = _MARKERS[(colour_index + 3 * cycle) % len(_MARKERS)]
    line_style = "--" if cycle else "-"
    return {"color": COLOURS[colour_index], "marker": marker, "linestyle": line_style, "linewidth": 1.8}


def axis_title(metric: Metric) -> str:
    """Return a title such as "Decode speed (tokens/s, higher is better)"."""
    notes = []
    if metric.unit == "share":
        notes.append("%")
    elif metric.unit:
        notes.append(metric.unit)
    if metric.better:
        notes.append(f"{metric.better} is better")
    if not notes:
        return metric.title
    return f"{metric.title} ({', '.join(notes)})"


def tick_format(metric: Metric) -> FuncFormatter:
    """Return the formatter of ticks, which shows a share in percent, and rounds floating-point noise away."""
    scale = 100 if metric.unit == "share" else 1
    return FuncFormatter(lambda value, _: f"{round(value * scale, 9):,.10g}")


@functools.cache
def _fonts() -> list[str]:
    """Return our font, and the first few installed ones for the scripts that it lacks."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    fallbacks = [name for name in _FALLBACK_FONTS if name in installed]
    return [_FONT, *fallbacks[:_MOST_FALLBACK_FONTS]]
