"""Workers that are started before they are needed."""

import psutil
import pytest

from ovbench.worker import calls
from ovbench.worker.launch import launched_ahead
from ovbench.worker.supervisor import Worker


def children():
    return set(psutil.Process().children())


@pytest.mark.real_worker
def test_they_serve_only_their_runtime_and_none_outlives_the_command():
    before = children()
    with launched_ahead(["model"]):
        ahead = children() - before
        with Worker() as usual, Worker("tests.scripted"):
            assert "CPU" in [device.name for device in usual.call(calls.environment).devices]
            assert len(children() - before - ahead) == 1
        assert len(children() - before) == len(ahead) - 1 == 1
    assert children() == before


@pytest.mark.parametrize("models", [[], ["model", "http://127.0.0.1:1"], ["label=http://127.0.0.1:1"]])
def test_none_starts_beside_a_server_whose_first_trial_it_could_disturb(models):
    before = children()
    with launched_ahead(models):
        assert children() == before
