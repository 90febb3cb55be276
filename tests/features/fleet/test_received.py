"""What a host does with the files that it is sent."""

import json
import os
from unittest import mock

import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from ovbench.cli.main import main
from ovbench.features.fleet.job import Job
from ovbench.features.fleet.packing import pack
from ovbench.features.fleet.received import Bundle, add_piece, lacking
from ovbench.inputs.media import media_bytes, use_copies
from ovbench.models.cache import received_folders
from ovbench.runner.expand import expand
from ovbench.runner.locate import locate_inputs
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from ovbench.worker.supervisor import Worker

CONTENT = {"weights.bin": b"0123456789", "deep/模型.json": b"{}", "empty": b""}


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.setenv("OVBENCH_CACHE", str(tmp_path / "cache"))
    (tmp_path / "deep").mkdir()
    for name, data in CONTENT.items():
        (tmp_path / name).write_bytes(data)
    return Bundle.of(tmp_path, CONTENT)


def send(bundle, read=CONTENT.get, host="a"):
    for name, offset in lacking(bundle, host).items():
        add_piece(bundle, host, name, offset, read(name)[offset:])
    return lacking(bundle, host)


def test_half_is_never_taken_for_whole_and_is_not_sent_again(bundle):
    assert lacking(bundle, "a") == {"weights.bin": 0, "deep/模型.json": 0}
    add_piece(bundle, "a", "weights.bin", 0, b"0123")
    assert lacking(bundle, "a") == {"weights.bin": 4, "deep/模型.json": 0}
    assert not bundle.folder.exists()
    assert send(bundle) == {}
    assert {name: (bundle.folder / name).read_bytes() for name in CONTENT} == CONTENT


def test_a_piece_that_comes_after_another_sweep_has_sent_all_is_dropped(bundle):
    assert send(bundle) == {}
    add_piece(bundle, "a", "weights.bin", 0, b"0123")
    assert lacking(bundle, "a") == {}


def test_damage_on_the_way_or_later_is_asked_for_again(bundle):
    assert send(bundle, (CONTENT | {"weights.bin": b"012345678X"}).get) == {"weights.bin": 0}
    assert not bundle.folder.exists()
    assert send(bundle) == {}
    (bundle.folder / "weights.bin").write_bytes(b"X123456789")
    assert lacking(bundle, "a") == {"weights.bin": 0}
    assert not bundle.folder.exists()


def test_hosts_with_one_home_do_not_mix_their_pieces_and_clearing_removes_all(bundle, capsys):
    lacking(bundle, "b")
    add_piece(bundle, "b", "weights.bin", 0, b"01")
    assert lacking(bundle, "a")["weights.bin"] == 0
    assert send(bundle) == lacking(bundle, "b") == {}
    assert main(["cache"]) == main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.count("that fleets sent") == 2
    assert received_folders() == []


def test_clearing_leaves_other_folders_whose_names_look_like_hashes(bundle, capsys):
    for name in ("a" * 32, f"{'a' * 32}-{'b' * 12}.part", f"{'a' * 32}.{'b' * 8}"):
        bundle.folder.with_name(name).mkdir(parents=True)
        (bundle.folder.with_name(name) / "mine").write_text("mine")
    assert main(["cache"]) == main(["cache", "clear"]) == 0
    assert "fleets" not in capsys.readouterr().out
    assert len(list(bundle.folder.parent.glob("*/mine"))) == 3


def named(name):
    return Bundle.model_validate_json(json.dumps({"files": {name: {"size_bytes": 1, "sha256": "0"}}}))


@pytest.mark.parametrize(
    "name", ["../x", "/x", "a/../../x", "..\\x", "C:x", "a//b", "", ".", "a\0", "NUL.txt"]
)
def test_a_name_that_leaves_the_folder_is_refused(name, bundle):
    with pytest.raises(InputError, match="cannot be sent"):
        named(name)
    with pytest.raises(InputError, match="no part of"):
        add_piece(bundle, "a", name, 0, b"x")


@given(st.text("a./\\: ", max_size=8))
def test_any_name_that_is_taken_stays_inside(name):
    try:
        folder = named(name).folder
    except InputError:
        return
    assert folder.resolve() in (folder / name).resolve().parents


def test_a_host_makes_the_cases_of_a_local_run_from_its_copies(
    scripted_ir, scripted_runtime, bundle, tmp_path, monkeypatch
):
    adapter = tmp_path / "mine" / "polite"
    adapter.mkdir(parents=True)
    tensor = {"shape": [4, 4], "data_offsets": [0, 0]}
    tensors = {f"base_model.model.q_proj.lora_{part}.weight": tensor for part in "AB"}
    header = json.dumps(tensors).encode()
    (adapter / "adapter_model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    (adapter / "adapter_config.json").write_text('{"lora_alpha": 8, "r": 4}')
    monkeypatch.chdir(scripted_ir)
    values = {
        "models": ["."],
        "lora": ["none", adapter],
        "draft_model": ["none", scripted_ir],
        "reference": ".",
    }
    job = pack(parse_plan(values), (), scripted_runtime, Progress())
    assert len({upload.bundle.id for upload in job.uploads}) == 2
    for upload in job.uploads:
        assert send(upload.bundle, lambda name, folder=upload.origin: (folder / name).read_bytes()) == {}
    monkeypatch.chdir(tmp_path)

    with Worker(scripted_runtime) as worker:
        local = expand(job.plan, locate_inputs(job.plan), worker, scripted_runtime)
        adapter.rename(tmp_path / "gone")
        received = Job.model_validate_json(job.model_dump_json())
        plan = received.run_request(Progress()).plan
        there = expand(plan, received.located(), worker, scripted_runtime)
    assert there.cases == local.cases
    assert {(case.label, case.lora and (case.lora.name, case.lora.alpha)) for case, _ in there.cases} == {
        (scripted_ir.name, None),
        (scripted_ir.name, ("polite", 2.0)),
    }
    used = [source.folder for source in (*there.sources.values(), there.sources[plan.reference])]
    used += [file for _, file in there.adapters.values()]
    assert all(tmp_path / "cache" in path.parents for path in used)


def test_recordings_travel_once_and_their_names_stay_off_the_hosts_disk(tmp_path, monkeypatch):
    (model := tmp_path / "whisper").mkdir()
    (model / "config.json").write_text('{"model_type": "whisper"}')
    (model / "generation_config.json").write_text('{"is_multilingual": false, "no_timestamps_token_id": 9}')
    (model / "model.safetensors").touch()
    (model / "tokenizer.json").write_text("{}")
    (mine := tmp_path / "mine").mkdir()
    monkeypatch.chdir(mine)
    names = ["../你好.wav", "same.wav", "other.wav"]
    for name, level in zip(names, (-0.3, -0.3, 0.7), strict=True):
        soundfile.write(name, [level] * 160, 16000)
    contents = [(mine / name).read_bytes() for name in names]
    sent = pack(parse_plan({"models": [model], "audio": names}), (), "any", Progress())
    for name in names:
        (mine / name).unlink()

    job, before = Job.model_validate_json(sent.model_dump_json()), set(tmp_path.rglob("*"))
    (copies := tmp_path / "copies").mkdir()
    with mock.patch.dict(os.environ):
        use_copies(job.media, copies)
        assert [media_bytes(each.audio) for each in job.workloads] == contents
    assert [each.id for each in job.workloads] == [each.id for each in sent.workloads]
    assert len(job.media) == 2
    assert set(tmp_path.rglob("*")) - before == {
        copies,
        *(copies / each.audio.content_hash for each in job.workloads),
    }
