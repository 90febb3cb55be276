"""Pictures as a model gets them: upright, opaque, and in 8-bit RGB.

Pillow and numpy are imported inside the functions, so that a run without pictures does not load them.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ovbench.inputs.media import describe_media, media_bytes
from ovbench.inputs.text import note
from ovbench.schema.case import Media
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_PICTURE_PIXELS

# Only these are opened, since Pillow would run Ghostscript on some other formats.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_WHITE_OF_16_BITS = 2**16 - 1
# A file of 16 or 32 bits often holds fewer, and does not say which value is white.
_USUAL_WHITES = (2**8 - 1, 2**10 - 1, 2**12 - 1, _WHITE_OF_16_BITS, 2**31 - 1, 2**32 - 1)
# A picture whose brightest value is below this share of white would look black.
_LEAST_VISIBLE_SHARE = 1 / 16
# Two TIFF tags, each followed by the value that matters here.
_TIFF_PHOTOMETRIC = 262
_WHITE_IS_ZERO = 0
_TIFF_SAMPLE_FORMAT = 339
_UNSIGNED = (1,)


def describe_picture(path: Path) -> Media:
    """Return the path and hash of a picture, and refuse a file that cannot be read as one.

    If its greys have an unusual range, a note tells the user how they are scaled.
    """
    media = describe_media(path)
    _, remark = _decode(media)
    if remark:
        note(f"{media.path}: {remark}")
    return media


def read_picture(media: Media) -> Any:
    """Return the picture as an array of height, width and colour."""
    import numpy as np

    picture, _ = _decode(media)
    return np.asarray(picture)


def _decode(media: Media) -> tuple[Any, str | None]:
    """Return the picture in RGB, and a remark for the user on its conversion, or None if it needs none."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    content = io.BytesIO(media_bytes(media))
    try:
        with _without_pillows_limit_and_warnings():
            picture: Any = Image.open(content, formats=_FORMATS)
            _refuse_too_many_pixels(picture.size, media)
            ImageOps.exif_transpose(picture, in_place=True)
            remark = None
            # These are Pillow's modes for greys in wide integers and in floats.
            if picture.mode.startswith(("I", "F")):
                picture, remark = _as_8_bits(picture)
            return _as_opaque_rgb(picture), remark
    except (OSError, ValueError, SyntaxError) as error:
        why = "" if isinstance(error, UnidentifiedImageError) else f": {error}"
        raise InputError(
            f"{media.path} is no picture that can be read{why}.",
            f"Save it as one of {', '.join(_FORMATS)}, with 8 bits for each colour.",
        ) from None


@contextmanager
def _without_pillows_limit_and_warnings() -> Iterator[None]:
    """Lift Pillow's limit on pixels, and silence its warnings.

    Pillow takes a phone's large photo for an attack, and warns of odd metadata that is never sent.
    """
    from PIL import Image

    pillows_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = pillows_limit


def _refuse_too_many_pixels(size: tuple[int, int], media: Media) -> None:
    width, height = size
    if width * height > MAX_PICTURE_PIXELS:
        raise InputError(
            f"{media.path} has {width:,} by {height:,} pixels, and the limit is {MAX_PICTURE_PIXELS:,}.",
            "Scale it down.",
        )


def _as_opaque_rgb(picture: Any) -> Any:
    """Convert a picture to RGB, with white behind whatever is transparent."""
    from PIL import Image

    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    picture.load()
    # Converting would copy it, and a large photo takes hundreds of megabytes.
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _as_8_bits(picture: Any) -> tuple[Any, str | None]:
    """Scale greys of more than 8 bits, which Pillow would clip to black or white.

    Return the picture and a remark that names the range. The remark is None for the ordinary 16-bit range.
    """
    import numpy as np
    from PIL import Image

    tags = getattr(picture, "tag_v2", None)
    samples = np.asarray(picture)
    if picture.mode == "I" and tags and tags.get(_TIFF_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED:
        # Pillow reads unsigned 32-bit samples as signed, which makes the brighter half negative.
        samples = samples.view(np.uint32)
    is_number = np.isfinite(samples)
    darkest = float(samples.min(initial=0, where=is_number))
    brightest = float(samples.max(initial=darkest, where=is_number))
    black, white = _grey_range(darkest, brightest, is_float=picture.mode == "F")

    levels = samples.astype(np.float32)
    levels -= black
    # The range is cut into 256 equal steps. White itself lands on 256, and is clipped to 255.
    levels *= 256 / (white - black)
    greys = np.nan_to_num(levels, copy=False).clip(0, 255).astype(np.uint8)
    if tags and tags.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO:
        greys = 255 - greys
        black, white = white, black
    is_ordinary_range = picture.mode.startswith("I;16") and _WHITE_OF_16_BITS in (black, white)
    remark = None
    if not is_ordinary_range:
        remark = f"its greys are scaled to 8 bits, with {black:.10g} as black and {white:.10g} as white."
    return Image.fromarray(greys), remark


def _grey_range(darkest: float, brightest: float, *, is_float: bool) -> tuple[float, float]:
    """Return the values to take as black and as white.

    They are the smallest usual range that holds the picture's values and leaves them visible, or else
    `darkest` and `brightest` themselves. `darkest` is 0 unless the picture has negative values.
    """
    if darkest == brightest:
        # The picture comes out black. The range only must not be empty, since the caller divides by it.
        return darkest, darkest + max(255, abs(darkest))
    whites = (1, *_USUAL_WHITES) if is_float else _USUAL_WHITES
    for white in whites:
        if darkest >= 0 and white * _LEAST_VISIBLE_SHARE <= brightest <= white:
            return 0, white
    return darkest, brightest


def made_up_picture(size: int) -> Any:
    """Draw a house on grass under a sun, as a square RGB array with `size` pixels to a side."""
    import numpy as np
    from PIL import Image, ImageDraw

    def scaled(*shares: float) -> list[float]:
        return [share * size for share in shares]

    picture = Image.new("RGB", (size, size), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle(scaled(0, 0.7, 1, 1), "forestgreen")
    draw.ellipse(scaled(0.72, 0.08, 0.92, 0.28), "gold")
    draw.rectangle(scaled(0.2, 0.48, 0.56, 0.8), "white")
    draw.rectangle(scaled(0.33, 0.62, 0.43, 0.8), "saddlebrown")
    draw.polygon(scaled(0.14, 0.48, 0.38, 0.26, 0.62, 0.48), "firebrick")
    return np.asarray(picture)
