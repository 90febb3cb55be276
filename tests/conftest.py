"""What every test may use: real models that are made once, and quick stand-ins for them."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from hypothesis import settings

from ovbench.features.devices.check import MODEL_ZIP
from ovbench.host.children import NO_TELEMETRY
from ovbench.models.resolve import locate, materialize
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from ovbench.worker import supervisor
from tests import warm_exporter
from tests.gguf_files import cached_gguf
from tests.in_process import launch_in_process
from tests.scripted import RUNTIME
from tests.stub_ir import stub_ir
from tests.tiny_models import SMOL, cached_tiny_llama

os.environ.update(NO_TELEMETRY)
# Tables are fitted to it, and readline sets it for the children of a pytest, such as the one under Wine.
os.environ.pop("COLUMNS", None)
# The tests start some thousand processes, each of which would take a second longer to compile its imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Python reads this as it starts, so it reaches pytest's parallel workers. pyproject.toml makes it an error.
os.environ["PYTHONWARNDEFAULTENCODING"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("long", derandomize=False, max_examples=2000, deadline=None, database=None)
settings.load_profile("seeded")
# They download, export or start another program.
SLOW_FIXTURES = {"tiny_hf", "smol_hf", "hybrid", "browser", "core", "lab", "built"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def _only_what_is_asked_for(request, monkeypatch):
    """Charts take most of a report's time, and starting processes most of a scripted run's."""
    marks = {mark.name for mark in request.node.iter_markers()}
    if "charts" not in marks:
        monkeypatch.setattr("ovbench.report.chart_files.charts_for", lambda _: ())
    if "real_exporter" in marks:
        monkeypatch.delenv(warm_exporter.ADDRESS, raising=False)
    if "real_worker" not in marks:
        as_process = supervisor.launch

        def launch(runtime, python=None):
            is_scripted = runtime.startswith("tests.") and python is None
            return launch_in_process(runtime) if is_scripted else as_process(runtime, python)

        monkeypatch.setattr(supervisor, "launch", launch)


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """Keeps tests out of the user's cache. Set OVBENCH_TEST_CACHE to keep exports between runs."""
    # Parallel workers have their temporary folders side by side, and share one cache.
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = Path(os.environ.get("OVBENCH_TEST_CACHE") or shared / "cache").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OVBENCH_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def _children():
    """Set up what the processes that the tests start inherit."""
    # Their libraries' warnings would be in the output that tests read.
    del os.environ["PYTHONWARNDEFAULTENCODING"]
    # Windows has no fork, and starts every exporter anew.
    with contextlib.nullcontext() if sys.platform == "win32" else warm_exporter.serving():
        yield


@pytest.fixture(scope="session")
def tiny_hf(session_cache: Path) -> Path:
    """A Hugging Face folder."""
    return cached_tiny_llama(session_cache)


@pytest.fixture(scope="session")
def tiny_ir(tiny_hf: Path) -> Path:
    """The int8 export of `tiny_hf`. Copy it before changing it."""
    return materialize(locate(str(tiny_hf)), None, Progress()).path


@pytest.fixture(scope="session")
def smol_hf(session_cache: Path) -> Path:
    """SmolLM2-135M-Instruct as it is published."""
    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="session")
def smol_ir(smol_hf: Path) -> Path:
    """The int8 export of SmolLM2-135M-Instruct. Copy it before changing it."""
    return materialize(locate(SMOL), None, Progress()).path


@pytest.fixture(scope="session")
def check_ir(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The model of `ovbench devices --check`: real IR that needs neither torch nor the Hub."""
    folder = tmp_path_factory.mktemp("check") / "model"
    shutil.unpack_archive(MODEL_ZIP, folder)
    return folder


@pytest.fixture(scope="session")
def tiny_gguf(tiny_hf: Path) -> Path:
    return cached_gguf(tiny_hf, "tiny")


@pytest.fixture(scope="session")
def smol_gguf(smol_hf: Path) -> Path:
    """SmolLM2-135M-Instruct as F16."""
    return cached_gguf(smol_hf, "smol")


@pytest.fixture
def scripted_runtime(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> str:
    """Lets a worker process import tests/scripted.py."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setenv("SCRIPTED_FOLDER", str(tmp_path))
    return RUNTIME


@pytest.fixture(scope="session")
def scripted_ir(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return stub_ir(tmp_path_factory.mktemp("scripted") / "model")


@pytest.fixture
def run_scripted(scripted_runtime, scripted_ir, tmp_path):
    """Executes a plan for real, but for the backend."""

    def run(out="out", resume=False, **values):
        plan = parse_plan(
            {
                "models": [str(scripted_ir)],
                "prompt": ["one two three"],
                "max_new_tokens": 16,
                "repeats": 3,
                **values,
            }
        )
        return execute(RunRequest(plan, out=tmp_path / out, runtime=scripted_runtime, resume=resume))

    return run
