"""What the loudness of a sound tells of it: whether anybody can be speaking, and whether it repeats."""

import numpy as np
from numpy.typing import NDArray

from ovbench.pipelines.speech.hearing import SAMPLES_PER_S

_LOWEST_VOICE_HZ = 300
_HIGHEST_VOICE_HZ = 3400
# Added to each power, so that silence causes no division by zero. It is well under the power of the last
# bit of 16-bit sound.
_SILENT_POWER = 1e-11
# The envelope is the loudness over time.
_ENVELOPE_STEPS_PER_S = 100
_LONGEST_CLIP_S = 4
_SAME_SOUND_CORRELATION = 0.9

Samples = NDArray[np.float32]


def loudness_range_db(samples: Samples) -> float | None:
    """Return by how much the loudest tenth of a second exceeds the quiet ones, at the frequencies of a voice.

    The range of speech is wide, and that of silence, hiss or hum is not. Return None for less than a second,
    which is too short to tell.
    """
    if len(samples) < SAMPLES_PER_S:
        return None
    slices = _sliced(samples, SAMPLES_PER_S // 10)
    slice_length = slices.shape[1]
    spectra = np.fft.rfft(slices * np.hanning(slice_length), norm="forward")
    frequencies = np.fft.rfftfreq(slice_length, 1 / SAMPLES_PER_S)
    in_voice = (frequencies >= _LOWEST_VOICE_HZ) & (frequencies <= _HIGHEST_VOICE_HZ)
    voice_magnitudes = np.abs(spectra[:, in_voice])
    powers = (voice_magnitudes**2).sum(axis=1) + _SILENT_POWER
    # The 10th percentile, not the minimum, since an encoder pads the ends with zeros.
    quiet_power = np.percentile(powers, 10)
    range_db = 10 * np.log10(powers.max() / quiet_power)
    return round(float(range_db), 1)


def is_repeated_clip(samples: Samples) -> bool:
    """Tell whether a sound is a short clip on repeat, by the autocorrelation of its loudness over time."""
    slices = _sliced(samples, SAMPLES_PER_S // _ENVELOPE_STEPS_PER_S)
    envelope = slices.std(axis=1, dtype=np.float64)
    if len(envelope) < _ENVELOPE_STEPS_PER_S:
        return False
    envelope -= envelope.mean()
    lag_limit = min(_LONGEST_CLIP_S * _ENVELOPE_STEPS_PER_S, len(envelope) // 2)
    has_been_negative = False
    for lag in range(1, lag_limit):
        earlier = envelope[:-lag]
        later = envelope[lag:]
        covariance = (earlier * later).sum()
        # Any sound is like itself after a very small lag, so it has to become unlike first.
        if covariance < 0:
            has_been_negative = True
        if not has_been_negative:
            continue
        perfect_covariance = np.sqrt((earlier**2).sum() * (later**2).sum())
        if covariance > _SAME_SOUND_CORRELATION * perfect_covariance:
            return True
    return False


def _sliced(samples: Samples, slice_length: int) -> Samples:
    """Cut samples into rows of equal length, and drop what is left over."""
    slice_count = len(samples) // slice_length
    return samples[: slice_count * slice_length].reshape(slice_count, slice_length)
