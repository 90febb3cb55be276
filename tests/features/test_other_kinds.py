"""`compare`, `history` and cold starts, for inputs and models beyond text."""

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.analysis.matching import matches_between
from ovbench.features.compare.analysis import compare
from ovbench.features.compare.gate import Criteria
from ovbench.features.history.results import History
from ovbench.features.history.series import series_of, tracks_of
from ovbench.report.contents import Report
from ovbench.schema.case import Media, Prompt, Workload
from ovbench.schema.description import Description
from ovbench.schema.errors import InputError
from ovbench.schema.progress import Progress
from ovbench.schema.trial import Process, Retrieval, Transcription
from tests.builders import case, generation, stored
from tests.features.nights import FIRST_NIGHT, save_night

PAYLOADS = {
    "speech": Transcription(calls_ms=(900,), audio_s=10, text="Hello", step_times_ms=(250, 260)),
    "reranking": Retrieval(calls_ms=(250, 20, 20), item_tokens=(9,)),
    "vision": generation(),
    "text": generation(),
}


def case_of(kind, **settings):
    return case(**settings).model_copy(update={"model": case().model.model_copy(update={"kind": kind})})


def entry(kind, name, content="same"):
    """One trial, whose prompt and files are all called `name`."""
    media, prompt = Media(path=f"{name}.bin", content_hash=content), Prompt(id=name, turns=("Hello",))
    asked = {
        "speech": Workload(prompt=prompt, audio=media, transcript=f"Hello {name}"),
        "reranking": Workload(prompt=prompt, documents=(content,)),
        "vision": Workload(prompt=prompt.model_copy(update={"images": (media,)})),
        "text": Workload(
            prompt=prompt.model_copy(update={"json_schema": f'{{"title": "{content}"}}'}), json_schema=name
        ),
    }
    return case_of(kind), asked[kind], PAYLOADS[kind]


def paired_names(a_entries, b_entries):
    runs = [analyse(stored(a_entries)), analyse(stored(b_entries))]
    matches = matches_between(*runs, ("A", "B"))
    compare(runs, matches, Criteria())
    return [(a["prompt_id"], b["prompt_id"]) for a, b in matches[0].row_pairs]


@pytest.mark.parametrize("kind", PAYLOADS)
def test_compare_matches_an_input_by_its_content(kind):
    old = [entry(kind, "talk"), entry(kind, "song", "other")]
    swapped = [entry(kind, "talk", "other"), entry(kind, "copy")]
    assert paired_names(old, swapped) == [("song", "talk"), ("talk", "copy")]


def test_compare_blames_the_content_and_not_the_name():
    with pytest.raises(InputError, match=r"they differ in audio\."):
        paired_names([entry("speech", "talk")], [entry("speech", "song", "other")])


def test_each_copy_of_an_input_is_compared_once():
    old = [entry("speech", name) for name in ("a", "b")]
    new = [entry("speech", name) for name in ("b", "c", "d")]
    assert paired_names(old, new) == [("b", "b"), ("a", "c")]


@pytest.mark.parametrize("kind", PAYLOADS)
def test_history_follows_an_input_through_its_names(tmp_path, kind):
    for night, names in enumerate([["monday"], ["tuesday", "twin"], ["wednesday"]]):
        save_night(tmp_path, night, entries=[entry(kind, name) for name in names])
    metric = "latency_ms" if kind in ("speech", "reranking") else "ttft_ms"
    history = History(sorted(tmp_path.iterdir()), FIRST_NIGHT, Progress())
    series = [one for one in series_of(tracks_of(history), history.workloads) if one.metric.key == metric]
    assert {one.workload: len(one.measurements) for one in series} == {"wednesday": 3, "twin": 1}


@pytest.mark.parametrize(("kind", "output"), [("speech", "first token"), ("reranking", "first result")])
def test_a_cold_start_ends_at_the_first_token_or_result(kind, output):
    _, asked, payload = entry(kind, "talk")
    entries = []
    for cache, load_s in (("cold", 2), ("warm", 1)):
        process = Process(import_s=0.5, load_s=load_s, description=Description(backend="genai"))
        entries.append((case_of(kind, compile_cache=cache), asked, payload, {"process": process}))
    analysed = analyse(stored(entries))
    assert [row["cold_start_s"] for row in analysed.rows] == pytest.approx([2.75, 1.75])
    assert f"the {output} takes 1.75 s for compile cache warm" in Report(analysed).conclusion[0]
