"""Check a recording, and decode it in blocks as Whisper takes it: one channel of floats at 16 kHz."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from itertools import chain, groupby
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from ovbench.inputs.media import describe_media, media_bytes
from ovbench.pipelines.speech.hearing import SAMPLES_PER_S
from ovbench.pipelines.speech.loudness import Samples
from ovbench.schema.case import Media
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_RECORDING_HOURS

BUILT_IN_TRANSCRIPT = (
    "The morning train leaves the station at seven, and it stops in every small town along the river. "
    "Please keep your ticket until the end of the journey."
)
"""The words of the built-in recording: model-written, and spoken into built_in.ogg by eSpeak NG."""

# FFmpeg also knows playlists, which would make it open other files and addresses.
_ONLY_SOUND_FILES = {
    "format_whitelist": "wav,w64,flac,ogg,mp3,aac,m4a,webm,aiff,au,caf,nistsphere",
    "protocol_whitelist": "none",
}
_BLOCK_SAMPLES = 10 * SAMPLES_PER_S
_LONGEST_S = 3600 * MAX_RECORDING_HOURS
# Full scale is 1, which a loud recording in floats may exceed. A peak above this limit means that integer
# samples were saved as floats without scaling.
_HIGHEST_PEAK = 64
# If mixing to mono leaves less than this share of the channels' mean energy, they cancel each other.
# Even twelve channels of which only one has sound keep 8%.
_LEAST_LEFT_BY_MIXING = 0.01
_LONGEST_WAV_TAIL_BYTES = 4096


def describe_recording(path: Path) -> Media:
    """Check that a file is a sound that decodes to its end and is not too long, and return its `Media`."""
    recording = describe_media(path)
    _refuse_joined_wavs(recording)
    with _opened(recording) as container:
        stated_s = _stated_length_s(container)
    if stated_s > _LONGEST_S:
        raise _too_long(recording)
    # The samples are counted too: a header has no length if the file was streamed, and a wrong one if files
    # were joined.
    sample_count = 0
    channel_energy = 0.0
    mixed_energy = 0.0
    for channels in _channel_blocks(recording):
        sample_count += len(channels)
        if sample_count > _LONGEST_S * SAMPLES_PER_S:
            raise _too_long(recording)
        _check_samples(channels, recording)
        channel_count = channels.shape[1]
        channel_energy += _energy(channels) / channel_count
        mixed_energy += _energy(_mixed(channels))
    if not sample_count:
        raise _no_sound(recording.path)
    if mixed_energy < _LEAST_LEFT_BY_MIXING * channel_energy:
        raise InputError(
            f"the channels of {recording.path} cancel each other when they are mixed, since one is inverted.",
            "Save one of them as a mono recording.",
        )
    _refuse_unread_tail(recording, sample_count / SAMPLES_PER_S)
    return recording


def sample_blocks(recording: Media | None) -> Iterator[Samples]:
    """Decode a recording, or for None the built-in one, into blocks of one channel."""
    return map(_mixed, _channel_blocks(recording))


def _channel_blocks(recording: Media | None) -> Iterator[Samples]:
    """Yield blocks of resampled sound, with a column for each channel."""
    with _opened(recording) as container:
        # The parts of a joined file can differ in their rate and channels.
        for _, frames in groupby(_frames(container), key=_format_of):
            yield from _resampled(frames)


def _mixed(channels: Samples) -> Samples:
    mixed: Samples = channels.mean(axis=1, dtype=np.float32)
    return mixed


def _energy(samples: Samples) -> float:
    return float(np.square(samples).sum())


def _check_samples(samples: Samples, recording: Media) -> None:
    if not np.isfinite(samples).all():
        raise InputError(f"{recording.path} has samples that are not numbers.", "Convert it again.")
    peak = np.abs(samples).max()
    if peak > _HIGHEST_PEAK:
        raise InputError(
            f"{recording.path} has samples of up to {peak:,.0f}, where floats go from -1 to 1.",
            "Whole numbers were saved as floats. Save them as integers, or divide 16-bit ones by 32,768.",
        )


@contextmanager
def _opened(recording: Media | None) -> Iterator[InputContainer]:
    """Open a recording, or for None the built-in one, with FFmpeg. Its errors become InputErrors."""
    if recording:
        name = recording.path
        content = media_bytes(recording)
    else:
        name = "built_in.ogg"
        content = files(__package__).joinpath(name).read_bytes()
    try:
        container = av.open(
            io.BytesIO(content), "r", container_options=_ONLY_SOUND_FILES, metadata_errors="replace"
        )
    except (av.FFmpegError, ValueError):
        raise InputError(
            f"{name} is no sound that can be read.", "Save it as WAV, FLAC, OGG, MP3 or M4A."
        ) from None
    with container:
        if not container.streams.audio:
            raise _no_sound(name)
        try:
            yield container
        except (av.FFmpegError, ValueError):
            raise InputError(f"{name} is damaged or cut off.", "Fetch or convert it again.") from None


def _stated_wav_end(content: bytes) -> int:
    """Return where a WAV header says that the file ends: after "RIFF", a size, and so many bytes."""
    return 8 + int.from_bytes(content[4:8], "little")


def _refuse_joined_wavs(recording: Media) -> None:
    """Refuse several WAV files in one, since FFmpeg would stop where the first one ends."""
    content = media_bytes(recording)
    if content.startswith(b"RIFF") and content.startswith(b"RIFF", _stated_wav_end(content)):
        raise InputError(
            f"{recording.path} is several WAV files, one after the other.",
            "Join them with a sound editor, or give each to --audio.",
        )


def _refuse_unread_tail(recording: Media, decoded_s: float) -> None:
    """Refuse a WAV file that goes on after the end that its header states, if decoding stopped there.

    A recorder that was stopped hard leaves such a header.
    """
    content = media_bytes(recording)
    if not content.startswith(b"RIFF"):
        return
    stated_end = _stated_wav_end(content)
    is_tail_short = len(content) <= stated_end + _LONGEST_WAV_TAIL_BYTES
    is_tail_a_tag = content.startswith(b"ID3", stated_end)
    if is_tail_short or is_tail_a_tag:
        return
    with _opened(recording) as container:
        bits_per_s = container.streams.audio[0].bit_rate or 0
    decoded_bytes = decoded_s * bits_per_s / 8
    if 0 < decoded_bytes <= stated_end:
        raise InputError(
            f"the header of {recording.path} ends it after {decoded_s:,.1f} s, but the file goes on.",
            "Repair it, as with `ffmpeg -ignore_length 1 -i OLD.wav NEW.wav`.",
        )


def _stated_length_s(container: InputContainer) -> float:
    """Return the length that the file's header states, or else 0."""
    # MP3 and AAC files need not state a length, and FFmpeg's estimate can be several times too long.
    if container.format.name in ("mp3", "aac"):
        return 0
    return (container.duration or 0) / av.time_base


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # Where MP3s were joined, their tags lie between the frames.
            if container.format.name != "mp3":
                raise


def _format_of(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _resampled(frames: Iterable[av.AudioFrame]) -> Iterator[Samples]:
    resampler = av.AudioResampler(format="flt", rate=SAMPLES_PER_S, frame_size=_BLOCK_SAMPLES)
    # None makes the resampler give up what it still holds.
    for frame in chain(frames, [None]):
        for block in resampler.resample(frame):
            channels = block.to_ndarray().reshape(block.samples, -1)
            yield channels.astype(np.float32, copy=False)


def _too_long(recording: Media) -> InputError:
    return InputError(
        f"{recording.path} is longer than {MAX_RECORDING_HOURS} hours.", "Cut it into shorter recordings."
    )


def _no_sound(name: str) -> InputError:
    return InputError(f"{name} holds no sound.", "Record or convert it again.")
