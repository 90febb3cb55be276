import base64
import os
import shutil
import subprocess
import time
import traceback
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from ovbench.models import disk, export
from ovbench.models import hub as hub_module
from ovbench.models.cache import request_id
from ovbench.models.deliver import deliver
from ovbench.models.resolve import fetch, locate, materialize
from ovbench.schema.errors import BrokenModelError, InputError, OvbenchError
from ovbench.schema.model import Recipe
from ovbench.schema.progress import Progress
from tests.commands import OVBENCH
from tests.models.common import Heard, get, left_in
from tests.tiny_retrievers import modules, write_json_files


def test_missing(hub):
    with pytest.raises(InputError, match="acme/none was not found"):
        locate("acme/none")


def test_gated(hub, tiny_hf):
    hub.add("acme/tiny", tiny_hf).gated = True
    with pytest.raises(InputError, match=r"(?s)acme/tiny is gated.*hf auth login"):
        locate("acme/tiny")


def test_locating_downloads_no_weights(hub, tiny_hf):
    hub.add("acme/tiny", tiny_hf)
    source = locate("hf://acme/tiny")
    assert (source.name, source.needs_export, source.context_length) == ("tiny", True, 2048)
    assert hub.downloads == ["config.json"]


def test_repository_of_ir(hub, tiny_ir):
    hub.add("acme/tiny-ov", tiny_ir).files["model.onnx"] = b"unneeded"
    assert not locate("acme/tiny-ov").needs_export
    assert sorted(hub.downloads) == ["config.json", "openvino_model.xml"]
    model, heard = get("acme/tiny-ov")
    assert (model.info.weights, model.info.revision, heard.exported) == ("int8", "a" * 40, False)
    assert model.info.content_hash == get(tiny_ir)[0].info.content_hash
    assert "model.onnx" not in hub.downloads

    import openvino_genai

    # The Hub's cache is a folder of symbolic links.
    assert openvino_genai.LLMPipeline(model.path, "CPU").generate(["Hi"], max_new_tokens=2).texts


def test_repository_of_incomplete_ir(hub, tiny_ir):
    del hub.add("acme/tiny-ov", tiny_ir).files["openvino_tokenizer.xml"]
    with pytest.raises(BrokenModelError, match=r"openvino_tokenizer\.xml is missing"):
        locate("acme/tiny-ov")


def test_cut_download_is_not_kept(hub, tiny_ir, monkeypatch):
    # Chunks smaller than the file, so that half of it really reaches the disk.
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1 << 16)
    repository = hub.add("acme/tiny-ov", tiny_ir)
    repository.cut.add("openvino_model.bin")
    with pytest.raises(OvbenchError, match=r"openvino_model\.bin from acme/tiny-ov broke off"):
        get("acme/tiny-ov")
    repository.cut.clear()
    assert get("acme/tiny-ov")[0].info.content_hash == get(tiny_ir)[0].info.content_hash


@pytest.mark.parametrize("outage", ["offline", "silent", 503, 403])
def test_outage_uses_the_cached_revision(hub, scripted, tiny_hf, monkeypatch, outage):
    repository = hub.add("acme/tiny", tiny_hf)
    first, _ = get("acme/tiny")
    # Neither a newer commit that was only looked at, nor an emptied Hub cache, may hide the export.
    repository.revision = "b" * 40
    locate("acme/tiny")
    shutil.rmtree(constants.HF_HUB_CACHE)
    monkeypatch.setattr(hub_module, "PATIENCE_CACHED_S", 0.2)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    hub.silent, hub.status = outage == "silent", outage if isinstance(outage, int) else None
    started = time.monotonic()
    again, heard = get("acme/tiny")
    assert time.monotonic() - started < 5
    assert again == first
    assert "using the cached revision aaaaaaa of acme/tiny" in heard.notes[0]


def test_offline_and_uncached(hub, monkeypatch):
    hub.status = 503
    with pytest.raises(InputError, match=r"not cached, and the Hub did not answer \(HTTP 503\)"):
        locate("acme/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="not cached, and HF_HUB_OFFLINE is set"):
        locate("acme/tiny")
    assert len(hub.requests) == 1


def test_offline_export_from_an_earlier_download(hub, scripted, own_cache, tiny_hf, monkeypatch):
    hub.add("acme/tiny", tiny_hf)
    get("acme/tiny")
    shutil.rmtree(own_cache)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model, heard = get("acme/tiny")
    assert (heard.exported, model.info.revision) == (True, "a" * 40)


def _downloaded_by_another_program(hub, folder, names):
    hub.add("acme/embedder", folder)
    for name in names:
        hf_hub_download("acme/embedder", name)


@pytest.fixture
def mpnet(tmp_path):
    """Its config.json names a masked language model, as that of all-mpnet-base-v2 does."""
    files = {
        "config.json": {"model_type": "mpnet", "architectures": ["MPNetForMaskedLM"]},
        "model.safetensors": "weights",
        "tokenizer.json": {},
        "data_config.json": [],
        "modules.json": modules("Transformer", "Pooling"),
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    }
    write_json_files(tmp_path / "mpnet", files)
    return tmp_path / "mpnet"


OF_TRANSFORMERS = ["config.json", "model.safetensors", "tokenizer.json"]
OF_SENTENCE_TRANSFORMERS = [*OF_TRANSFORMERS, "modules.json", "1_Pooling/config.json"]


def test_offline_an_embedder_is_found_with_whatever_another_program_downloaded(hub, mpnet, monkeypatch):
    requests = set()
    for names in (OF_TRANSFORMERS, OF_SENTENCE_TRANSFORMERS):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        _downloaded_by_another_program(hub, mpnet, names)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        source = locate("acme/embedder", any_kind=True)
        assert (source.kind, set(source.files)) == ("embedding", set(names))
        hub_module.keep_for_offline(source)
        requests.add(request_id(source, Recipe()))
    assert len(requests) == 2, "an export without the pooling must not serve once that is known"


def test_offline_only_a_file_that_is_read_is_missed(hub, mpnet, monkeypatch):
    _downloaded_by_another_program(hub, mpnet, OF_SENTENCE_TRANSFORMERS)
    hub_module.keep_for_offline(locate("acme/embedder", any_kind=True))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = locate("acme/embedder", any_kind=True)
    snapshot = fetch(source, source.files)
    assert "data_config.json" in source.files
    (snapshot / "1_Pooling" / "config.json").unlink()
    with pytest.raises(InputError, match=r"1_Pooling/config\.json of acme/embedder is not cached"):
        fetch(source, source.files)


def test_offline_a_later_snapshot_of_weights_alone_does_not_hide_the_model(hub, mpnet, monkeypatch):
    _downloaded_by_another_program(hub, mpnet, OF_SENTENCE_TRANSFORMERS)
    (snapshots,) = Path(constants.HF_HUB_CACHE).glob("models--*/snapshots")
    write_json_files(snapshots / ("b" * 40), {"model.safetensors": "weights"})
    os.utime(snapshots / ("a" * 40), (1, 1))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("acme/embedder", any_kind=True).revision == "a" * 40


def test_new_revision_is_exported(hub, scripted, tiny_hf):
    repository = hub.add("acme/tiny", tiny_hf)
    get("acme/tiny")
    assert not get("acme/tiny")[1].exported
    repository.revision = "b" * 40
    model, heard = get("acme/tiny")
    assert (heard.exported, model.info.revision) == (True, "b" * 40)


def test_too_little_disk_is_known_before_the_download(hub, own_cache, tiny_hf, monkeypatch):
    hub.add("acme/tiny", tiny_hf)
    monkeypatch.setattr(disk, "free_bytes", lambda path: 5_000_000)
    with pytest.raises(InputError, match=r"the download needs 10 MB .* and the export needs .* 5 MB is free"):
        get("acme/tiny")
    assert (hub.downloads, left_in(own_cache)) == (["config.json"], [])


def test_large_download_waits_for_the_exporters_consent(hub, scripted, tiny_hf, monkeypatch):
    hub.add("acme/tiny", tiny_hf)
    monkeypatch.setattr(export, "CHECK_FIRST_BYTES", 1000)
    monkeypatch.setenv("SCRIPTED_FAULT", "unsupported")
    with pytest.raises(InputError, match="unsupported"):
        get("acme/tiny")
    assert "model.safetensors" not in hub.downloads
    monkeypatch.delenv("SCRIPTED_FAULT")
    assert get("acme/tiny")[0].info.weights == "int8"


class Counted(Progress):
    def __init__(self):
        self.done = []

    def status(self, text, done=None, total=None):
        self.done.append(done)


@pytest.mark.parametrize("xet", [False, True])
def test_progress_counts_each_byte_once(hub, tiny_ir, tmp_path, monkeypatch, capfd, xet):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(hub_module, "_STATUS_INTERVAL_S", 0)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    repository, names = hub.add("acme/tiny-ov", tiny_ir), ["openvino_model.bin", "openvino_tokenizer.bin"]
    repository.on_xet.update(names if xet else ())
    first, second = (len(repository.files[name]) for name in names)
    folder = hub_module.download(locate("acme/tiny-ov"), names, counted := Counted())
    assert all((folder / name).read_bytes() == repository.files[name] for name in names)
    assert sum("/xorbs/" in path for path in hub.requests) == 2 * xet
    assert counted.done == sorted(counted.done)
    # Once from the library's bar, and once when the file is whole.
    assert counted.done[-2:] == [first + second] * 2
    assert capfd.readouterr() == ("", "")


def test_progress_with_the_two_bars_that_newer_releases_give_a_xet_file(hub, tiny_ir, monkeypatch):
    def download(*_, tqdm_class, **__):
        written, received = tqdm_class(total=9, position=1), tqdm_class(total=9, position=0)
        for bar, size in ((received, 300), (written, 200), (received, 300), (written, 400)):
            bar.update(size)
            bar.set_postfix_str("1 MB/s", refresh=False)

    hub.add("acme/tiny-ov", tiny_ir)
    source = locate("acme/tiny-ov")
    monkeypatch.setattr(hub_module, "hf_hub_download", download)
    monkeypatch.setattr(hub_module, "_STATUS_INTERVAL_S", 0)
    hub_module.download(source, ["openvino_model.bin"], counted := Counted())
    assert counted.done == [0, 0, 300, 300, 600, 600, source.files["openvino_model.bin"]]


def test_another_programs_partial_download_is_left(hub, tiny_ir):
    hub.add("acme/tiny-ov", tiny_ir)
    locate("acme/tiny-ov")
    blob = next(Path(constants.HF_HUB_CACHE).glob("models--*/blobs/*"))
    (theirs := blob.with_name(f"{blob.name}.incomplete")).touch()
    get("acme/tiny-ov")
    assert theirs.exists()


def test_an_out_with_another_ir_is_refused_before_the_download(hub, tiny_ir, ir_copy):
    hub.add("acme/tiny-ov", tiny_ir).files["openvino_model.bin"] += b"more"
    with pytest.raises(InputError, match="already holds"):
        deliver(locate("acme/tiny-ov"), None, ir_copy, Heard())
    assert "openvino_model.bin" not in hub.downloads


# Each holds "q7Z", and {hub} is the mock's host and port.
CREDENTIALS = [
    {"HF_TOKEN": "q7Z"},
    {"HF_ENDPOINT": "http://me:q7Z@{hub}"},
    {"HF_ENDPOINT": "http://me:q7Z/x@{hub}"},
    {"http_proxy": "http://me:q7Z@{hub}", "no_proxy": ""},
    {"http_proxy": "odd://q7Z@{hub}", "no_proxy": ""},
]


@pytest.fixture(params=CREDENTIALS, ids=lambda variables: next(iter(variables.values())))
def credentials(request, hub, tmp_path, monkeypatch):
    """For child processes. Returns a check that a text gives none away."""
    plain = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
    for name, value in (plain | request.param).items():
        monkeypatch.setenv(name, value.format(hub=hub.url.removeprefix("http://")))
    return lambda text: "q7Z" not in text and base64.b64encode(b"me:q7Z").decode() not in text


def test_no_credential_is_in_an_error_or_its_traceback(hub, credentials):
    hub.status = 400
    command = [*OVBENCH, "export", "acme/tiny", "--debug"]
    said = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "the Hub did not answer" in said or "cannot read HF_ENDPOINT" in said
    assert credentials(said), said


def test_no_credential_is_in_what_the_exporter_says(
    hub, scripted, own_cache, tiny_hf, credentials, monkeypatch
):
    hub.status = 400
    monkeypatch.setenv("SCRIPTED_FAULT", "further-repository")
    with pytest.raises(OvbenchError, match="failed while converting") as caught:
        materialize(locate(str(tiny_hf), trust_remote_code=True), None, Heard())
    (log,) = own_cache.glob("logs/*")
    said = log.read_text(encoding="utf-8")
    assert "***" in said
    assert credentials(f"{caught.value}{said}"), said


def test_no_credential_is_in_a_failed_download_a_note_or_the_cache(
    hub, scripted, own_cache, tiny_hf, monkeypatch, capfd
):
    mirror = hub.url.replace("//", "//me:q7Z@")
    monkeypatch.setattr(constants, "ENDPOINT", mirror)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", mirror + "/{repo_id}/resolve/{revision}/{filename}"
    )
    hub.add("acme/tiny", tiny_hf)
    source, hub.status = locate("acme/tiny"), 400
    with pytest.raises(OvbenchError, match="broke off") as caught:
        materialize(source, None, Heard())
    hub.status = None
    get("acme/tiny")
    hub.status = 400
    (note,) = get("acme/tiny")[1].notes
    stored = [
        path.read_text(encoding="utf-8")
        for path in own_cache.rglob("*")
        if path.suffix == ".log" or path.name == "ovbench_export.json" or path.parent.name == "listings"
    ]
    assert len(stored) == 3
    assert "q7Z" not in "".join(
        [*traceback.format_exception(caught.value), note, *stored, *capfd.readouterr()]
    )
