import base64
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from ovbench.analysis.analysed import analyse
from ovbench.inputs.media import describe_media, media_bytes
from ovbench.pipelines.speech.sound import BUILT_IN_TRANSCRIPT, encoded_sound
from ovbench.schema.case import Prompt, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.trial import Transcription
from tests.builders import case, stored, workload
from tests.commands import ovbench, ovbench_json

WHISPER = "openai/whisper-tiny"


def samples_of(media):
    return np.frombuffer(base64.b64decode(encoded_sound(media)), np.float32)


@pytest.mark.parametrize(
    ("rate", "channels", "suffix"), [(8000, 1, "wav"), (44100, 2, "flac"), (48000, 6, "wav")]
)
def test_any_rate_and_channel_count_gives_the_same_tone(tmp_path, rate, channels, suffix):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(file := tmp_path / f"你好.{suffix}", np.tile(tone(rate)[:, None], channels), rate)
    np.testing.assert_allclose(samples_of(describe_media(file))[100:-100], tone(16000)[100:-100], atol=0.005)


def test_what_is_no_sound_or_has_changed_is_refused(tmp_path):
    (file := tmp_path / "a.wav").write_text("words")
    with pytest.raises(InputError, match="is no sound that can be read"):
        encoded_sound(before := describe_media(file))
    soundfile.write(file, np.zeros(0), 16000)
    with pytest.raises(InputError, match="holds no sound"):
        encoded_sound(describe_media(file))
    with pytest.raises(InputError, match="is not the file that it was"):
        encoded_sound(before)


@pytest.mark.parametrize(
    ("said", "heard", "wer", "fault"),
    [
        ("It's a fine day, Ann.", "its a FINE day - Ann", 0, None),
        ("one two three four", "one too three", 0.5, "word error rate 50%"),
        ("今天天气很好。", "今天天汽很好", 1 / 6, None),
        (None, "so " + "thank you " * 20, None, 'loops on "thank you"'),
        ("one", "", 1, "it is empty"),
    ],
)
def test_figures_and_faults(said, heard, wer, fault):
    whisper = case().model_copy(update={"model": case().model.model_copy(update={"kind": "speech"})})
    payload = Transcription(calls_ms=(500,), audio_s=10, text=heard, step_times_ms=(100, 110, 120, 400))
    analysed = analyse(stored([(whisper, workload(transcript=said), payload)]))
    (row,) = analysed.rows
    assert [row[key] for key in ("wer", "real_time_factor", "ttft_ms", "tpot_ms")] == [wer, 0.05, 100, 10]
    assert [fault in one.message for one in analysed.findings] == ([True] if fault else [])


@pytest.mark.slow
def test_whisper_writes_what_transformers_does(session_cache, tmp_path, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    samples, processor = samples_of(None), transformers.WhisperProcessor.from_pretrained(WHISPER)
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    ids = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).generate(
        features, language="en"
    )
    soundfile.write("stereo.wav", np.tile(resample_poly(samples, 3, 1)[:, None], 2), 48000, "FLOAT")
    soundfile.write("long.wav", np.tile(samples, 4), 16000, "FLOAT")
    for name, times in (("short", 1), ("long", 4)):
        Path(f"{name}.txt").write_text(f"{BUILT_IN_TRANSCRIPT} " * times, encoding="utf-8")
    heard = (
        "--audio",
        "stereo.wav",
        "--transcript",
        "short.txt",
        "--audio",
        "long.wav",
        "--transcript",
        "long.txt",
    )
    exact = ("--weights", "fp32", "--set", "INFERENCE_PRECISION_HINT=f32")
    short, long = ovbench_json(
        "run", WHISPER, *heard, *exact, "--language", "en", "--rounds", 1, "--repeats", 1
    )["rows"]
    assert short["text"] == processor.decode(ids[0], skip_special_tokens=True).strip()
    assert (short["wer"] < 0.15, long["text"].count("ticket"), long["audio_s"] > 30) == (True, 4, True)
    assert 0 < short["ttft_ms"] < short["latency_ms"]
    done = ovbench("run", WHISPER, *exact, "--language", "english")
    assert (done.returncode, 'has no language "english"' in done.stderr) == (2, True)


def test_a_file_is_the_same_workload_wherever_it_lies_and_names_no_home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    for name, content in (("a", b"one"), ("b", b"one"), ("c", b"two")):
        (tmp_path / name).write_bytes(content)
    a, b, c = (describe_media(tmp_path / name) for name in "abc")
    assert (a.path[0], media_bytes(a)) == ("~", b"one")
    ids = [Workload(prompt=Prompt(id="p", turns=("",), images=(one,)), audio=one).id for one in (a, b, c)]
    assert ids[0] == ids[1] != ids[2]
