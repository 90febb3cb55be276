"""Which cases are loaded at the same time."""

from ovbench.runner.environments import Interpreter
from ovbench.runner.session import PreparedCase
from ovbench.runner.together import groups_of
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case
from ovbench.schema.machine import Device, Environment
from ovbench.schema.model import ModelInfo
from tests.builders import workload

GIB = 2**30
ENVIRONMENT = Environment(versions={}, devices=(Device(name="CPU"), Device(name="GPU", memory_mb=4096)))


def prepared(source="m", device="CPU", **model):
    case = Case(label=source, device=device, model=ModelInfo(source=source, name=source, **model))
    demand = Demand(shapes=(Shape(input_tokens=8, new_tokens=8),))
    return PreparedCase(
        case.id, case, "", "", Interpreter(None, None, ENVIRONMENT), {"p": workload()}, demand
    )


def sizes(cases, free_gib=1000, share=1):
    return [len(group) for group in groups_of(cases, free_gib * GIB, share)]


def test_as_many_as_fit_are_loaded_together():
    cases = [prepared(size_bytes=GIB)] * 5
    # Each worker holds the mapped file, the repacked weights and the runtime: 2.16 GiB.
    assert sizes(cases, 6.5) == [3, 2]
    assert sizes(cases, 6.4) == [2, 2, 1]
    assert sizes(cases, 12.8, share=0.5) == [2, 2, 1]
    assert sizes(cases, 2) == [1] * 5
    assert sizes(cases * 2) == [8, 2]


def test_a_gpu_holds_only_what_fits_its_own_memory():
    for device in ("GPU", "AUTO"):
        assert sizes([prepared(device=device, size_bytes=GIB)] * 3) == [2, 1]
        assert sizes([prepared(device=device, size_bytes=GIB)] * 3, share=0.5) == [1, 1, 1]


def test_a_worker_for_a_gpu_takes_main_memory_too():
    assert sizes([prepared(device="GPU", size_bytes=GIB)] * 2, free_gib=4) == [1, 1]


def test_two_models_of_one_server_do_not_take_turns():
    first, second, elsewhere = (
        prepared(f"http://127.0.0.1:{address}", format="server") for address in ("1#a", "1#b", "2#b")
    )
    assert (sizes([first, second]), sizes([first, elsewhere]), sizes([first, first])) == ([1, 1], [2], [2])
