"""Pictures, speech, embedding and reranking by llm_bench's flags. The sizes are those that it reports."""

from importlib.resources import files
from pathlib import Path

import pytest
from PIL import Image

from ovbench import read_results
from ovbench.features.llm_bench.flags import parse_flags
from ovbench.features.llm_bench.inputs import workloads_beyond_plan
from ovbench.features.llm_bench.run import execute_flags
from ovbench.report.results import Results
from ovbench.schema.errors import InputError
from tests.families import tiny_family
from tests.features.llm_bench.reports import HEADER, JSON_KEYS
from tests.features.llm_bench.test_command import column, read_reports
from tests.features.llm_bench.test_flags import prompt_file, settled

SOUND = (files("ovbench.pipelines.speech") / "built_in.ogg").read_bytes()
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture
def llm_bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Results, "write_report", lambda self: self.folder)

    def run(model, *words):
        words = ["-m", model, "-r", "r.csv", "-rj", "r.json", "--out", "out", *words]
        assert execute_flags(parse_flags([*map(str, words)])) == 0
        rows, report = read_reports(tmp_path)
        assert list(rows[0]) == HEADER
        assert list(report["perfdata"]["results"][0])[: len(JSON_KEYS)] == list(JSON_KEYS)
        return [row for row in rows if row["iteration"].isdigit()], report["perfdata"]["results"]

    return run


def test_the_model_decides_the_task_and_another_kinds_is_refused():
    kinds = ("text", "vision", "speech", "embedding", "reranking")
    tasks = ["text_gen", "visual_text_gen", "speech_to_text", "text_embed", "text_rerank"]
    assert [settled(kind=kind)[1].task for kind in kinds] == tasks
    assert settled("-t", "text_gen", kind="vision")[0].raw
    with pytest.raises(InputError, match="text_embed is for an embedding model, and this is a reranker"):
        settled("-t", "text_embed", kind="reranking")


def test_a_folder_of_pictures_goes_with_one_templated_prompt(tmp_path):
    for name in ("b.png", "a.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    plan, _ = settled("-i", tmp_path, kind="vision")
    (prompt,) = plan.prompt
    assert (prompt.turns, plan.raw) == (("Describe image",), False)
    assert [Path(one.path).expanduser() for one in prompt.images] == [tmp_path / "a.png", tmp_path / "b.png"]


def test_each_recording_has_its_language_and_lies_beside_its_file(tmp_path):
    (tmp_path / "a.ogg").write_bytes(SOUND)
    records = [{"media": "gone.ogg"}, {"media": "./a.ogg", "language": "<|de|>"}, {"media": "a.ogg"}]
    file = prompt_file(tmp_path / "speech.jsonl", *records)
    workloads = workloads_beyond_plan(settled("-pf", file, "-pi", 1, 2, kind="speech")[1])
    assert [(one.prompt.id, one.language) for one in workloads] == [("P1", "de"), ("P2", "en")]
    with pytest.raises(InputError, match='line 1: "media" is missing'):
        workloads_beyond_plan(settled("-pf", prompt_file(file, {"prompt": "a"}), kind="speech")[1])


def test_documents_are_joined_across_files(tmp_path):
    names = [prompt_file(tmp_path / f"{text}.jsonl", {"text": text}) for text in "ab"]
    for words in (["--texts_file", *names], ["--texts", "a", "b"]):
        (workload,) = workloads_beyond_plan(settled("-p", "q", *words, kind="reranking")[1])
        assert (workload.prompt.turns, workload.documents) == (("q",), ("a", "b"))


@pytest.mark.slow
def test_embedding(llm_bench, tmp_path):
    with pytest.raises(InputError, match="has 7 tokens, and --embedding_max_length would cut it to 6"):
        llm_bench(EMBEDDER, "--embedding_max_length", 6)
    rows, results = llm_bench(EMBEDDER, "-bs", 2, "-n", 1, "--embedding_max_length", 7)
    assert [(one["input_size"], one["infer_count"], one["output_size"]) for one in results] == [
        (14, 1, "")
    ] * 2
    assert (rows[1]["2nd_avg_latency(ms)"], rows[1]["result_md5"]) == ("NA", "")
    (row,) = read_results(tmp_path / "out").rows
    assert results[1]["latency"] == results[1]["first_latency"] == pytest.approx(row["latency_ms"], abs=1e-3)
    with pytest.raises(InputError, match="as in embedding"):
        read_results(tmp_path / "r.csv")


@pytest.mark.slow
def test_reranking_by_default_reports_only_the_warm_up(llm_bench):
    first = llm_bench(RERANKER)
    assert [(row["iteration"], row["input_size"]) for row in first[0]] == [("0", "78")]
    assert llm_bench(RERANKER, "--resume") == first


@pytest.mark.slow
def test_speech(llm_bench, tmp_path):
    rows, results = llm_bench("openai/whisper-tiny", "-n", 1)
    assert (column(rows, "iteration"), column(rows, "input_size")) == (["0", "1"], ["", ""])
    one = results[1]
    assert 25 < one["output_size"] < 40
    assert (
        one["first_latency"] + (one["output_size"] - 1) * one["second_avg_latency"]
        < 1010 * one["generation_time"]
    )
    assert "morning train" in read_results(tmp_path / "out").rows[0]["text"]


@pytest.mark.slow
def test_vision(llm_bench, session_cache, tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a.png")
    prompt_file(tmp_path / "p.jsonl", {"prompt": "Describe image", "media": "a.png"})
    _, results = llm_bench(tiny_family(session_cache, "llava"), "-pf", "p.jsonl", "-ic", 8, "-n", 1)
    assert [(one["input_size"], one["output_size"]) for one in results] == [(37, 8)] * 2
    assert read_results(tmp_path / "r.csv").rows[0]["label"] == "llava (llm_bench, vision)"
