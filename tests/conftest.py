"""Real models, made once for the whole test run."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from hypothesis import settings

from ovbench.host.children import NO_TELEMETRY
from ovbench.models.resolve import locate, materialize
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from ovbench.workflows.run import execute
from tests.gguf_files import cached_gguf, smol_folder
from tests.scripted import RUNTIME
from tests.tiny_models import SMOL, cached_tiny_llama

os.environ.update(NO_TELEMETRY)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("long", derandomize=False, max_examples=2000, deadline=None, database=None)
settings.load_profile("seeded")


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


@pytest.fixture(scope="session")
def tiny_hf(session_cache: Path) -> Path:
    """A Hugging Face folder."""
    return cached_tiny_llama(session_cache)


@pytest.fixture(scope="session")
def tiny_ir(tiny_hf: Path) -> Path:
    """The int8 export of `tiny_hf`. Copy it before changing it."""
    return materialize(locate(str(tiny_hf)), None, Progress()).path


@pytest.fixture(scope="session")
def smol_ir(session_cache: Path) -> Path:
    """The int8 export of SmolLM2-135M-Instruct. Copy it before changing it."""
    return materialize(locate(SMOL), None, Progress()).path


@pytest.fixture(scope="session")
def tiny_gguf(tiny_hf: Path) -> Path:
    return cached_gguf(tiny_hf, "tiny")


@pytest.fixture(scope="session")
def smol_gguf(session_cache: Path) -> Path:
    """SmolLM2-135M-Instruct as F16."""
    return cached_gguf(smol_folder(), "smol")


@pytest.fixture
def scripted_runtime(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> str:
    """Lets a worker process import tests/scripted.py."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setenv("SCRIPTED_FOLDER", str(tmp_path))
    return RUNTIME


@pytest.fixture(scope="session")
def scripted_ir(tiny_ir: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Lends the scripted backend an identity, but no source tokenizer to differ from."""
    sources = shutil.ignore_patterns("tokenizer*.json", "*.jinja", "ovbench_export.json")
    return shutil.copytree(tiny_ir, tmp_path_factory.mktemp("scripted") / "model", ignore=sources)


@pytest.fixture
def run_scripted(scripted_runtime, scripted_ir, tmp_path):
    """Executes a plan for real, but for the backend."""

    def run(out="out", resume=False, **values):
        plan = parse_plan(
            {"models": [str(scripted_ir)], "prompt": ["one two three"], "max_new_tokens": 16, **values}
        )
        return execute(plan, out=tmp_path / out, runtime=scripted_runtime, resume=resume)

    return run
