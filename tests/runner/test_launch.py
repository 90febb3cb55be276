"""Workers that are started before they are needed."""

import psutil
import pytest

from ovbench import Plan
from ovbench.runner.run import RunRequest, open_run
from ovbench.worker import calls
from ovbench.worker.launch import launched_ahead
from ovbench.worker.supervisor import Worker


def children():
    return set(psutil.Process().children())


@pytest.mark.real_worker
def test_they_serve_only_their_runtime_and_none_outlives_the_command():
    before = children()
    with launched_ahead(["model"]), launched_ahead(["model"]):
        ahead = children() - before
        with Worker() as usual, Worker("tests.scripted"):
            assert "CPU" in [device.name for device in usual.call(calls.environment).devices]
            assert len(children() - before - ahead) == 1
        assert len(children() - before) == len(ahead) - 1 == 1
    assert children() == before


@pytest.mark.slow
def test_the_worker_that_measures_starts_before_the_prompts_are_checked(check_ir, tmp_path):
    before = children()
    plan = Plan(models=[str(check_ir)], prompt=["Hi"], mode="fixed", max_new_tokens=4, rounds=1, repeats=1)
    with open_run(RunRequest(plan, tmp_path / "out")) as run:
        started = children() - before
        run.prepare()
        (spare,) = children() - before
        run.start_with_schedule()
        run.measure()
        assert (len(started), spare.is_running()) == (2, False)


@pytest.mark.parametrize("models", [[], ["model", "http://127.0.0.1:1"], ["label=http://127.0.0.1:1"]])
def test_none_starts_beside_a_server_whose_first_trial_it_could_disturb(models):
    before = children()
    with launched_ahead(models):
        assert children() == before
