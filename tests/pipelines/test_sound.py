"""Recordings as people save them. libsndfile writes them, so the writer and the reader share no code."""

import io
import tracemalloc

import numpy as np
import pytest
import soundfile

from ovbench.pipelines.speech import sound
from ovbench.pipelines.speech.loudness import is_repeated_clip, loudness_range_db
from ovbench.pipelines.speech.sound import describe_recording, sample_blocks
from ovbench.schema.errors import InputError

RATE = 16000
# An ID3v2 tag with a title, and an ID3v1 tag.
TAG_BEFORE = b"ID3\x03\0\0\0\0\0\x0dTIT2\0\0\0\x03\0\0\0Hi"
TAG_AFTER = b"TAGHi".ljust(128, b"\0")


def tone(rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


def encoded(samples, rate, kind, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=kind, **options)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def samples_of(content):
        (file := tmp_path / "你好").write_bytes(content)
        return np.concatenate(list(sample_blocks(describe_recording(file))))

    return samples_of


@pytest.fixture(scope="module")
def speech():
    return np.concatenate(list(sample_blocks(None)))


@pytest.mark.parametrize(
    ("rate", "channels", "kind"),
    [(8000, 1, "WAV"), (44100, 2, "FLAC"), (48000, 6, "WAV"), (96000, 12, "WAVEX"), (22050, 2, "AIFF")],
)
def test_any_rate_and_channel_count_gives_the_same_tone(read, rate, channels, kind):
    # Longer than two blocks, whose seams would show.
    samples = read(encoded(np.tile(tone(rate, 21)[:, None], channels), rate, kind))
    np.testing.assert_allclose(samples[100:-100], tone(RATE, 21)[100:-100], atol=0.005)


def test_channels_are_averaged(read):
    left_only = np.stack([tone(RATE), np.zeros(RATE)], axis=1)
    np.testing.assert_allclose(read(encoded(left_only, RATE, "WAV")), tone(RATE) / 2, atol=1e-4)


def test_joined_files_are_read_to_their_end(read):
    mono = encoded(tone(RATE, 3), RATE, "MP3")
    stereo = encoded(np.tile(tone(44100, 3)[:, None], 2), 44100, "MP3")
    tagged = TAG_BEFORE + stereo + TAG_AFTER
    ogg = encoded(tone(RATE, 3), RATE, "OGG")
    for content in (mono + mono, tagged + tagged, mono + tagged, ogg + ogg):
        assert len(read(content)) / RATE == pytest.approx(6, abs=0.25)


def test_joined_wav_files_are_not_taken_for_the_first(read):
    with pytest.raises(InputError, match="is several WAV files"):
        read(2 * encoded(tone(RATE), RATE, "WAV"))


def test_a_wav_whose_header_states_only_its_start_is_refused(read):
    start = encoded(tone(RATE), RATE, "WAV")
    with pytest.raises(InputError, match=r"ends it after 1\.0 s, but the file goes on"):
        read(start + start[44:])
    assert len(read(start + b"ID3".ljust(50_000, b"\0"))) == RATE


def test_channels_that_cancel_each_other_are_refused(read):
    with pytest.raises(InputError, match="cancel each other"):
        read(encoded(np.column_stack([tone(RATE), -tone(RATE)]), RATE, "WAV"))


def test_whole_numbers_that_were_saved_as_floats_are_refused(read):
    with pytest.raises(InputError, match="samples of up to 16,384"):
        read(encoded(32768 * tone(RATE), RATE, "WAV", subtype="FLOAT"))


def test_a_file_that_was_streamed_has_no_length_in_its_header(read):
    flac = bytearray(encoded(tone(RATE), RATE, "FLAC"))
    flac[22:26] = bytes(4)
    wav = bytearray(encoded(tone(RATE), RATE, "WAV"))
    wav[4:8] = wav[40:44] = bytes(4)
    for content in (flac, wav):
        np.testing.assert_allclose(read(content), tone(RATE), atol=1e-4)


def test_a_long_recording_is_never_held_whole(tmp_path):
    soundfile.write(file := tmp_path / "long.flac", np.zeros(600 * RATE, np.int16), RATE)
    tracemalloc.start()
    try:
        recording = describe_recording(file)
        blocks = sample_blocks(recording)
        sample_count = len(next(blocks))
        # Reading the file reserves room for the largest one, without using it.
        tracemalloc.reset_peak()
        sample_count += sum(map(len, blocks))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sample_count == 600 * RATE
    assert peak_bytes < 4 * sample_count / 10


def test_one_that_hides_its_length_is_refused_at_the_limit(read, monkeypatch):
    monkeypatch.setattr(sound, "_LONGEST_S", 2)
    with pytest.raises(InputError, match="is longer than"):
        read(encoded(tone(RATE, 3), RATE, "MP3"))


def test_one_that_is_too_long_is_refused_without_decoding(read, monkeypatch):
    monkeypatch.setattr(sound, "sample_blocks", None)
    with pytest.raises(InputError, match="is longer than 2 hours"):
        read(encoded(np.zeros(7201 * 100), 100, "FLAC"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"words", "is no sound that can be read"),
        (b"", "is no sound that can be read"),
        (b"ffconcat version 1.0\nfile other.wav\n", "is no sound that can be read"),
        (encoded(np.zeros(0), RATE, "WAV"), "holds no sound"),
        (encoded(np.full(99, np.nan), RATE, "WAV", subtype="FLOAT"), "samples that are not numbers"),
        (encoded(tone(RATE, 3), RATE, "FLAC")[:-999], "is damaged or cut off"),
    ],
    ids=range(6),
)
def test_what_is_no_sound_is_refused(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_a_file_that_has_changed_is_refused(tmp_path):
    soundfile.write(file := tmp_path / "a.wav", tone(RATE), RATE)
    recording = describe_recording(file)
    soundfile.write(file, tone(RATE, 2), RATE)
    with pytest.raises(InputError, match="is not the file that it was"):
        next(sample_blocks(recording))


def test_only_speech_varies_in_loudness(speech):
    hiss = np.random.default_rng(0).normal(0, speech.std(), len(speech))
    for steady in (np.zeros(5 * RATE), hiss, tone(RATE, 5)):
        assert loudness_range_db(steady) < 2
    for spoken in (speech, speech / 500, speech + hiss):
        assert loudness_range_db(spoken) > 8
    assert loudness_range_db(speech[: RATE // 2]) is None


def test_a_clip_on_repeat_is_told_from_other_sound(speech):
    assert is_repeated_clip(np.tile(speech[:20077], 20))
    for other in (speech, np.zeros(9 * RATE), np.concatenate([np.zeros(20 * RATE), speech]), speech[:9]):
        assert not is_repeated_clip(other)
