"""A few of the faults of `python -m benchmarks.faults`."""

import pytest

from benchmarks.faults import harms
from benchmarks.faults.ordeal import Ordeals
from benchmarks.faults.scenes import EXPORT, OUT, RUN, props_from


@pytest.fixture(scope="module")
def ordeals(tiny_hf, tiny_ir):
    with props_from(tiny_hf, tiny_ir) as props:
        yield Ordeals(props, reports=False)


@pytest.mark.parametrize(
    ("harm", "scene"),
    [
        (harms.KILL_WORKER, RUN),
        (harms.KILL_EXPORTER, EXPORT),
        (harms.KILL_PARENT, RUN),
        (harms.FILL_DISK, EXPORT),
        (harms.CUT_DOWNLOAD, EXPORT),
        (harms.SECOND_EXPORT, EXPORT),
    ],
    ids=lambda each: each.name,
)
def test_nothing_is_lost_or_left_and_the_same_command_completes(ordeals, harm, scene):
    assert "step" in ordeals.undergo(scene, harm, "0 1").moment


def test_a_broken_promise_is_noticed(ordeals):
    def cut_the_weights(blow):
        blow.command.finish()
        (blow.stage.folder / OUT / "openvino_model.bin").write_bytes(b"half")
        return True

    with pytest.raises(AssertionError, match="looks like a model, and is not whole"):
        ordeals.undergo(EXPORT, harms.Harm("cut the weights", cut_the_weights, (0,)), "0")
