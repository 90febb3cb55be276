import json

import numpy as np
import pytest
from PIL import Image

from ovbench.inputs.pictures import describe_picture, read_picture
from ovbench.inputs.prompts import load_prompts
from ovbench.schema.errors import InputError


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 100, "png", (100, 100, 100)),
        ("I;16", 100 * 256, "png", (100, 100, 100)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (0, 128), "png", (127, 127, 127)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
    ],
)
def test_colours(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (16, 8), colour).save(file := tmp_path / f"a.{suffix}")
    pixels = read_picture(describe_picture(file))
    assert (pixels.shape, pixels.dtype) == ((8, 16, 3), np.uint8)
    assert pixels[0, 0].tolist() == pytest.approx(expected, abs=2)


def test_a_photo_is_turned_as_its_exif_says(tmp_path):
    photo, exif = Image.new("RGB", (32, 16), "black"), Image.Exif()
    photo.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6
    photo.save(file := tmp_path / "a.jpg", exif=exif)
    pixels = read_picture(describe_picture(file))
    assert (pixels.shape, pixels[2, 8, 0] > 250, pixels[29, 8, 0] < 5) == ((32, 16, 3), True, True)


def test_a_prompt_file_names_pictures_from_its_own_folder(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.png")
    lines = [
        {"prompt": "One", "image": "a.png"},
        {"prompt": "Two", "media": ["a.png", "a.png"]},
        {"prompt": "No"},
    ]
    (file := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert [len(prompt.images) for prompt in load_prompts(str(file))] == [1, 2, 0]
    for damaged in (b"text", (tmp_path / "a.png").read_bytes()[:200]):
        (tmp_path / "a.png").write_bytes(damaged)
        with pytest.raises(InputError, match=r"line 1: .*a\.png is no picture that can be read"):
            load_prompts(str(file))
