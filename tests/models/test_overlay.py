"""Another transformers for the exporter, here with wheels that only have its names."""

import os
import shlex
import subprocess

import pytest
from huggingface_hub import constants

from ovbench.models import cache, overlay
from ovbench.schema.errors import InputError
from tests.models.common import Heard
from tests.wheels import write_wheel

pytestmark = pytest.mark.slow
RELEASE = "4.55.4"


@pytest.fixture
def wheels(own_cache, tmp_path, monkeypatch):
    """The user's pip settings name this folder alone."""
    folder = tmp_path / "wheels"
    folder.mkdir()
    # Without uv on PATH, pip is used whatever has installed ovbench. test_install.py has the cases with uv.
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    for name, version in (pin.split("==") for pin in overlay.pins(RELEASE)):
        write_wheel(folder, name, version, {f"{name}/__init__.py": ""})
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
        InputError, match=r"(?s)pip could not install it:\n.*found for tokenizers.*pip install --no-deps"
    ):
        overlay.install(RELEASE, "glm", Heard())
    assert not overlay.overlay_folder(RELEASE).exists()


def test_offline_the_printed_command_is_all_that_it_takes(wheels, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set") as refusal:
        overlay.install(RELEASE, "glm", Heard())
    subprocess.run(shlex.split(refusal.value.fix.splitlines()[-1]), check=True, capture_output=True)
    assert overlay.install(RELEASE, "glm", Heard()) == overlay.overlay_folder(RELEASE)


def test_a_login_in_an_address_that_pip_cannot_parse_is_not_shown(wheels, monkeypatch):
    # Without a scheme, pip takes the address for a missing folder, and connects to nothing.
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("PIP_INDEX_URL", "ann:hunter2@127.0.0.1/simple")
    next(wheels.glob("tokenizers*")).unlink()
    with pytest.raises(InputError) as refusal:
        overlay.install(RELEASE, "glm", Heard())
    assert "***:***@127.0.0.1/simple" in refusal.value.cause
    assert "hunter2" not in str(refusal.value)
