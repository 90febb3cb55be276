import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from ovbench.analysis.analyse import analyse
from ovbench.inputs.media import describe_media, media_bytes
from ovbench.models.resolve import locate
from ovbench.pipelines.speech.languages import CODES_BY_NAME
from ovbench.pipelines.speech.sound import BUILT_IN_TRANSCRIPT, sample_blocks
from ovbench.report.contents import Report
from ovbench.schema.case import Prompt, Workload
from ovbench.schema.errors import BrokenModelError
from ovbench.schema.trial import Segment, Transcription
from tests.builders import case, stored, workload
from tests.commands import ovbench, ovbench_json
from tests.stub_ir import stub_ir

WHISPER = "openai/whisper-tiny"
SPEECH = f" {BUILT_IN_TRANSCRIPT}"
LONG_PHRASE = " and then we went down to the harbour to look at the boats that had come in during the night,"


def analysed_speech(text, said=None, audio_s=10, **fields):
    whisper = case().model_copy(update={"model": case().model.model_copy(update={"kind": "speech"})})
    payload = Transcription(
        calls_ms=(500,), audio_s=audio_s, text=text, step_times_ms=(100, 110, 120, 400), **fields
    )
    return analyse(stored([(whisper, workload(transcript=said), payload)]))


def faults_of(texts, seconds_each, said=None, **of_segments):
    segments = [
        Segment(start_s=index * seconds_each, end_s=(index + 1) * seconds_each, text=text, **of_segments)
        for index, text in enumerate(texts)
    ]
    analysed = analysed_speech("".join(texts), said, len(texts) * seconds_each, segments=segments)
    return " ".join(finding.message for finding in analysed.findings)


@pytest.mark.parametrize(
    ("said", "heard", "wer", "fault"),
    [
        ("It's a fine day, Ann.", "it is a FINE day - Ann", 0, None),
        ("red green blue white", "red grin blue", 0.5, "word error rate 50%"),
        ("今天天气很好。", "今天天汽很好", 1 / 6, None),
        ("今天天气很好。", "明天下雨很好", 0.5, "character error rate 50%"),
        (None, "so " + "thank you " * 20, None, 'loops on "thank you"'),
        ("one", "", 1, "it is empty"),
    ],
)
def test_figures_and_faults(said, heard, wer, fault):
    analysed = analysed_speech(heard, said)
    (row,) = analysed.rows
    assert [row[key] for key in ("wer", "real_time_factor", "ttft_ms", "tpot_ms")] == [wer, 0.05, 100, 10]
    assert [fault in one.message for one in analysed.findings] == ([True] if fault else [])


def test_the_detected_language_chooses_the_normaliser():
    rates = [analysed_speech("acht", "um acht", language=code).rows[0]["wer"] for code in ("de", "en")]
    assert rates == [0.5, 0]


def test_the_report_says_that_it_counted_characters():
    report = Report(analysed_speech("今天天汽很好", "今天天气很好"))
    assert "with a character error rate of 17%" in " ".join(report.conclusion)


@pytest.mark.parametrize(
    ("looping", "told"),
    [
        (" Thank you." * 140, '"thank you", 140 times after 0:30'),
        (" Thank you." * 12, '"thank you", 12 times'),
        (LONG_PHRASE.replace("night", "long and stormy night of the first of March") * 9, "9 times"),
        (" um" * 50, '"um", 50 times'),
        (" " + "ha" * 400, '"hahaha'),
        ("谢谢观看" * 30, '"谢 谢 观 看", 30 times'),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("said", [None, BUILT_IN_TRANSCRIPT * 3], ids=["alone", "with a transcript"])
def test_a_looping_window_between_speech(looping, told, said):
    fault = faults_of([SPEECH, looping, SPEECH], 30, said)
    assert "it loops on" in fault
    assert told in fault


def test_a_loop_that_runs_through_several_timestamps():
    assert '"thank you", 15 times after 0:02' in faults_of([" Well.", *[" Thank you."] * 15, SPEECH], 2)


def test_a_clip_joined_to_itself_is_no_loop():
    assert faults_of([SPEECH * 3], 29) == ""
    assert faults_of([SPEECH] * 120, 10) == ""
    assert faults_of([" Bring a coat."] * 40, 1.5, sound_repeats=True) == ""
    assert "it loops" in faults_of([" Bring a coat." * 110], 30, sound_repeats=True)


def test_repeats_that_the_transcript_has_are_no_loop():
    heard = [" Row seven hard, my boys!"] * 14
    assert faults_of(heard, 2, "Row 7 hard, me boys! " * 14) == ""
    assert "it loops" in faults_of(heard, 2, "Row 7 hard, me boys!")


def test_words_for_steady_sound_cannot_be_right():
    assert 'it has "you" at 0:00, where nobody speaks' in faults_of([" you"], 5, loudness_range_db=0)
    assert faults_of([" you"], 5, loudness_range_db=20) == ""


@pytest.fixture
def whisper_ir(tmp_path):
    folder = stub_ir(tmp_path / "whisper")
    for suffix in ("xml", "bin"):
        graph = folder / f"openvino_model.{suffix}"
        (folder / f"openvino_encoder_model.{suffix}").write_bytes(graph.read_bytes())
        graph.rename(folder / f"openvino_decoder_model.{suffix}")
    (folder / "config.json").write_text('{"model_type": "whisper"}')
    settings = {"is_multilingual": False, "no_timestamps_token_id": 50362}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert locate(str(folder), any_kind=True).kind == "speech"
    return folder


def test_a_stateless_export_is_refused_with_its_cause(whisper_ir):
    decoder = whisper_ir / "openvino_decoder_model.xml"
    decoder.write_text(decoder.read_text().replace("ReadValue", "Relu"))
    with pytest.raises(BrokenModelError, match="is stateless"):
        locate(str(whisper_ir), any_kind=True)


@pytest.mark.parametrize("is_exported", [True, False])
def test_an_old_generation_config_is_refused_with_its_cause(whisper_ir, is_exported):
    (whisper_ir / "generation_config.json").write_text('{"forced_decoder_ids": [[1, 50259], [2, 50359]]}')
    if not is_exported:
        for file in whisper_ir.glob("openvino_*"):
            file.unlink()
        (whisper_ir / "model.safetensors").touch()
    with pytest.raises(BrokenModelError, match=r"outdated generation_config.json.*lang_to_id"):
        locate(str(whisper_ir), any_kind=True)


@pytest.mark.slow
def test_whisper_writes_what_transformers_does(session_cache, tmp_path, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    samples = np.concatenate(list(sample_blocks(None)))
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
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
    assert "wrong-transcript" not in long["warnings"]
    assert short["cold_start_s"] > short["load_s"]
    assert 0 < short["ttft_ms"] < short["latency_ms"]
    done = ovbench("run", WHISPER, *exact, "--language", "english")
    assert (done.returncode, 'has no language "english"' in done.stderr) == (2, True)


@pytest.mark.slow
def test_whisper_invents_words_for_silence_but_not_for_a_clip_on_repeat(session_cache, tmp_path):
    samples = np.concatenate(list(sample_blocks(None)))
    recordings = {
        "silence": np.zeros(5 * 16000),
        "gap": np.concatenate([samples, np.zeros(65 * 16000), samples]),
        "joined": np.tile(samples, 3),
    }
    options = []
    for name, sound in recordings.items():
        soundfile.write(tmp_path / f"{name}.wav", sound, 16000)
        options += ["--audio", tmp_path / f"{name}.wav"]
    result = ovbench_json("run", WHISPER, *options, "--rounds", 1, "--repeats", 1, "--out", tmp_path / "out")
    assert ["wrong-transcript" in row["warnings"] for row in result["rows"]] == [True, True, False]
    (finding,) = (finding for finding in result["findings"] if finding["code"] == "wrong-transcript")
    assert finding["message"].count("where nobody speaks") == 2


@pytest.mark.slow
def test_a_models_own_language_is_used_unless_another_is_asked_for(session_cache, tmp_path):
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    assert CODES_BY_NAME == TO_LANGUAGE_CODE
    pinned = shutil.copytree(ovbench_json("export", WHISPER)["path"], tmp_path / "pinned")
    settings = json.loads((pinned / "generation_config.json").read_bytes())
    (pinned / "generation_config.json").write_text(json.dumps(settings | {"language": "german"}))

    def text(model, *words):
        once = ("--rounds", 1, "--repeats", 1, "--out", tempfile.mkdtemp(dir=tmp_path))
        return ovbench_json("run", model, *words, *once)["rows"][0]["text"]

    assert text(pinned) == text(WHISPER, "--language", "de") != text(pinned, "--language", "en")


def test_a_file_is_the_same_workload_wherever_it_lies_and_names_no_home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    for name, content in (("a", b"one"), ("b", b"one"), ("c", b"two")):
        (tmp_path / name).write_bytes(content)
    a, b, c = (describe_media(tmp_path / name) for name in "abc")
    assert (a.path[0], media_bytes(a)) == ("~", b"one")
    ids = [Workload(prompt=Prompt(id="p", turns=("",), images=(one,)), audio=one).id for one in (a, b, c)]
    assert ids[0] == ids[1] != ids[2]
