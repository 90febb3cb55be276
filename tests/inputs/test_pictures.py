import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from ovbench.inputs.pictures import describe_picture, read_picture
from ovbench.inputs.prompts import load_prompts
from ovbench.schema.errors import InputError, InputWarning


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


RAMP = np.arange(256).reshape(16, 16)


def grey_tiff(folder, samples, photometric=1):
    """Writes the tags itself, since Pillow cannot save unsigned 32-bit or signed 16-bit samples."""
    height, width = samples.shape
    data = samples.astype(samples.dtype.newbyteorder("<")).tobytes()
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 1, 262: photometric, 273: 8}
    tags |= {278: height, 279: len(data), 339: "uif".index(samples.dtype.kind) + 1}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    (folder / "a.tif").write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)
    return folder / "a.tif"


@pytest.mark.parametrize(
    ("kind", "black", "white"),
    [
        *(("float32", 0, white) for white in (1, 255, 65535, 0.001, 3)),
        ("float32", -1, 1),
        *(("int32", 0, white) for white in (255, 65535, 2**31 - 1, 10**6)),
        ("uint32", 0, 2**32 - 1),
        *(("uint16", 0, white) for white in (255, 1023, 4095)),
        ("int16", -1000, 3000),
    ],
)
def test_a_ramp_of_greys_stays_that_ramp_in_any_depth(tmp_path, kind, black, white):
    file = grey_tiff(tmp_path, (black + RAMP * (white - black) / 255).astype(kind))
    with pytest.warns(InputWarning, match=f"with {black} as black and {white}[0-9]* as white"):
        pixels = read_picture(describe_picture(file))
    assert np.abs(pixels - RAMP[..., None]).max() <= 1


@pytest.mark.filterwarnings("ignore::ovbench.schema.errors.InputWarning")
@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (np.float32([[0.25, 0.5]]), [64, 128]),
        (np.int32([[100, 100]]), [100, 100]),
        (np.float32([[0, 0]]), [0, 0]),
        (np.float32([[np.nan, 0.5, np.inf, -np.inf]]), [0, 128, 255, 0]),
        (np.float32([[np.nan, np.nan]]), [0, 0]),
    ],
)
def test_greys_that_do_not_fill_their_range(tmp_path, samples, expected):
    assert read_picture(describe_picture(grey_tiff(tmp_path, samples)))[0, :, 0].tolist() == expected


@pytest.mark.filterwarnings("error")
def test_16_bits_give_their_upper_byte_without_a_note(tmp_path):
    samples = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    assert (read_picture(describe_picture(grey_tiff(tmp_path, samples)))[..., 0] == samples >> 8).all()
    inverted = read_picture(describe_picture(grey_tiff(tmp_path, samples, photometric=0)))
    assert (inverted[..., 0] == 255 - (samples >> 8)).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pillows_limit", [100, 10])
def test_a_photo_that_pillow_would_warn_of_or_refuse_is_read(tmp_path, monkeypatch, pillows_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    Image.new("RGB", (12, 9)).save(file := tmp_path / "a.jpg")
    assert read_picture(describe_picture(file)).shape == (9, 12, 3)
    assert pillows_limit == Image.MAX_IMAGE_PIXELS


def test_too_many_pixels_are_refused_by_the_header(tmp_path):
    Image.new("L", (1, 1)).save(file := tmp_path / "a.png")
    content = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 15_000) + content[24:29]
    file.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match="20,000 by 15,000 pixels, and the limit is 250,000,000"):
        describe_picture(file)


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
