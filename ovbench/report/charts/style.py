"""One look for every chart."""

import functools
import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from ovbench.schema.text import printable

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
MODE_COLOURS = {"fixed": COLOURS[0], "eos": COLOURS[1]}
MODE_NAMES = {"fixed": "fixed length", "eos": "stops at the end token"}
INK, FAINT, SHADE = "#222222", "#666666", "#eeeeee"
WIDTH_IN = 11.0
_CJK_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Microsoft YaHei",
    "PingFang SC",
    "Hiragino Sans GB",
    "WenQuanYi Zen Hei",
    "WenQuanYi Micro Hei",
    "Droid Sans Fallback",
)


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    figure: Figure

    def render(self, image_format: str) -> bytes:
        image = io.BytesIO()
        self.figure.savefig(image, format=image_format)
        return image.getvalue()


@contextmanager
def house_style() -> Iterator[None]:
    """Draw and render inside this."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(
            {
                "text.parse_math": False,
                "font.family": ["DejaVu Sans", *_installed_cjk_fonts()],
                "font.size": 10,
                "text.color": INK,
                "axes.spines.top": False,
                "axes.spines.right": False,
                "axes.edgecolor": FAINT,
                "axes.titlelocation": "left",
                "axes.titlesize": 11,
                "axes.axisbelow": True,
                "grid.color": "#e2e2e2",
                "legend.frameon": False,
                "savefig.dpi": 150,
            }
        )
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def new_figure(title: str, subtitle: str, height_in: float) -> Figure:
    figure = Figure(figsize=(WIDTH_IN, height_in), layout="constrained")
    header_in = 0.62
    figure.get_layout_engine().set(rect=(0, 0, 1, 1 - header_in / height_in))  # type: ignore[union-attr, call-arg]
    figure.text(0.008, 1 - 0.08 / height_in, title, fontsize=14, fontweight="bold", va="top")
    figure.text(0.008, 1 - 0.37 / height_in, label(subtitle, 140, 1), color=FAINT, va="top")
    return figure


def label(text: str, width: int = 28, lines: int = 2) -> str:
    """Wrapped. What is still too long loses its middle, since names differ at their ends."""
    wrapped = textwrap.wrap(printable(text), width)
    if len(wrapped) > lines:
        whole, half = " ".join(wrapped), (width * lines - 3) // 2
        cut = f"{whole[:half]}...{whole[-half:]}"
        wrapped = [cut[start : start + width] for start in range(0, len(cut), width)]
    return "\n".join(wrapped)


@functools.cache
def _installed_cjk_fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return [name for name in _CJK_FONTS if name in installed][:1]
