"""Labels that find a free place beside their point, once the layout has decided where that point is.

A chart calls `add_label` while it draws, and `place_labels` runs after the layout.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

POINTS_PER_INCH = 72


class Place(NamedTuple):
    """One position that a label may take."""

    offset: tuple[float, float]
    """The distance from the label's data point, in typographic points."""
    ha: str
    va: str
    """Matplotlib's horizontal and vertical alignment."""
    colour: str | None = None
    """The colour of the text, where the background there needs another one than the label's."""


AROUND_A_POINT = (
    Place((-5, 4), "right", "bottom"),
    Place((5, 4), "left", "bottom"),
    Place((5, -4), "left", "top"),
    Place((-5, -4), "right", "top"),
    Place((-7, 0), "right", "center"),
    Place((7, 0), "left", "center"),
)


class _Label(Annotation):
    places: Sequence[Place]
    is_needed: bool


def add_label(
    axes: Axes,
    text: str,
    point: tuple[Any, float],
    places: Sequence[Place] = AROUND_A_POINT,
    *,
    is_needed: bool = False,
    **look: Any,
) -> None:
    """Add a label that will take the first of `places` that is free.

    If no place is free, the label is left out unless it `is_needed`.
    `look` holds Matplotlib's text properties.
    """
    label = _Label(text, point, places[0].offset, textcoords="offset points", in_layout=False, **look)
    label.places = places
    label.is_needed = is_needed
    axes.add_artist(label)
    label.set_clip_on(False)


def place_labels(axes: Axes, renderer: RendererBase) -> None:
    """Move each label of a panel to its place. The layout has to be final."""
    labels = [text for text in axes.texts if isinstance(text, _Label)]
    if not labels:
        return
    space = _FreeSpace(axes, renderer)
    # From the top down, since a label's first choice is above its point.
    for label in sorted(labels, key=space.height_of_point, reverse=True):
        if space.place(label, is_last_try=False):
            continue
        if not label.is_needed:
            label.set_visible(False)
            continue
        if not space.place(label, is_last_try=True):
            space.push_inside(label)
        # The label now lies over a line or the end of its bar, so it gets a white background.
        label.set_bbox({"facecolor": "white", "edgecolor": "none", "pad": 0.5})


class _FreeSpace:
    """The space that is still free within the frame of one panel. Boxes are in pixels."""

    def __init__(self, axes: Axes, renderer: RendererBase) -> None:
        self._frame = axes.bbox
        self._renderer = renderer
        self._to_pixels = axes.transData
        self._taken: dict[_Label, Bbox] = {}
        self._lines = [line.get_transform().transform_path(line.get_path()) for line in axes.lines]

    def place(self, label: _Label, *, is_last_try: bool) -> bool:
        """Move a label to the first of its places that is inside the frame and free, and tell if one was.

        Except on the last try, the place must also cross no line, and keep the labels in their points' order.
        """
        for place in label.places:
            label.xyann = place.offset
            label.set(horizontalalignment=place.ha, verticalalignment=place.va)
            box = label.get_window_extent(self._renderer)
            # A place with a colour of its own is on a bar, which hides the lines.
            is_clear = bool(place.colour) or not self._crosses_a_line(box)
            is_good = is_clear and not self._is_out_of_order(label, box)
            if self._is_free(box) and (is_good or is_last_try):
                label.set_color(place.colour or label.get_color())
                self._taken[label] = box
                return True
        return False

    def push_inside(self, label: _Label) -> None:
        """Move a label left until it ends within the frame, whatever it then covers."""
        box = label.get_window_extent(self._renderer)
        overhang_pixels = max(0, box.x1 - self._frame.x1)
        x, y = label.xyann
        label.xyann = (x - overhang_pixels * POINTS_PER_INCH / label.figure.dpi, y)
        self._taken[label] = label.get_window_extent(self._renderer)

    def _is_free(self, box: Bbox) -> bool:
        is_inside = self._frame.contains(box.x0, box.y0) and self._frame.contains(box.x1, box.y1)
        return is_inside and not box.count_overlaps(list(self._taken.values()))

    def _is_out_of_order(self, label: _Label, box: Bbox) -> bool:
        """Tell whether the label would stand above that of a higher point, or below that of a lower one."""
        for other, other_box in self._taken.items():
            points_rise = self.height_of_point(label) - self.height_of_point(other)
            labels_rise = box.y0 - other_box.y0
            is_stacked = box.x0 < other_box.x1 and other_box.x0 < box.x1
            are_opposite = points_rise * labels_rise < 0
            if is_stacked and are_opposite:
                return True
        return False

    def height_of_point(self, label: _Label) -> float:
        _, y_pixels = self._to_pixels.transform(label.xy)
        return float(y_pixels)

    def _crosses_a_line(self, box: Bbox) -> bool:
        return any(line.intersects_bbox(box.padded(2), filled=False) for line in self._lines)
