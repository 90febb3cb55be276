"""Another transformers for the exporter, here with wheels that only have its names."""

import shlex
import subprocess
import zipfile

import pytest
from huggingface_hub import constants

from ovbench.models import cache, overlay
from ovbench.schema.errors import InputError
from tests.models.common import Heard

pytestmark = pytest.mark.slow
RELEASE = "4.55.4"


@pytest.fixture
def wheels(own_cache, tmp_path, monkeypatch):
    """The user's pip settings name this folder alone."""
    folder = tmp_path / "wheels"
    folder.mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    for name, version in (pin.split("==") for pin in overlay.pins(RELEASE)):
        about = f"{name}-{version}.dist-info"
        with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "")
            wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{about}/RECORD", "")
    return folder


def test_it_is_installed_once_said_once_and_cleared(wheels):
    heard = Heard()
    folder = overlay.install(RELEASE, "glm", heard)
    assert overlay.install(RELEASE, "glm", heard) == folder
    assert heard.notes == ["installing transformers 4.55.4 into the cache, for the exporter alone"]
    assert (folder / "transformers" / "__init__.py").read_bytes() == b""
    cache.clear(None, heard)
    assert not folder.exists()


def test_a_failure_of_pip_gives_its_reason_and_leaves_nothing(wheels):
    next(wheels.glob("tokenizers*")).unlink()
    with pytest.raises(
        InputError, match=r"(?s)pip could not install it: .*tokenizers.*pip install --no-deps"
    ):
        overlay.install(RELEASE, "glm", Heard())
    assert not overlay.overlay_folder(RELEASE).exists()


def test_offline_the_printed_command_is_all_that_it_takes(wheels, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set") as refusal:
        overlay.install(RELEASE, "glm", Heard())
    subprocess.run(shlex.split(refusal.value.fix.splitlines()[-1]), check=True, capture_output=True)
    assert overlay.install(RELEASE, "glm", Heard()) == overlay.overlay_folder(RELEASE)
