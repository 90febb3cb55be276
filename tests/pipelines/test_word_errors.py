"""The word error rate and its transcripts. The texts are model-written."""

import json
import random
from pathlib import Path

import pytest

from ovbench.pipelines.speech.transcripts import read_transcript
from ovbench.pipelines.speech.word_errors import error_rate, normalised_words
from ovbench.schema.errors import InputError

SRT = """1
00:00:00,000 --> 00:00:03,000
{\\an8}<i>The ferry leaves</i>
at

2
00:00:03,000 --> 00:00:05,500
12

3
00:00:05,500 --> 00:00:07,000
Bring a warm coat.
"""
VTT = """WEBVTT - a talk
Language: en

STYLE
::cue { color: red }

opening
00:00.000 --> 00:03.000 align:start
<v Ann>The ferry leaves at&nbsp;12

NOTE checked twice

closing
00:03.000 --> 00:05.500
<c.loud>Bring</c> a warm coat.
"""
ROLLING_VTT = """WEBVTT

00:00:00.000 --> 00:00:02.000
\x20
The<00:00:00.500><c> ferry leaves at 12</c>

00:00:02.000 --> 00:00:02.010
The ferry leaves at 12
\x20

00:00:02.010 --> 00:00:04.000
The ferry leaves at 12
Bring<00:00:02.500><c> a warm coat.</c>
"""


@pytest.mark.parametrize(
    ("said", "heard", "language", "rate"),
    [
        ("DOCTOR BROWN PAID TWENTY FIVE DOLLARS", "Dr. Brown paid $25.", "en", (0, "word")),
        ("we have um seven grey boats [noise]", "We have 7 gray boats.", None, (0, "word")),
        ("It’s late", "it is late", "en", (0, "word")),
        ("the cause of it", "the because of it", "en", (1 / 4, "word")),
        ("Er fährt um acht.", "er fahrt um acht", "de", (1 / 4, "word")),
        ("วันนี้อากาศดีมากเราจะไปทะเล", "วันนี้อากาศดีมาก เราจะไปทะเล", None, (0, "character")),
        ("コーヒーをください。", "コーヒを ください", "ja", (1 / 9, "character")),
        ("We flew to 北京 today", "we flew to Beijing today", "en", (1 / 5, "word")),
        ("[noise]", "hello", "en", None),
    ],
)
def test_the_rate_and_its_unit(said, heard, language, rate):
    assert error_rate(said, heard, language) == rate


@pytest.mark.parametrize(
    ("said", "heard", "language", "share"),
    [
        ("किताब मेला दिन", "कातिब माली दान", "hi", 1),
        ("किताब मेला दिन।", "किताब मेला दिन", "hi", 0),
        ("ป่า", "ป้า", "th", 1 / 3),
        ("ذَهَبَ الوَلَدُ", "ذهب الولد", "ar", 0),
        ("İstanbul güzel", "istanbul güzel", "tr", 0),
    ],
)
def test_a_mark_counts_only_where_it_is_part_of_the_spelling(said, heard, language, share):
    assert error_rate(said, heard, language).share == pytest.approx(share)


def test_a_loop_of_digits_is_scored():
    assert error_rate("nothing", "9" * 5000, "en").share >= 1


@pytest.mark.slow
def test_the_words_are_those_of_whispers_own_normalisers():
    from huggingface_hub import hf_hub_download
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

    spellings = json.loads(Path(hf_hub_download("openai/whisper-tiny", "normalizer.json")).read_bytes())
    english, basic = EnglishTextNormalizer(spellings), BasicTextNormalizer()
    pieces = (
        "one|twenty|hundred|million|and a half|point|oh|double|dollars|cents|per cent|minus|first|3rd|1,000|"
        "$5|£3.50|.|,|-|it's|won't|cause|kinda|sorta|dunno|Dr.|grey|um|[noise]|(aside)|Über|½|10:30|सेब|ท่า"
    )
    chance = random.Random(0)
    for _ in range(2000):
        text = " ".join(chance.choices(pieces.split("|"), k=6))
        assert normalised_words(text, is_english=True) == english(text).split()
        without_marks = text.replace("सेब", "").replace("ท่า", "")
        assert normalised_words(without_marks, is_english=False) == basic(without_marks).split()


@pytest.mark.parametrize(
    "content",
    [SRT, SRT.replace("\n\n", "\n"), SRT.replace("\n", "\n\n"), SRT.replace(",", "."), VTT, ROLLING_VTT],
    ids=["SRT", "no empty lines", "doubled line ends", "decimal points", "WebVTT", "rolling captions"],
)
def test_subtitles_give_their_words(tmp_path, content):
    (file := tmp_path / "talk.txt").write_text(content, encoding="utf-8-sig", newline="\r\n")
    assert " ".join(read_transcript(file, None, "en").split()) == "The ferry leaves at 12 Bring a warm coat."


@pytest.mark.parametrize(
    "content",
    [
        '{"text": " Note: it leaves at 12.", "segments": [{"id": 0}], "language": "en"}',
        "1\n00:00:00,000 --> 00:00:03,000\n- ANN: Note: it leaves\nSPEAKER 2: at 12.\n",
    ],
)
def test_neither_a_files_keys_nor_a_speakers_name_count_as_words(tmp_path, content):
    (file := tmp_path / "talk").write_text(content, encoding="utf-8")
    assert " ".join(read_transcript(file, None, "en").split()) == "Note: it leaves at 12."


def test_other_json_is_refused(tmp_path):
    (file := tmp_path / "talk").write_text('[{"word": "Note"}]', encoding="utf-8")
    with pytest.raises(InputError, match='not one object with a "text"'):
        read_transcript(file, None, "en")


@pytest.mark.parametrize("content", ["...", "[music]", "1\n00:00:00,000 --> 00:00:03,000\n"])
def test_a_transcript_without_a_word_is_refused(tmp_path, content):
    (file := tmp_path / "talk.srt").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match="holds no word"):
        read_transcript(file, None, None)
