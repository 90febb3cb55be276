import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest
from huggingface_hub import close_session, constants

from ovbench.models import export as exporter
from tests.commands import ROOT
from tests.models.mock_hub import MockHub


@pytest.fixture
def own_cache(tiny_hf: Path, tiny_ir: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty cache. It asks for the shared models first, so that they are made in the shared one."""
    folder = tmp_path / "缓存 folder"
    monkeypatch.setenv("OVBENCH_CACHE", str(folder))
    return folder


@pytest.fixture
def hf_copy(tiny_hf: Path, tmp_path: Path) -> Path:
    return Path(shutil.copytree(tiny_hf, tmp_path / "my 模型"))


@pytest.fixture
def unexported(tmp_path: Path) -> Path:
    folder = tmp_path / "source"
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}', encoding="utf-8")
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).write_bytes(b"{}")
    return folder


@pytest.fixture
def ir_copy(tiny_ir: Path, tmp_path: Path) -> Path:
    return Path(shutil.copytree(tiny_ir, tmp_path / "my-ir"))


@pytest.fixture
def scripted(own_cache: Path, tiny_ir: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Exports take no time and give `tiny_ir`."""
    monkeypatch.setattr(exporter, "CHILD_MODULE", "tests.models.scripted_exporter")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("SCRIPTED_IR", str(tiny_ir))


@pytest.fixture
def hub(own_cache: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[MockHub]:
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        close_session()
        yield server
        server.closing.set()
        server.shutdown()
        close_session()
