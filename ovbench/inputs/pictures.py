"""Pictures as a model gets them: upright, opaque, and in 8-bit RGB. Pillow is imported only for one."""

import io
from pathlib import Path
from typing import Any

from ovbench.inputs.media import describe_media, media_bytes
from ovbench.schema.case import Media
from ovbench.schema.errors import InputError

# Pillow would hand some other formats to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


def describe_picture(path: Path) -> Media:
    """Refuses a file that cannot be read as one."""
    read_picture(media := describe_media(path))
    return media


def read_picture(media: Media) -> Any:
    """An array of height, width and colour."""
    import numpy as np
    from PIL import Image, ImageOps, UnidentifiedImageError

    content = io.BytesIO(media_bytes(media))
    try:
        picture = ImageOps.exif_transpose(Image.open(content, formats=_FORMATS))
        if picture.mode.startswith("I;16"):
            # Pillow would clip these to white.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        white = Image.new("RGBA", picture.size, "white")
        return np.asarray(Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        why = "" if isinstance(error, UnidentifiedImageError) else f": {error}"
        raise InputError(
            f"{media.path} is no picture that can be read{why}.", f"Save it as one of {', '.join(_FORMATS)}."
        ) from None


def made_up_picture(size: int) -> Any:
    """A house on grass, under a sun."""
    import numpy as np
    from PIL import Image, ImageDraw

    def scaled(*shares: float) -> list[float]:
        return [share * size for share in shares]

    draw = ImageDraw.Draw(picture := Image.new("RGB", (size, size), "skyblue"))
    draw.rectangle(scaled(0, 0.7, 1, 1), "forestgreen")
    draw.ellipse(scaled(0.72, 0.08, 0.92, 0.28), "gold")
    draw.rectangle(scaled(0.2, 0.48, 0.56, 0.8), "white")
    draw.rectangle(scaled(0.33, 0.62, 0.43, 0.8), "saddlebrown")
    draw.polygon(scaled(0.14, 0.48, 0.38, 0.26, 0.62, 0.48), "firebrick")
    return np.asarray(picture)
