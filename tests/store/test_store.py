import json
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ovbench
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.load import Load
from ovbench.schema.quality import Evaluation
from ovbench.schema.record import FORMAT_VERSION
from ovbench.schema.trial import Trial
from ovbench.store.reader import read_store
from ovbench.store.writer import claim_folder
from tests.builders import case, generation, save, stored, workload
from tests.fuzzing import examples, instances


@pytest.fixture
def folder(tmp_path):
    return save(stored([(case(), workload(), generation(ttft)) for ttft in (100, 110, 120)]), tmp_path / "r")


LEAVES = {
    str: st.text('a你🦜 "\\\n\r\x00\u2028\ufeff', max_size=4),
    int: st.integers(1, 2**63),
    "workload": st.just(0),
    "wall_ms": st.floats(1e-9, 1e9),
    "audio_s": st.floats(1e-9, 1e9),
    "calls_ms": st.lists(st.floats(1e-9, 1e9), min_size=1),
    "step_tokens": st.just((1, 1)),
    "step_times_ms": st.lists(st.floats(1e-9, 1e9)).map(sorted),
    float: st.floats(1e-9, 1e38) | st.floats(-1e38, -1e-9),
}


@pytest.mark.parametrize("kind", get_args(Trial.model_fields["payload"].annotation))
@examples(0.2)
@given(data=st.data())
def test_what_is_written_is_read_back(tmp_path_factory, kind, data):
    around = {name: instances(Trial.model_fields[name].annotation, LEAVES) for name in ("process", "memory")}
    payload, fields = data.draw(instances(kind, LEAVES)), data.draw(st.fixed_dictionaries(around))
    asked = workload(text=data.draw(LEAVES[str]))
    subjects = {
        "score": Evaluation(kind="text", name="a"),
        "load-test": Load(workload_ids=(asked.id,), rate=0.5),
    }
    entry = (case(), subjects.get(payload.kind, asked), payload, fields)
    written = stored([entry], workloads={asked.id: asked})
    read = read_store(save(written, tmp_path_factory.mktemp("store")))
    named = {"run_id": read.record.run_id}
    assert read.record == written.record.model_copy(update={**named, "trial_count": 1})
    assert read.trials == (written.trials[0].model_copy(update=named),)


def test_a_half_written_last_line_is_left_out_with_a_warning(folder):
    path = folder / "trials.jsonl"
    path.write_bytes(path.read_bytes()[:-40])
    results = ovbench.read_results(folder)
    assert results.rows[0]["trials"] == 2
    assert [finding["code"] for finding in results.findings] == ["incomplete-run", "half-written-trial"]


def test_a_damaged_line_elsewhere_is_named(folder):
    path = folder / "trials.jsonl"
    path.write_bytes(path.read_bytes().replace(b"110.0", b'"soon"', 1))
    with pytest.raises(InputError, match=r"trials\.jsonl, line 1 is damaged"):
        read_store(folder)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"\n", b"\r", "Invalid JSON"),
        (b'"environment_id":"', b'"environment_id":"0', "another run"),
        (b"[100.0,", b"[-100.0,", "do not fit together"),
        (b"[100.0,", b"[5e-324,", "step_times_ms is out of range"),
        (b'"input_tokens":50', b'"input_tokens":' + b"9" * 400, "input_tokens is out of range"),
    ],
    ids=range(5),
)
def test_a_whole_last_line_that_no_run_writes_is_not_taken_for_a_torn_one(folder, old, new, cause):
    first = (folder / "trials.jsonl").read_bytes().splitlines()[0]
    (folder / "trials.jsonl").write_bytes(
        (first + b"\n" + first if old == b"\n" else first).replace(old, new)
    )
    with pytest.raises(InputError, match=f"line 1 is damaged: .*{cause}"):
        read_store(folder)


def test_a_newer_format_is_refused_by_name(folder):
    (folder / "run.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1, "novel": True}))
    with pytest.raises(InputError, match=f"format version {FORMAT_VERSION + 1}"):
        read_store(folder)


@pytest.mark.parametrize("content", ["", "[]", "{", '{"format_version": 1}', "[" * 100_000])
def test_a_damaged_record_is_an_input_error(folder, content):
    (folder / "run.json").write_text(content)
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        read_store(folder)


def test_other_results_are_never_overwritten(folder):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InputError, match="already holds results"), claim_folder(folder, "x"):
        pass
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_two_commands_cannot_write_one_folder(tmp_path):
    with claim_folder(tmp_path / "r", "x"):
        for _ in range(2):
            with (
                pytest.raises(InputError, match="another ovbench command"),
                claim_folder(tmp_path / "r", "x"),
            ):
                pass


def test_half_a_line_is_taken_back_so_that_the_next_one_is_whole(folder):
    resource = pytest.importorskip("resource")
    before, limits = read_store(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    with claim_folder(folder, "x", resume=True) as writer:
        writer.reopen()
        later = before.trials[1].model_copy(update={"repeat": 2})
        resource.setrlimit(resource.RLIMIT_FSIZE, ((folder / "trials.jsonl").stat().st_size + 50, limits[1]))
        try:
            with pytest.raises(OvbenchError, match="cannot write to"):
                writer.append(before.trials[0])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        writer.append(later)
    assert read_store(folder).trials == (*before.trials, later)


def test_a_name_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(InputError, match="not UTF-8"), claim_folder(tmp_path / "\udcd0\udccd", "x"):
        pass


def test_default_folders_are_distinct_and_vanish_if_unused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with claim_folder(None, "a/b: c") as one, claim_folder(None, "a/b: c") as other:
        assert one.folder != other.folder
        assert one.folder.parent == Path("results")
        assert one.folder.name.endswith("-a-b-c")
    assert list(tmp_path.iterdir()) == []
