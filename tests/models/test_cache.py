"""The cache, --out and failures, with a scripted exporter."""

import errno
import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from ovbench.cli.main import main
from ovbench.features.doctor.fix import check_can_fix
from ovbench.host import files as scratch
from ovbench.models import cache
from ovbench.models import deliver as delivering
from ovbench.models.deliver import deliver
from ovbench.models.disk import cache_root, signed
from ovbench.models.resolve import locate
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.model import Recipe
from tests.models.common import Heard, get, left_in

pytestmark = pytest.mark.usefixtures("scripted")


def pretend_version(monkeypatch, version):
    real = metadata.version

    def pretended(package):
        if package != "optimum-intel":
            return real(package)
        if version is None:
            raise metadata.PackageNotFoundError(package)
        return version

    monkeypatch.setattr(metadata, "version", pretended)


def test_key_holds_recipe_and_exporter(tiny_hf, monkeypatch):
    first, _ = get(tiny_hf)
    assert get(tiny_hf, Recipe(weights="int8", symmetric=False))[0] == first
    assert get(tiny_hf, Recipe(symmetric=True))[1].exported
    pretend_version(monkeypatch, "99.0")
    assert get(tiny_hf)[1].exported
    assert len(cache.entries()) == 3


def test_warm_cache_needs_no_exporter(tiny_hf, monkeypatch):
    first, _ = get(tiny_hf)
    pretend_version(monkeypatch, None)
    assert get(tiny_hf)[0] == first
    with pytest.raises(InputError, match=r"pip install .*optimum-intel"):
        get(tiny_hf, Recipe(weights="fp16"))


def test_damaged_entry_is_made_again(tiny_hf):
    first, _ = get(tiny_hf)
    os.truncate(first.path / "openvino_model.bin", 10)
    again, heard = get(tiny_hf)
    assert again == first
    assert "damaged" in heard.notes[0]


@pytest.mark.parametrize(
    ("fault", "weights", "message"),
    [
        ("crash", "int8", "while converting: the exporter ended with status 3"),
        ("exception", "int8", "while converting: RuntimeError: no such operation"),
        ("cut", "int8", r"openvino_model\.bin is cut short"),
        ("none", "fp32", "came out as int8, not fp32"),
    ],
)
def test_failure_names_the_log_and_leaves_nothing(own_cache, tiny_hf, monkeypatch, fault, weights, message):
    monkeypatch.setenv("SCRIPTED_FAULT", fault)
    with pytest.raises(OvbenchError, match=message) as caught:
        get(tiny_hf, Recipe(weights=weights))
    (log,) = own_cache.glob("logs/*")
    assert (caught.value.exit_code, left_in(own_cache)) == (1, [])
    assert caught.value.fix.endswith(str(log))
    assert "library noise" in log.read_text(encoding="utf-8")


def test_disk_fills_up(own_cache, tiny_hf, monkeypatch):
    monkeypatch.setenv("SCRIPTED_FAULT", "disk-full")
    with pytest.raises(InputError, match=r"(?s)filled up.*OVBENCH_CACHE"):
        get(tiny_hf)
    assert left_in(own_cache) == []


def test_unwritable_cache(own_cache, tiny_hf):
    own_cache.touch()
    with pytest.raises(InputError, match="cannot write to the cache"):
        get(tiny_hf)


def test_a_full_disk_can_be_cleared(own_cache, tiny_hf, monkeypatch):
    def mkdir(path, *_):
        raise FileExistsError if path.exists() else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    get(tiny_hf)
    monkeypatch.setattr(os, "mkdir", lambda path, *_: mkdir(Path(path)))
    with pytest.raises(InputError, match="Free some space"):
        get(tiny_hf, Recipe(symmetric=True))
    assert (len(cache.clear(None, Heard())), left_in(own_cache)) == (1, [])


def test_clearing_removes_the_scratch_of_killed_commands_only(own_cache):
    own_cache.mkdir()
    code = f"import os, pathlib, {scratch.__name__} as s\nwith s.scratch_folder(pathlib.Path()): os._exit(0)"
    with scratch.scratch_folder(own_cache) as ours:
        subprocess.run([sys.executable, "-c", code], cwd=own_cache, check=True)
        assert len(list(own_cache.iterdir())) == 2
        cache.clear(None, Heard())
        assert list(own_cache.iterdir()) == [ours]


def test_group_size_that_cannot_fit_is_refused_at_once(own_cache, tiny_hf):
    with pytest.raises(InputError, match="128 does not divide a layer that is 64 wide"):
        get(tiny_hf, Recipe(weights="int4", group_size=128))
    assert not (own_cache / "logs").exists()


def test_list_and_clear(own_cache, tiny_hf, hf_copy, capsys):
    def run(*words):
        return main(["cache", *words]), capsys.readouterr().out

    assert run() == (0, f"no exports in {own_cache}\n")
    get(tiny_hf)
    get(hf_copy)
    (own_cache / "exports" / "not ours").mkdir()
    assert "my 模型" in run("list")[1]
    assert run("clear", "other")[0] == 2
    assert "removed 1 export " in run("clear", str(hf_copy))[1]
    assert [entry["model"] for entry in json.loads(run("--json")[1])["exports"]] == ["tiny-llama"]
    assert "removed 1 export " in run("clear")[1]
    assert [path.name for path in left_in(own_cache)] == ["not ours"]


def test_only_what_ovbench_wrote_is_listed_or_removed(own_cache, tiny_hf, tiny_ir):
    lookalike = f"data-int8-{'a' * 12}-{'b' * 6}"
    names = [
        *(f"{part}/{lookalike}{end}/thesis" for part in ("exports", "staging") for end in ("", ".cccccccc")),
        *(f"logs/{lookalike}{end}.log" for end in ("", ".cccccccc")),
        *(f"{part}/{'a' * 12}{end}" for part in ("hashes", "listings") for end in ("", ".json")),
        f"locks/{lookalike}",
    ]
    for name in names:
        (own_cache / name).parent.mkdir(parents=True, exist_ok=True)
        (own_cache / name).write_text("mine")
    copy = shutil.copytree(tiny_ir, own_cache / "exports" / tiny_ir.name.replace("tiny-llama", "edited"))
    made = get(tiny_hf, Recipe(symmetric=True))[0].path
    assert [entry.folder for entry in cache.entries()] == [made]
    with pytest.raises(InputError, match="holds no export"):
        cache.clear(lookalike, Heard())
    cache.clear(None, Heard())
    assert [(own_cache / name).read_text() for name in names] == ["mine"] * len(names)
    assert (made.exists(), (copy / "openvino_model.bin").exists()) == (False, True)


def test_an_export_of_the_first_release_is_listed_and_cleared(own_cache, capsys):
    folder = own_cache / "exports" / "my-model-int4-npu-63ce95da2d11-ed481a"
    folder.mkdir(parents=True)
    (folder / "ovbench_export.json").write_text(
        '{"name": "my_model", "hub_id": "acme/my_model", "revision": "abc", "origin": "0123456789ab",'
        ' "request": "63ce95da2d11", "recipe": {"weights": "int4-npu", "group_size": -1}, "notes": []}'
    )
    assert main(["cache"]) == main(["cache", "clear", "my_model"]) == 0
    assert "acme/my_model" in capsys.readouterr().out
    assert left_in(own_cache) == []


def test_clearing_removes_what_failed_and_killed_exports_left(own_cache, tiny_hf, monkeypatch):
    monkeypatch.setenv("SCRIPTED_FAULT", "crash")
    with pytest.raises(OvbenchError):
        get(tiny_hf)
    (own_cache / "staging" / signed("killed") / "model").mkdir(parents=True)
    cache.clear(None, Heard())
    assert [*left_in(own_cache), *own_cache.glob("logs/*")] == []


@pytest.mark.parametrize("exists", [False, True])
def test_out_twice_is_a_success(tiny_hf, tmp_path, exists):
    out = tmp_path / "a" / "导出 here"
    if exists:
        out.mkdir(parents=True)
    first = deliver(locate(str(tiny_hf)), None, out, Heard())
    assert sorted(os.listdir(out)) == sorted(os.listdir(get(tiny_hf)[0].path))  # noqa: PTH208
    assert list(out.parent.iterdir()) == [out]
    cache.clear(None, Heard())
    heard = Heard()
    assert deliver(locate(str(tiny_hf)), None, out, heard) == first
    assert (first.path, heard.exported) == (out, False)
    with pytest.raises(InputError, match=r"already holds another export \(tiny-llama, int8\)"):
        deliver(locate(str(tiny_hf)), Recipe(weights="fp16"), out, heard)


@pytest.mark.skipif(os.name == "nt", reason="Windows makes up a home folder for any name")
def test_a_tilde_before_no_known_user_is_part_of_the_name(tiny_hf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OVBENCH_CACHE", "~no-such-user/cache")
    assert cache_root() == tmp_path / "~no-such-user" / "cache"
    model = deliver(locate(str(tiny_hf)), None, Path("~no-such-user/out"), Heard())
    assert model.path == tmp_path / "~no-such-user" / "out"
    with pytest.raises(InputError, match="holds no export of ~no-such-user/model"):
        cache.clear("~no-such-user/model", Heard())


def test_out_copies_an_ir(tiny_ir, tmp_path):
    first = deliver(locate(str(tiny_ir)), None, tmp_path / "out", Heard())
    assert get(tmp_path / "out")[0].info.content_hash == first.info.content_hash
    assert deliver(locate(str(tiny_ir)), None, tmp_path / "out", Heard()) == first


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (".", "holds other files"),
        ("new/..", "holds other files"),
        ("notes", "is a file"),
        ("notes/ir", "cannot write"),
    ],
)
def test_bad_out_is_refused_before_exporting(tiny_hf, tmp_path, out, message):
    (tmp_path / "notes").write_text("mine")
    heard = Heard()
    with pytest.raises(InputError, match=message):
        deliver(locate(str(tiny_hf)), None, tmp_path / out, heard)
    assert (heard.exported, (tmp_path / "notes").read_text()) == (False, "mine")
    with pytest.raises(InputError, match=r"not an empty folder|cannot write"):
        check_can_fix(tmp_path / out, str(tiny_hf))


def test_a_repaired_copy_stays_out_of_the_model_however_that_is_named(ir_copy, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(ir_copy.parent))
    for model in (f"~/{ir_copy.name}", str(ir_copy / "openvino_model.xml")):
        with pytest.raises(InputError, match="inside the model"):
            check_can_fix(ir_copy / "fixed", model)


def test_a_file_that_comes_into_out_meanwhile_is_kept(tiny_hf, tiny_ir, tmp_path, monkeypatch):
    def slow_export(*_):
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "config.json").write_text("mine")
        return get(tiny_ir)[0]

    monkeypatch.setattr(delivering, "materialize", slow_export)
    with pytest.raises(InputError, match="not empty"):
        deliver(locate(str(tiny_hf)), None, tmp_path / "out", Heard())
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"config.json": "mine"}
