"""A recording as Whisper takes it: one channel of floats at 16 kHz, decoded a block at a time."""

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
from ovbench.pipelines.speech.loudness import Samples
from ovbench.pipelines.speech.worker import SAMPLES_PER_S
from ovbench.schema.case import Media
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_RECORDING_HOURS

BUILT_IN_TRANSCRIPT = (
    "The morning train leaves the station at seven, and it stops in every small town along the river. "
    "Please keep your ticket until the end of the journey."
)
"""Model-written, and spoken into built_in.ogg by eSpeak NG."""

# FFmpeg also knows playlists, which would make it open other files and addresses.
_ONLY_SOUND_FILES = {
    "format_whitelist": "wav,w64,flac,ogg,mp3,aac,m4a,webm,aiff,au,caf,nistsphere",
    "protocol_whitelist": "none",
}
_BLOCK_SAMPLES = 10 * SAMPLES_PER_S
_LONGEST_S = 3600 * MAX_RECORDING_HOURS


def describe_recording(path: Path) -> Media:
    """Check that the file is a recording that can be decoded to its end and is not too long."""
    recording = describe_media(path)
    _refuse_joined_wavs(recording)
    with _opened(recording) as container:
        stated_s = _stated_length_s(container)
    if stated_s > _LONGEST_S:
        raise _too_long(recording)
    # A header has no length if the file was streamed, and a wrong one if files were joined.
    sample_count = 0
    for block in sample_blocks(recording):
        sample_count += len(block)
        if sample_count > _LONGEST_S * SAMPLES_PER_S:
            raise _too_long(recording)
        if not np.isfinite(block).all():
            raise InputError(f"{recording.path} has samples that are not numbers.", "Convert it again.")
    if not sample_count:
        raise _no_sound(recording.path)
    return recording


def sample_blocks(recording: Media | None) -> Iterator[Samples]:
    """Decode a recording, or for None the built-in one."""
    with _opened(recording) as container:
        # The parts of a joined file can differ in their rate and channels.
        for _, frames in groupby(_frames(container), key=_format_of):
            yield from _resampled(frames)


@contextmanager
def _opened(recording: Media | None) -> Iterator[InputContainer]:
    """Open a recording for FFmpeg, whose errors become InputErrors."""
    if recording:
        name, content = recording.path, media_bytes(recording)
    else:
        name, content = "built_in.ogg", files(__package__).joinpath("built_in.ogg").read_bytes()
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


def _refuse_joined_wavs(recording: Media) -> None:
    """FFmpeg would stop at the end that the first one's header states."""
    content = media_bytes(recording)
    first_end = 8 + int.from_bytes(content[4:8], "little")
    if content.startswith(b"RIFF") and content.startswith(b"RIFF", first_end):
        raise InputError(
            f"{recording.path} is several WAV files, one after the other.",
            "Join them with a sound editor, or give each to --audio.",
        )


def _stated_length_s(container: InputContainer) -> float:
    """Give the length that the file's header states, or else 0."""
    # These need not state one, and FFmpeg's estimate can be several times too long.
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
            yield channels.mean(axis=1, dtype=np.float32)


def _too_long(recording: Media) -> InputError:
    return InputError(
        f"{recording.path} is longer than {MAX_RECORDING_HOURS} hours.", "Cut it into shorter recordings."
    )


def _no_sound(name: str) -> InputError:
    return InputError(f"{name} holds no sound.", "Record or convert it again.")
