"""What the loudness of a sound tells of it: whether anybody can be speaking, and whether it repeats."""

import numpy as np
from numpy.typing import NDArray

from ovbench.pipelines.speech.hearing import SAMPLES_PER_S

_VOICE_HZ = (300, 3400)
# Well under the power of the last bit of 16-bit sound.
_SILENT_POWER = 1e-11
_SLICES_PER_S = 100
_LONGEST_CLIP_S = 4
_SAME_SOUND_CORRELATION = 0.9

Samples = NDArray[np.float32]


def loudness_range_db(samples: Samples) -> float | None:
    """Set the loudest tenth of a second against the quiet ones, at the pitches of a voice.

    That of speech is wide, and that of silence, hiss or hum is not. Less than a second is too short to tell.
    """
    if len(samples) < SAMPLES_PER_S:
        return None
    slices = _sliced(samples, SAMPLES_PER_S // 10)
    slice_length = slices.shape[1]
    spectra = np.fft.rfft(slices * np.hanning(slice_length), norm="forward")
    pitches = np.fft.rfftfreq(slice_length, 1 / SAMPLES_PER_S)
    in_voice = (pitches >= _VOICE_HZ[0]) & (pitches <= _VOICE_HZ[1])
    powers = (np.abs(spectra[:, in_voice]) ** 2).sum(axis=1) + _SILENT_POWER
    # Not the very quietest, since an encoder pads the ends with zeros.
    quiet_power = np.percentile(powers, 10)
    return round(float(10 * np.log10(powers.max() / quiet_power)), 1)


def is_repeated_clip(samples: Samples) -> bool:
    """Tell whether the loudness takes the same course again and again, as that of a short clip on repeat."""
    course = _sliced(samples, SAMPLES_PER_S // _SLICES_PER_S).std(axis=1, dtype=np.float64)
    if len(course) < _SLICES_PER_S:
        return False
    course -= course.mean()
    has_departed = False
    for shift in range(1, min(_LONGEST_CLIP_S * _SLICES_PER_S, len(course) // 2)):
        earlier, later = course[:-shift], course[shift:]
        agreement = (earlier * later).sum()
        # Any sound is like itself after a very small shift, so it has to become unlike first.
        has_departed = has_departed or agreement < 0
        if has_departed and agreement > _SAME_SOUND_CORRELATION * np.sqrt(
            (earlier**2).sum() * (later**2).sum()
        ):
            return True
    return False


def _sliced(samples: Samples, slice_length: int) -> Samples:
    slice_count = len(samples) // slice_length
    return samples[: slice_count * slice_length].reshape(slice_count, slice_length)
