import shutil
import time

import pytest
from huggingface_hub import constants

from ovbench.models import disk, export
from ovbench.models import hub as hub_module
from ovbench.models.resolve import locate
from ovbench.schema.errors import BrokenModelError, InputError, OvbenchError
from tests.models.common import get, left_in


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
