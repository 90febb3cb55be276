"""A recording as Whisper takes it: one channel of floats at 16 kHz."""

import base64
import functools
import io
from importlib.resources import files

import numpy as np
import soundfile

from ovbench.inputs.media import media_bytes
from ovbench.pipelines.speech.worker import SAMPLES_PER_S
from ovbench.schema.case import Media
from ovbench.schema.errors import InputError

BUILT_IN_TRANSCRIPT = (
    "The morning train leaves the station at seven, and it stops in every small town along the river. "
    "Please keep your ticket until the end of the journey."
)
"""Model-written, and spoken into built_in.ogg by eSpeak NG."""


@functools.lru_cache(maxsize=8)
def encoded_sound(media: Media | None) -> str:
    """Its samples in Base64, for the worker, which has no SciPy. None is the built-in one."""
    content = media_bytes(media) if media else files(__package__).joinpath("built_in.ogg").read_bytes()
    name = media.path if media else ""
    try:
        channels, rate = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
    except soundfile.SoundFileError:
        raise InputError(
            f"{name} is no sound that can be read.", "Save it as WAV, FLAC, OGG or MP3."
        ) from None
    if not len(channels) or not np.isfinite(channels).all():
        raise InputError(f"{name} holds no sound.", "Record or convert it again.")
    samples = channels.mean(axis=1)
    if rate != SAMPLES_PER_S:
        from scipy.signal import resample_poly

        samples = resample_poly(samples, SAMPLES_PER_S, rate)
    return base64.b64encode(samples.astype(np.float32).tobytes()).decode()
